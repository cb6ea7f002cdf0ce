"""The few sizes that the solver may give a table's cache."""

import numpy as np

from planner.traits import DEFAULT_LOAD_FACTOR, Traits

_SIZES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, DEFAULT_LOAD_FACTOR, 0.35, 0.5, 0.75, 1.0)
_MOST_SIZES = 7
_LEAST_SAVING = 0.001


def cache_sizes(table: Traits) -> list[float | None]:
    """Rising, and where the miss rate bends most. The smallest and the default always stay."""
    if not (table.sizes_cache and table.skew):
        return [None]
    rates = table.skew.miss_rate(np.array(_SIZES)).tolist()
    points = [(_SIZES[0], rates[0])]
    for size, rate in zip(_SIZES[1:], rates[1:], strict=True):
        if rate < points[-1][1] - _LEAST_SAVING or size == DEFAULT_LOAD_FACTOR:
            points.append((size, rate))

    def loss(index: int) -> float:
        """The misses added for a job that just had room for this size, over the span of sizes."""
        (_, rate_before), (size, rate), (size_after, _) = points[index - 1 : index + 2]
        return float((rate_before - rate) * np.log(size_after / size))

    while len(points) > _MOST_SIZES:
        inner = [i for i in range(1, len(points) - 1) if points[i][0] != DEFAULT_LOAD_FACTOR]
        del points[min(inner, key=loss)]
    return [size for size, _ in points]
