"""A working placement of pieces on ranks, with exact loads. It may overflow, or lack tables."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from planner.candidates.candidate import CACHE_COLUMN, HOST, TIME, Candidate
from planner.problem.arrays import Bools, Floats, Ints
from planner.solver.solution import Solution, Starts
from planner.solver.space import Space

# The load of one piece in a row that only counts pieces.
_ONE_PIECE = 1 / 8


class Layout:
    """Each table's candidate and ranks, and the `load` that they make, by row and rank.

    The rows of `load` start with the phases that any candidate takes part in, in units of
    `unit_ms`. Then come device memory, and host memory where it could run out, in units of about
    their size. The last rows count pieces: one at most for an `apart` label, and one at least for a
    16-bit exchange.
    """

    def __init__(self, space: Space, unit_ms: float) -> None:
        self.space, self.unit_ms, ranks = space, unit_ms or 1.0, space.ranks
        taking_part = space.dimensions[:, TIME][space.most[..., TIME].any(axis=1)]
        self.dimensions: list[int] = np.unique(taking_part).tolist() or [0]
        self.phases = len(self.dimensions)
        # The row of the memory that ranks compute in, and that of host memory.
        self.memory = self.host = self.phases
        capacities = [] if ranks.on_cpu else [ranks.device_bytes]
        self.dimensions += [] if ranks.on_cpu else [space.device]
        most_host = -space.least_by_menu(-space.most[:, 0, HOST] * space.pieces * space.span)
        if ranks.on_cpu or most_host @ space.counts > ranks.host_bytes.min():
            self.host = len(self.dimensions)
            capacities.append(ranks.host_bytes.repeat(ranks.local))
            self.dimensions.append(space.device + 1)
        self.has_host = self.dimensions[-1] > space.device
        # Powers of two keep bytes exact.
        units = [2.0 ** np.round(np.log2(max(one.max(), 1))) for one in capacities]
        self.units = np.array([self.unit_ms] * self.phases + units)
        self._tabulate(np.array(capacities) / np.array(units)[:, None])

        tables = len(space.menu_of)
        self.picks, self.starts = np.full(tables, -1), list[Starts]([()] * tables)
        self._tables_of_kind = np.zeros(len(space.features.of_kind), dtype=np.int64)
        # By rank and table: its shards there.
        self.shards = np.zeros((ranks.world, tables), dtype=np.int16)
        self.load = np.zeros((len(self._sizes), ranks.world))

    def _tabulate(self, capacities: Floats) -> None:
        """Lays out every distinct shard's load, so that `sizes` is one lookup."""
        space, world = self.space, self.space.ranks.world
        candidates, rows = space.candidates, len(self.dimensions)
        costs = np.concatenate([one.costs for one in candidates])
        blocks, self._speeds = [len(one.costs) for one in candidates], costs.shape[1]
        self._first = np.cumsum([0, *blocks])
        patterns = {id(one.blocks): one.blocks for one in candidates}
        numbers = {key: number for number, key in enumerate(patterns)}
        self._pattern = np.array([*(numbers[id(one.blocks)] for one in candidates), len(numbers)])
        self._blocks = np.array([np.resize(one, world) for one in (*patterns.values(), [0])])

        counted: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
        for index, one in enumerate(candidates):
            for label, _ in one.rank_rules.apart if one.rank_rules else ():
                counted[label, 1].append(index)
            if one.exchange is not None:
                counted[one.exchange, -1].append(index)
        # A last candidate without any load, number -1, stands for an empty place.
        sizes = np.zeros((rows + len(counted), len(costs) + 1, self._speeds))
        dimensions = space.dimensions.repeat(blocks, axis=0)
        for row, (dimension, unit) in enumerate(zip(self.dimensions, self.units, strict=True)):
            own = np.einsum("bsx,bx->bs", costs[..., :CACHE_COLUMN], dimensions == dimension)
            sizes[row, :-1] = own / unit
        signs = np.array([sign for _, sign in counted]).reshape(-1, 1) * _ONE_PIECE
        for row, members in enumerate(counted.values()):
            sizes[rows + row, :-1][np.isin(range(len(blocks)), members).repeat(blocks)] = signs[row]
        self._sizes: Floats = sizes.reshape(len(sizes), -1)
        # For all rows but the phases.
        self.capacity = np.vstack([capacities, signs.repeat(world, axis=1)])
        self._exchanges = np.flatnonzero(signs < 0) + rows
        self._caches = _Caches(candidates.tolist(), world, self.units[self.memory])
        self.has_caches = self._caches.in_use
        self._has_empty_shards = any(one.leaves_empty for one in candidates)

    def sizes(self, candidates: Ints, ranks: Ints, span: int) -> Floats:
        """The load of each candidate's shard on each rank, with `load`'s rows as first axis.

        `candidates` and `ranks` broadcast together. No candidate may span more than `span` ranks.
        """
        if span == self._speeds == 1:
            return self._sizes.take(self._first[candidates], axis=1)
        block = self._first[candidates] + self._blocks[self._pattern[candidates], ranks]
        columns: Ints = block * self._speeds + self.space.ranks.speed[ranks]
        return self._sizes.take(columns, axis=1)

    def padded_sizes(self, candidates: Ints, ranks: Ints, span: int) -> Floats:
        """As `sizes`, with about the cache padding that the shard would get or cause there."""
        sizes = self.sizes(candidates, ranks, span)
        if self._caches.in_use:
            padding = self._caches.padding_for(candidates, ranks)
            sizes = np.broadcast_to(sizes, (len(sizes), *padding.shape)).copy()
            sizes[self.memory] += padding
        return sizes

    def add(self, table: int, candidate: int, starts: Sequence[int]) -> None:
        self.picks[table], self.starts[table] = candidate, tuple(starts)
        self._count(table, starts, 1)
        self._tables_of_kind[self.space.kind[candidate]] += 1

    def remove(self, table: int) -> tuple[int, Starts]:
        """Takes a table out, and returns the arguments with which `add` puts it back."""
        candidate, starts = int(self.picks[table]), self.starts[table]
        self._count(table, starts, -1)
        self._tables_of_kind[self.space.kind[candidate]] -= 1
        self.picks[table], self.starts[table] = -1, ()
        return candidate, starts

    def move(self, table: int, source: int, target: int) -> None:
        """Moves one piece of a table."""
        starts = list(self.starts[table])
        starts[starts.index(source)] = target
        self.starts[table] = tuple(starts)
        self._count(table, [source], -1)
        self._count(table, [target], 1)

    def _count(self, table: int, starts: Sequence[int], sign: int) -> None:
        candidate = self.picks[table]
        span, first = self.space.span[candidate], self._first[candidate]
        for start in starts:
            ranks = start if span == 1 else slice(start, start + span)
            block = first + self._blocks[self._pattern[candidate], ranks]
            self.shards[ranks, table] += sign
            self.load[:, ranks] += (
                sign * self._sizes[:, block * self._speeds + self.space.ranks.speed[ranks]]
            )
            if self._caches.in_use:
                self._caches.count(candidate, slice(start, start + span), sign)

    def used(self) -> Floats:
        """`load`, with the caches' padding, and with its whole host's memory on each rank."""
        used, local = self.load.copy(), self.space.ranks.local
        if self._caches.in_use:
            used[self.memory] += self._caches.padding()
        if self.has_host:
            used[self.host] = used[self.host].reshape(-1, local).sum(axis=1).repeat(local)
        for row in self._exchanges:
            if not used[row].any():
                # Nobody uses the type, so it need not reach any rank.
                used[row] = -_ONE_PIECE
        return used

    @property
    def features(self) -> Bools:
        """Which features are in use."""
        return np.asarray((self._tables_of_kind > 0) @ self.space.features.of_kind)

    def step_ms(self, used: Floats) -> float:
        """Each phase's slowest rank plus the fixed costs, given the result of `used()`."""
        return float(used[: self.phases].max(axis=1).sum() * self.unit_ms + self.fixed_ms())

    def fixed_ms(self) -> float:
        """What the step takes beside its phases."""
        space = self.space
        fixed_ms = float(space.base_ms + space.features.ms @ self.features)
        if space.contention:
            mean_ms = self.load[: self.phases].sum() / space.ranks.world * self.unit_ms
            fixed_ms += space.contention * mean_ms
        return fixed_ms

    def margins(self) -> float:
        """The product of 1 + margin over the features in use, which penalises the step."""
        return float(np.prod(1 + self.space.features.margin[self.features]))

    def fits(self, used: Floats) -> bool:
        return bool((used[self.phases :] <= self.capacity).all())

    def is_safe(self) -> bool:
        """Whether the tables agree on their settings, and every empty shard is covered."""
        if any(self.features[exclusive].sum() > 1 for exclusive in self.space.features.exclusive):
            return False
        chosen = self.space.candidates[self.picks] if self._has_empty_shards else ()
        beside: dict[Hashable, list[Candidate]] = defaultdict(list)
        for candidate, starts in zip(chosen, self.starts, strict=False):
            for start in starts:
                beside[candidate.group, start].append(candidate)
        return all(
            any(one.covers_empty_shard(empty) for one in pieces)
            and not any(one.corrupts_empty_shard(empty) for one in pieces)
            for pieces in beside.values()
            for empty in set(pieces)
            if empty.leaves_empty
        )

    def solution(self, used: Floats) -> Solution:
        space, step_ms = self.space, self.step_ms(used)
        spare = float((self.capacity[0] - used[self.memory]).min() * self.units[self.memory])
        chosen = space.candidates[self.picks].tolist()
        return Solution(chosen, self.starts.copy(), step_ms, step_ms * self.margins(), spare)


def layout_of(space: Space, picks: Ints, starts: Sequence[Starts], unit_ms: float) -> Layout:
    layout = Layout(space, unit_ms)
    for table, (candidate, own) in enumerate(zip(picks.tolist(), starts, strict=True)):
        layout.add(table, candidate, own)
    return layout


class _Caches:
    """Tracks cache padding: a rank pads the cached shards of one kernel to the widest."""

    def __init__(self, candidates: Sequence[Candidate], world: int, unit: float) -> None:
        cached = [(index, one) for index, one in enumerate(candidates) if one.cached]
        self.in_use, self._candidates, self._unit = bool(cached), candidates, unit
        self._widths = np.unique([one.width for _, one in cached])
        groups: dict[Hashable, int] = {}
        # By candidate, with a last item for an empty place.
        self._group, self._width = np.zeros((2, len(candidates) + 1), dtype=np.int64)
        self._column = np.zeros(len(candidates) + 1)
        for index, one in cached:
            self._group[index] = groups.setdefault(one.group, len(groups))
            self._width[index], self._column[index] = (
                one.width,
                one.costs[0, 0, CACHE_COLUMN] / unit,
            )
        # By kernel, width and rank: the bytes of one column of its caches.
        self._columns = np.zeros((len(groups), len(self._widths), world))
        self._widest = self._all_columns = np.zeros((len(groups), world))

    def count(self, candidate: int, ranks: slice, sign: int) -> None:
        if self._width[candidate]:
            width = self._widths.searchsorted(self._width[candidate])
            column = self._candidates[candidate].bytes_by_rank(CACHE_COLUMN) / self._unit
            self._columns[self._group[candidate], width, ranks] += sign * column

    def padding(self) -> Floats:
        """The padding on each rank. It also refreshes the totals that `padding_for` reads."""
        widths = self._widths[:, None]
        self._widest = (widths * (self._columns > 0)).max(axis=1)
        self._all_columns = self._columns.sum(axis=1)
        return np.asarray(((self._widest[:, None] - widths) * self._columns).sum(axis=(0, 1)))

    def padding_for(self, candidates: Ints, ranks: Ints) -> Floats:
        """The padding that a new shard adds: to the others if it is wider, else to itself."""
        group, column = self._group[candidates], self._column[candidates]
        wider = (self._width[candidates] - self._widest[group, ranks]) * (column > 0)
        return np.maximum(wider * self._all_columns[group, ranks], -wider * column)
