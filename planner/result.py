"""A plan's decisions, as frozen data."""

from typing import NamedTuple

from pydantic import StrictInt

from constraints.schema import Frozen
from constraints.vocabulary import ROW_SPLIT_TYPES, Kernel, ShardingType
from planner.options import SolveOptions
from planner.problem import Cluster, Problem


class Placement(Frozen):
    """Where one table goes. `ranks` has one item for each shard, in torchrec's order."""

    module: str = ""
    table: str
    sharding_type: ShardingType
    compute_kernel: Kernel
    ranks: tuple[StrictInt, ...]


class Result(Frozen):
    problem: Problem
    options: SolveOptions
    # One for each entry of the problem, in the same order.
    placements: tuple[Placement, ...]
    lower_bound_ms: float
    warnings: tuple[str, ...] = ()


class Shard(NamedTuple):
    rank: int
    row_offset: int
    rows: int
    column_offset: int
    columns: int


def shards_of(placement: Placement, rows: int, dim: int, cluster: Cluster) -> list[Shard]:
    """Equal column blocks, each cut into blocks of `ceil(rows / ranks)` where rows are split.

    torchrec routes ids by that block size whatever a plan says, so plans cannot state another.
    """
    span = cluster.span(placement.sharding_type)
    width = dim // (len(placement.ranks) // span)
    splits_rows = placement.sharding_type in ROW_SPLIT_TYPES
    block = -(-rows // span) if splits_rows else rows
    shards = []
    for index, rank in enumerate(placement.ranks):
        start = min(rows, index % span * block) if splits_rows else 0
        shards.append(Shard(rank, start, min(block, rows - start), index // span * width, width))
    return shards
