"""A valid plan, as the parts of the solver hand it to each other."""

from collections.abc import Sequence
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
        span = self.candidates[table].span
        return tuple(rank for start in self.starts[table] for rank in range(start, start + span))
