"""Keeps ranks in step: each gets the same answer, or the same error."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from constraints.errors import InputError, PlanningError
from planner.runtime.ranks.gpus import on_nccl, use_own_gpu

_Value = TypeVar("_Value")


def group_or_world(group: Any, device: Any = None) -> Any:
    """The group, ready for collectives: under NCCL, the rank's GPU or `device` is made current."""
    if not dist.is_initialized():
        raise InputError("There is no process group. Call torch.distributed.init_process_group().")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(f"Expected a process group that this rank is in, not {group!r}.")
    group = dist.group.WORLD if group is None else group
    if on_nccl(group):
        use_own_gpu(group, device)
    return group


def job_size() -> int:
    """The number of ranks in the running job, or 1 outside of one."""
    return dist.get_world_size() if dist.is_initialized() else 1


def gathered(group: Any, value: _Value) -> list[_Value]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def from_first_rank(group: Any, compute: Callable[[], _Value]) -> _Value:
    """Run `compute` on the group's first rank alone, and give every rank its value or error."""
    outcome: list[Any] = [None]
    failure: BaseException | None = None
    if dist.get_rank(group) == 0:
        try:
            outcome[0] = compute()
        except BaseException as error:  # Even on Ctrl-C, the others must not be left waiting.
            failure, outcome[0] = error, _portable(error, 0)
    dist.broadcast_object_list(outcome, src=dist.get_global_rank(group, 0), group=group)
    if failure is not None and not isinstance(failure, Exception):
        raise failure
    if isinstance(outcome[0], PlanningError):
        raise outcome[0] from (None if isinstance(failure, PlanningError) else failure)
    return outcome[0]  # type: ignore[no-any-return]


def on_every_rank(group: Any, fingerprint: str, prepare: Callable[[], _Value]) -> _Value:
    """Runs `prepare` everywhere. Raises everywhere if it fails anywhere, or fingerprints differ."""
    failure: Exception | None = None
    try:
        value = prepare()
    except Exception as error:
        failure = error
    report = None if failure is None else _portable(failure, dist.get_rank(group))
    reports = gathered(group, (fingerprint, report))
    for rank, (other, _) in enumerate(reports):
        if other != reports[0][0]:
            raise InputError(
                f"Ranks 0 and {rank} hold different plans ({reports[0][0]} and {other}). "
                "Pass process_group= to plan(), or load one file on every rank."
            )
    for _, reported in reports:
        if reported is not None:
            raise reported from (None if isinstance(failure, PlanningError) else failure)
    return value


def _portable(error: BaseException, rank: int) -> PlanningError:
    """Return the error as a `PlanningError`, since other errors may not survive pickling."""
    if isinstance(error, PlanningError):
        return error
    return PlanningError(f"Rank {rank} failed with {type(error).__name__}: {error}")
