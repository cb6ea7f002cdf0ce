"""The "simple" policy: fewest shards, then fewest sharding types, then fewest offloaded tables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.candidates.candidate import Menu
from planner.solver.engine import Engine
from planner.solver.goal import Goal
from planner.solver.master import Master
from planner.solver.model.model import Model
from planner.solver.search import improved
from planner.solver.simplify import cheaper, with_caches_fitted
from planner.solver.solution import Solution
from planner.solver.variant import Variant, split_menus


class Simple(Goal):
    def score(self, solution: Solution) -> tuple[float, ...]:
        return (
            sum(candidate.shards for candidate in solution.candidates),
            len({candidate.sharding_type for candidate in solution.candidates}),
            sum(candidate.offloaded for candidate in solution.candidates),
        )

    def is_ideal(self, solution: Solution) -> bool:
        return self.score(solution) == (len(solution.candidates), 1, 0)

    def set_for_master(self, master: Master) -> None:
        master.minimise_cost(of_type=0.3 / len(master.space.menu_of))

    def set_for_model(self, model: Model) -> None:
        model.minimise_complexity(offloading_first=False)


def simplest(variant: Variant, fastest: Solution, ceiling_ms: float, engine: Engine) -> Solution:
    """Finds the simplest plan within `ceiling_ms`, then speeds it up with the same shapes."""
    space, goal, tables = variant.space, Simple(ceiling_ms), len(fastest.candidates)
    offloaded = np.array([one.offloaded for one in space.candidates])
    space = replace(space, cost=(space.pieces * space.span + offloaded / tables / 10) / tables)
    plain = improved(space, fastest, goal, engine)
    plain = min(plain, cheaper(space, plain, ceiling_ms, None, engine), key=goal.score)

    def same_shapes(menus: Sequence[Menu]) -> list[Menu]:
        return split_menus(menus, lambda table, one: one.shape == plain.candidates[table].shape)

    space = variant.narrowed(same_shapes).space
    return with_caches_fitted(
        space, improved(space, plain, Goal(), engine.for_side_search()), range(tables)
    )
