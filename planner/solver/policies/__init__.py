"""Trades a stated slowdown for something else: the same search, under a ceiling on the step."""

from dataclasses import replace

from constraints.warning import Remark
from planner.problem.options import Policy
from planner.solver.engine import Engine
from planner.solver.fastest import Fastest
from planner.solver.policies.headroom import roomiest
from planner.solver.policies.previous_plan import PreviousPlan
from planner.solver.policies.simple import simplest
from planner.solver.policies.stable import closest, fastest_keeping_state
from planner.solver.solution import FLOAT_SLACK, Solution
from planner.solver.variant import Variant


def by_policy(
    whole: Variant, fresh: Fastest, policy: Policy, previous: PreviousPlan | None, engine: Engine
) -> tuple[Solution, list[str]]:
    """The policy's plan among those within its slowdown of `fresh`, and any warnings."""
    ceiling_ms, start, warnings = fresh.fastest.step_ms * (1 + policy.slowdown), fresh, list[str]()
    if previous and policy.keeps_state:
        start = fastest_keeping_state(whole, fresh, previous, engine)
    if start.fastest.step_ms > ceiling_ms * FLOAT_SLACK:
        ceiling_ms = start.fastest.step_ms * (1 + policy.slowdown)
        remark = Remark(
            "No plan was found that keeps the optimizer state loadable and is within the slowdown "
            f"of a fresh plan's estimated {fresh.fastest.step_ms:.4g} ms, so this one is within it "
            f"of the fastest that does ({start.fastest.step_ms:.4g} ms). "
            "keep_optimizer_state=False lifts that."
        )
        warnings.append(remark)
    # A twin saves no time and seldom memory, but it can save a type or a move.
    variant = start.fastest_variant
    variant = replace(variant, twins=variant.twins or policy.name != "headroom")
    if previous:
        variant = replace(variant, narrow=variant.narrow or previous.has_narrow_shards)
        return closest(
            variant, start.fastest, ceiling_ms, previous, policy.keeps_state, engine
        ), warnings
    search = simplest if policy.name == "simple" else roomiest
    return search(variant, start.fastest, ceiling_ms, engine), warnings
