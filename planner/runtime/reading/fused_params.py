"""Converts FBGEMM's arguments between its own objects and the plain values that plans store."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from typing import Any

from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed.types import BoundsCheckMode, CacheAlgorithm

from constraints.errors import InputError, suggestion
from constraints.vocabulary import OPTIMIZERS, Optimizer
from planner.problem.problem import FusedParams

_EXACT = ("sgd", "adagrad", "rowwise_adagrad")
_ENUMS = {
    "bounds_check_mode": BoundsCheckMode,
    "cache_algorithm": CacheAlgorithm,
    "cache_precision": SparseType,
    "output_dtype": SparseType,
    "weight_decay_mode": WeightDecayMode,
}


def to_plain(params: Mapping[str, Any]) -> FusedParams:
    plain = {name: _plain_value(params[name]) for name in sorted(params)}
    if "optimizer" in params:
        plain["optimizer"] = optimizer_name(params["optimizer"])
    return plain


def is_restorable(params: Mapping[str, Any]) -> bool:
    """Whether `from_plain` can rebuild all these arguments from what `to_plain` keeps."""
    return all(
        isinstance(value, Enum) if name in (*_ENUMS, "optimizer") else _is_scalar(value)
        for name, value in params.items()
    )


def from_plain(plain: FusedParams) -> dict[str, Any]:
    params: dict[str, Any] = dict(plain)
    try:
        for name in plain.keys() & _ENUMS.keys():
            params[name] = _ENUMS[name][str(plain[name]).upper()]
        if "optimizer" in plain:
            params["optimizer"] = fused_optimizer(str(plain["optimizer"]))
    except KeyError as error:
        raise InputError(f"The plan's fused_params hold {error}, which FBGEMM lacks.") from None
    return params


def fused_optimizer(name: str) -> EmbOptimType:
    return EmbOptimType[("exact_" + name if name in _EXACT else name).upper()]


def optimizer_name(optimizer: Any) -> Optimizer:
    for name in OPTIMIZERS:
        if optimizer == fused_optimizer(name):
            return name
    known = [f"EmbOptimType.{fused_optimizer(name).name}" for name in OPTIMIZERS]
    given = f"EmbOptimType.{optimizer.name}" if isinstance(optimizer, Enum) else repr(optimizer)
    raise InputError(f"The fused optimizer {given} is not supported. {suggestion(given, known)}")


def _is_scalar(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _plain_value(value: Any) -> bool | int | float | str | None:
    if isinstance(value, Enum):
        return value.name.lower()
    if _is_scalar(value):
        return value  # type: ignore[no-any-return]
    # Other objects print their address, which would differ between ranks.
    printable = dataclasses.is_dataclass(value) or isinstance(value, tuple | list | dict | float)
    return repr(value) if printable and " at 0x" not in repr(value) else type(value).__name__
