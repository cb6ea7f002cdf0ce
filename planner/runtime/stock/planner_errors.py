"""Our errors as torchrec's `PlannerError` too, with the `error_type` that its planner gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchrec.distributed.planner.types import PlannerError, PlannerErrorType

from constraints import errors
from constraints.use import pairs_among
from constraints.vocabulary import OFFLOADED_KERNELS, PAIRS
from planner.problem.problem import Problem, overflowing_reserves
from planner.problem.traits import STATE_BYTES, traits_of


class _AlsoPlannerError(PlannerError):
    error_type = PlannerErrorType.OTHER

    def __init__(self, *arguments: Any) -> None:
        Exception.__init__(self, *arguments)


class PlanningError(errors.PlanningError, _AlsoPlannerError):
    pass


class InputError(errors.InputError, _AlsoPlannerError):
    # It came with torchrec 1.7.
    error_type = getattr(PlannerErrorType, "INPUT_VALIDATION", PlannerErrorType.OTHER)


class InfeasibleError(errors.InfeasibleError, _AlsoPlannerError):
    error_type = PlannerErrorType.STRICT_CONSTRAINTS


class InsufficientStorageError(InfeasibleError):
    error_type = PlannerErrorType.INSUFFICIENT_STORAGE


class TimeLimitError(errors.TimeLimitError, _AlsoPlannerError):
    pass


@contextmanager
def as_planner_errors() -> Iterator[None]:
    """Raises our errors again as classes that are torchrec's `PlannerError` too."""
    try:
        yield
    except _AlsoPlannerError:
        raise
    except errors.PlanningError as error:
        counterparts = (InputError, InfeasibleError, TimeLimitError, PlanningError)
        kind = next(kind for kind in counterparts if isinstance(error, kind.__bases__[0]))
        raise kind(*error.args).with_traceback(error.__traceback__) from error.__cause__


def lacks_storage(error: errors.InfeasibleError, problem: Problem) -> bool:
    """Whether torchrec would report this infeasible job as INSUFFICIENT_STORAGE.

    torchrec blames storage where all memory together is too little, and else the constraints. It
    keeps PARTITION for its partitioner, and never lets one out of `plan`.
    """
    if any(overflowing_reserves(problem.cluster)) or _tables_overflow(problem):
        return True
    short = any(conflict.missing_bytes for conflict in error.conflicts)
    return short and not any(conflict.rule for conflict in error.conflicts)


def _tables_overflow(problem: Problem) -> bool:
    """Whether weights and optimizer state alone exceed the total memory that their rules allow."""
    cluster, permitted = problem.cluster, set(problem.use.allowed() if problem.use else PAIRS)
    permitted &= set(cluster.supported_pairs())
    on_device = on_host = anywhere = 0
    for entry, table in zip(problem.entries, traits_of(problem), strict=True):
        pairs = permitted & set(pairs_among(entry.rule.sharding_types, entry.rule.compute_kernels))
        element = table.element_bytes + STATE_BYTES * table.element_states
        size = table.rows * (table.dim * element + STATE_BYTES * table.row_states)
        if {kind for kind, _ in pairs} == {"data_parallel"}:
            size *= cluster.world_size
        offloaded = {kernel in OFFLOADED_KERNELS for _, kernel in pairs}
        if cluster.device == "cpu" or offloaded == {True}:
            on_host += size
        elif offloaded == {False}:
            on_device += size
        anywhere += size
    devices, hosts = sum(cluster.usable_device_bytes()), sum(cluster.usable_host_bytes())
    return on_device > devices or on_host > hosts or anywhere > devices + hosts
