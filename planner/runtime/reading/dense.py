"""Counts a dense model's FLOPs, saved activations and parameters, on the meta device."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any_only, tree_map_only
from torch.utils.flop_counter import FlopCounterMode
from torchrec import KeyedJaggedTensor

from constraints.errors import InputError
from planner.problem.dense import Dense
from planner.runtime.reading.batches import tensors_in
from planner.runtime.reading.discovery import find_collections
from planner.runtime.reading.quantised import is_quantised

_ATTENTION = nn.functional.scaled_dot_product_attention
_SHORT_FORMATS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class _MetaSpreads(TorchFunctionMode):
    """Runs an operation on the meta device if any of its tensors is there.

    So inputs keep their values until they meet a weight, and code can still read their lengths.
    """

    def __init__(self) -> None:
        super().__init__()
        # One stand-in for each tensor, so that an input which is used twice is saved once.
        self._stand_in = cache(lambda tensor: tensor.to("meta"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if tree_any_only(torch.Tensor, lambda tensor: tensor.is_meta, (args, kwargs)):
            args, kwargs = tree_map_only(torch.Tensor, self._stand_in, (args, kwargs))
        return func(*args, **(kwargs or {}))


class _SavedActivations:
    """Collects the storages that autograd saves, as a GPU would, other than those of weights."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        # By the identity of the storage, since views of one tensor share its bytes.
        self._weights = {weight.untyped_storage() for weight in weights}
        self.storages: set[torch.UntypedStorage] = set()
        self._paused = False

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._paused and (storage := tensor.untyped_storage()) not in self._weights:
            self.storages.add(storage)
        return tensor

    def toggle(self, *_: Any) -> None:
        self._paused = not self._paused

    def fused_attention(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Attention that saves only its inputs and output. On meta, it would save every score."""
        self.toggle()
        output = _ATTENTION(*args, **kwargs)
        self.toggle()
        tree_map_only(torch.Tensor, self.save, (args, kwargs, output))
        return output


def count_dense(model: nn.Module, inputs: Sequence[Any], batch_size: int | None) -> Dense:
    if isinstance(model, nn.Module) and is_quantised(model):
        raise InputError("Dense.count cannot run a quantised model. Count it before quantising.")
    tables = [table for found in find_collections(model, None) for table in found.tables.values()]
    samples = _samples_in(inputs) if batch_size is None else batch_size
    if not isinstance(samples, int) or isinstance(samples, bool) or samples < 1:
        raise InputError(
            "Dense.count needs one batch, as in Dense.count(model, dense_features, ids). If it "
            "cannot tell the samples in it, give batch_size, a whole number from 1."
        )
    flops, saved_bytes = _count_forward(model, tables, inputs)
    sharded = {id(table.weight) for table in tables}
    parameters = [one for one in model.parameters() if id(one) not in sharded]
    largest = max(parameters, key=torch.numel, default=torch.empty(0))
    return Dense(
        flops / samples,
        saved_bytes / samples,
        sum(map(torch.numel, parameters)),
        _SHORT_FORMATS.get(largest.dtype, "tf32"),
    )


def _count_forward(
    model: nn.Module, tables: Sequence[nn.Module], inputs: Sequence[Any]
) -> tuple[int, int]:
    """The FLOPs of a forward pass, and the bytes that it saves, with stand-ins for all weights."""
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            weights = {
                name: torch.empty_like(one, device="meta", requires_grad=one.requires_grad)
                for name, one in (*model.named_parameters(), *model.named_buffers())
            }
            saved = _SavedActivations(list(weights.values()))
            # A plan already counts what lookups save.
            for table in tables:
                stack.enter_context(table.register_forward_pre_hook(saved.toggle))
                stack.enter_context(table.register_forward_hook(saved.toggle))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(saved.save, lambda t: t))
            stack.enter_context(
                patch.object(nn.functional, _ATTENTION.__name__, saved.fused_attention)
            )
            stack.enter_context(_MetaSpreads())
            counter = stack.enter_context(FlopCounterMode(display=False))
            torch.func.functional_call(model, weights, tuple(inputs))
    except Exception as error:
        raise InputError(
            "Dense.count could not run the model on the meta device. It raised "
            f"{type(error).__name__}: {str(error).rstrip('.'):.300}. Check the inputs. If the "
            "model reads its activations' values, count only its layers, or state the figures."
        ) from error
    return counter.get_total_flops(), sum(storage.nbytes() for storage in saved.storages)


def _samples_in(inputs: Sequence[Any]) -> int | None:
    found = list(tensors_in(inputs))
    strides = (one.stride() for one in found if isinstance(one, KeyedJaggedTensor))
    lengths = (len(one) for one in found if isinstance(one, torch.Tensor) and one.dim())
    return next(strides, None) or next(lengths, None)
