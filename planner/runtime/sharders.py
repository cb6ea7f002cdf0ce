"""Reads what torchrec's sharders allow and set, and builds them again for a loaded plan."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import CommOp, ModuleSharder

from constraints.errors import InputError
from constraints.vocabulary import KERNELS, SHARDING_TYPES, Device
from planner.problem import Problem, Sharder
from planner.runtime.fused_params import from_plain, fused_optimizer, is_restorable, to_plain

_STOCK = {False: EmbeddingBagCollectionSharder, True: EmbeddingCollectionSharder}


def by_kind(sharders: Sequence[Any]) -> dict[bool, Any]:
    """The sharder of pooled tables under False, and that of sequence tables under True."""
    if not isinstance(sharders, list | tuple) or not all(
        isinstance(sharder, ModuleSharder) for sharder in sharders
    ):
        raise InputError("sharders must be a list, such as [EmbeddingBagCollectionSharder()].")
    found: dict[bool, Any] = {}
    for sharder in sharders:
        for sequence, stock in _STOCK.items():
            if not isinstance(sharder, stock):
                continue
            if sequence in found and found[sequence].module_type is not sharder.module_type:
                raise InputError(f"Two sharders derive from {stock.__name__}. Pass one of them.")
            found[sequence] = sharder  # As in torchrec, the last for a module type wins.
    return found


def read_sharder(sharder: Any, sequence: bool, device: Device) -> Sharder:
    stock = _STOCK[sequence]
    # The stock sharder knows no other accelerator by name.
    device = "cpu" if device == "cpu" else "cuda"
    types = set(sharder.sharding_types(device))
    # The stock sharder offers no row shards on a CPU, although they run there.
    unchanged = getattr(sharder.sharding_types, "__func__", None) is stock.sharding_types
    on_request = set(sharder.sharding_types("cuda")) - types if unchanged else set()
    codecs = sharder.qcomm_codecs_registry or {}
    all_to_all = (
        CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL if sequence else CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL
    )
    reduce_scatter = None if sequence else codecs.get(CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER.name)
    params = sharder.fused_params or {}
    is_plain = type(sharder) is stock and vars(sharder) == vars(stock(sharder.fused_params))
    return Sharder(
        offered={
            kind: tuple(k for k in KERNELS if k in sharder.compute_kernels(kind, device))
            for kind in SHARDING_TYPES
            if kind in types | on_request
        },
        on_request=tuple(kind for kind in SHARDING_TYPES if kind in on_request),
        fused_params=to_plain(params),
        all_to_all_bytes=_wire_bytes(codecs.get(all_to_all.name)),
        reduce_scatter_bytes=_wire_bytes(reduce_scatter),
        rebuildable=is_plain and is_restorable(params),
    )


def sharders_for(problem: Problem, given: Sequence[Any] | None) -> list[Any]:
    """The given sharders, or else the planned ones. The planned optimizer is their default."""
    sharders = list(given) if given is not None else []
    found = by_kind(given if given is not None else [])
    for sequence, stock in _STOCK.items():
        entries = [entry for entry in problem.entries if entry.table.sequence == sequence]
        if not entries or (given is not None and sequence not in found):
            continue
        planned = problem.sharder_of(entries[0].table)
        if given is None and not planned.rebuildable:
            raise InputError(
                "This plan was made with a sharder that a file cannot hold, such as a subclass or "
                "one with quantised communication. Pass it again: shard(model, sharders=[...])."
            )
        sharder = copy.copy(found[sequence]) if found else stock(from_plain(planned.fused_params))
        # A table's own optimizer, applied in the backward pass, still overrides this one.
        optimizers = {entry.optimizer for entry in entries}
        if len(optimizers) == 1 and (name := optimizers.pop()):
            sharder._fused_params = {
                "optimizer": fused_optimizer(name),
                **(sharder.fused_params or {}),
            }
        sharders.append(sharder)
    return sharders


def _wire_bytes(codecs: Any) -> tuple[int, int] | None:
    if codecs is None:
        return None
    # FBGEMM's codecs have this as a property, and torchrec's no-op codec as a method.
    dtypes = (codec.quantized_dtype for codec in (codecs.forward, codecs.backward))
    forward, backward = (d if isinstance(d, torch.dtype) else d() for d in dtypes)
    return forward.itemsize, backward.itemsize
