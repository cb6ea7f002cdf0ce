"""Holds tables to their pins and groups: in a layout, in the CP-SAT model, and in the bound."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from planner.candidates.bonds import Window
from planner.candidates.candidate import Candidate
from planner.cost.batch import Bools, Ints
from planner.solver.space import Choice


class Groups:
    """Where the placed tables of each group lie."""

    def __init__(self, world: int) -> None:
        self._world = world
        # How many tables lie in each of a window's possible positions.
        self._positions: dict[Window, Counter[int]] = defaultdict(Counter)
        # By `apart` label: the tables on each rank, and the tables in all.
        self._tables_on: dict[str, Ints] = defaultdict(lambda: np.zeros(world, dtype=np.int64))
        self._placed: Counter[str] = Counter()

    def count(self, choice: Choice, sign: int) -> None:
        if (bonds := choice.candidate.bonds) is None:
            return
        for window in bonds.windows:
            self._positions[window][choice.starts[0] // window.size] += sign
        for label, _ in bonds.apart:
            self._tables_on[label][choice.ranks()] += sign
            self._placed[label] += sign

    def open_sites(self, candidate: Candidate, taken: Sequence[int] = ()) -> Bools:
        """Where a piece may start, given the placed tables and its own table's `taken` starts."""
        bonds, span = candidate.bonds, candidate.span
        assert bonds is not None
        starts = np.arange(0, self._world, span)
        is_open = bonds.sites(span, self._world).copy()
        for window in bonds.windows:
            for position in (*+self._positions[window], *(t // window.size for t in taken[:1])):
                is_open &= starts // window.size == position
        for label, count in bonds.apart:
            used = self._tables_on[label] > 0
            is_open &= ~used.reshape(-1, span).any(axis=1)
            # Each table that is still to come needs a rank.
            spare = (~used).sum() - (count - self._placed[label] - 1)
            if (len(set(taken)) + 1) * span > spare:
                is_open &= np.isin(starts, taken)
        return is_open


def with_their_groups(tables: Iterable[int], choices: dict[int, Choice]) -> list[int]:
    """A group can change its window only when all its tables move at once."""

    def windows(table: int) -> tuple[Window, ...]:
        bonds = choices[table].candidate.bonds
        return bonds.windows if bonds else ()

    found = dict.fromkeys(tables)
    if wanted := {window for table in found for window in windows(table)}:
        found |= dict.fromkeys(t for t in sorted(choices) if wanted.intersection(windows(t)))
    return list(found)
