"""Last changes to a finished plan, one table at a time, that keep its step within a ceiling."""

import heapq
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from planner.candidates.candidate import TIME
from planner.problem.arrays import Bools, Floats, Ints
from planner.solver.engine import SOLVED, Engine
from planner.solver.layout import Layout, layout_of
from planner.solver.model.model import Model, variables_of
from planner.solver.moves import Moves
from planner.solver.pooled import least_step_ms
from planner.solver.sites import Sites
from planner.solver.solution import FLOAT_SLACK, Solution
from planner.solver.space import Space


def with_ties_broken(space: Space, solution: Solution, engine: Engine) -> Solution:
    """Simplifies without a longer step: fewer offloaded tables, then shards, then types."""
    picks = space.picks_of(solution.candidates)
    space = space.only(space.within(space.used_by(picks) | space.features.free))
    space = space.only(least_step_ms(space) <= solution.step_ms * FLOAT_SLACK)
    if variables_of(space) <= engine.parameters.small_model and not engine.out_of_time():
        model = Model(space, solution.step_ms, solution)
        model.minimise_complexity(offloading_first=True)
        solver, status = engine.run(model.cp, engine.parameters.model_work / 4)
        found = model.solution(solver) if status in SOLVED and not engine.cut_short else solution
        solution = found if found.step_ms <= solution.step_ms * FLOAT_SLACK else solution
    shards = space.pieces * space.span
    offloaded = np.array([one.offloaded for one in space.candidates])
    space = replace(space, cost=shards + (shards.max() + 1.0) * offloaded)
    solution = cheaper(space, solution, solution.step_ms, None, engine)
    return with_caches_fitted(space, solution, range(len(picks)))


def cheaper(
    space: Space, solution: Solution, ceiling_ms: float, away: Bools | None, engine: Engine
) -> Solution:
    """Moves each table in turn to the cheapest valid choice, by `Space.cost` and `move_cost`."""
    picks = space.picks_of(solution.candidates)
    dearest = -space.least_by_menu(
        np.where(
            np.isin(range(len(space.menu)), picks),
            -space.cost - space.move_cost * space.pieces * space.span,
            np.inf,
        )
    )
    kept = space.cost < dearest[space.menu]
    kept[picks] = True
    space, picks = space.only(kept), np.cumsum(kept)[picks] - 1
    layout = layout_of(space, picks, solution.starts, solution.step_ms)
    sites, random = Sites(layout, picks), np.random.default_rng(0)
    moves = Moves(layout, sites, np.zeros_like(layout.load), away, engine, random)
    # The costs only choose among sites that have room.
    moves.weight *= 1e9 * (1 + space.move_cost.max())
    moves.target[layout.phases :] = layout.capacity

    def cost_of(table: int) -> float:
        moved = 0 if away is None else away[table] @ layout.shards[:, table]
        return float(space.cost[layout.picks[table]] + space.move_cost[layout.picks[table]] * moved)

    # Tables that are alike, and placed alike, need to fail only once.
    failed, end = (
        set[tuple[int, int]](),
        engine.work + engine.parameters.work * engine.parameters.limited_gain,
    )
    for table in sorted(range(len(picks)), key=cost_of, reverse=True):
        menu, before = space.menu_of[table], cost_of(table)
        own = np.arange(space.edges[menu], space.edges[menu + 1])
        own = own[np.argsort(space.cost[own], kind="stable")]
        for candidate in own[space.cost[own] < before * (1 - 1e-12)].tolist():
            if (picks[table], candidate) in failed or engine.work > end or engine.out_of_time():
                continue
            peaks, work = layout.load[: layout.phases].max(axis=1), engine.work
            spare = (ceiling_ms - layout.fixed_ms()) / layout.unit_ms / max(peaks.sum(), 1e-300)
            moves.target[: layout.phases] = peaks[:, None] * spare
            old = layout.remove(table)
            moves.place(table, candidate)
            if cost_of(table) < before and _is_valid(layout, ceiling_ms) and sites.hold():
                end += engine.work - work
                break
            failed.add((picks[table], candidate))
            layout.remove(table)
            layout.add(table, *old)
    return layout.solution(layout.used())


def _is_valid(layout: Layout, ceiling_ms: float) -> bool:
    used, chosen = layout.used(), layout.space.candidates
    if layout.step_ms(used) > ceiling_ms * FLOAT_SLACK or not layout.fits(used):
        return False
    local = layout.space.ranks.local
    return layout.is_safe() and all(
        len({start // local for start in starts}) == 1
        for pick, starts in zip(layout.picks, layout.starts, strict=True)
        if len(starts) > 1 and chosen[pick].one_host
    )


def with_caches_fitted(space: Space, solution: Solution, tables: Iterable[int]) -> Solution:
    """Gives the memory that a plan leaves over to these tables' caches, the best gain a byte first.

    A larger cache slows no shard, so only memory can refuse it.
    """
    sized = [table for table in tables if solution.candidates[table].load_factor]
    if not sized:
        return solution
    picks = space.picks_of(solution.candidates)
    layout = layout_of(space, picks, solution.starts, solution.step_ms)
    ms: Floats = space.mean[..., TIME].sum(axis=(1, 2)) * space.span

    def sizes_of(table: int) -> Ints:
        """The table's candidates that differ only in cache size, the smallest first."""
        own = np.flatnonzero(space.menu == space.menu_of[table])
        return own[[one.shape == solution.candidates[table].shape for one in space.candidates[own]]]

    def next_size(table: int) -> list[tuple[float, int, int]]:
        """The smallest cache that is faster, if there is one, with its time for each added byte."""
        old, sizes = layout.picks[table], sizes_of(table)
        added = [
            space.candidates[one].device_bytes - space.candidates[old].device_bytes for one in sizes
        ]
        faster = ((ms[new] - ms[old], new, size) for new, size in zip(sizes, added, strict=True))
        return [(change / max(1, size), table, new) for change, new, size in faster if change < 0][
            :1
        ]

    offers = []
    for table in sized:
        sizes = sizes_of(table)
        layout.add(table, sizes[ms[sizes] <= ms[picks[table]]][0], layout.remove(table)[1])
        offers += next_size(table)
    heapq.heapify(offers)
    while offers:
        _, table, larger = heapq.heappop(offers)
        old, starts = layout.remove(table)
        layout.add(table, larger, starts)
        if layout.fits(layout.used()):
            for offer in next_size(table):
                heapq.heappush(offers, offer)
        else:
            layout.add(table, old, layout.remove(table)[1])
    return layout.solution(layout.used())
