"""Estimates the step that a job would have without data_parallel tables."""

from dataclasses import replace

from constraints.errors import TimeLimitError
from planner.solver.engine import Engine
from planner.solver.fastest import GaveUpError, NoPlanError, fastest_plan
from planner.solver.solution import Solution
from planner.solver.variant import Variant, split_menus

# Any cutoff spares the search its proof of a bound. This one rules out no plan of interest.
_MOST_SLOWDOWN = 1000


def step_without_data_parallel(variant: Variant, chosen: Solution, engine: Engine) -> float | None:
    """The step of the best plan without data_parallel that a short search finds, or None.

    Only a drop-in plan that replicates tables has to state it, so no other is searched for.
    """
    replicates = any(one.sharding_type == "data_parallel" for one in chosen.candidates)
    if not (variant.problem.drop_in and replicates):
        return None
    sharded = variant.narrowed(
        lambda menus: split_menus(menus, lambda _, one: one.sharding_type != "data_parallel")
    )
    sharded = replace(sharded, offloads=any(one.offloaded for one in chosen.candidates))
    try:
        cutoff_ms = chosen.step_ms * _MOST_SLOWDOWN
        return fastest_plan(sharded, engine.for_side_search(), False, cutoff_ms).best.plan.step_ms
    except (NoPlanError, GaveUpError, TimeLimitError):
        return None
