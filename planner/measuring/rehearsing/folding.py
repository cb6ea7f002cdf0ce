"""Moves a plan onto fewer ranks, for a rehearsal on a machine that cannot start them all."""

import math
from typing import NamedTuple

from constraints.vocabulary import ROW_SPLIT_TYPES
from planner.problem.problem import Cluster
from planner.problem.result import Placement, column_blocks

# The fewest ranks that make two hosts of several ranks each.
_RANKS_FOR_TWO_HOSTS = 4


class Shape(NamedTuple):
    world_size: int
    local_world_size: int
    # The two sizes above are those of one replica's sharding group.
    replicas: int = 1


def shape_of(cluster: Cluster) -> Shape:
    return Shape(cluster.world_size, cluster.local_world_size, cluster.replicas)


def shape_within(cluster: Cluster, most_ranks: int) -> Shape:
    """Return the cluster's shape, cut down to at most `most_ranks` ranks.

    It keeps several hosts where it can, since some sharding types take other paths between hosts.
    """
    if cluster.job_world_size <= most_ranks:
        return shape_of(cluster)
    if cluster.replication:
        group = cluster.model_copy(update={"replication": None})
        replicas = min(2, most_ranks)
        return shape_within(group, most_ranks // replicas)._replace(replicas=replicas)
    least_hosts = 2 if most_ranks >= _RANKS_FOR_TWO_HOSTS else 1
    hosts = min(cluster.hosts, max(least_hosts, most_ranks // cluster.local_world_size))
    local = min(cluster.local_world_size, most_ranks // hosts)
    return Shape(hosts * local, local)


def reshaped(cluster: Cluster, shape: Shape) -> Cluster:
    """Return the cluster in this shape, with every host like its first.

    A scaled-down copy of the plan fits on any of them.
    """
    by_rank_or_host = (
        "device_memory",
        "host_memory",
        "reserved_device_memory",
        "reserved_host_memory",
        "host_speeds",
    )
    firsts = {name: getattr(cluster, name)[:1] for name in by_rank_or_host}
    replication = cluster.replication if shape.replicas > 1 else None
    fields = {
        "world_size": shape.world_size,
        "local_world_size": shape.local_world_size,
        "pod_size": math.gcd(cluster.pod_size, shape.local_world_size),
        "replication": replication
        and replication.model_copy(update={"count": shape.replicas, "per_host": 1}),
    }
    return cluster.model_copy(update={**firsts, **fields})


def folded(placement: Placement, planned: Cluster, cluster: Cluster) -> Placement:
    """Move a placement from the `planned` cluster onto the smaller `cluster`.

    Every block of columns is kept. Its rank or host number wraps around.
    """
    if shape_of(planned)[:2] == shape_of(cluster)[:2]:
        return placement
    kind, local = placement.sharding_type, cluster.local_world_size

    def start_of_host(rank: int) -> int:
        return rank // planned.local_world_size % cluster.hosts * local

    if kind in ("row_wise", "data_parallel"):
        ranks = list(range(cluster.world_size))
    elif kind in ROW_SPLIT_TYPES:
        count = column_blocks(placement, planned)
        firsts = placement.ranks[:: len(placement.ranks) // count][:count]
        ranks = [start_of_host(first) + offset for first in firsts for offset in range(local)]
    elif kind == "table_column_wise":
        ranks = [start_of_host(rank) + rank % local for rank in placement.ranks]
    else:
        ranks = [rank % cluster.world_size for rank in placement.ranks]
    blocks = () if kind in ROW_SPLIT_TYPES else placement.blocks
    return placement.model_copy(update={"ranks": tuple(ranks), "blocks": blocks})
