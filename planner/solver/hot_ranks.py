"""Weighs the ranks for the pooled relaxation where row blocks are unequally busy.

No weighted mean of the ranks' loads exceeds the slowest. An even mean hides a hot block, which all
row-split tables may have on one rank, so weight is moved onto that rank.
"""

from collections.abc import Iterator

import numpy as np

from planner.cost.batch import Floats
from planner.solver.space import Space


class HotRanks:
    """Each matrix has a row for each menu and a column for each of its candidates."""

    def __init__(self, space: Space, by_speed: Floats, span: Floats, pieces: Floats) -> None:
        self._space, self._by_speed, self._span, self._pieces = space, by_speed, span, pieces
        # By span: the cells of uneven candidates, and a piece's time by cell, site and block.
        self._uneven = []
        for size in sorted({space.local, space.world}):
            found = [
                (row, column, space.ms_by_rank(candidate))
                for row, menu in enumerate(space.menus)
                for column, candidate in enumerate(menu.candidates)
                if candidate.block_ms is not None and candidate.span == size
            ]
            if found:
                rows, columns, loads = map(np.array, zip(*found, strict=True))
                self._uneven.append((rows, columns, loads.reshape(len(found), -1, size)))

    def correct(self, fastest_ms: Floats, shard_ms: Floats) -> None:
        """To a piece's idlest shard anywhere, and to its busiest on the best site."""
        for rows, columns, loads in self._uneven:
            fastest_ms[rows, columns] = loads.min(axis=(1, 2))
            shard_ms[rows, columns] = loads.max(axis=2).min(axis=1)

    def mean_ms(self, weights: Floats) -> Floats:
        """The least that a candidate adds to the mean with these weights, wherever it goes."""
        speeds, by_speed = self._space.speed_of_rank, self._by_speed
        mean = np.tensordot(np.bincount(speeds, weights), by_speed, axes=1)
        for size in {1, self._space.local} - {self._space.world}:
            lightest = np.full(len(by_speed), np.inf)
            np.minimum.at(lightest, speeds[::size], weights.reshape(-1, size).sum(axis=1))
            least = (by_speed * lightest[:, None, None]).min(axis=0)
            mean = np.where(self._span == size, least, mean)
        for rows, columns, loads in self._uneven:
            mean[rows, columns] = (loads * weights.reshape(loads.shape[1:])).sum(axis=2).min(axis=1)
        return np.asarray(mean * self._pieces)

    def focuses(self) -> Iterator[Floats]:
        """Weights that lie wholly on the hottest block: of the world, or of every host."""
        for rows, _, loads in self._uneven:
            # A menu's first candidate stands for it, or its slow kernels would outweigh the rest.
            firsts = np.unique(rows, return_index=True)[1]
            weights = np.zeros(loads.shape[1:])
            weights[:, loads[firsts].sum(axis=(0, 1)).argmax()] = 1 / len(weights)
            yield weights.ravel()
