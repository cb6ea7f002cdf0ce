"""How one table's ids spread over its rows, as frozen data. Plan files store it."""

from itertools import pairwise
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from constraints.schema import Frozen, NoBool

# Below this miss rate it hardly matters what a larger cache would do.
_FEW_MISSES = 0.01

Share = Annotated[float, Field(ge=0, le=1), NoBool]
Curve = tuple[tuple[Share, Share], ...]


class Skew(Frozen):
    """How unevenly a table's rows are looked up.

    Both curves are functions of a share of the rows, and are linear between their points.
    """

    # The share of the ids that fall in the first rows. Empty where they fall evenly.
    ids_below: Curve = ()
    # The miss rate of an LRU cache, as far as the sample filled one. Empty where it is unknown.
    miss_rates: Curve = ()

    @model_validator(mode="after")
    def _monotone(self) -> "Skew":
        if any(x >= u or y > v for (x, y), (u, v) in pairwise(((0, 0), *self.ids_below, (1, 1)))):
            raise ValueError("ids_below must rise, at shares of the rows between 0 and 1.")
        if any(x >= u or y < v for (x, y), (u, v) in pairwise(((0, 1), *self.miss_rates))):
            raise ValueError("miss_rates must fall as the share of the rows rises from 0.")
        return self

    @property
    def known_share(self) -> float:
        """The largest cache, as a share of the rows, whose miss rate the sample shows."""
        return self.miss_rates[-1][0] if self.miss_rates else 0.0

    def is_guess(self, load_factor: float) -> bool:
        """Whether the miss rate at this size is extrapolated, and high enough to matter."""
        left = self.miss_rates[-1][1] if self.miss_rates else 1.0
        return load_factor > self.known_share and left > _FEW_MISSES

    def share_below(self, row_shares: NDArray[np.float64]) -> NDArray[np.float64]:
        """For each share of the rows, counted from row 0, the share of the ids in it."""
        points = np.array(((0, 0), *self.ids_below, (1, 1)))
        return np.asarray(np.interp(row_shares, points[:, 0], points[:, 1]))

    def heats(self, rows: int, blocks: int) -> NDArray[np.float64]:
        """Each row block's heat: the ids that it gets, as a multiple of an even share."""
        edges = np.minimum(rows, np.arange(blocks + 1) * -(-rows // blocks))
        # Rounded, so that blocks between the same two points are priced only once.
        return (np.diff(self.share_below(edges / rows)) * blocks).round(5)

    def miss_rate(
        self, load_factors: NDArray[np.float64], heats: NDArray[np.float64] | float = 1.0
    ) -> NDArray[np.float64]:
        """The miss rate of a cache at each load factor, for row blocks of these `heats`.

        Past the curve's last point, the misses that are left spread evenly over the other rows. A
        hot row block has more of the hot rows, and no more cache. A cold one has its even share of
        the misses among fewer ids, but does no worse than if all its rows were equally likely.
        """
        whole = ((1, 0),) if self.known_share < 1 else ()
        points = np.array(((0, 1), *self.miss_rates, *whole))
        rates = np.interp(load_factors / np.maximum(heats, 1), points[:, 0], points[:, 1])
        even = 1 - load_factors
        cold = np.maximum(rates, np.minimum(even, rates / np.maximum(heats, 1e-9)))
        return np.asarray(np.where(heats > 1, np.minimum(rates, even), cold))
