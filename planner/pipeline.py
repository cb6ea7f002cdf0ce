"""From a problem to a verified result: price the candidates, choose, and check."""

import time
from collections.abc import Callable, Sequence

from constraints.errors import InfeasibleError, PlanningError, TimeLimitError, bulleted
from constraints.warning import Remark
from planner.candidates.menus import MenuCache
from planner.problem.build import Origins
from planner.problem.options import FASTEST, Policy, SolveOptions
from planner.problem.problem import Problem
from planner.problem.result import Placement, PolicyOutcome, Result
from planner.problem.traits import traits_of
from planner.solver.diagnosis import diagnose, with_remedy
from planner.solver.engine import Engine
from planner.solver.fastest import NoPlanError
from planner.solver.order import canonical_order
from planner.solver.parameters import DEFAULT_PARAMETERS, Parameters
from planner.solver.policies.previous_plan import PreviousPlan
from planner.solver.solve import chosen_plan
from planner.solver.variant import Variant
from planner.verify import fault_messages
from planner.verify.drop_in import drop_in_warnings
from planner.verify.warnings import warnings_of

# About how much longer verifying a plan takes than reading its tables' traits.
_VERIFYING_OVER_READING = 5


def cut_short_warning(options: SolveOptions) -> str:
    return (
        f"The time limit of {options.time_limit:g} s cut the search short, so another run may "
        "give another plan. Raise it, or pass process_group so that all ranks share one."
    )


def solve_problem(
    problem: Problem,
    options: SolveOptions,
    warnings: Sequence[str],
    progress: Callable[[float, float], None] = lambda cost_ms, bound_ms: None,
    policy: Policy = FASTEST,
    origins: Origins | None = None,
    width: tuple[int, int] | None = None,
    warn: Callable[[str], None] | None = None,
    deadline: float | None = None,
    parameters: Parameters = DEFAULT_PARAMETERS,
) -> Result:
    """Plans a problem under a policy, verifies the plan, and returns it with its warnings.

    `warnings` are those from reading the inputs. `warn` is called with every warning that is not a
    `Remark`. Without `origins`, an `InfeasibleError` is not diagnosed, and holds only the limits.
    `width` has a table's index, and the width that its shards must have. The search ends by
    `deadline`, on the clock of `time.monotonic()`, which defaults to `time_limit` from now.
    """
    engine, start = Engine(options, progress, parameters, deadline), time.perf_counter()
    traits, cache = traits_of(problem), MenuCache(engine.stop_if_late)
    engine.set_aside(_VERIFYING_OVER_READING * (time.perf_counter() - start))
    order = canonical_order(problem, traits)
    ordered = problem.model_copy(update={"entries": tuple(problem.entries[i] for i in order)})
    whole = Variant(ordered, [traits[i] for i in order], cache)
    whole = whole.with_width(order.index(width[0]), width[1]) if width else whole
    previous = policy.previous and PreviousPlan(ordered, whole.traits, policy.previous)
    try:
        found = chosen_plan(whole, engine, policy, previous)
    except NoPlanError as proof:
        if origins is None:
            raise InfeasibleError(proof.limits, minimal=False) from None
        raise diagnose(problem, proof.limits, origins, engine) from None
    except TimeLimitError as error:
        raise error if origins is None else with_remedy(error, problem, origins, engine) from None
    solution, position = found.solution, dict(zip(order, range(len(order)), strict=True))
    placements = tuple(
        Placement(
            module=entry.table.module,
            table=entry.table.name,
            sharding_type=chosen.sharding_type,
            compute_kernel=chosen.kernel,
            ranks=solution.ranks(position[index]),
            load_factor=chosen.load_factor,
        )
        for index, entry in enumerate(problem.entries)
        for chosen in [solution.candidates[position[index]]]
    )
    if faults := fault_messages(problem, placements):
        raise PlanningError(bulleted("A bug in shardplan: its verifier refused the plan:", faults))

    warnings = [*warnings, *found.warnings]
    if policy.previous:
        warnings += PreviousPlan(problem, traits, policy.previous).warnings(placements)
    if problem.drop_in:
        steps = (found.without_data_parallel_ms, solution.step_ms)
        warnings += drop_in_warnings(problem, traits, placements, *steps)
    warnings += warnings_of(problem, traits, placements)
    if engine.cut_short or engine.hurried:
        warnings.append(cut_short_warning(options))
    if options.workers > 1:
        warnings.append("With several workers, another run may give another plan.")
    for text in warnings:
        if warn and not isinstance(text, Remark):
            warn(text)
    outcome = PolicyOutcome(name=policy.name, slowdown=policy.slowdown, fastest_ms=found.fastest_ms)
    return Result(
        problem=problem,
        options=options,
        placements=placements,
        lower_bound_ms=found.lower_bound_ms,
        warnings=tuple(warnings),
        policy=None if policy.name == "fastest" else outcome,
    )
