"""Builds torchrec's DMPCollection, for a plan with replicas."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import comm
from torchrec.distributed.model_parallel import DMPCollection

from constraints.errors import InputError
from planner.problem.problem import Cluster
from planner.problem.replicas import collection_arguments
from planner.problem.result import Result
from planner.runtime.initialising.weights import local_shards, sharded_collection
from planner.runtime.ranks.pods import host_wide_tables
from planner.runtime.reading.discovery import FoundCollection

# A rehearsal puts a class here that runs on CPUs.
COLLECTION: ContextVar[Any] = ContextVar("collection", default=DMPCollection)


def check_replicas(result: Result, group: Any, device: torch.device) -> None:
    rank, world = dist.get_rank(), dist.get_world_size()
    if dist.get_process_group_ranks(group) != list(range(world)):
        raise InputError("Replicas need all ranks of the job. Leave process_group out.")
    if device.type == "cpu" and COLLECTION.get() is DMPCollection:
        raise InputError(
            "The plan has replicas, and torchrec's DMPCollection runs only on GPUs. "
            "To try it on CPUs, use Plan.rehearse()."
        )
    if device.type == "cuda" and device.index != (assumed := rank % comm.get_local_size()):
        raise InputError(
            f"DMPCollection places rank {rank}'s shards on cuda:{assumed}, and the rank uses "
            f"{device}. Let each rank see all its host's GPUs, and set LOCAL_WORLD_SIZE."
        )
    check_node_groups(result)


def check_node_groups(result: Result) -> None:
    """Raise if the process groups that torchrec holds within and across hosts are not the plan's.

    torchrec forms them once in a process, and drops the row shards that lie beyond them.
    """
    if comm._INTRA_PG_2D is None or not host_wide_tables(result):
        return
    cluster, rank = result.problem.cluster, dist.get_rank()
    members = next(list(group) for group in cluster.ranks_by_group() if rank in group)
    local = cluster.local_world_size
    host, place = divmod(members.index(rank), local)
    planned = [members[host * local : (host + 1) * local], members[place::local]]
    formed = [dist.get_process_group_ranks(one) for one in (comm._INTRA_PG_2D, comm._CROSS_PG_2D)]
    if formed != planned:
        raise InputError(
            f"The plan joins ranks {planned[0]} within a host and {planned[1]} across hosts, and "
            f"torchrec holds groups of {formed[0]} and {formed[1]}. Shard in new processes, with "
            "no pod size in their environment."
        )


def replicated(model: nn.Module, cluster: Cluster, group: Any, **arguments: Any) -> Any:
    """Shard the model with DMPCollection, which rewrites its `plan` in place: use a plan once."""
    return COLLECTION.get()(model, global_pg=group, **collection_arguments(cluster), **arguments)


@torch.no_grad()
def equalise(sharded: Any, collections: Sequence[FoundCollection]) -> None:
    """Copy the first replica's weights to the others, for tables built on the meta device.

    Different GPU models draw different numbers from one seed.
    """
    replicas = sharded.device_mesh.get_group("replicate")
    for found in collections:
        state = sharded_collection(found, sharded.module).state_dict()
        prefix = "embeddings" if found.sequence else "embedding_bags"
        for name, table in found.tables.items():
            if table.weight.is_meta:
                for shard, _, _ in local_shards(state[f"{prefix}.{name}.weight"]):
                    if shard.numel():
                        dist.broadcast(shard, dist.get_global_rank(replicas, 0), replicas)
