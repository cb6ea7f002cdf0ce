"""What a previous plan means for each candidate: the bytes it moves, and the state it loses."""

from collections.abc import Sequence

import numpy as np

from constraints.vocabulary import OFFLOADED_KERNELS, ROW_SPLIT_TYPES
from planner.candidates.candidate import Candidate, Menu
from planner.candidates.legal import USUAL_NARROWEST
from planner.candidates.resuming import Resumption
from planner.problem.arrays import Ints


class PreviousPlan(Resumption):
    @property
    def has_narrow_shards(self) -> bool:
        """Whether any table was split into columns narrower than `USUAL_NARROWEST`."""
        split = [past for past in self.old_placements.values() if past.column_blocks > 1]
        return any(past.traits.dim // past.column_blocks < USUAL_NARROWEST for past in split)

    def is_as_before(self, table: int, candidate: Candidate) -> bool:
        return self.has_old_shape(table, candidate) and not self.cache_change(table, candidate)

    def has_old_shape(self, table: int, candidate: Candidate) -> bool:
        """Whether the candidate has the table's old type, kernel and column blocks."""
        past = self.old_placements.get(table)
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
        past = self.old_placements[table]
        old = past.placement.load_factor or past.traits.load_factor
        return (candidate.load_factor or old) - old

    def needed_bytes(self, table: int, candidate: Candidate) -> int:
        """The bytes of old weights that the candidate's shards need. New rows do not count."""
        if (past := self.old_placements.get(table)) is None:
            return 0
        now = self._traits[table]
        copies = candidate.span if candidate.sharding_type == "data_parallel" else 1
        elements = min(now.rows, past.traits.rows) * min(now.dim, past.traits.dim)
        return elements * now.element_bytes * copies

    def kept_bytes(self, table: int, candidate: Candidate) -> Ints:
        """By site and block of columns: the bytes of its weights that are already there."""
        world, span = self._problem.cluster.world_size, candidate.span
        kept = np.zeros((world // span, candidate.pieces), dtype=np.int64)
        past, now = self.old_placements.get(table), self._traits[table]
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

    def keepable(self, menus: Sequence[Menu]) -> set[int]:
        """The tables whose state loads as it is into one of their candidates."""
        return {
            table
            for menu in menus
            for table in menu.tables
            if table in self.old_placements
            and not self.is_reshaped(table)
            and not all(self.loses_state(table, c.sharding_type, c.pieces) for c in menu.candidates)
        }


def _shared(start: Ints, end: Ints, other_start: Ints, other_end: Ints) -> Ints:
    return np.asarray(np.maximum(0, np.minimum(end, other_end) - np.maximum(start, other_start)))
