"""Pinned and grouped tables put all their work and bytes on the few ranks that they have."""

import numpy as np

from planner.candidates.bonds import regions_of
from planner.cost.batch import Floats
from planner.solver.relaxation import SAFETY, Relaxation, least_price
from planner.solver.space import Space


class RegionPrices:
    """Prices each region's device memory, as the pooled relaxation does the whole cluster's."""

    def __init__(self, space: Space, relaxation: Relaxation) -> None:
        self.bound_ms = 0.0
        # What the prices add to each candidate's mean time, and to all of them at the most.
        self.surcharge: Floats | float = 0.0
        self.credit_ms = 0.0
        regions = regions_of([menu.bonds for menu in space.menus])
        if not regions:
            return
        work = relaxation.fastest_ms * relaxation.span * relaxation.pieces
        work = np.where(relaxation.offered, work, np.inf)
        self.surcharge = np.zeros_like(work)
        for rows, ranks, size in regions:
            rooms = space.device_room[sorted(ranks)] if ranks else space.device_room
            room = float(np.sort(rooms)[-size:].sum())
            device, counts = relaxation.device[rows], relaxation.counts[rows]
            price = _price(work[rows], device, counts, room)
            least = float((work[rows] + price * device).min(axis=1) @ counts)
            self.bound_ms = max(self.bound_ms, (least * SAFETY - price * room) / size)
            self.surcharge[rows] += price * device / space.world
            self.credit_ms += price * room / space.world


def _price(work: Floats, device: Floats, counts: Floats, room: float) -> float:
    def used(price: float) -> float:
        picks = (work + price * device).argmin(axis=1)
        return float(device[np.arange(len(picks)), picks] @ counts)

    scale = float(work.min(axis=1) @ counts)
    return least_price(used, room, scale)[1] if np.isfinite(scale) else 0.0
