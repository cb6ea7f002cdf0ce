"""Reads what a sharder's codecs for quantised communication send, and what they cannot run."""

from typing import Any

import torch
from torchrec.distributed.types import CommOp

from constraints.vocabulary import Device
from planner.problem.problem import Collective

# What FBGEMM raises for a size that a codec does not take, or a kernel that a device lacks.
_REFUSALS = (AssertionError, RuntimeError)


def read_codecs(registry: Any, sequence: bool, device: Device) -> dict[str, Any]:
    """The fields of a `Sharder` that follow from torchrec's `qcomm_codecs_registry`."""
    registry, fields = registry or {}, dict[str, Any]()
    broken: list[Collective] = []
    exchange = (
        CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL if sequence else CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL
    )
    if codecs := registry.get(exchange.name):
        both = (codecs.forward, codecs.backward)
        fields["all_to_all_bytes"] = tuple(map(_wire_bytes, both))
        fields["all_to_all_blocks"] = tuple(map(_block, both))
        fields["pads_blocks"] = not sequence and _pads(codecs.forward)
        if device == "cpu" and not all(map(_runs_on_cpu, both)):
            broken.append("all_to_all")
    if not sequence and (codecs := registry.get(CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER.name)):
        fields["reduce_scatter_bytes"] = _wire_bytes(codecs.forward), _wire_bytes(codecs.backward)
        # torchrec adds up the encoded numbers, and gives the codec no context for its scales.
        if min(fields["reduce_scatter_bytes"]) == 1:
            broken.append("reduce_scatter")
    return {**fields, "broken_collectives": tuple(broken)}


def _wire_bytes(codec: Any) -> int:
    # FBGEMM's codecs have this as a property, and torchrec's no-op codec as a method.
    dtype = codec.quantized_dtype
    return (dtype if isinstance(dtype, torch.dtype) else dtype()).itemsize


def _block(codec: Any) -> int:
    """How many numbers the codec encodes with one shared scale. It takes only whole such blocks."""
    context = codec.create_context()
    try:
        codec.calc_quantized_size(1, context)
    except _REFUSALS:
        return int(context.row_dim)
    return 1


def _pads(codec: Any) -> bool:
    """Whether the codec pads the last block of each sample. Early releases have no padding."""
    if _block(codec) == 1 or not hasattr(codec, "padded_size"):
        return False
    return bool(codec.padded_size(torch.empty(1, 1), [1], 0, codec.create_context())[1])


def _runs_on_cpu(codec: Any) -> bool:
    context = codec.create_context()
    try:
        codec.decode(codec.encode(torch.ones(_block(codec), device="cpu"), context), context)
    except _REFUSALS:
        return False
    return True
