"""The time and memory of a whole plan."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from constraints.vocabulary import KERNEL
from planner.cost.batch import ShardBatch, ShardKind, block_heats
from planner.cost.calibrated import base_ms, contention, fixed_ms
from planner.cost.memory import Memory, kernel_group, shard_memory
from planner.cost.phases import Phase, phases_of
from planner.cost.time import Times, shard_times
from planner.problem.arrays import Floats, Ints
from planner.problem.problem import Cluster
from planner.problem.result import Placement, Shard, shard_array
from planner.problem.traits import Traits

_Costs = TypeVar("_Costs", Times, Memory)


@dataclass(frozen=True)
class Usage:
    """Every shard of a plan, with its table's index, its rank and its costs."""

    # A row of `Shard` fields for each shard.
    shards: Ints
    ranks: Ints
    memory: Memory
    world_size: int
    # What every rank pays on top of its shards' time: the base cost of a step, the cost of each
    # sharding type in use, and contention with other ranks.
    fixed_ms: float
    # The distinct shards, their times, and which of them each shard is.
    kinds: ShardBatch
    kind_times: Times
    kind_of: Ints

    @cached_property
    def tables(self) -> Ints:
        """Each shard's table."""
        return np.array([kind.table for kind in self.kinds.kinds])[self.kind_of]

    @cached_property
    def times(self) -> Times:
        """Each shard's times. For millions of shards they are large, so planning does without."""
        return _for_each_shard(self.kind_times, self.kind_of)

    def by_rank(self, values: Floats | Ints) -> Floats:
        """Sums a value of each shard by rank.

        Sums of bytes are exact: they stay below 2**53 in any plan that fits.
        """
        return np.bincount(self.ranks, values, self.world_size).astype(np.float64)

    def by_table(self, values: Floats | Ints) -> Floats:
        return np.bincount(self.tables, values).astype(np.float64)

    @cached_property
    def _phases(self) -> tuple[list[Phase], Ints]:
        """The phases, and the number of the phase for each activity and kind of shard."""
        traits, numbers = self.kinds.traits, dict[Phase, int]()
        phases = [phases_of(traits[kind.table], kind.sharding_type) for kind in self.kinds.kinds]
        of_kind = np.array([[numbers.setdefault(p, len(numbers)) for p in own] for own in phases])
        return list(numbers), of_kind.T

    def _cells(self) -> Iterator[Ints]:
        """For one activity at a time: each shard's flat index in a phases x ranks array."""
        return (own[self.kind_of] * self.world_size + self.ranks for own in self._phases[1])

    def by_phase(self, values: Iterable[Floats]) -> dict[Phase, Floats]:
        """Sums `values` by phase and rank. It has a row per activity and a column per shard."""
        phases = self._phases[0]
        sums = np.zeros(len(phases) * self.world_size)
        for cells, own in zip(self._cells(), values, strict=True):
            sums += np.bincount(cells, own, len(sums))
        return dict(zip(phases, sums.reshape(len(phases), -1), strict=True))

    @cached_property
    def phase_ms(self) -> dict[Phase, Floats]:
        """Each rank's time in each phase. Phases that take no time are left out."""
        if self.kinds.traits[0].objective == "slowest_rank":
            # This order of summing reproduces the step of saved plans to the last digit.
            return {Phase("all"): self.by_rank(self.kind_times.total[self.kind_of])}
        by_phase = self.by_phase(ms[self.kind_of] for ms in self.kind_times.by_activity)
        return {phase: ms for phase, ms in by_phase.items() if ms.any()}

    @cached_property
    def critical_ms(self) -> Floats:
        """What each shard adds to the step: its time in the phases where its rank is slowest."""
        phases = self._phases[0]
        is_slowest = np.zeros((len(phases), self.world_size), dtype=bool)
        for number, phase in enumerate(phases):
            if phase in self.phase_ms:
                is_slowest[number, self.phase_ms[phase].argmax()] = True
        counts = [is_slowest.ravel()[cells] for cells in self._cells()]
        return np.asarray((self.times.by_activity * counts).sum(axis=0))

    @property
    def step_ms(self) -> float:
        """The step's time: the sum of each phase's slowest rank, plus the fixed costs."""
        return sum(float(ms.max()) for ms in self.phase_ms.values()) + self.fixed_ms

    @property
    def working_ms(self) -> Floats:
        """Each rank's own time in a step: that of its shards, and the fixed costs."""
        return self.by_rank(self.times.total) + self.fixed_ms

    @property
    def waiting_ms(self) -> Floats:
        """How long each rank waits for slower ones in a step."""
        waits = (ms.max() - ms for ms in self.phase_ms.values())
        return sum(waits, np.zeros(self.world_size))

    @property
    def sync_ms(self) -> float:
        """The longest time per step that any rank spends syncing with its replicas."""
        return float(self.by_rank(self.times.sync).max())

    @property
    def synced_step_ms(self) -> float:
        """The step if all ranks wait for the longest sync, as they do on the critical path."""
        if self.kinds.traits[0].objective == "critical_path":
            return self.step_ms
        unsynced = self.by_rank(self.times.total - self.times.sync)
        return float(unsynced.max()) + self.fixed_ms + self.sync_ms


def usage_of(placements: Sequence[Placement], traits: Sequence[Traits], cluster: Cluster) -> Usage:
    # A plan can have millions of shards, but each table has only a few kinds of them to price.
    host_like = np.array([cluster.host_speeds.index(speeds) for speeds in cluster.host_speeds])
    host_of_rank = np.repeat(host_like, cluster.world_size // len(host_like))
    kinds: list[ShardKind] = []
    hosts: list[int] = []
    edges = np.cumsum([0, *(len(placement.ranks) for placement in placements)])
    shards = np.empty((edges[-1], len(Shard._fields)), dtype=np.int64)
    kind_of = np.empty(edges[-1], dtype=np.int64)
    caches: dict[Hashable, list[int]] = defaultdict(list)
    for index, (placement, table) in enumerate(zip(placements, traits, strict=True)):
        kind, kernel = placement.sharding_type, placement.compute_kernel
        own = slice(*edges[index : index + 2])
        shards[own] = shard_array(placement, table.rows, table.dim, cluster)
        ranks, _, heights, _, widths = shards[own].T
        heats, own_hosts = block_heats(table, kind, cluster.span(kind)), host_of_rank[ranks]
        keys = np.arange(len(ranks)) if placement.blocks else heights * cluster.hosts + own_hosts
        if heats is not None:
            heats = np.resize(heats, len(ranks))
            keys = _numbered(keys) * len(ranks) + _numbered(heats)
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        kind_of[own] = inverse + len(kinds)
        for first in firsts.tolist():
            size = (int(heights[first]), int(widths[first]))
            heat = 1.0 if heats is None else float(heats[first])
            kinds.append(ShardKind(index, kind, kernel, *size, heat, placement.load_factor))
            hosts.append(int(own_hosts[first]))
        if KERNEL[kernel].cached:
            caches[kernel_group(table, kind, kernel, int(widths.max()))].append(index)

    batch = ShardBatch(kinds, traits, cluster)
    memory = _for_each_shard(shard_memory(batch), kind_of)
    for members in caches.values():
        cached = np.concatenate([np.arange(*edges[index : index + 2]) for index in members])
        ranks, _, _, _, widths = shards[cached].T
        widest = np.zeros(cluster.world_size, dtype=np.int64)
        np.maximum.at(widest, ranks, widths)
        padding = (widest[ranks] - widths) * memory.cache_column[cached]
        memory.cache[cached] += padding
        memory.device[cached] += padding
    times = shard_times(batch, np.array(hosts))
    in_use = {(t.collection, p.sharding_type): t for p, t in zip(placements, traits, strict=True)}
    fixed = sum(fixed_ms(cluster, kind, table.sequence) for (_, kind), table in in_use.items())
    world = cluster.world_size
    shards_ms = float(times.total[kind_of].sum())
    fixed += base_ms(cluster, traits) + contention(cluster) * shards_ms / world
    return Usage(shards, shards[:, 0], memory, world, fixed, batch, times, kind_of)


def _numbered(values: Floats | Ints) -> Ints:
    """Numbers the distinct values from 0, so that keys combined from them cannot overflow."""
    return np.asarray(np.unique(values, return_inverse=True)[1], np.int64)


def _for_each_shard(costs: _Costs, kind_of: Ints) -> _Costs:
    # Fresh zeros take no memory until they are written, and about half of the costs are zero.
    return type(costs)(
        **{
            name: values[kind_of] if values.any() else np.zeros(len(kind_of), values.dtype)
            for name, values in vars(costs).items()
        }
    )
