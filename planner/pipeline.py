"""From a problem to a verified result: price the candidates, choose, and check."""

from collections.abc import Callable, Sequence
from functools import partial

from constraints.errors import InfeasibleError, PlanningError, bulleted
from planner.candidates.conflicts import evident_conflicts, packing_conflicts
from planner.candidates.menus import menus_of
from planner.cautions import cautions_of
from planner.options import SolveOptions
from planner.problem import Problem
from planner.result import Placement, Result
from planner.solver.engine import Engine
from planner.solver.first_plan import GaveUpError
from planner.solver.search import Solution, solve
from planner.traits import Traits, traits_of
from planner.verify import faults_of


def solve_problem(
    problem: Problem,
    options: SolveOptions,
    notes: Sequence[str],
    progress: Callable[[float, float], None] = lambda cost_ms, bound_ms: None,
) -> Result:
    """`notes` are the warnings that reading the inputs gave."""
    engine = Engine(options, progress)
    traits = traits_of(problem)
    solution = _search(problem, traits, engine)
    placements = tuple(
        Placement(
            module=entry.table.module,
            table=entry.table.name,
            sharding_type=choice.candidate.sharding_type,
            compute_kernel=choice.candidate.kernel,
            ranks=tuple(choice.ranks()),
        )
        for entry, choice in zip(problem.entries, solution.choices, strict=True)
    )
    if faults := faults_of(problem, placements):
        raise PlanningError(bulleted("A bug in shardplan: its verifier refused the plan:", faults))

    warnings = [*notes, *cautions_of(problem, traits, placements)]
    if engine.cut_short:
        warnings.append(
            f"The time limit of {options.time_limit:g} s cut the search short, so another run may "
            "give another plan. Raise it, or pass process_group so that all ranks share one."
        )
    if options.workers > 1:
        warnings.append("With several workers, another run may give another plan.")
    return Result(
        problem=problem,
        options=options,
        placements=placements,
        lower_bound_ms=solution.lower_bound_ms,
        warnings=tuple(warnings),
    )


def _search(problem: Problem, traits: Sequence[Traits], engine: Engine) -> Solution:
    searched = None
    for last_resort in (False, True):
        menus = menus_of(problem, traits, last_resort)
        # Only CPUs need this, but a CUDA plan that keeps to it can be tried out on a CPU.
        in_order = problem.cluster.device == "cpu" or not last_resort
        conflicts = evident_conflicts(problem, menus, in_order)
        if conflicts:
            continue
        candidates = [candidate for menu in menus for candidate in menu.candidates]
        extent = (len(candidates), in_order and any(c.leaves_empty for c in candidates))
        if engine.out_of_time():
            raise engine.time_limit_error()
        if extent != searched:
            left = None if last_resort else partial(menus_of, problem, traits, last_resort=True)
            try:
                if solution := solve(menus, problem.cluster, in_order, engine, left):
                    return solution
            except GaveUpError:
                continue
        searched, conflicts = extent, packing_conflicts(problem, menus)
    raise InfeasibleError(conflicts)
