"""The search: bound, seed, improve part by part, and prove on the whole model where it is small."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from ortools.sat.python import cp_model

from constraints.errors import TimeLimitError
from planner.candidates.candidate import Menu
from planner.problem import Cluster
from planner.solver.bound import pooled_bound
from planner.solver.engine import Engine
from planner.solver.layout import Layout, layout_of
from planner.solver.model import Model
from planner.solver.neighbourhoods import around_slowest
from planner.solver.relaxation import Relaxation
from planner.solver.seeds import seeds
from planner.solver.space import Choice, Space
from planner.solver.variables import Scope

_SOLVED = (cp_model.OPTIMAL, cp_model.FEASIBLE)
_TINY_MODEL, _SMALL_MODEL = 300, 3000


@dataclass(frozen=True)
class Solution:
    choices: list[Choice]
    lower_bound_ms: float


def solve(
    menus: Sequence[Menu], cluster: Cluster, in_order: bool, engine: Engine
) -> Solution | None:
    """None when it is proven that there is no plan."""
    return _Search(Space(menus, cluster, in_order), engine).run()


class _Search:
    def __init__(self, space: Space, engine: Engine) -> None:
        self.space, self.engine = space, engine
        self.everything = Scope(
            range(len(space.menu_of)), range(space.world), range(space.hosts), True
        )
        self.size = sum(space.world // c.span for menu in space.menus for c in menu.candidates)
        self.relaxation = Relaxation(space)
        self.bound_ms = pooled_bound(self.relaxation)

    def run(self) -> Solution | None:
        best = self.first_plan()
        if best is None:
            return None
        if self.size <= _TINY_MODEL:
            best = self.solve_whole(best, 1.0)
        self.improve(best)
        if _TINY_MODEL < self.size <= _SMALL_MODEL and not self.done(best):
            best = self.solve_whole(best, 0.3)
        choices = [best.choices[table] for table in self.everything.tables]
        return Solution(choices, max(0.0, self.bound_ms))

    def done(self, best: Layout) -> bool:
        close = self.bound_ms >= best.step_ms * (1 - max(self.engine.options.gap, 1e-6))
        return close or self.engine.out_of_time()

    def first_plan(self) -> Layout | None:
        worst_ms = sum(max(max(c.ms) * c.pieces for c in m.candidates) for m in self.space.menu_of)
        if self.bound_ms > worst_ms:
            return None
        best: Layout | None = None
        for seed in seeds(self.space, self.relaxation, self.bound_ms):
            if self.engine.out_of_time():
                break
            if seed and (best is None or seed.step_ms < best.step_ms):
                best = seed
            if best and self.done(best):
                break
        if best:
            return best
        model = Model(Layout(self.space), self.everything, worst_ms, {})
        solver, status = self.engine.run(model.cp, math.inf)
        if status == cp_model.INFEASIBLE:
            return None
        if status not in _SOLVED:
            raise TimeLimitError(
                f"No plan was found within the time limit of {self.engine.options.time_limit:g} s, "
                "but one may still exist. Raise time_limit, or leave more memory free."
            )
        return layout_of(self.space, model.variables.read(solver).items())

    def solve_whole(self, best: Layout, work: float) -> Layout:
        model = Model(Layout(self.space), self.everything, best.step_ms, best.choices)
        model.minimise_step()
        solver, status = self.engine.run(model.cp, work * self.engine.options.effort)
        if status not in _SOLVED:
            return best
        self.bound_ms = max(self.bound_ms, solver.best_objective_bound * model.tick_ms)
        found = layout_of(self.space, model.variables.read(solver).items())
        return found if found.step_ms < best.step_ms else best

    def improve(self, best: Layout) -> None:
        random, size = Random(self.engine.options.seed), 8
        budget = self.engine.work + 1.5 * self.engine.options.effort
        while self.engine.work < budget and not self.done(best):
            scope, ceiling_ms = around_slowest(best, random, size), best.step_ms
            choices = {table: best.remove(table) for table in scope.tables}
            model = Model(best, scope, ceiling_ms, choices)
            model.minimise_step_and_load(0.5)
            solver, status = self.engine.run(
                model.cp,
                0.02,
                symmetry_level=0,
                cp_model_probing_level=0,
                max_presolve_iterations=1,
            )
            size = min(40, size + 1) if status == cp_model.OPTIMAL else max(4, size - 1)
            if status in _SOLVED and not self.engine.cut_short:
                choices = model.variables.read(solver)
            for table, choice in choices.items():
                best.add(table, choice)
