"""Reads what torchrec's sharders allow and set, and builds them again for a loaded plan."""

import copy
from collections.abc import Sequence
from typing import Any

from torchrec.distributed.types import ModuleSharder

from constraints.errors import InputError
from constraints.vocabulary import KERNELS, SHARDING_TYPES, Device
from planner.problem.problem import Entry, Problem, Sharder
from planner.runtime.reading import kinds
from planner.runtime.reading.codecs import read_codecs
from planner.runtime.reading.fused_params import (
    from_plain,
    fused_optimizer,
    is_restorable,
    to_plain,
)

_WRAPPED = {
    kinds.POOLED: (kinds.FUSED, kinds.PROCESSED, kinds.MANAGED_POOLED),
    kinds.SEQUENCE: (kinds.MANAGED_SEQUENCE,),
}


def read_sharder(sharder: Any, kind: kinds.Kind, device: Device) -> Sharder:
    # The stock sharder knows no other accelerator by name.
    device = "cpu" if device == "cpu" else "cuda"
    stock = kind.stock_sharder(sharder.fused_params)
    inner = kind.table_sharder(sharder)
    types = set(sharder.sharding_types(device))
    # The stock sharder offers no row shards on a CPU, although they run there.
    unchanged = _same_types(sharder, stock) and _same_types(inner, kind.table_sharder(stock))
    hidden = set(sharder.sharding_types("cuda")) - types if unchanged else set()
    on_request = hidden if types else set()
    sequence = kind in (kinds.SEQUENCE, kinds.MANAGED_SEQUENCE)
    # A fused collection has its own settings, and its sharder passes none on.
    params = {} if kind is kinds.FUSED else inner.fused_params or {}
    return Sharder(
        offered={
            name: tuple(k for k in KERNELS if k in sharder.compute_kernels(name, device))
            for name in SHARDING_TYPES
            if name in types | hidden
        },
        on_request=tuple(name for name in SHARDING_TYPES if name in on_request),
        fused_params=to_plain(params),
        **read_codecs(inner.qcomm_codecs_registry, sequence, device),
        rebuildable=_state(sharder) == _state(stock) and is_restorable(params),
    )


def sharders_for(problem: Problem, given: Sequence[Any] | None) -> list[Any]:
    """The given sharders, or else the planned ones, with the planned optimizer as their default."""
    sharders = list(given) if given is not None else []
    found = kinds.by_kind(given if given is not None else [])
    for kind, entries in _entries_by_kind(problem).items():
        if given is not None and kind not in found:
            continue
        planned = problem.sharder_of(entries[0].table)
        if given is None and not planned.rebuildable:
            raise InputError(
                "This plan was made with a sharder that a file cannot hold, such as a subclass or "
                "one with quantised communication. Pass it again, as sharders=[...]."
            )
        sharder = found[kind] if found else kind.stock_sharder(from_plain(planned.fused_params))
        # A table's own optimizer, applied in the backward pass, still overrides this one.
        optimizers = {entry.optimizer for entry in entries if not entry.frozen}
        if len(optimizers) == 1 and (name := optimizers.pop()):
            sharder = _with_optimizer(sharder, kind, name)
        sharders.append(sharder)
    return sharders


def _entries_by_kind(problem: Problem) -> dict[kinds.Kind, list[Entry]]:
    found: dict[kinds.Kind, list[Entry]] = {}
    for entry in problem.entries:
        kind = kinds.kind_of(entry)
        # Tables that were planned without their model may turn out to be wrapped.
        for one in (kind, *(() if problem.from_model else _WRAPPED.get(kind, ()))):
            found.setdefault(one, []).append(entry)
    return found


def _with_optimizer(sharder: Any, kind: kinds.Kind, optimizer: str) -> Any:
    sharder = copy.copy(sharder)
    if kind.delegate:
        setattr(sharder, kind.delegate, copy.copy(kind.table_sharder(sharder)))
    inner = kind.table_sharder(sharder)
    inner._fused_params = {"optimizer": fused_optimizer(optimizer), **(inner.fused_params or {})}
    return sharder


def _same_types(sharder: Any, stock: Any) -> bool:
    return getattr(sharder.sharding_types, "__func__", None) is type(stock).sharding_types


def _state(value: Any) -> Any:
    if not isinstance(value, ModuleSharder):
        return value
    return type(value), {name: _state(held) for name, held in vars(value).items()}
