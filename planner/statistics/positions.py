"""Counts where in a table's rows its ids fall."""

import heapq

import numpy as np

from planner.problem.arrays import Floats, Ints
from planner.problem.skew import Curve

_EVEN_BINS, _HEAD_BINS = 4096, 512
_MOST_POINTS = 64
# Kolmogorov's statistic: even traffic strays this far from a line once in a thousand samples.
_CHANCE = 1.95
_LEAST_BEND = 1e-4


class Positions:
    """A histogram of a table's ids over its rows.

    The bins are even, and cut finer towards row 0, where ids that are sorted by frequency crowd.
    """

    def __init__(self, rows: int) -> None:
        edges = [np.linspace(0, rows, _EVEN_BINS + 1), np.geomspace(1, rows, _HEAD_BINS)]
        self._edges = np.unique(np.concatenate(edges).round().astype(np.int64))
        self._counts = np.zeros(len(self._edges) - 1, dtype=np.int64)

    def add(self, ids: Ints) -> None:
        self._counts += np.diff(np.sort(ids).searchsorted(self._edges))

    def curve(self) -> Curve:
        """The cumulative share of ids over the rows, for `Skew.ids_below`.

        It keeps the sharpest bends that chance does not explain, by the Douglas-Peucker algorithm.
        """
        rows = self._edges / self._edges[-1]
        below = np.concatenate([[0], self._counts.cumsum()]).astype(np.float64)
        kept: list[int] = []
        bends = _bend(rows, below, 0, len(rows) - 1)
        while bends and len(kept) < _MOST_POINTS:
            _, first, middle, last = heapq.heappop(bends)
            kept.append(middle)
            for bend in _bend(rows, below, first, middle) + _bend(rows, below, middle, last):
                heapq.heappush(bends, bend)
        # Rounding could make two points of a huge table one.
        points = {float(f"{rows[i]:.9g}"): float(below[i] / below[-1]) for i in sorted(kept)}
        return tuple((row, round(share, 6)) for row, share in points.items())


def _bend(rows: Floats, below: Floats, first: int, last: int) -> list[tuple[float, int, int, int]]:
    """A heap item for the point that is farthest from the line from `first` to `last`.

    The list is empty if chance explains that distance, or if it is negligible.
    """
    line = np.interp(rows[first:last], rows[[first, last]], below[[first, last]])
    strays = np.abs(below[first:last] - line)
    least = max(_CHANCE * (below[last] - below[first]) ** 0.5, _LEAST_BEND * below[-1])
    worst = int(strays.argmax())
    return [(-float(strays[worst]), first, first + worst, last)] if strays[worst] > least else []
