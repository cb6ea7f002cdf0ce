"""Shards laid out as arrays, for the vectorised formulas."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from constraints.vocabulary import (
    COLUMN_SPLIT_TYPES,
    HOST_WIDE_TYPES,
    KERNEL,
    ROW_SPLIT_TYPES,
    Kernel,
    KernelFacts,
    ShardingType,
)
from planner.problem.arrays import Bools, Floats
from planner.problem.problem import Cluster
from planner.problem.traits import Traits

ID_BYTES = 8
ID_WEIGHT_BYTES = 4


class ShardKind(NamedTuple):
    """A shard as the cost formulas see it, without its rank. `table` indexes the traits."""

    table: int
    sharding_type: ShardingType
    kernel: Kernel
    rows: int
    width: int
    # Its ids, as a multiple of an even share of its table's.
    heat: float = 1.0
    # The share of its rows that its cache holds. None for the table's own load factor.
    load_factor: float | None = None


class ShardBatch:
    """The inputs of the cost formulas for many shards, as arrays with one item per shard."""

    def __init__(
        self, shards: Sequence[ShardKind], traits: Sequence[Traits], cluster: Cluster
    ) -> None:
        self.cluster = cluster
        self.kinds, self.traits = shards, traits
        self._table = np.array([shard.table for shard in shards], dtype=np.int64)
        self.rows = np.array([shard.rows for shard in shards], dtype=np.float64)
        self.width = np.array([shard.width for shard in shards], dtype=np.float64)

        kinds = np.array([shard.sharding_type for shard in shards], dtype=str)
        self.replicated: Bools = kinds == "data_parallel"
        self.row_wise: Bools = kinds == "row_wise"
        self.host_wide = np.isin(kinds, HOST_WIDE_TYPES)
        self.by_columns = np.isin(kinds, COLUMN_SPLIT_TYPES)
        self.single_rank = ~(self.replicated | self.row_wise | self.host_wide)

        self.kernels = np.array([shard.kernel for shard in shards], dtype=str)
        self.dense = self._with_kernel(lambda kernel: not kernel.fused)
        self.offloaded = self._with_kernel(lambda kernel: kernel.offloaded)
        self.cached = self._with_kernel(lambda kernel: kernel.cached)

        world, local = cluster.world_size, cluster.local_world_size
        # A shard serves the batches of `served` ranks, and holds one of `row_parts` row blocks.
        self.inference = any(table.inference for table in traits[:1])
        self.served = np.where(self.replicated | self.inference, 1, world)
        self.row_parts = np.select([self.row_wise, self.host_wide], [world, local], 1)
        self.element_bytes = self.number(lambda table: table.element_bytes)
        self.weighted = self.flag(lambda table: table.weighted)
        self.sequence = self.flag(lambda table: table.sequence)
        self.ids = self.number(lambda table: table.ids) / self.row_parts * self.served
        self.load_factor = self.number(lambda table: table.load_factor)
        self.sized: Bools = np.zeros(len(shards), dtype=bool)
        # NaN for a shard without a cache, or without statistics to tell.
        self.miss_rate = np.full(len(shards), np.nan)
        if any(table.skew for table in traits) or any(shard.load_factor for shard in shards):
            self._add_statistics(shards)
        self.batch_outputs = self.number(lambda table: table.outputs)
        # Every row block returns a partial sum for every bag, but only its own sequence rows.
        vectors = np.where(self.sequence, self.ids, self.batch_outputs * self.served)
        self.output_elements = vectors * self.width

    def number(self, read: Callable[[Traits], Any]) -> Floats:
        """For each shard, the number that `read` takes from its table's traits."""
        return np.array([read(table) for table in self.traits], dtype=np.float64)[self._table]

    def flag(self, read: Callable[[Traits], bool]) -> Bools:
        return self.number(read) > 0

    def _with_kernel(self, holds: Callable[[KernelFacts], bool]) -> Bools:
        return np.isin(self.kernels, [name for name, facts in KERNEL.items() if holds(facts)])

    def _add_statistics(self, shards: Sequence[ShardKind]) -> None:
        heat = np.array([shard.heat for shard in shards])
        chosen = np.array([shard.load_factor or 0.0 for shard in shards])
        self.ids, self.sized = self.ids * heat, chosen > 0
        self.load_factor = np.where(self.sized, chosen, self.load_factor)
        members = defaultdict(list)
        for index in np.flatnonzero(self.cached).tolist():
            members[shards[index].table].append(index)
        for table, own in members.items():
            if (skew := self.traits[table].skew) and skew.miss_rates:
                self.miss_rate[own] = skew.miss_rate(self.load_factor[own], heat[own])


def block_heats(table: Traits, sharding_type: ShardingType, span: int) -> Floats | None:
    """`ShardKind.heat` for each rank of one block of columns. None where all are equally busy."""
    if table.skew and table.skew.ids_below and sharding_type in ROW_SPLIT_TYPES and span > 1:
        return table.skew.heats(table.rows, span)
    return None


@dataclass(frozen=True)
class HostSpeeds:
    """Bandwidths in bytes a second, as arrays with one item for each shard or one for all."""

    memory: Floats
    host_link: Floats
    intra_host: Floats
    inter_host: Floats
