"""The time and memory of a whole plan."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planner.cost.batch import Floats, Ints, ShardBatch, ShardKind
from planner.cost.memory import Memory, kernel_group, shard_memory
from planner.cost.time import Times, shard_times
from planner.problem import Cluster
from planner.result import Placement, Shard, shards_of
from planner.traits import Traits


@dataclass(frozen=True)
class Usage:
    """Every shard of a plan, with its table's index, its rank and its costs."""

    shards: list[Shard]
    tables: Ints
    ranks: Ints
    times: Times
    memory: Memory
    world_size: int

    def by_rank(self, values: Floats | Ints) -> Floats:
        """Sums of bytes are exact: they stay below 2**53 in any plan that fits."""
        return np.bincount(self.ranks, values, self.world_size).astype(np.float64)

    @property
    def step_ms(self) -> float:
        return float(self.by_rank(self.times.total).max())


def usage_of(placements: Sequence[Placement], traits: Sequence[Traits], cluster: Cluster) -> Usage:
    shards: list[Shard] = []
    kinds: list[ShardKind] = []
    caches: dict[Hashable, list[int]] = {}
    for index, (placement, table) in enumerate(zip(placements, traits, strict=True)):
        kind, kernel = placement.sharding_type, placement.compute_kernel
        for shard in shards_of(placement, table.rows, table.dim, cluster):
            if kernel == "fused_uvm_caching":
                key = (shard.rank, kernel_group(table, kind, kernel, shard.columns))
                caches.setdefault(key, []).append(len(shards))
            shards.append(shard)
            kinds.append(ShardKind(index, kind, kernel, shard.rows, shard.columns))

    batch = ShardBatch(kinds, traits, cluster)
    memory = shard_memory(batch)
    padding = np.zeros(len(shards), dtype=np.int64)
    for members in caches.values():
        widths = batch.width[members].astype(np.int64)
        padding[members] = (widths.max() - widths) * memory.cache_column[members]
    ranks = np.array([shard.rank for shard in shards], dtype=np.int64)
    return Usage(
        shards=shards,
        tables=np.array([kind.table for kind in kinds], dtype=np.int64),
        ranks=ranks,
        times=shard_times(batch, ranks // cluster.local_world_size),
        memory=replace(memory, cache=memory.cache + padding, device=memory.device + padding),
        world_size=cluster.world_size,
    )
