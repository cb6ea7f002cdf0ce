"""Sharding over a subset of a job's ranks, where torchrec mistakes group ranks for global ones."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from torchrec.distributed.types import ShardingEnv

from constraints.errors import InputError, some_of
from planner.problem.result import Result
from planner.runtime.ranks.lockstep import intercepted
from planner.runtime.ranks.pods import agree_on_hosts, host_wide_tables


def check_group(result: Result, group: Any) -> None:
    """Raise for tables that cannot run on this group, as torchrec picks their ranks itself."""
    members = dist.get_process_group_ranks(group)
    pairs = list(zip(result.problem.entries, result.placements, strict=True))
    by_host = host_wide_tables(result)
    if by_host and not _has_every_rank(group):
        raise InputError(
            f"{some_of(by_host)}: table_row_wise, grid_shard and towers need the default process "
            "group. Plan again with use=['tw', 'rw', 'cw', 'dp'], and no tower's sharder."
        )
    if by_host:
        agree_on_hosts(result)
    managed = [e.label for e, _ in pairs if e.wrapper and e.wrapper.kind == "managed_collision"]
    if managed and members != list(range(len(members))):
        raise InputError(
            f"{some_of(managed)}: torchrec shards managed collisions only over the job's first "
            f"ranks. Use a process group of ranks 0 to {len(members) - 1}."
        )


def sharding_env(group: Any) -> Any:
    if _has_every_rank(group):
        return ShardingEnv.from_process_group(group)
    # Given the group, ShardingEnv would build a device mesh of the job's first ranks, and wait for
    # them. Only DTensor state dicts use that mesh.
    env = ShardingEnv(dist.get_world_size(group), dist.get_rank(group))
    env.process_group = group
    return env


def broadcasts_from_first_member(group: Any) -> AbstractContextManager[None]:
    """Temporarily make the group's broadcasts from rank 0 come from its first member.

    torchrec sends a new data-parallel table from the job's rank 0, which need not be in the group.
    """
    members = dist.get_process_group_ranks(group)

    def around(broadcast: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("group") is group and kwargs.get("src") == 0 and 0 not in members:
            kwargs["src"] = members[0]
        return broadcast(*args, **kwargs)

    return intercepted("broadcast", around)


def _has_every_rank(group: Any) -> bool:
    return bool(dist.get_process_group_ranks(group) == list(range(dist.get_world_size())))
