"""Which ranks a table's pieces may take, given its pins and where the rest of its group lies."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from planner.problem.arrays import Bools, Ints
from planner.solver.layout import Layout


class Sites:
    """Tracks the ranks open to each table. A group shares one window: a rank or a host.

    `together` and towers make groups. So does one table whose pieces must stay on one host.
    """

    def __init__(self, layout: Layout, picks: Ints) -> None:
        space, self._layout = layout.space, layout
        world, local = space.ranks.world, space.ranks.local
        members: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
        self._pins: dict[int, Bools] = {}
        for table, candidate in enumerate(space.candidates[picks]):
            rules = candidate.rank_rules
            windows = [*(rules.windows if rules else ())]
            windows += [(table, local)] * (candidate.one_host and local < world)
            for window in windows:
                members[window].append(table)
            if rules or windows:
                self._pins[table] = rules.sites(1, world) if rules else np.full(world, True)
        # Each group's window size and tables, and each table's groups.
        self.groups = [(size, tables) for (_, size), tables in members.items()]
        self._groups_of = defaultdict[int, list[tuple[int, list[int]]]](list)
        for group in self.groups:
            for table in group[1]:
                self._groups_of[table].append(group)
        # Row 0 is for all tables without a rule.
        self._row = np.zeros(len(picks) + 1, dtype=np.int64)
        self._row[list(self._pins)] = np.arange(len(self._pins)) + 1
        self._open = np.array([np.full(world, True), *self._pins.values()])
        self.restricts = bool(self._pins)

    def is_open(self, tables: Ints, ranks: Ints) -> Bools:
        """Whether a piece may move to a rank while its group stays. Table -1 goes anywhere."""
        return np.asarray(self._open[self._row[tables], ranks])

    def for_placing(self, table: int) -> tuple[Bools, int]:
        """An unplaced table's open ranks, and the size of the window that must hold it."""
        starts, world = self._layout.starts, self._layout.space.ranks.world
        is_open, window = self._pins.get(table, self._open[0]).copy(), world
        for size, tables in self._groups_of.get(table, ()):
            home = next((starts[other][0] for other in tables if starts[other]), None)
            if home is None:
                suits = [self._pins[other].reshape(-1, size).any(axis=1) for other in tables]
                is_open &= np.all(suits, axis=0).repeat(size)
            else:
                is_open &= np.arange(world) // size == home // size
            window = min(window, size)
        return is_open, window

    def note_placed(self, table: int) -> None:
        if table in self._groups_of:
            self._open[self._row[table]] = self.for_placing(table)[0]

    def hold(self) -> bool:
        """Whether every table is within its pins and its groups' windows."""
        shards, starts = self._layout.shards, self._layout.starts
        return all(
            len({start // size for table in tables for start in starts[table]}) == 1
            for size, tables in self.groups
        ) and not any(shards[~pins, table].any() for table, pins in self._pins.items())
