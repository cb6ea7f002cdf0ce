"""Applies a plan to a model on the running ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel

from constraints.errors import InputError
from constraints.vocabulary import Device
from planner.problem.replicas import planned_ranks
from planner.problem.result import Result
from planner.runtime.applying.binding import bind, matched
from planner.runtime.applying.cpu_workarounds import adapt_to_cpu, for_cpu
from planner.runtime.applying.frozen import at_zero_rate, keep_frozen
from planner.runtime.applying.replicas import (
    check_node_groups,
    check_replicas,
    equalise,
    replicated,
)
from planner.runtime.applying.sharding_plan import build_on
from planner.runtime.initialising.init_shards import kept_generators, without_init_fns
from planner.runtime.initialising.weights import Unwrapped, Weights
from planner.runtime.ranks.collective import gathered, group_or_world, on_every_rank
from planner.runtime.ranks.devices import card_bytes, machine_id, rank_device
from planner.runtime.ranks.lockstep import in_lockstep
from planner.runtime.ranks.subgroups import broadcasts_from_first_member, check_group, sharding_env
from planner.runtime.reading.discovery import find_collections, repeated_children
from planner.runtime.reading.sharders import sharders_for
from planner.runtime.release import require_1_5
from planner.verify.real_memory import check_capacity, check_host


def shard_model(
    result: Result,
    fingerprint: str,
    model: nn.Module,
    sharders: Sequence[Any] | None,
    device: Any,
    process_group: Any,
    data_parallel_wrapper: Any,
    *,
    verify: bool = True,
) -> Any:
    """Shard the model by the plan and initialise it. Every rank of the group must call this.

    `verify=False` skips the checks for faults and free memory, since a rehearsal runs faulty plans.
    """
    require_1_5("Sharding", "give Plan.to_parameter_constraints() to its own planner")
    group = group_or_world(process_group, device)
    rank, hosts = dist.get_rank(group), gathered(group, machine_id())

    def prepare() -> tuple[Result, list[Any], torch.device]:
        where = rank_device(device, result.problem.cluster.device, group)
        _check_world(result, group)
        used = sharders_for(result.problem, sharders)
        kind: Device = "cpu" if where.type == "cpu" else "cuda"
        bound = bind(result, model, used, kind) if verify else matched(result, model, used)
        if bound.problem.cluster.replication:
            check_replicas(bound, group, where)
        else:
            check_group(bound, group)
        own = planned_ranks(bound.problem.cluster)
        if verify and kind == "cuda":
            check_capacity(bound, own[rank], *card_bytes(where))
        if verify:
            check_host(bound, [own[n] for n, host in enumerate(hosts) if host == hosts[rank]], kind)
        return bound, used, where

    bound, used, where = on_every_rank(group, fingerprint, prepare)
    # torch's ShardedTensor wants the job's ranks here, and not the group's.
    places = gathered(group, f"rank:{dist.get_rank()}/{where}")
    return in_lockstep(
        group, lambda: _sharded(model, bound, places, used, where, group, data_parallel_wrapper)
    )


def _sharded(
    model: nn.Module,
    result: Result,
    places: Sequence[str],
    sharders: list[Any],
    device: torch.device,
    group: Any,
    wrapper: Any,
) -> Any:
    collections = find_collections(model, sharders)
    repeats = list(repeated_children(model))
    weights, on_cpu = Weights(model, collections, group, device), device.type == "cpu"
    weights.before_sharding()
    cluster = result.problem.cluster
    with (
        at_zero_rate(collections, sharders),
        broadcasts_from_first_member(group),
        without_init_fns(collections),
        # What torchrec draws for the shards depends on the plan, and later draws must not.
        kept_generators(device),
    ):
        build = (
            partial(replicated, model, cluster, group)
            if cluster.replication
            else partial(DistributedModelParallel, model, env=sharding_env(group))
        )
        sharded = build(
            device=device,
            plan=build_on(result, places),
            sharders=list(map(for_cpu, sharders)) if on_cpu else sharders,
            init_data_parallel=False,
            init_parameters=False,
            data_parallel_wrapper=wrapper or (Unwrapped() if weights.dense_is_frozen else None),
        )
    for _, parent, name, first_name in repeats:
        setattr(parent, name, getattr(parent, first_name))
    weights.after_sharding(sharded.module)
    if cluster.replication:
        check_node_groups(result)
        equalise(sharded, collections)
    keep_frozen(sharded.module, collections)
    if on_cpu:
        adapt_to_cpu(sharded.module)
    sharded.init_parameters = True
    sharded.init_data_parallel()
    # The user's own wrapper decides what ranks have in common.
    if wrapper is None:
        weights.share_untrained()
    return sharded


def _check_world(result: Result, group: Any) -> None:
    cluster = result.problem.cluster
    planned, world = cluster.job_world_size, dist.get_world_size(group)
    if world != planned:
        raise InputError(
            f"The plan is for {planned} ranks, and the process group has {world}. "
            f"Plan again with world_size={world}."
        )
