"""Finds the ids in batches of any shape."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torchrec import KeyedJaggedTensor

from constraints.errors import InputError
from planner.statistics.collector import Lookup

_DEEPEST = 6


def lookups_of(batches: Any) -> Iterator[Iterator[Lookup]]:
    """For each batch, yield an iterator over the lookups of every `KeyedJaggedTensor` in it."""
    single = isinstance(batches, KeyedJaggedTensor | Mapping | bytes | torch.nn.Module)
    if single or not isinstance(batches, Iterable):
        raise InputError(
            "batches must be a list or a loader of batches, a path, a DataFrame or Arrow data, "
            f"not a {type(batches).__name__}. Put a single batch in a list."
        )
    for index, batch in enumerate(batches):
        found = {id(one): one for one in tensors_in(batch) if isinstance(one, KeyedJaggedTensor)}
        if not found:
            raise InputError(
                f"Batch {index} is a {type(batch).__name__} that holds no KeyedJaggedTensor. "
                "Give the batches as the model gets them."
            )
        yield (lookup for one in found.values() for lookup in lookups_in(one, f"Batch {index}"))


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[torch.Tensor | KeyedJaggedTensor]:
    """The tensors in nested lists, mappings and objects, such as torchrec's `Batch`."""
    if isinstance(value, torch.Tensor | KeyedJaggedTensor):
        yield value
    elif depth:
        for part in _parts(value):
            yield from tensors_in(part, depth - 1)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).values())


def lookups_in(jagged: Any, place: str) -> Iterator[Lookup]:
    """Yield a `Lookup` for each feature of a `KeyedJaggedTensor`.

    Raises `InputError`, starting with `place`, for values and lengths that FBGEMM would misread.
    """
    values, keys = jagged.values(), jagged.keys()
    if not keys:
        return
    if values.is_meta or (values.numel() and values.is_floating_point()):
        kind = "on the meta device" if values.is_meta else str(values.dtype)
        raise InputError(f"{place}: the values of {keys[0]!r} are {kind}. Give integer ids.")
    if (jagged.lengths() < 0).any():
        raise InputError(f"{place}: some of its lengths are negative. Correct the lengths.")
    ids, bags = values.detach().cpu().long().numpy(), jagged.stride_per_key()
    ends = jagged.offset_per_key()
    if ends[-1] > len(ids):
        raise InputError(
            f"{place}: its lengths add up to {ends[-1]}, and it has {len(ids)} values. "
            "Correct the lengths."
        )
    # With a batch size for each feature, the inverse indices lead back to the whole batch.
    inverse = jagged.inverse_indices_or_none()
    samples = max(bags) if inverse is None else inverse[1].shape[-1]
    for index, key in enumerate(keys):
        yield Lookup(key, ids[ends[index] : ends[index + 1]], bags[index], samples)
