"""Estimates an LRU cache's miss rate at every size, from how soon ids come again.

It follows only the ids with the lowest hashes, as SHARDS does (Waldspurger et al., 2015). A cache
that keeps an unused row for t lookups misses the share P(t) of ids that take longer to come again,
and holds the integral of P up to t: the average eviction time model (Hu et al., 2016).
"""

import numpy as np
from numpy.typing import NDArray

from planner.problem.arrays import Ints
from planner.problem.skew import Curve

MOST_FOLLOWED = 8192
_GAPS = np.unique(np.geomspace(1, 2.0**48, 48 * 8).astype(np.int64))
_SHARES = (0.0001, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
_LEAST_IDS = 1000


class Reuse:
    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.ids = 0
        # The followed ids' hashes, in order, and when each was last looked up.
        self._hashes = np.zeros(0, dtype=np.uint64)
        self._last = np.zeros(0, dtype=np.int64)
        self._highest = np.uint64(2**64 - 1)
        self._gaps = np.zeros(len(_GAPS))

    def add(self, ids: Ints) -> None:
        hashes = _hashed(ids)
        chosen = np.flatnonzero(hashes <= self._highest)
        is_new = np.arange(len(self._hashes) + len(chosen)) >= len(self._hashes)
        hashes = np.concatenate([self._hashes, hashes[chosen]])
        times = np.concatenate([self._last, self.ids + 1 + chosen])
        self.ids += len(ids)
        if not len(chosen):
            return
        order = hashes.argsort(kind="stable")
        hashes, times, is_new = hashes[order], times[order], is_new[order]
        again = np.concatenate([[False], hashes[1:] == hashes[:-1]])
        ends = np.flatnonzero(~np.roll(again, -1))
        if len(ends) > MOST_FOLLOWED:
            ends = ends[:MOST_FOLLOWED]
            self._highest = hashes[ends[-1]]
        # An id that is seen for the first time has been away for at least the whole sample.
        gaps = (times - np.roll(times, 1) * again)[is_new & (hashes <= self._highest)]
        bins = np.searchsorted(_GAPS, gaps, side="right") - 1
        self._gaps += np.bincount(bins, minlength=len(_GAPS)) * 2.0**64 / float(self._highest)
        self._hashes, self._last = hashes[ends], times[ends]

    def curve(self) -> Curve:
        """The miss rate by cache size, for `Skew.miss_rates`. Empty if there are too few ids.

        It ends at the cache that half of the sample fills. The other half counts misses.
        """
        if self.ids < _LEAST_IDS:
            return ()
        gaps = _GAPS[: np.searchsorted(_GAPS, self.ids / 2)]
        # Only the lookups after the first t can show a gap of t.
        longer = self._gaps[::-1].cumsum()[::-1][: len(gaps)] / (self.ids - gaps + 1)
        misses = np.minimum.accumulate(np.concatenate([[1.0], longer[1:]]))
        held = np.concatenate([[0], (np.diff(gaps) * (misses[1:] + misses[:-1]) / 2).cumsum()])
        known = min(1.0, float(f"{held[-1] / self._rows:.3g}"))
        shares = [share for share in _SHARES if share < known]
        rates = [*np.interp(shares, held / self._rows, misses), misses[-1] * (known < 1)]
        return tuple(zip([*shares, known], np.round(rates, 5).tolist(), strict=True))


def _hashed(ids: Ints) -> NDArray[np.uint64]:
    """SplitMix64 (Steele et al., 2014), which gives no two ids the same hash."""
    mixed = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(mixed ^ (mixed >> np.uint64(31)))
