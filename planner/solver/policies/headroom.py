"""The "headroom" policy: most free memory on the fullest device, or host of CPU ranks."""

from dataclasses import replace

from planner.solver.engine import Engine
from planner.solver.goal import Goal
from planner.solver.master import Master
from planner.solver.model.model import Model
from planner.solver.search import improved
from planner.solver.simplify import with_ties_broken
from planner.solver.solution import Solution
from planner.solver.variant import Variant


class Headroom(Goal):
    frees_memory = True

    def score(self, solution: Solution) -> tuple[float, ...]:
        return -solution.spare_bytes, solution.ms_with_margins

    def set_for_master(self, master: Master) -> None:
        master.maximise_spare_memory()

    def set_for_model(self, model: Model) -> None:
        model.maximise_spare_memory()


def roomiest(variant: Variant, fastest: Solution, ceiling_ms: float, engine: Engine) -> Solution:
    """Maximises free memory within `ceiling_ms`, then speeds up without using that memory."""
    roomy = improved(variant.space, fastest, Headroom(ceiling_ms), engine)
    space = replace(variant.space, ranks=variant.space.ranks.keeping_free(roomy.spare_bytes))
    faster = improved(space, roomy, Goal(), engine.for_side_search())
    return with_ties_broken(space, faster if faster.step_ms <= roomy.step_ms else roomy, engine)
