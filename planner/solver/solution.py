"""A valid plan, as the parts of the solver hand it to each other."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from planner.candidates.candidate import Candidate

# Loads are float sums, and differ in their last digits with the order of addition.
FLOAT_SLACK = 1 + 1e-9
# The first rank of each of a table's pieces.
Starts = tuple[int, ...]


class Solution(NamedTuple):
    # By table.
    candidates: Sequence[Candidate]
    starts: Sequence[Starts]
    step_ms: float
    # The step, raised by the margins that its types, narrow columns and offloading must gain.
    ms_with_margins: float
    # What is free on the fullest device, or on the fullest host of CPU ranks.
    spare_bytes: float
    # How many tables have another type or kernel than CP-SAT chose: all, if it chose none.
    repaired: int = 0

    def ranks(self, table: int) -> tuple[int, ...]:
        return _ranks(self.starts[table], self.candidates[table].span)


@lru_cache(256)
def _ranks(starts: Starts, span: int) -> tuple[int, ...]:
    """Cached, so that thousands of tables on all ranks share their integers."""
    return tuple(rank for start in starts for rank in range(start, start + span))
