"""The objective of a search."""

import math

from planner.problem.arrays import Bools
from planner.solver.master import Master
from planner.solver.model.model import Model
from planner.solver.solution import FLOAT_SLACK, Solution


class Goal:
    """Minimises the step, raised by its features' margins. Each policy is a subclass."""

    # Whether the local search leaves more and more memory free.
    frees_memory = False
    # By table and rank: whether a shard there costs its candidate's `Space.move_cost`.
    away: Bools | None = None

    def __init__(self, ceiling_ms: float = math.inf) -> None:
        """`ceiling_ms` is the longest step that a policy accepts. Any below it will do."""
        self.ceiling_ms = ceiling_ms

    @property
    def is_policy(self) -> bool:
        return self.ceiling_ms < math.inf

    def score(self, solution: Solution) -> tuple[float, ...]:
        """The key by which plans are compared. Lower is better."""
        return (solution.ms_with_margins,)

    def prefers(self, solution: Solution, other: Solution | None) -> bool:
        if solution.step_ms > self.ceiling_ms * FLOAT_SLACK:
            return False
        return other is None or self.score(solution) < self.score(other)

    def is_ideal(self, solution: Solution) -> bool:
        """Whether it is plain that no plan scores better."""
        return False

    def set_for_master(self, master: Master) -> None:
        master.minimise_step_with_margins()

    def set_for_model(self, model: Model) -> None:
        model.minimise_step_with_margins()
