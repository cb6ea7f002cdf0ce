"""Asks whether changed problems have a plan, within a budget of work, so that answers repeat."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from constraints.errors import Conflict, InputError, TimeLimitError
from planner.candidates.menus import MenuCache
from planner.problem.hardware_limits import limit_faults
from planner.problem.problem import Problem
from planner.problem.traits import Traits, traits_of
from planner.solver.engine import Engine
from planner.solver.fastest import evident_limits, proven_limits
from planner.solver.variant import Variant

_Item = TypeVar("_Item")

# A diagnosis has units of work of its own, each worth so many of a search's.
_SOLVER_UNITS = 3
_SEARCH_WORK = 0.25
_WORK_PER_TRIAL, _WORK_PER_TABLE = 2e-4, 8e-6
_WORK_PER_PRICE, _WORK_PER_FIT, _WORK_PER_SEARCHED = 3e-6, 5e-7, 1e-4


class Trials:
    """Tests changed problems for feasibility, and counts the work that this takes."""

    def __init__(self, engine: Engine, cache: MenuCache) -> None:
        self._engine, self._cache = engine, cache
        self._spent, self._allowance = 0.0, 0.0
        self._traits: tuple[object, list[Traits]] = (None, [])

    def allow(self, work: float) -> None:
        """Gives the next step a budget of its own, so that a hard one starves no other."""
        self._allowance = self._work() + work * max(1.0, self._engine.options.effort)

    @property
    def exhausted(self) -> bool:
        return self._work() >= self._allowance or self._engine.out_of_time()

    def evident(self, problem: Problem) -> list[Conflict]:
        """The limits that rule out a plan and can be seen without a search, if any."""
        try:
            if faults := limit_faults(problem):
                return [Conflict(fault) for fault in faults]
            traits = self._traits_of(problem)
        except InputError as error:
            return [Conflict(str(error))]
        for thorough in (False, True):
            self._spent += _WORK_PER_TRIAL + _WORK_PER_TABLE * len(problem.entries)
            if not (limits := evident_limits(Variant(problem, traits, self._cache), thorough)):
                break
        return limits

    def proven(self, problem: Problem) -> list[Conflict] | None:
        """The limits that rule out a plan: empty if a plan was found, None if undecided."""
        if limits := self.evident(problem):
            return limits
        work = _SOLVER_UNITS * _SEARCH_WORK * max(1.0, self._engine.options.effort)
        engine = self._engine.for_any_plan(work)
        try:
            return proven_limits(Variant(problem, self._traits_of(problem), self._cache), engine)
        except TimeLimitError:
            return None
        finally:
            self._spent += engine.work / _SOLVER_UNITS + _WORK_PER_SEARCHED * len(problem.entries)

    def works(self, problem: Problem) -> bool:
        return self.proven(problem) == []

    def fewest(self, items: Sequence[_Item], suffice: Callable[[list[_Item]], bool]) -> list[_Item]:
        """A minimal subset of `items` that passes `suffice`, which the whole must pass.

        It prefers earlier items. If the budget runs out, the subset may not be minimal.
        """
        needed: list[_Item] = []
        rest = list(items)
        while rest and not self.exhausted:
            # The shortest head of the rest that suffices ends in an item that is needed.
            low, high = 0, len(rest)
            middle = high - 1 if needed else 0
            while low < high and not self.exhausted:
                low, high = (low, middle) if suffice(rest[:middle] + needed) else (middle + 1, high)
                # Short heads first: most clashes are of few rules.
                middle = min((low + high) // 2, 3 * low)
            rest = rest[:high]
            if rest and low == high:
                needed.insert(0, rest.pop())
        return rest + needed

    def _traits_of(self, problem: Problem) -> list[Traits]:
        if self._traits[0] is not problem.entries:
            self._traits = (problem.entries, traits_of(problem))
        return self._traits[1]

    def _work(self) -> float:
        cache = self._cache
        looked_at = cache.listed + cache.fitted
        return self._spent + _WORK_PER_PRICE * cache.priced + _WORK_PER_FIT * looked_at
