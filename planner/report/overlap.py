"""The weight that must change rank when a table is placed anew. It needs only numpy."""

import numpy as np

from planner.cost.batch import Ints


def moved_elements(old: Ints, new: Ints) -> int:
    """The elements that a rank holds in `new` and did not hold in `old`, summed over ranks.

    Both are one table's `shard_array`, on any numbers of ranks. Each new replica counts.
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
