"""Uses the exact model within a search: to solve a small job outright, or to find any plan."""

import math

import numpy as np
from ortools.sat.python import cp_model

from planner.candidates.candidate import DEVICE
from planner.solver.engine import SOLVED, Engine
from planner.solver.goal import Goal
from planner.solver.incumbent import Incumbent
from planner.solver.model.model import Model, variables_of
from planner.solver.solution import Solution
from planner.solver.space import Space

# Each fallback takes so many more of the largest tables for its proof.
_HARDEST_TABLES = 12
# Without these, CP-SAT can shorten a sum of phases by one tick at a time.
TO_OPTIMISE = {"linearization_level": 2, "cut_level": 0, "binary_search_num_conflicts": 20}
_SECOND_TRY = {"cut_level": 1, "binary_search_num_conflicts": 5}


class ExactSolver:
    """Runs the exact model, and records its plans and bounds in the incumbent."""

    def __init__(self, incumbent: Incumbent, goal: Goal, engine: Engine) -> None:
        self._incumbent, self._goal, self._engine = incumbent, goal, engine
        # A caller that takes any plan has no use for an exact answer.
        self._may_settle, self._fallbacks = engine.options.gap < 0.5, 0

    def can_settle(self, space: Space) -> bool:
        """Whether to solve the job exactly: it is small enough, and has not been tried."""
        wanted = self._may_settle or (self._incumbent.needs_any_plan and not self._fallbacks)
        return wanted and variables_of(space) <= self._engine.parameters.small_model

    def settle_if_small(self, space: Space) -> None:
        """Solves a small job exactly: for the shortest step, and then for the goal."""
        incumbent, work = self._incumbent, self._engine.parameters.model_work
        if not self.can_settle(space) or incumbent.is_settled(exactly=True):
            return
        self._may_settle, self._fallbacks = False, self._fallbacks or 1
        if not self._goal.is_policy:
            if self._shortest_step(space, work) != cp_model.OPTIMAL:
                return
            incumbent.is_optimal = not space.features.margin.any()
        if not incumbent.is_optimal:
            model = Model(space, incumbent.cutoff_ms, incumbent.best)
            self._goal.set_for_model(model)
            incumbent.is_optimal = self._solve(model, work)[1] == cp_model.OPTIMAL

    def fall_back(self, space: Space, at_any_size: bool) -> Solution | None:
        """Looks for any plan, or for a proof that there is none, with twice the work each time."""
        parameters = self._engine.parameters
        work, largest = (
            parameters.model_work * 2**self._fallbacks,
            _HARDEST_TABLES * self._fallbacks,
        )
        self._fallbacks += 1
        most = parameters.largest_model if at_any_size else parameters.quick_model
        # If the pinned, the grouped and the largest tables have no plan, nor has the whole job.
        hardest, size = space.ruled.copy(), space.least_by_menu(space.most[:, 0, DEVICE])
        hardest[np.argsort(-size, kind="stable")[:largest]] = True
        part = space.only(hardest[space.menu])
        if not hardest.all() and 0 < variables_of(part) <= most:
            model = Model(part, space.worst_ms, None)
            if self._engine.run(model.cp, work)[1] == cp_model.INFEASIBLE:
                self._incumbent.raise_bound(math.inf)
        if variables_of(space) <= most and not self._incumbent.is_settled():
            self._solve(Model(space, space.worst_ms, None), work)
        return self._incumbent.best

    def _shortest_step(self, space: Space, work: float) -> cp_model.CpSolverStatus:
        model = Model(
            space, min(self._incumbent.cutoff_ms, space.worst_ms), self._incumbent.fastest
        )
        model.minimise_step()
        solver, status = self._solve(model, work)
        if status in SOLVED:
            self._incumbent.raise_bound(solver.best_objective_bound * model.tick_ms)
        return status

    def _solve(
        self, model: Model, work: float
    ) -> tuple[cp_model.CpSolver, cp_model.CpSolverStatus]:
        settings = TO_OPTIMISE if model.cp.has_objective() else {}
        solver, status = self._engine.run(model.cp, work, **settings)
        if status == cp_model.FEASIBLE and self._engine.options.gap == 0:
            # It was asked for a proof. One that stalls is often quick under other settings.
            second = self._engine.run(model.cp, work, **settings | _SECOND_TRY)
            solver, status = second if second[1] == cp_model.OPTIMAL else (solver, status)
        if status in SOLVED:
            self._incumbent.offer(model.solution(solver))
        if status == cp_model.INFEASIBLE:
            self._incumbent.raise_bound(math.inf)
        return solver, status
