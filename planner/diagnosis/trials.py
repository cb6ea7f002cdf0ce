"""Asks whether changed problems have a plan, within a budget of work, so that answers repeat."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from constraints.errors import Conflict, InputError, TimeLimitError
from planner.candidates.menus import MenuCache
from planner.capabilities import limit_faults
from planner.passes import evident_limits, proven_limits
from planner.problem import Problem
from planner.solver.engine import Engine
from planner.traits import traits_of

_Item = TypeVar("_Item")

# In the solver's units of work, of which about a quarter pass in a second.
_SEARCH_WORK = 0.12
_WORK_PER_TRIAL, _WORK_PER_TABLE = 2e-4, 1.2e-5
_WORK_PER_PRICE, _WORK_PER_FIT, _WORK_PER_SEARCHED = 3e-6, 5e-7, 1e-4


class Trials:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._cache = engine, MenuCache()
        self._spent, self._allowance = 0.0, 0.0

    def allow(self, work: float) -> None:
        """Starts a step, so that one hard step cannot starve the others."""
        self._allowance = self._work() + work * max(1.0, self._engine.options.effort)

    @property
    def exhausted(self) -> bool:
        return self._work() >= self._allowance or self._engine.out_of_time()

    def evident(self, problem: Problem) -> list[Conflict]:
        """The limits that plainly rule out a plan, if any."""
        self._spent += _WORK_PER_TRIAL + _WORK_PER_TABLE * len(problem.entries)
        try:
            faults = limit_faults(problem)
            return [*map(Conflict, faults)] or evident_limits(
                problem, traits_of(problem), self._cache
            )
        except InputError as error:
            return [Conflict(str(error))]

    def proven(self, problem: Problem) -> list[Conflict] | None:
        """The limits that rule out a plan. Empty if a plan was found, and None if it stays open."""
        if limits := self.evident(problem):
            return limits
        engine = self._engine.for_any_plan(_SEARCH_WORK * max(1.0, self._engine.options.effort))
        try:
            return proven_limits(problem, traits_of(problem), engine, self._cache)
        except TimeLimitError:
            return None
        finally:
            self._spent += engine.work + _WORK_PER_SEARCHED * len(problem.entries)

    def works(self, problem: Problem) -> bool:
        return self.proven(problem) == []

    def fewest(self, items: Sequence[_Item], suffice: Callable[[list[_Item]], bool]) -> list[_Item]:
        """A part of `items` that suffices, as they all do. Earlier ones are kept sooner.

        None of it can be spared, unless the budget runs out first.
        """
        needed: list[_Item] = []
        rest = list(items)
        while rest and not self.exhausted:
            # The shortest head of the rest that suffices ends in an item that is needed.
            low, high = 0, len(rest)
            middle = high - 1 if needed else 0
            while low < high and not self.exhausted:
                low, high = (low, middle) if suffice(rest[:middle] + needed) else (middle + 1, high)
                middle = (low + high) // 2
            rest = rest[:high]
            if rest and low == high:
                needed.insert(0, rest.pop())
        return rest + needed

    def _work(self) -> float:
        cache = self._cache
        return self._spent + _WORK_PER_PRICE * cache.priced + _WORK_PER_FIT * cache.fitted
