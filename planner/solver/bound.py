"""A lower bound on the slowest rank of every plan."""

import math
from bisect import bisect_left
from functools import cache

import numpy as np

from planner.cost.batch import Bools
from planner.solver.relaxation import Relaxation


def pooled_bound(relaxation: Relaxation, allowed: Bools | bool = True) -> float:
    """No shard is slower than its plan, so a plan pays for a slow shard or does without it."""
    limits = np.unique(relaxation.shard_ms[relaxation.offered & allowed]).tolist()
    if not limits:
        return math.inf

    @cache
    def with_shards_up_to(index: int) -> float:
        relaxed = relaxation.solve((relaxation.shard_ms <= limits[index]) & allowed)
        return math.inf if relaxed is None else relaxed.bound_ms

    # A plan either has a shard as slow as limits[turn], or only faster ones.
    turn = bisect_left(range(len(limits)), True, key=lambda i: with_shards_up_to(i) <= limits[i])
    if turn == len(limits):
        return with_shards_up_to(turn - 1)
    return float(min(limits[turn], with_shards_up_to(turn - 1) if turn else math.inf))
