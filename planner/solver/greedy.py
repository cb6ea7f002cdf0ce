"""Places the relaxation's picks, largest first, to give CP-SAT a valid plan to start from."""

import numpy as np

from planner.candidates.candidate import Candidate
from planner.solver.layout import Layout, cache_padding, host_bytes
from planner.solver.relaxation import Relaxed
from planner.solver.space import Choice, Space


def place(space: Space, relaxed: Relaxed, memory_weight: float) -> Layout | None:
    """`memory_weight` says how much even memory counts beside even time."""
    row_of = {menu: row for row, menu in enumerate(space.menus)}
    picks = [menu.candidates[i] for menu, i in zip(space.menu_of, relaxed.picks, strict=True)]
    ms_per_byte = memory_weight * relaxed.bound_ms / max(1.0, float(space.device_room.mean()))

    def urgency(table: int) -> tuple[bool, int, float]:
        pick = picks[table]
        return pick.leaves_empty, -pick.span, -(min(pick.ms) + ms_per_byte * pick.device.full)

    layout = Layout(space)
    for table in sorted(range(len(picks)), key=urgency):
        if _try(layout, table, picks[table], ms_per_byte):
            continue
        menu = space.menu_of[table]
        costs = relaxed.costs[row_of[menu]]
        others = [menu.candidates[i] for i in costs.argsort(kind="stable") if np.isfinite(costs[i])]
        if not any(_try(layout, table, other, ms_per_byte) for other in others):
            return None
    if any(len(ranks) < space.world for ranks in layout.reached_ranks().values()):
        return None
    gapped = [choice for choice in layout.choices.values() if choice.candidate.leaves_empty]
    barred = {candidate: layout.shelter(candidate)[1] for candidate in {c for c, _ in gapped}}
    return layout if all(barred[c].isdisjoint(starts) for c, starts in gapped) else None


def _try(layout: Layout, table: int, candidate: Candidate, ms_per_byte: float) -> bool:
    if not layout.agrees_with(candidate):
        return False
    starts: list[int] = []
    while len(starts) < candidate.pieces:
        start = _best_start(layout, candidate, starts, ms_per_byte)
        if start is None:
            break
        layout.load(candidate, start, 1)
        starts.append(start)
    for start in starts:
        layout.load(candidate, start, -1)
    if len(starts) < candidate.pieces:
        return False
    layout.add(table, Choice(candidate, tuple(sorted(starts))))
    return True


def _best_start(
    layout: Layout, candidate: Candidate, taken: list[int], ms_per_byte: float
) -> int | None:
    space, span = layout.space, candidate.span
    sites = space.world // span
    free = space.device_room - layout.device
    free -= candidate.device.full if span == 1 else np.tile(candidate.device.by_rank(), sites)
    for group, by_width in layout.caches.items():
        if candidate.cache_column and group == candidate.group:
            added = np.tile(candidate.cache_column.by_rank(), sites)
            by_width = {**by_width, candidate.width: by_width.get(candidate.width, 0) + added}
        free -= cache_padding(by_width)

    score = layout.ms + space.ms_by_rank(candidate) - ms_per_byte * free
    score[free < 0] = np.inf
    if candidate.host.full:
        full = layout.host + host_bytes(candidate, space) > space.host_room
        score[np.repeat(full, space.local)] = np.inf
    if candidate.one_host and taken:
        score[np.arange(space.world) // space.local != taken[0] // space.local] = np.inf
    if span > 1:
        score = score.reshape(sites, span).max(axis=1)
    if candidate.leaves_empty:
        sheltered, barred = layout.shelter(candidate)
        score[~np.isin(np.arange(sites) * span, list(sheltered - barred))] = np.inf
    if candidate.exchange is not None:
        reached = [*layout.reached_ranks()[candidate.exchange], *taken]
        elsewhere = np.where(np.isin(np.arange(sites) * span, reached), np.inf, score)
        score = elsewhere if np.isfinite(elsewhere).any() else score
    site = int(score.argmin())
    return site * span if np.isfinite(score[site]) else None
