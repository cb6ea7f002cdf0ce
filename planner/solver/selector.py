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
from planner.solver.parameters import Round
from planner.solver.pooled import Prices, prices_of
from planner.solver.shortlist import bundles_of, inflated, optimistic, stand_ins
from planner.solver.solution import FLOAT_SLACK
from planner.solver.space import Space

# The master model is small and nearly linear, so its LP does the work, and presolve gains little.
_SETTINGS = {
    "linearization_level": 2,
    "cut_level": 0,
    "symmetry_level": 0,
    "cp_model_probing_level": 0,
    "max_presolve_iterations": 1,
    "use_sat_inprocessing": False,
    "binary_search_num_conflicts": 20,
    "relative_gap_limit": 0.002,
}
# Keeps the master's integers in range while there is no plan: so many times the bound.
_WIDEST_RANGE = 1000


class Selector:
    def __init__(self, found: Incumbent, goal: Goal, engine: Engine, cuts: Sequence[Cut]) -> None:
        self._found, self._goal, self._engine = found, goal, engine
        self._parameters, self._solves = engine.parameters, 0
        # What earlier solutions have taught the model.
        self.cuts = list(cuts)
        self._tried: dict[bytes, Bools] = {}
        # About the least step with margins that a plan could have, or 0 if that is not known.
        self.hope_ms, self._least_inflation = 0.0, math.inf
        self._random = np.random.default_rng(engine.options.seed)
        # A model that CP-SAT cannot solve in time is given fewer constraints, and more work.
        self._work, self._stacks = self._parameters.master_work, self._parameters.stack_sizes

    def select(self, whole: Space, one: Round, lap: int) -> Selection | None:
        """The best choice of candidates if large pieces pack as badly as the round assumes."""
        parameters, found, inflation = self._parameters, self._found, one.inflation
        usable = _self_reliant(whole)
        # Under a policy the cutoff is a promise, and with new types it spares hopeless searches.
        strict = self._goal.is_policy or one.new_types
        cutoff_ms = found.cutoff_ms * (1 + inflation * (not strict))
        # Where memory is nearly full, only a little inflation leaves any choice.
        of_memory = inflation * self._random.uniform(0.5, 1.5) if lap else inflation
        for _ in range(5):
            space = inflated(whole.only(usable), inflation, of_memory, found.bound_ms or 1.0)
            prices, of_memory = prices_of(space, self._engine), of_memory / 2
            if prices.bound_ms <= min(cutoff_ms, space.worst_ms):
                break
        else:
            return None
        cutoff_ms = min(cutoff_ms, space.worst_ms * FLOAT_SLACK)
        listed = np.unique(stand_ins(space, prices, parameters.shortlist))
        unbundled = parameters.unbundled_tables // len(space.ranks.class_size)
        short = self._by_host(space.only(listed)) if one.by_host else None
        master = self._master(
            short or space.only(listed), prices.only(listed), unbundled, cutoff_ms
        )
        if one.new_types:
            master.types_are_new(self._tried.values())
        self._goal.set_for_master(master)
        solver, status = self._solve(master, self._work)
        if status == cp_model.INFEASIBLE:
            return None
        gap = abs(solver.objective_value - solver.best_objective_bound)
        if status not in SOLVED or gap > parameters.lost_gap * abs(solver.objective_value):
            self._work, self._stacks = (
                min(1.5 * self._work, 4 * parameters.master_work * (1 + lap)),
                self._stacks // 2,
            )
            if status not in SOLVED or not (self._tried or self._goal.is_policy):
                picks = usable[space.cheapest_by_menu(prices.floor_ms)][whole.menu_of]
                self._tried[b""] = whole.used_by(picks)
                return selection_of(whole, picks, prices.bound_ms)
        selection = master.selection(solver)
        selection = selection._replace(picks=usable[listed[selection.picks]])
        features = whole.used_by(selection.picks)
        self._tried[features.tobytes()] = features
        if not one.new_types and inflation <= self._least_inflation:
            margins = float(np.prod(1 + whole.features.margin[features]))
            proven = 1 - gap / max(1, abs(solver.objective_value))
            self.hope_ms = selection.step_ms * margins * proven * (1 - inflation / 2)
            self._least_inflation = inflation
        return selection

    def prove(self, whole: Space, prices: Prices) -> None:
        """Solves the model as a relaxation, and again for as long as its answers break cuts."""
        parameters, engine = self._parameters, self._engine
        stand_in = stand_ins(whole, prices, 2 * parameters.shortlist)
        listed = np.unique(stand_in)
        if len(listed) * len(whole.ranks.class_size) > parameters.bound_variables:
            return
        pooled, end = optimistic(whole, stand_in).only(listed), engine.work + parameters.bound_work
        for space in filter(None, (pooled, self._by_host(pooled))):
            self._prove(space, prices.only(listed), whole.worst_ms, end)

    def _by_host(self, space: Space) -> Space | None:
        """The same with each host as a class of its own, if that tells more and stays small."""
        hosts = len(space.ranks.host_bytes)
        if hosts == len(space.ranks.class_size) or hosts > self._parameters.named_hosts:
            return None
        small = hosts * len(space.menu) <= self._parameters.host_variables
        return replace(space, ranks=space.ranks.by_host()) if small else None

    def _prove(self, space: Space, prices: Prices, worst_ms: float, end: float) -> None:
        found, engine = self._found, self._engine
        cutoff_ms, known = min(found.cutoff_ms, worst_ms * FLOAT_SLACK), -1
        while known < len(self.cuts) and engine.work < end and not found.is_settled():
            master, known = self._master(space, prices, len(space.menus), cutoff_ms), len(self.cuts)
            master.minimise_step()
            solver, status = self._solve(master, end - engine.work)
            if status != cp_model.INFEASIBLE:
                found.raise_bound(min(master.cutoff_ms, solver.best_objective_bound * master.ms))
            else:
                found.raise_bound(math.inf if master.cutoff_ms == cutoff_ms else master.cutoff_ms)

    def _master(self, space: Space, prices: Prices, unbundled: int, cutoff_ms: float) -> Master:
        unit_ms, bundles = self._found.bound_ms or 1.0, bundles_of(space, prices, unbundled)
        cutoff_ms = min(cutoff_ms, _WIDEST_RANGE * unit_ms)
        self._engine.charge(calls=5000, cells=1000 * len(space.menu) * space.device)
        stacks = self._stacks // len(space.ranks.class_size)
        return Master(space, bundles, unit_ms, cutoff_ms, self.cuts, stacks, self._parameters)

    def _solve(
        self, master: Master, work: float
    ) -> tuple[cp_model.CpSolver, cp_model.CpSolverStatus]:
        self._solves += 1
        seed = (self._engine.options.seed + self._solves) % 2**31
        solver, status = self._engine.run(master.cp, max(work, 0.01), random_seed=seed, **_SETTINGS)
        if status in SOLVED:
            self.cuts += master.broken_cuts(solver)
        return solver, status


def _self_reliant(space: Space) -> Ints:
    """The candidates that have no empty shard for another table to cover, as far as possible."""
    empty = np.array([one.leaves_empty for one in space.candidates], dtype=np.float64)
    return np.flatnonzero(empty <= space.least_by_menu(empty)[space.menu])
