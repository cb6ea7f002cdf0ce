"""Finds ranks for one table in a layout, without CP-SAT."""

import math

import numpy as np

from planner.candidates.candidate import Candidate
from planner.cost.batch import Floats, Ints
from planner.solver.layout import FLOAT_SLACK, Layout, cache_padding, host_bytes
from planner.solver.space import Choice


def fit(
    layout: Layout, candidate: Candidate, target_ms: float | None, ms_per_byte: float = 0.0
) -> tuple[Choice | None, float]:
    """Where the pieces go, and by how much they pass the target. The layout stays as it is.

    With a target, each piece takes the first site that keeps within it. Otherwise it takes the
    least loaded, where a free byte counts for `ms_per_byte`.
    """
    if not layout.agrees_with(candidate):
        return None, math.inf
    limit_ms = -math.inf if target_ms is None else target_ms * FLOAT_SLACK
    starts: list[int] = []
    slowest_ms = 0.0
    while len(starts) < candidate.pieces:
        if starts:
            layout.load(candidate, starts[-1], 1)
        scores = _scores(layout, candidate, starts, ms_per_byte if target_ms is None else 0.0)
        site = int(scores.argmin())
        if scores[site] == math.inf:
            starts.append(-1)
            break
        if scores[site] <= limit_ms:
            site = int(((scores <= limit_ms) & (scores < math.inf)).argmax())
        slowest_ms = max(slowest_ms, float(scores[site]))
        starts.append(site * candidate.span)
    for start in starts[:-1]:
        layout.load(candidate, start, -1)
    if starts[-1] < 0:
        return None, math.inf
    overshoot = 0.0 if target_ms is None else max(0.0, slowest_ms - limit_ms)
    return Choice(candidate, tuple(sorted(starts))), overshoot


def _scores(layout: Layout, candidate: Candidate, taken: list[int], ms_per_byte: float) -> Floats:
    """By site: its slowest rank with one more piece, or infinity if the piece cannot go there."""
    free = _free_after(layout, candidate)
    scores = layout.ms + layout.space.ms_by_rank(candidate)
    if ms_per_byte:
        scores -= ms_per_byte * free
    scores[free < 0] = np.inf
    if candidate.span > 1:
        scores = scores.reshape(-1, candidate.span).max(axis=1)
    if candidate.host.full or candidate.one_host or candidate.needy:
        _close_forbidden_sites(scores, layout, candidate, taken)
    if candidate.bonds:
        scores[~layout.groups.open_sites(candidate, taken)] = np.inf
    return scores


def _free_after(layout: Layout, candidate: Candidate) -> Ints:
    sites = layout.space.world // candidate.span
    free = layout.space.device_room - layout.device
    if candidate.device.full_count == candidate.span and candidate.device.uneven is None:
        free -= candidate.device.full
    else:
        free.reshape(sites, -1)[:] -= candidate.device.by_rank()
    for group, by_width in layout.caches.items():
        if candidate.cache_column and group == candidate.group:
            added = np.tile(candidate.cache_column.by_rank(), sites)
            by_width = {**by_width, candidate.width: by_width.get(candidate.width, 0) + added}
        if len(by_width) > 1:
            free -= cache_padding(by_width)
    return free


def _close_forbidden_sites(
    scores: Floats, layout: Layout, candidate: Candidate, taken: list[int]
) -> None:
    space = layout.space
    starts = np.arange(0, space.world, candidate.span)
    if candidate.host.full:
        full = layout.host + host_bytes(candidate, space) > space.host_room
        scores[full.any() if len(starts) == 1 else full[starts // space.local]] = np.inf
    if candidate.one_host and taken:
        scores[starts // space.local != taken[0] // space.local] = np.inf
    if candidate.leaves_empty:
        sheltered, barred = layout.shelter(candidate)
        scores[~np.isin(starts, list(sheltered - barred))] = np.inf
    if candidate.exchange is not None:
        reached = np.isin(starts, [*layout.reached_ranks()[candidate.exchange], *taken])
        if np.isfinite(scores[~reached]).any():
            scores[reached] = np.inf
