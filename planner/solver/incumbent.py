"""The best plan and the bound so far, which every part of one search reads and improves."""

import math

from planner.solver.engine import Engine
from planner.solver.goal import Goal
from planner.solver.solution import FLOAT_SLACK, Solution
from planner.solver.space import Space

_LEAST_GAP = 1e-6


class Incumbent:
    def __init__(
        self, space: Space, goal: Goal, engine: Engine, start: Solution | None, cutoff_ms: float
    ) -> None:
        self._goal, self._engine = goal, engine
        # The best plan by the goal, and the one with the shortest step.
        self.best = self.fastest = start
        # No plan has a shorter step. It is infinite once it is proven that there is no plan.
        self.bound_ms = 0.0
        # Whether it is proven that no plan is better by the goal.
        self.is_optimal = False
        # No plan with a longer step is wanted.
        self.limit_ms = min(cutoff_ms, goal.ceiling_ms)
        # Every plan uses at least one type in each collection, and so has at least these margins.
        margins = zip(space.features.names, space.features.margin, strict=True)
        types = {one.collection: 1 + margin for one, margin in margins if one.name == "type"}
        self._least_margins = math.prod(types.values())

    @property
    def cutoff_ms(self) -> float:
        """The step above which no plan is wanted, or can beat the best one so far."""
        if self.best is None or self._goal.is_policy:
            return self.limit_ms * FLOAT_SLACK
        return min(self.limit_ms, self.best.ms_with_margins / self._least_margins) * FLOAT_SLACK

    @property
    def to_beat_ms(self) -> float:
        """The step with margins that a new plan must stay below."""
        return min(self.best.ms_with_margins if self.best else math.inf, self.limit_ms)

    @property
    def needs_any_plan(self) -> bool:
        return self.cutoff_ms == math.inf

    def offer(self, solution: Solution) -> None:
        if self._goal.prefers(solution, self.best):
            self.best = solution
        if self.fastest is None or solution.step_ms < self.fastest.step_ms:
            self.fastest = solution
        self.raise_bound(0.0)

    def raise_bound(self, bound_ms: float) -> None:
        """Raises the bound. `bound_ms` need only hold for plans below the cutoff."""
        self.bound_ms = max(self.bound_ms, min(bound_ms, self.cutoff_ms))
        self._engine.report(self.best.step_ms if self.best else math.inf, self.bound_ms)

    def is_settled(self, exactly: bool = False) -> bool:
        """Whether to stop: time is up, or at most `gap` (`exactly`: nothing) is left to gain."""
        if self.is_optimal or self.bound_ms >= self.cutoff_ms or self._engine.out_of_time():
            return True
        if self.best is None or self._goal.is_policy:
            return self.best is not None and self._goal.is_ideal(self.best)
        gap = max(self._engine.options.gap, _LEAST_GAP)
        return self.bound_ms >= self.best.step_ms * (1 - gap) and not exactly
