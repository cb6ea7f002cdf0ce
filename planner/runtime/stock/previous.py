"""Reads where a torchrec `ShardingPlan` puts its tables. It may be for another job."""

from typing import Any, get_args

from constraints.vocabulary import KERNEL, SHARDING_TYPES, Kernel, described_kernel
from planner.problem.previous import Key, PreviousSharding, PreviousTable
from planner.problem.result import Placement
from planner.runtime.stock.importing import shardings_of

# torchrec reads none of a row_wise table's ranks, and only the first of a table_row_wise one's.
_RANKS_READ = {"row_wise": 0, "table_row_wise": 1}


def previous_sharding_of(plan: Any) -> PreviousSharding:
    return PreviousSharding({key: _table(key, one) for key, one in shardings_of(plan).items()})


def _table(key: Key, sharding: Any) -> PreviousTable | str:
    """Read where one table is placed, or return a sentence that says why that cannot be read."""
    kind, kernel, ranks = sharding.sharding_type, sharding.compute_kernel, sharding.ranks or ()
    for name, known in ((kind, SHARDING_TYPES), (kernel, get_args(Kernel))):
        if name not in known:
            return f"shardplan does not know {described_kernel(name)}."
    cache = sharding.cache_params if KERNEL[kernel].cached else None
    placement = Placement(
        module=key[0], table=key[1], sharding_type=kind, compute_kernel=kernel, ranks=tuple(ranks)
    ).model_copy(update={"load_factor": cache and cache.load_factor})
    if kind == "data_parallel":
        return PreviousTable(placement, None)
    shards = getattr(sharding.sharding_spec, "shards", ())
    if not shards or any(len(s.shard_sizes) != 2 or s.placement.rank() is None for s in shards):
        return "its sharding_spec must list shards of rows and columns, with ranks."
    placed, read = tuple(shard.placement.rank() for shard in shards), _RANKS_READ.get(kind)
    if tuple(ranks)[:read] != placed[:read]:
        return "its ranks are not those of its sharding_spec."
    blocks = tuple(
        (s.shard_offsets[0], s.shard_sizes[0], s.shard_offsets[1], s.shard_sizes[1]) for s in shards
    )
    rows, dim = (max(s.shard_offsets[i] + s.shard_sizes[i] for s in shards) for i in (0, 1))
    return PreviousTable(
        placement.model_copy(update={"ranks": placed, "blocks": blocks}), (rows, dim)
    )
