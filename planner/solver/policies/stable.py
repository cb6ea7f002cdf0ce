"""The "stable" policy: fewest tables that lose optimizer state, then fewest bytes moved."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from constraints.errors import TimeLimitError
from planner.candidates.candidate import Candidate, Menu
from planner.problem.arrays import Bools, Floats, Ints
from planner.solver.engine import Engine
from planner.solver.fastest import Found, GaveUpError, NoPlanError, fastest_plan
from planner.solver.goal import Goal
from planner.solver.master import Master
from planner.solver.model.model import Model
from planner.solver.policies.move_costs import MoveCosts, best_assignment
from planner.solver.policies.previous_plan import PreviousPlan
from planner.solver.search import Search
from planner.solver.simplify import cheaper, with_caches_fitted
from planner.solver.solution import Solution, Starts
from planner.solver.space import Space
from planner.solver.variant import Variant, split_menus


class Stable(Goal):
    def __init__(self, ceiling_ms: float, costs: MoveCosts, world: int, tables: int) -> None:
        super().__init__(ceiling_ms)
        self._costs = costs
        self.away: Bools = np.ones((tables, world), dtype=bool)
        for table, past in costs.previous.old_placements.items():
            self.away[table, [rank for rank in past.placement.ranks if rank < world]] = False

    def score(self, solution: Solution) -> tuple[float, ...]:
        placed = list(enumerate(zip(solution.candidates, solution.starts, strict=True)))
        return (
            sum(self._costs.loses_state(table, candidate) for table, (candidate, _) in placed),
            sum(self._costs.cost(table, *choice) for table, choice in placed),
            solution.ms_with_margins,
        )

    def is_ideal(self, solution: Solution) -> bool:
        return not any(self.score(solution)[:2])

    def set_for_master(self, master: Master) -> None:
        master.minimise_cost(of_type=0.0)

    def set_for_model(self, model: Model) -> None:
        self._costs.minimise(model)


def fastest_keeping_state(
    whole: Variant, fresh: Found, previous: PreviousPlan, engine: Engine
) -> Found:
    """The fastest plan into which a checkpoint loads, or else the fresh one."""
    # Judged once, on all candidates: a stage or a type that lacks the right one must then fail.
    kept = previous.keepable(replace(whole, narrow=True, twins=True).menus)

    def loses(table: int, candidate: Candidate) -> bool:
        return table in kept and previous.loses_state(
            table, candidate.sharding_type, candidate.pieces
        )

    def loadable(menus: Sequence[Menu]) -> list[Menu]:
        return split_menus(menus, lambda table, candidate: not loses(table, candidate))

    if not any(loses(*one) for one in enumerate(fresh.plan.candidates)):
        return fresh._replace(variant=fresh.variant.narrowed(loadable))
    with suppress(NoPlanError, GaveUpError, TimeLimitError):
        return fastest_plan(whole.narrowed(loadable), engine, until_proven=False).fastest
    return fresh


def closest(
    variant: Variant,
    fastest: Solution,
    ceiling_ms: float,
    previous: PreviousPlan,
    keeps_state: bool,
    engine: Engine,
) -> Solution:
    """The plan closest to the previous one within `ceiling_ms`.

    It searches from both the previous plan and the fastest, and then moves tables back singly.
    """
    costs, tables = MoveCosts(previous, keeps_state), len(fastest.candidates)
    # Each table needs its own menu, since alike tables were placed differently.
    space = costs.charged(variant.by_table().space)
    goal = Stable(ceiling_ms, costs, space.ranks.world, tables)
    search = Search(space, engine, goal, fastest)
    search.start_with(*_as_before(search.space, fastest, previous), ceiling_ms)
    starts = renumbered(space, fastest, ~goal.away)
    search.start_with(search.space.picks_of(fastest.candidates), starts, fastest.step_ms)
    search.run()
    best = search.incumbent.best or fastest
    best = min(best, cheaper(space, best, ceiling_ms, goal.away, engine), key=goal.score)
    changed = [t for t, one in enumerate(best.candidates) if not previous.is_as_before(t, one)]
    best = with_caches_fitted(space, best, changed)
    ordered = [costs.in_best_order(t, best.candidates[t], best.starts[t]) for t in range(tables)]
    return best._replace(starts=ordered)


def renumbered(space: Space, plan: Solution, held: Bools) -> list[Starts]:
    """The plan's starts, with alike hosts and each host's ranks swapped to find the old weights.

    `held` says, by table and rank, where those weights are. The result may break a pin.
    """
    local, tables = space.ranks.local, len(held)
    worth: Floats = np.zeros(held.shape)
    for table, pick in enumerate(space.picks_of(plan.candidates).tolist()):
        # Whole numbers add up exactly, in any order.
        np.add.at(worth[table], list(plan.ranks(table)), round(space.move_cost[pick] * 2**30))
    worth, held = worth.reshape(tables, -1, local), held.reshape(tables, -1, local)
    kinds = space.ranks.host_class[::local]
    kept = np.where(kinds[:, None] == kinds, worth.sum(axis=2).T @ held.any(axis=2), -np.inf)
    rank_of = [
        new * local + rank
        for host, new in enumerate(best_assignment(kept))
        for rank in best_assignment(worth[:, host].T @ held[:, new])
    ]
    return [
        tuple(rank_of[start] // one.span * one.span for start in own)
        for one, own in zip(plan.candidates, plan.starts, strict=True)
    ]


def _as_before(
    space: Space, fastest: Solution, previous: PreviousPlan
) -> tuple[Ints, list[Starts]]:
    """Each table's old candidate and starts or, where the job lacks those, a fresh candidate."""
    picks, ranks = space.picks_of(fastest.candidates), space.ranks
    starts = list[Starts]([()] * len(picks))
    for table, past in previous.old_placements.items():
        own = range(space.edges[table], space.edges[table + 1])
        alike = [c for c in own if previous.has_old_shape(table, space.candidates[c])]
        if alike:
            # A cache of another size moves no weights.
            picks[table] = min(
                alike, key=lambda c: abs(previous.cache_change(table, space.candidates[c]))
            )
            span = space.span[picks[table]]
            if all(start % span == 0 and start < ranks.world for start in past.starts):
                starts[table] = past.starts
    return picks, starts
