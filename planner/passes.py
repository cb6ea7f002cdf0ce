"""Runs the solver over ever more candidates, and over each type where types may not mix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from constraints.errors import Conflict
from constraints.use import use_of
from constraints.vocabulary import ShardingType
from planner.candidates.candidate import Menu
from planner.candidates.conflicts import evident_conflict, packing_conflict
from planner.candidates.legal import permit_of
from planner.candidates.menus import MenuCache, menus_of
from planner.problem import Problem
from planner.solver.engine import Engine
from planner.solver.first_plan import GaveUpError
from planner.solver.search import has_plan
from planner.traits import Traits

_Found = TypeVar("_Found")
Narrowing = Callable[[Sequence[Menu]], list[Menu]]


@dataclass(frozen=True)
class Variant:
    """A problem, or a part of its plans."""

    problem: Problem
    traits: Sequence[Traits]
    cache: MenuCache
    narrowings: tuple[Narrowing, ...] = ()

    def menus(self, last_resort: bool, twins: bool = False) -> list[Menu]:
        """A narrowing may take away the type that made a twin needless."""
        twins = twins or bool(self.narrowings)
        menus = menus_of(self.problem, self.traits, last_resort, twins=twins, cache=self.cache)
        for narrowed in self.narrowings:
            menus = narrowed(menus)
        return menus

    def narrowed(self, narrowing: Narrowing) -> "Variant":
        return replace(self, narrowings=(*self.narrowings, narrowing))

    def by_type(self) -> dict[ShardingType | None, "Variant"]:
        """One for each type where types may not mix, and else only itself."""
        if self.problem.mixes_types:
            return {None: self}
        pairs = permit_of(self.problem).used
        uses = {kind: use_of([p for p in pairs if p[0] == kind], False) for kind, _ in pairs}
        return {
            kind: replace(self, problem=self.problem.model_copy(update={"use": use}))
            for kind, use in uses.items()
        }


class Pass(NamedTuple):
    variant: Variant
    last_resort: bool

    @property
    def in_order(self) -> bool:
        """Only CPUs need this, but a CUDA plan that keeps to it can be tried out on a CPU."""
        return self.variant.problem.cluster.device == "cpu" or not self.last_resort


def in_passes(
    variant: Variant, engine: Engine, attempt: Callable[[Pass, list[Menu]], _Found | None]
) -> _Found | Conflict:
    """What the first pass finds, or why none can. Only the last may raise `GaveUpError`."""
    searched, conflict = None, None
    for one in (Pass(variant, False), Pass(variant, True)):
        menus = variant.menus(one.last_resort)
        if conflict := evident_conflict(variant.problem, menus, one.in_order):
            continue
        candidates = [candidate for menu in menus for candidate in menu.candidates]
        extent = (len(candidates), one.in_order and any(c.leaves_empty for c in candidates))
        if engine.out_of_time():
            raise engine.time_limit_error()
        if extent != searched:
            try:
                if found := attempt(one, menus):
                    return found
            except GaveUpError:
                if one.last_resort:
                    raise
                continue
        searched, conflict = extent, packing_conflict(variant.problem, menus)
    assert conflict is not None
    return conflict


def evident_limits(whole: Variant, thorough: bool) -> list[Conflict]:
    """Empty unless it is plain without a search that there is no plan.

    Only if `thorough` does that hold for the candidates of the last resort too.
    """
    return _unless_one_works(
        whole,
        lambda variant: evident_conflict(
            variant.problem, variant.menus(thorough, twins=True), Pass(variant, thorough).in_order
        ),
    )


def proven_limits(whole: Variant, engine: Engine) -> list[Conflict]:
    """Empty once any plan is found. Raises `TimeLimitError` when the engine's budget runs out."""

    def any_plan(one: Pass, menus: list[Menu]) -> bool:
        return has_plan(menus, whole.problem.cluster, one.in_order, engine, one.last_resort)

    return _unless_one_works(whole, lambda variant: in_passes(variant, engine, any_plan))


def limits_of(problem: Problem, conflicts: dict[ShardingType | None, Conflict]) -> list[Conflict]:
    if len(conflicts) == 1:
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


def _unless_one_works(whole: Variant, outcome_of: Callable[[Variant], object]) -> list[Conflict]:
    conflicts = {}
    for kind, variant in whole.by_type().items():
        if not isinstance(outcome := outcome_of(variant), Conflict):
            return []
        conflicts[kind] = outcome
    return limits_of(whole.problem, conflicts)
