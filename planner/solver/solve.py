"""The solver's entry point: finds the fastest plan, and then the one that the policy prefers."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from constraints.errors import TimeLimitError
from constraints.warning import Remark
from planner.cost.calibrated import type_margin
from planner.problem.options import Policy
from planner.solver.data_parallel_cost import step_without_data_parallel
from planner.solver.engine import Engine
from planner.solver.opt_in import (
    fastest_with_least_opened,
    gain_remarks,
    needed_warnings,
    with_previous_opened,
)
from planner.solver.policies import by_policy
from planner.solver.policies.previous_plan import PreviousPlan
from planner.solver.search import LOG
from planner.solver.simplify import with_ties_broken
from planner.solver.solution import Solution
from planner.solver.variant import Variant

_NOTABLE_GAIN = 0.005


class Chosen(NamedTuple):
    solution: Solution
    lower_bound_ms: float
    fastest_ms: float
    warnings: Sequence[str]
    # Only for a drop-in plan that replicates tables.
    without_data_parallel_ms: float | None


def chosen_plan(
    whole: Variant, engine: Engine, policy: Policy, previous: PreviousPlan | None
) -> Chosen:
    asked = with_previous_opened(whole, previous)
    variant, fresh = fastest_with_least_opened(asked, engine)
    LOG.debug(
        "the local search changed the type or kernel of %d of %d tables",
        fresh.best.plan.repaired,
        len(whole.traits),
    )
    solution, warnings = fresh.fastest.plan, list[str]()
    fastest_ms = solution.step_ms
    if policy.name != "fastest":
        # Pricing the candidates that a policy adds can run out of time.
        with suppress(TimeLimitError):
            solution, warnings = by_policy(variant, fresh.fastest, policy, previous, engine)
        # A side search has an engine of its own, so this one may not have seen the time run out.
        engine.out_of_time()
    else:
        solution = with_ties_broken(fresh.best.variant.space, fresh.best.plan, engine)
        if solution.step_ms > fastest_ms * (1 + _NOTABLE_GAIN):
            remark = Remark(
                f"A plan estimated at {fastest_ms:.4g} ms was passed over for a plainer "
                "one. Given the cost model's error, each further sharding type must gain "
                f"{type_margin(whole.problem.cluster):.0%}, and offloading more."
            )
            warnings.append(remark)
    engine.report(solution.step_ms, fresh.bound_ms)
    warnings += [*needed_warnings(asked, solution), *gain_remarks(variant, fresh, engine)]
    without_data_parallel_ms = step_without_data_parallel(variant, solution, engine)
    return Chosen(solution, fresh.bound_ms, fastest_ms, warnings, without_data_parallel_ms)
