"""Counts the weights that must move to another rank when a plan changes. It needs only numpy."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from planner.problem.arrays import Ints
from planner.problem.problem import Problem
from planner.problem.table import Table


def matching_tables(old: Problem, new: Problem) -> dict[int, int]:
    """Maps the index of each table in `new` to its index in `old`, if it has one."""
    return matches_among(*([entry.table for entry in problem.entries] for problem in (old, new)))


def matches_among(before: Sequence[Table], now: Sequence[Table]) -> dict[int, int]:
    """Maps the index of each table in `now` to its index in `before`, if it has one.

    Tables match by module and name, or by name alone if it is unique and one side has no module.
    """
    by_path = {(table.module, table.name): index for index, table in enumerate(before)}
    by_name = {table.name: index for index, table in enumerate(before)}
    uses = Counter(table.name for table in (*before, *now))
    matches = {}
    for index, table in enumerate(now):
        namesake = by_name.get(table.name) if uses[table.name] == 2 else None
        if (table.module, table.name) in by_path:
            matches[index] = by_path[table.module, table.name]
        # Tables from a file have no module, and are the same tables as those of the model.
        elif namesake is not None and not (table.module and before[namesake].module):
            matches[index] = namesake
    return matches


def moved_elements(old: Ints, new: Ints) -> int:
    """The elements that a rank holds in `new` and did not hold in `old`, summed over ranks.

    Both are one table's `shard_array`, on any numbers of ranks. Each new copy counts.
    Rows and columns that the table has gained do not: they come from no device.
    """
    old = old[np.argsort(old[:, 0], kind="stable")]
    first, last = (np.searchsorted(old[:, 0], new[:, 0], side) for side in ("left", "right"))
    # Every pair of a new shard and an old one on the same rank.
    counts = last - first
    of_new = np.repeat(np.arange(len(new)), counts)
    of_old = np.arange(counts.sum()) + np.repeat(last - counts.cumsum(), counts)

    (old_starts, old_ends), (starts, ends) = _corners(old), _corners(new)
    needed = _area(starts, np.minimum(ends, old_ends.max(axis=0)))
    kept = _area(
        np.maximum(starts[of_new], old_starts[of_old]), np.minimum(ends[of_new], old_ends[of_old])
    )
    return needed - kept


def _corners(shards: Ints) -> tuple[Ints, Ints]:
    _, row_offsets, rows, column_offsets, columns = shards.T
    starts = np.column_stack([row_offsets, column_offsets])
    return starts, starts + np.column_stack([rows, columns])


def _area(starts: Ints, ends: Ints) -> int:
    return int(np.maximum(ends - starts, 0).prod(axis=1).sum())
