"""The torchrec side of the drop-in planner: its base class, defaults and error type."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import PlannerError, PlannerErrorType, Proposer
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan, ShardingPlanner

from constraints import errors
from planner.problem import Problem
from planner.reserve import RESERVED_SHARE
from planner.runtime.discovery import find_collections
from planner.runtime.model import dense_bytes

__all__ = ["Proposer", "ShardingPlan", "ShardingPlanner", "get_default_sharders"]


class _AlsoPlannerError(PlannerError):
    error_type = PlannerErrorType.OTHER

    def __init__(self, *arguments: Any) -> None:
        Exception.__init__(self, *arguments)


class PlanningError(errors.PlanningError, _AlsoPlannerError):
    pass


class InputError(errors.InputError, _AlsoPlannerError):
    error_type = PlannerErrorType.INPUT_VALIDATION


class InfeasibleError(errors.InfeasibleError, _AlsoPlannerError):
    error_type = PlannerErrorType.STRICT_CONSTRAINTS


class TimeLimitError(errors.TimeLimitError, _AlsoPlannerError):
    pass


@contextmanager
def as_planner_errors() -> Iterator[None]:
    """Raises our errors again as classes that are torchrec's `PlannerError` too."""
    try:
        yield
    except errors.PlanningError as error:
        twins = (InputError, InfeasibleError, TimeLimitError, PlanningError)
        twin = next(twin for twin in twins if isinstance(error, twin.__bases__[0]))
        raise twin(*error.args).with_traceback(error.__traceback__) from error.__cause__


def reserved_topology(
    reservation: Any,
    topology: Any,
    problem: Problem,
    module: Any,
    sharders: Sequence[Any],
    constraints: Mapping[str, Any] | None,
) -> Any:
    """Asks a `StorageReservation` what is left of the topology."""
    if reservation is None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            reservation = HeuristicalStorageReservation(RESERVED_SHARE)
    # It reads only ParameterConstraints under bare names, so other rules are put in that form.
    by_name = {
        entry.table.name: ParameterConstraints(
            pooling_factors=list(entry.rule.pooling_factors or entry.table.pooling_factors),
            batch_sizes=entry.rule.batch_sizes and list(entry.rule.batch_sizes),
        )
        for entry in problem.entries
    }
    for name, given in (constraints or {}).items():
        if name in by_name and isinstance(given, ParameterConstraints):
            # Its pooling factors are in there already, unless statistics stand in for none.
            by_name[name] = replace(given, pooling_factors=by_name[name].pooling_factors)
    try:
        left = reservation.reserve(topology, problem.batch_size, module, list(sharders), by_name)
    except PlannerError as error:
        raise errors.InfeasibleError([str(error)]) from None
    if (
        type(reservation) is HeuristicalStorageReservation
        and not reservation._dense_tensor_estimate
    ):
        # It counts nothing inside a sharded module, where processors and interactions lie.
        collections = find_collections(module, sharders)
        inside = nn.ModuleList([found.module for found in collections])
        missed = dense_bytes(inside, collections, reservation._parameter_multiplier)
        memory = "ddr" if topology.compute_device == "cpu" else "hbm"
        for device in left.devices:
            setattr(device.storage, memory, getattr(device.storage, memory) - missed)
    return left
