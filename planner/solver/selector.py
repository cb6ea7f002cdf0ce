"""Sets up and solves the master model: for a selection of candidates to place, or for a bound."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ortools.sat.python import cp_model

from planner.problem.arrays import Bools, Ints
from planner.solver.engine import SOLVED, Engine
from planner.solver.goal import Goal
from planner.solver.incumbent import Incumbent
from planner.solver.local_search import selection_of
from planner.solver.master import Cut, Master, Selection
from planner.solver.parameters import Parameters, Round
from planner.solver.pooled import Prices, prices_of
from planner.solver.shortlist import bundles_of, inflated, optimistic, stand_ins
from planner.solver.solution import FLOAT_SLACK
from planner.solver.space import Space

# The master model is small and nearly linear, so its LP does the work, and presolve gains little.
_SETTINGS = {
    "linearization_level": 2,
    "add_lp_constraints_lazily": False,
    "cut_level": 0,
    "symmetry_level": 0,
    "cp_model_probing_level": 0,
    "max_presolve_iterations": 1,
    "use_sat_inprocessing": False,
    "binary_search_num_conflicts": 20,
    "relative_gap_limit": 0.002,
}
# A model that is hard under those is often easy with these changes. Each failure switches.
_OTHER_SETTINGS = {"add_lp_constraints_lazily": True, "binary_search_num_conflicts": -1}
# Keeps the master's integers in range while there is no plan: so many times the bound.
_WIDEST_RANGE = 1000


class Selector:
    """Builds and solves a master model for each round or bound, and keeps its cuts."""

    def __init__(
        self,
        found: Incumbent,
        goal: Goal,
        engine: Engine,
        parameters: Parameters,
        cuts: Sequence[Cut],
    ) -> None:
        self._found, self._goal, self._engine = found, goal, engine
        self._parameters, self._usual_work = parameters, parameters.master_work
        self._solves = self._failures = 0
        self._random = np.random.default_rng(engine.options.seed)
        # The cuts that earlier solutions broke, and the sets of features that they used.
        self.cuts, self._tried = list(cuts), dict[bytes, Bools]()
        # The share of a round's inflation that applies to memory. It falls where that is too much.
        self._memory_share = 1.0
        # About the least step with margins that a plan could have, or 0 if that is not known.
        self.hope_ms, self._least_inflation = 0.0, math.inf

    def select(self, whole: Space, one: Round, lap: int) -> Selection | None:
        """Picks candidates with large pieces inflated for this round. None if infeasible."""
        parameters, found, inflation = self._parameters, self._found, one.inflation
        usable = _usable(whole, one)
        # Under a policy the cutoff is a promise, and with new types it spares hopeless searches.
        strict = self._goal.is_policy or one.new_types
        cutoff_ms = found.cutoff_ms * (1 + inflation * (not strict))
        # Where memory is nearly full, only a little inflation leaves any choice.
        most = inflation * self._memory_share * (self._random.uniform(0.5, 1.5) if lap else 1)
        for of_memory in most / 2 ** np.arange(5):
            space = inflated(whole.only(usable), inflation, of_memory, found.bound_ms or 1.0)
            prices = prices_of(space, self._engine)
            if prices.bound_ms <= min(cutoff_ms, space.worst_ms):
                break
        else:
            return None
        listed = np.unique(stand_ins(space, prices, parameters.shortlist))
        unbundled = parameters.unbundled_tables // len(space.ranks.class_size)
        if one.by_host and self._can_name_hosts(space, len(listed)):
            space = inflated(space.by_host(), inflation, of_memory, found.bound_ms or 1.0)
        cutoff_ms = min(cutoff_ms, space.worst_ms * FLOAT_SLACK)
        master = self._master(space.only(listed), prices.only(listed), unbundled, cutoff_ms)
        if one.new_types:
            master.types_are_new(self._tried.values())
        self._goal.set_for_master(master)
        solver, status = self._solve(master, parameters.master_work)
        if status == cp_model.INFEASIBLE:
            self._memory_share /= 1 if strict else 4
            return None
        gap = abs(1 - solver.best_objective_bound / (solver.objective_value or 1))
        if status not in SOLVED or gap > parameters.failed_gap:
            self._ease(lap)
            if status not in SOLVED or not (self._tried or self._goal.is_policy):
                # The LP's cheapest candidates stand in, so that the local search can begin.
                picks = usable[space.cheapest_by_menu(prices.floor_ms)][whole.menu_of]
                self._tried[b""] = whole.used_by(picks)
                return selection_of(whole, picks, prices.bound_ms)
        selection = master.selection(solver)
        selection = selection._replace(picks=usable[listed[selection.picks]])
        features = whole.used_by(selection.picks)
        self._tried[features.tobytes()] = features
        if not one.new_types and inflation <= self._least_inflation:
            margins = float(np.prod(1 + whole.features.margin[features]))
            self.hope_ms = selection.step_ms * margins * (1 - gap) * (1 - inflation / 2)
            self._least_inflation = inflation
        return selection

    def prove(self, whole: Space, prices: Prices) -> None:
        """Raises the bound by a relaxed master model, then by one with a class for each host."""
        stand_in = stand_ins(whole, prices, 2 * self._parameters.shortlist)
        listed, end = np.unique(stand_in), self._engine.work + self._parameters.bound_work
        size = len(listed) * len(whole.ranks.class_size)
        if size > self._parameters.bound_variables and (self._tried or self._found.best):
            return
        named = [whole.by_host()] if self._can_name_hosts(whole, len(listed)) else []
        cutoff_ms = min(self._found.cutoff_ms, whole.worst_ms * FLOAT_SLACK)
        for space in (whole, *named):
            relaxed = optimistic(space, stand_in).only(listed)
            self._prove(relaxed, prices.only(listed), cutoff_ms, end)

    def _prove(self, space: Space, prices: Prices, cutoff_ms: float, end: float) -> None:
        """Solves again while solutions break new cuts, until the engine's work reaches `end`."""
        found, engine, known = self._found, self._engine, -1
        while known < len(self.cuts) and engine.work < end and not found.is_settled():
            master, known = self._master(space, prices, len(space.menus), cutoff_ms), len(self.cuts)
            master.minimise_step()
            solver, status = self._solve(master, end - engine.work)
            if status != cp_model.INFEASIBLE:
                found.raise_bound(min(master.cutoff_ms, solver.best_objective_bound * master.ms))
            else:
                found.raise_bound(math.inf if master.cutoff_ms == cutoff_ms else master.cutoff_ms)

    def _can_name_hosts(self, space: Space, candidates: int) -> bool:
        """Whether a class for each host would be more exact, and still keep the model small."""
        hosts, parameters = len(space.ranks.host_bytes), self._parameters
        small = 2 * hosts * candidates <= parameters.bound_variables
        return small and len(space.ranks.class_size) < hosts <= parameters.named_hosts

    def _ease(self, lap: int) -> None:
        """Gives the solves after a failed one more work, fewer constraints and other settings."""
        now, self._failures = self._parameters, self._failures + 1
        work = min(1.5 * now.master_work, 4 * self._usual_work * (1 + lap))
        self._parameters = replace(now, master_work=work, stack_sizes=now.stack_sizes // 2)

    def _master(self, space: Space, prices: Prices, unbundled: int, cutoff_ms: float) -> Master:
        unit_ms, bundles = self._found.bound_ms or 1.0, bundles_of(space, prices, unbundled)
        cutoff_ms = min(cutoff_ms, _WIDEST_RANGE * unit_ms)
        self._engine.charge(calls=5000, cells=1000 * len(space.menu) * space.device)
        return Master(space, bundles, unit_ms, cutoff_ms, self.cuts, self._parameters)

    def _solve(
        self, master: Master, work: float
    ) -> tuple[cp_model.CpSolver, cp_model.CpSolverStatus]:
        self._solves += 1
        seed = (self._engine.options.seed + self._solves) % 2**31
        settings = _SETTINGS | _OTHER_SETTINGS if self._failures % 2 else _SETTINGS
        solver, status = self._engine.run(master.cp, max(work, 0.01), random_seed=seed, **settings)
        if status in SOLVED:
            self.cuts += master.broken_cuts(solver)
        return solver, status


def _usable(space: Space, one: Round) -> Ints:
    """The indices of a round's candidates. A table keeps avoided ones if it has no others."""
    widths = np.array([c.width * c.cached for c in space.candidates])
    # An empty shard needs another table to cover it.
    avoided = 2.0 * np.array([c.leaves_empty for c in space.candidates])
    if one.narrow_caches and widths.any():
        avoided += widths > np.median(widths[widths > 0])
    return np.flatnonzero(avoided <= space.least_by_menu(avoided)[space.menu])
