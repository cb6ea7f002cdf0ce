"""What a previous plan means for each candidate: the bytes it moves, and the state it loses."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from constraints.errors import some_of
from constraints.vocabulary import OFFLOADED_KERNELS, ROW_SPLIT_TYPES, ShardingType
from planner.candidates.candidate import Candidate, Menu
from planner.candidates.legal import USUAL_NARROWEST
from planner.cost.moved_bytes import matching_tables
from planner.problem.arrays import Ints
from planner.problem.problem import Problem
from planner.problem.result import Placement, Result, column_blocks, shard_array
from planner.problem.traits import Traits, traits_of

_NONE_IN_COMMON = (
    "No table has the module and name of one in the previous plan, so nothing was kept from it."
)
_RESHAPED = (
    "These tables changed shape, so neither their weights nor their optimizer state will load "
    "from an old checkpoint as they are"
)
_OTHER_OPTIMIZER = "These tables have another optimizer, so their old state will not load"
_OTHER_FORM = (
    "The optimizer state of these tables will not load from an old checkpoint, as they changed to "
    "or from data_parallel, or their row-wise state now has another number of column blocks"
)
_REORDERED = (
    "The columns of KeyedTensor.values() follow the plan, so a dense layer that takes them in that "
    "order is wrong after loading a checkpoint. Read pooled embeddings by name. These tables may "
    "change their position"
)


class Past(NamedTuple):
    traits: Traits
    placement: Placement
    shards: Ints
    column_blocks: int
    span: int

    @property
    def starts(self) -> tuple[int, ...]:
        return self.placement.ranks[:: self.span]


class PreviousPlan:
    def __init__(self, problem: Problem, traits: Sequence[Traits], previous: Result) -> None:
        self._problem, self._traits = problem, traits
        cluster, old_traits = previous.problem.cluster, traits_of(previous.problem)
        self.pasts: dict[int, Past] = {}
        for table, old in matching_tables(previous.problem, problem).items():
            was, placement = old_traits[old], previous.placements[old]
            span = cluster.span(placement.sharding_type)
            shards = shard_array(placement, was.rows, was.dim, cluster)
            self.pasts[table] = Past(
                was, placement, shards, column_blocks(placement, cluster), span
            )

    @property
    def has_narrow_shards(self) -> bool:
        """Whether it has widths that are offered only as a last resort."""
        split = [past for past in self.pasts.values() if past.column_blocks > 1]
        return any(past.traits.dim // past.column_blocks < USUAL_NARROWEST for past in split)

    def is_as_before(self, table: int, candidate: Candidate) -> bool:
        return self.has_old_shape(table, candidate) and not self.cache_change(table, candidate)

    def has_old_shape(self, table: int, candidate: Candidate) -> bool:
        """Whether it is as before, but perhaps for the size of its cache."""
        past = self.pasts.get(table)
        return (
            past is not None
            and not past.placement.blocks
            and (
                (past.placement.sharding_type, past.placement.compute_kernel, past.column_blocks)
                == (candidate.sharding_type, candidate.kernel, candidate.pieces)
            )
        )

    def cache_change(self, table: int, candidate: Candidate) -> float:
        """The new load factor less the old, where the solver chooses it."""
        past = self.pasts[table]
        old = past.placement.load_factor or past.traits.load_factor
        return (candidate.load_factor or old) - old

    def needed_bytes(self, table: int, candidate: Candidate) -> int:
        """Of the old weights, in all its shards. Rows that the table has gained move nowhere."""
        if (past := self.pasts.get(table)) is None:
            return 0
        now = self._traits[table]
        copies = candidate.span if candidate.sharding_type == "data_parallel" else 1
        elements = min(now.rows, past.traits.rows) * min(now.dim, past.traits.dim)
        return elements * now.element_bytes * copies

    def kept_bytes(self, table: int, candidate: Candidate) -> Ints:
        """By site and block of columns: the weights that the block would find there."""
        world, span = self._problem.cluster.world_size, candidate.span
        kept = np.zeros((world // span, candidate.pieces), dtype=np.int64)
        past, now = self.pasts.get(table), self._traits[table]
        if past is None or candidate.offloaded != (
            past.placement.compute_kernel in OFFLOADED_KERNELS
        ):
            return kept
        ranks, tops, heights, lefts, widths = past.shards[past.shards[:, 0] < world].T
        by_rows = candidate.sharding_type in ROW_SPLIT_TYPES
        block = -(-now.rows // span) if by_rows else now.rows
        new_tops = ranks % span * block * by_rows
        rows = _shared(tops, tops + heights, new_tops, np.minimum(now.rows, new_tops + block))
        new_lefts = np.arange(candidate.pieces) * candidate.width
        columns = _shared(
            lefts[:, None], (lefts + widths)[:, None], new_lefts, new_lefts + candidate.width
        )
        np.add.at(kept, ranks // span, rows[:, None] * columns * now.element_bytes)
        return kept

    def loses_state(self, table: int, kind: ShardingType, column_blocks: int) -> bool:
        """Whether the placement keeps a checkpoint's optimizer state from loading."""
        past = self.pasts.get(table)
        if past is None or past.traits.optimizer != self._traits[table].optimizer:
            return False
        return _state_form(past.traits, kind, column_blocks) != _state_form(
            past.traits, past.placement.sharding_type, past.column_blocks
        )

    def keepable(self, menus: Sequence[Menu]) -> set[int]:
        """The tables whose state loads as it is into one of their candidates."""
        return {
            table
            for menu in menus
            for table in menu.tables
            if table in self.pasts
            and not self._is_reshaped(table)
            and not all(self.loses_state(table, c.sharding_type, c.pieces) for c in menu.candidates)
        }

    def warnings(self, placements: Sequence[Placement]) -> Iterator[str]:
        if not self.pasts:
            yield _NONE_IN_COMMON
        found: dict[str, list[str]] = defaultdict(list)
        pooled = Counter(table.collection for table in self._traits if not table.sequence)
        for table, past in self.pasts.items():
            now, was, kind = self._traits[table], past.traits, placements[table].sharding_type
            blocks = len(placements[table].ranks) // self._problem.cluster.span(kind)
            label = self._problem.entries[table].label
            if self._is_reshaped(table):
                found[_RESHAPED].append(label)
            elif now.optimizer != was.optimizer:
                found[_OTHER_OPTIMIZER].append(label)
            elif self.loses_state(table, kind, blocks):
                found[_OTHER_FORM].append(label)
            if not now.sequence and pooled[now.collection] > 1 and _moves(past, placements[table]):
                found[_REORDERED].append(label)
        yield from (f"{warning}: {some_of(tables)}." for warning, tables in found.items())

    def _is_reshaped(self, table: int) -> bool:
        now, was = self._traits[table], self.pasts[table].traits
        return (now.rows, now.dim) != (was.rows, was.dim)


def _moves(past: Past, new: Placement) -> bool:
    """torchrec joins outputs by sharding type, then by rank, then by kernel."""
    old = past.placement
    return (old.sharding_type, old.ranks[0], old.compute_kernel) != (
        new.sharding_type,
        new.ranks[0],
        new.compute_kernel,
    )


def _state_form(table: Traits, kind: ShardingType, column_blocks: int) -> Hashable:
    """A replica's state is the dense optimizer's, and each column block has its own row state."""
    if not table.element_states and not table.row_states:
        return None
    return kind == "data_parallel", column_blocks if table.row_states else None


def _shared(start: Ints, end: Ints, other_start: Ints, other_end: Ints) -> Ints:
    return np.asarray(np.maximum(0, np.minimum(end, other_end) - np.maximum(start, other_start)))
