"""Runs the solver over ever more candidates, and over each type where types may not mix."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from constraints.errors import Conflict, TimeLimitError
from constraints.use import use_of
from constraints.vocabulary import ShardingType
from planner.candidates.candidate import Menu
from planner.candidates.conflicts import evident_conflict, packing_conflict
from planner.candidates.legal import permit_of
from planner.candidates.menus import MenuCache, menus_of
from planner.options import Policy
from planner.problem import Problem
from planner.solver.engine import Engine
from planner.solver.first_plan import GaveUpError
from planner.solver.policies import Compromise, compromise
from planner.solver.search import Solution, has_plan, solve
from planner.solver.space import Choice, Space
from planner.traits import Traits

_Found = TypeVar("_Found")
_NEARLY_EQUAL = 1 + 1e-9


class NoPlanError(Exception):
    """Proven. `limits` says what the problem runs into, and not yet which rules take part."""

    def __init__(self, limits: Sequence[Conflict]) -> None:
        self.limits = list(limits)


class Found(NamedTuple):
    choices: list[Choice]
    lower_bound_ms: float
    fastest_ms: float


class Pass(NamedTuple):
    problem: Problem
    menus: list[Menu]
    last_resort: bool

    @property
    def in_order(self) -> bool:
        """Only CPUs need this, but a CUDA plan that keeps to it can be tried out on a CPU."""
        return self.problem.cluster.device == "cpu" or not self.last_resort


def best_plan(
    problem: Problem, traits: Sequence[Traits], engine: Engine, policy: Policy, cache: MenuCache
) -> Found:
    def fastest(one: Pass) -> tuple[Pass, Solution] | None:
        left = (
            None if one.last_resort else partial(menus_of, one.problem, traits, True, cache=cache)
        )
        solution = solve(one.menus, problem.cluster, one.in_order, engine, left)
        return (one, solution) if solution else None

    solved: list[tuple[Pass, Solution]] = []
    conflicts, unfinished = {}, False
    for kind, variant in _variants(problem).items():
        try:
            outcome = _in_passes(variant, traits, engine, fastest, cache)
        except TimeLimitError:
            if not solved:
                raise
            unfinished = True
            break
        if isinstance(outcome, Conflict):
            conflicts[kind] = outcome
        else:
            solved.append(outcome)
    if not solved:
        raise NoPlanError(_limits(problem, conflicts))

    fastest_ms = min(solution.step_ms for _, solution in solved)
    bound_ms = 0.0 if unfinished else min(solution.lower_bound_ms for _, solution in solved)
    ceiling_ms = fastest_ms * (1 if policy.name == "fastest" else 1 + policy.slowdown)
    best = min(
        (
            _by_policy(policy, one, solution, traits, ceiling_ms, engine, cache)
            for one, solution in solved
            if solution.step_ms <= ceiling_ms * _NEARLY_EQUAL
        ),
        key=lambda found: found.score,
    )
    return Found(best.choices, bound_ms, fastest_ms)


def evident_limits(
    problem: Problem, traits: Sequence[Traits], cache: MenuCache, thorough: bool
) -> list[Conflict]:
    """Empty unless it is plain without a search that there is no plan.

    Only if `thorough` does that hold for the candidates of the last resort too.
    """
    conflicts = {}
    for kind, variant in _variants(problem).items():
        menus = menus_of(variant, traits, thorough, twins=True, cache=cache)
        if conflict := evident_conflict(variant, menus, Pass(variant, menus, thorough).in_order):
            conflicts[kind] = conflict
        else:
            return []
    return _limits(problem, conflicts)


def proven_limits(
    problem: Problem, traits: Sequence[Traits], engine: Engine, cache: MenuCache
) -> list[Conflict]:
    """Empty once any plan is found. Raises `TimeLimitError` when the engine's budget runs out."""

    def any_plan(one: Pass) -> bool | None:
        return has_plan(one.menus, problem.cluster, one.in_order, engine, one.last_resort) or None

    conflicts = {}
    for kind, variant in _variants(problem).items():
        outcome = _in_passes(variant, traits, engine, any_plan, cache)
        if not isinstance(outcome, Conflict):
            return []
        conflicts[kind] = outcome
    return _limits(problem, conflicts)


def _variants(problem: Problem) -> dict[ShardingType | None, Problem]:
    if problem.mixes_types:
        return {None: problem}
    pairs = permit_of(problem).used
    return {
        kind: problem.model_copy(update={"use": use_of([p for p in pairs if p[0] == kind], False)})
        for kind in dict.fromkeys(kind for kind, _ in pairs)
    }


def _in_passes(
    problem: Problem,
    traits: Sequence[Traits],
    engine: Engine,
    attempt: Callable[[Pass], _Found | None],
    cache: MenuCache,
) -> _Found | Conflict:
    searched, conflict = None, None
    for last_resort in (False, True):
        one = Pass(problem, menus_of(problem, traits, last_resort, cache=cache), last_resort)
        if conflict := evident_conflict(problem, one.menus, one.in_order):
            continue
        candidates = [candidate for menu in one.menus for candidate in menu.candidates]
        extent = (len(candidates), one.in_order and any(c.leaves_empty for c in candidates))
        if engine.out_of_time():
            raise engine.time_limit_error()
        if extent != searched:
            try:
                if found := attempt(one):
                    return found
            except GaveUpError:
                continue
        searched, conflict = extent, packing_conflict(problem, one.menus)
    assert conflict is not None
    return conflict


def _limits(problem: Problem, conflicts: dict[ShardingType | None, Conflict]) -> list[Conflict]:
    if None in conflicts or len(conflicts) == 1:
        return list(conflicts.values())
    by_hardware = not all(supported.mix_types for supported in problem.cluster.supported)
    who = repr(problem.cluster.name) if by_hardware else "`use`"
    return [
        *(
            Conflict(f"With all tables {kind}: {one}", **vars(one))
            for kind, one in conflicts.items()
        ),
        Conflict(f"{who} does not let sharding types mix."),
    ]


def _by_policy(
    policy: Policy,
    one: Pass,
    solution: Solution,
    traits: Sequence[Traits],
    ceiling_ms: float,
    engine: Engine,
    cache: MenuCache,
) -> Compromise:
    if policy.name == "fastest":
        return Compromise(solution.choices, (sum(c.candidate.shards for c in solution.choices),))
    # A twin type saves no time or memory, but it can save a type.
    twins = policy.name == "simple"
    for last_resort in (one.last_resort, True):
        menus = menus_of(one.problem, traits, last_resort, twins=twins or last_resort, cache=cache)
        space = Space(menus, one.problem.cluster, one.in_order)
        if (choices := space.adopted(solution.choices)) is not None:
            break
    assert choices is not None
    return compromise(policy.name, space, choices, ceiling_ms, engine)
