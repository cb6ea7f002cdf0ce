"""Varied first plans, from the relaxation with smaller shards or a little less memory."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from planner.solver.greedy import place
from planner.solver.layout import Layout
from planner.solver.relaxation import Relaxation
from planner.solver.space import Space

_MEMORY_SHARES = (1.0, 0.97, 0.9)
_SHARD_SHARES = (1.0, 0.65, 0.5, 0.33, 0.25, 0.15, 0.08)
_MEMORY_WEIGHTS = (0.0, 0.3, 30.0)


def seeds(space: Space, relaxation: Relaxation, bound_ms: float) -> Iterator[Layout | None]:
    """Yields None for an attempt that fails, so that the caller can count it and stop."""
    only_needy = (relaxation.needy | ~relaxation.offered).all(axis=1, keepdims=True)
    has_exchanges = any(c.exchange for menu in space.menus for c in menu.candidates)
    safe = (~relaxation.needy | only_needy) & relaxation.offered
    tried, best_ms = set(), math.inf
    for usable in [relaxation.offered, safe] if has_exchanges else [safe]:
        smallest = np.where(usable, relaxation.shard_ms, np.inf).min(axis=1, keepdims=True)
        for memory_share, shard_share in product(_MEMORY_SHARES, _SHARD_SHARES):
            small = relaxation.shard_ms <= np.maximum(bound_ms * shard_share, smallest)
            relaxed = relaxation.solve(usable & small, memory_share)
            if relaxed is None or relaxed.bound_ms > best_ms or relaxed.picks.tobytes() in tried:
                continue
            tried.add(relaxed.picks.tobytes())
            for weight in _MEMORY_WEIGHTS:
                layout = place(space, relaxed, weight)
                best_ms = min(best_ms, layout.step_ms) if layout else best_ms
                yield layout
