"""The search: in each round CP-SAT picks every table's candidate, and a local search places them.

The logger `planner.solver` writes a line for each round at the level DEBUG.
"""

import logging
import math
from collections.abc import Hashable, Sequence

import numpy as np

from planner.problem.arrays import Ints
from planner.solver.engine import Engine
from planner.solver.goal import Goal
from planner.solver.incumbent import Incumbent
from planner.solver.local_search import LocalSearch, selection_of
from planner.solver.master import Cut, Selection
from planner.solver.model.exact import ExactSolver
from planner.solver.parameters import Round
from planner.solver.pooled import least_step_ms, prices_of
from planner.solver.selector import Selector
from planner.solver.solution import FLOAT_SLACK, Solution, Starts
from planner.solver.space import Space

LOG = logging.getLogger("planner.solver")
# The LP is solved again once the cutoff has fallen to this share of what it was then.
_STALE = 0.9


class Search:
    """Looks for the best plan of a space by its goal, and for a bound on the step."""

    def __init__(
        self,
        space: Space,
        engine: Engine,
        goal: Goal | None = None,
        start: Solution | None = None,
        cutoff_ms: float = math.inf,
        cuts: Sequence[Cut] = (),
    ) -> None:
        """Solves the LP. `start` is a known plan, of any space. `cutoff_ms` caps the step."""
        self.space, self._engine, self._goal = space, engine, goal or Goal()
        self._parameters = engine.parameters.for_job(len(space.menu_of), space.ranks.world)
        self.found = Incumbent(space, self._goal, engine, start, cutoff_ms)
        self.selector = Selector(self.found, self._goal, engine, self._parameters, cuts)
        self._exact = ExactSolver(self.found, self._goal, engine)
        self._searches: dict[Hashable, LocalSearch] = {}
        self._rounds_done = 0
        self._random = np.random.default_rng(engine.options.seed)
        self._prices, self._priced_ms = prices_of(space, engine), math.inf
        self._narrow()

    def run(self, until_found: bool = False, last: bool = True) -> None:
        """Goes through the rounds until the plan is proven good enough, or the work is spent.

        Unless `until_found`, it gives up after two passes over all rounds without a plan. Unless it
        is the `last` search, it leaves some of the time limit to the next.
        """
        engine, found, rounds = self._engine, self.found, self._parameters.rounds
        begun = engine.work
        while not (self._is_settled() or (found.best and not last and engine.must_hurry())):
            lap, number = divmod(self._rounds_done, len(rounds))
            if found.needs_any_plan and lap > 1 and not until_found:
                break
            if not found.needs_any_plan and engine.work - begun > self._budget():
                break
            selection = self.selector.select(self.space, rounds[number], lap)
            if selection:
                self._begin(selection, key=(lap, selection.classes.tobytes()))
            self._go_on()
            if found.needs_any_plan and number == 0:
                self.prove()
            if (
                found.needs_any_plan
                and self._rounds_done % 4 == 3
                and (plan := self._exact.fall_back(self.space, until_found))
            ):
                self.start_from(plan)
            self._exact.settle_if_small(self.space)
            self._rounds_done += 1
            self._log(rounds[number], selection)

    def prove(self) -> None:
        """Raises the bound as far as the master model can."""
        if not self._is_settled():
            self.selector.prove(self.space, self._prices)
            LOG.debug("bound %.4g ms, work %.2f", self.found.bound_ms, self._engine.work)

    def may_gain_by_offloading(self, best: Solution, margin: float) -> bool:
        """Whether a search with offloading could beat `best` by `margin`.

        The bound must allow that, and the master must either offload or expect such a gain.
        """
        if self.found.bound_ms * (1 + margin) >= best.step_ms:
            return False
        selection = self.selector.select(self.space, self._parameters.rounds[0], lap=0)
        offloads = selection and self.space.uses("offload")[selection.picks].any()
        return bool(offloads) or self.selector.hope_ms * (1 + margin) < best.ms_with_margins

    def start_from_prices(self) -> None:
        """Places the LP's cheapest candidates, which gives most jobs some plan at little cost."""
        if not self._is_settled():
            picks = self.space.cheapest_by_menu(self._prices.floor_ms)[self.space.menu_of]
            self.start_with(picks, (), self._prices.bound_ms)

    def start_from(self, plan: Solution) -> None:
        self.start_with(self.space.picks_of(plan.candidates), plan.starts, plan.step_ms)

    def start_with(self, picks: Ints, starts: Sequence[Starts], step_ms: float) -> None:
        """Begins a local search from these picks. A table without `starts` is placed anew."""
        if (picks >= 0).all() and not self._is_settled():
            self._begin(selection_of(self.space, picks, step_ms), starts, key=tuple(starts))

    @property
    def can_settle(self) -> bool:
        """Whether the job is so small that `run` will solve it exactly."""
        return self._exact.can_settle(self.space)

    def _budget(self) -> float:
        """The work that the search may spend, which grows with what it could still gain."""
        parameters, best = self._parameters, self.found.best
        gain = parameters.policy_gain
        if best and not self._goal.is_policy:
            gain = max(
                0.0, 1 - max(self.selector.hope_ms, self.found.bound_ms) / best.ms_with_margins
            )
        return parameters.work * self._engine.options.effort * (gain + parameters.least_gain)

    def _is_settled(self) -> bool:
        return self.found.is_settled(exactly=self.can_settle)

    def _begin(self, selection: Selection, starts: Sequence[Starts] = (), *, key: Hashable) -> None:
        """Gives a new local search its first turn, unless one with this key had the same picks."""
        if (key := (key, *self.space.candidates[selection.picks])) not in self._searches:
            self._searches[key] = LocalSearch(
                self.space, self._prices, selection, self._goal, self._engine, self._random, starts
            )
            self._turn(self._searches[key])

    def _go_on(self) -> None:
        """Runs the best local search that is still improving, then prunes the candidates."""
        going = [
            one for one in self._searches.values() if one.is_improving or self.found.needs_any_plan
        ]
        if going and not self._is_settled():
            self._turn(min(going, key=LocalSearch.standing))
        self._narrow()

    def _turn(self, search: LocalSearch) -> None:
        search.run(self._parameters.turn, self.found)
        if search.best:
            self.found.offer(search.best)

    def _narrow(self) -> None:
        """Drops the candidates that no plan below the cutoff can take."""
        cutoff_ms = min(self.found.cutoff_ms, self.space.worst_ms * FLOAT_SLACK)
        if self._prices.bound_ms > cutoff_ms:
            self.found.raise_bound(math.inf)
            return
        self.found.raise_bound(self._prices.bound_ms)
        kept = self._prices.floor_ms <= cutoff_ms
        too_large = (least_step_ms(self.space) > cutoff_ms).any()
        self.space, self._prices = self.space.only(kept), self._prices.only(kept)
        self._engine.charge(calls=30, cells=30 * len(kept))
        if too_large and cutoff_ms < _STALE * self._priced_ms:
            self._prices, self._priced_ms = prices_of(self.space, self._engine), cutoff_ms
            self._narrow()

    def _log(self, one: Round, selection: Selection | None) -> None:
        chosen = "has no better choice"
        if selection:
            chosen = f"hopes for {selection.step_ms:.4g} ms" if selection.step_ms else "gave up"
        LOG.debug(
            "round %d, inflation %.0f%%%s: the master %s, best %s, bound %.4g ms, work %.2f",
            self._rounds_done,
            100 * one.inflation,
            ", new types" * one.new_types + ", by host" * one.by_host,
            chosen,
            f"{self.found.best.step_ms:.4g} ms" if self.found.best else "none",
            self.found.bound_ms,
            self._engine.work,
        )


def improved(space: Space, start: Solution, goal: Goal, engine: Engine) -> Solution:
    """Searches from a known plan, and returns the best by the goal, or else `start`."""
    search = Search(space, engine, goal, start)
    search.start_from(start)
    search.run()
    return search.found.best or start
