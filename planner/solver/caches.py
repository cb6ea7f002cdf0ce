"""Gives the device memory that a plan leaves over to its caches."""

import heapq
from collections.abc import Iterable

import numpy as np

from planner.candidates.candidate import Candidate
from planner.cost.batch import Floats
from planner.solver.layout import Layout
from planner.solver.space import Choice


def fit_caches(layout: Layout, tables: Iterable[int]) -> None:
    """The search minds only the slowest rank. This goes size by size, the best buys first.

    A larger cache slows no shard, so only memory can refuse it.
    """
    offers = []
    for table in [table for table in tables if layout.choices[table].candidate.load_factor]:
        chosen = layout.choices[table].candidate
        enough = (one for one in _sizes(layout, table) if _as_fast(one, chosen))
        _resize(layout, table, next(enough, chosen))
        offers += _next_size(layout, table)
    heapq.heapify(offers)
    while offers:
        _, table, larger = heapq.heappop(offers)
        before = layout.choices[table].candidate
        _resize(layout, table, larger)
        if layout.excess().max() > 0:
            _resize(layout, table, before)
        else:
            for offer in _next_size(layout, table):
                heapq.heappush(offers, offer)


def _resize(layout: Layout, table: int, candidate: Candidate) -> None:
    layout.add(table, Choice(candidate, layout.remove(table).starts))


def _sizes(layout: Layout, table: int) -> list[Candidate]:
    """The table's choice with each size of cache, from the smallest."""
    shape = layout.choices[table].candidate.shape
    return [one for one in layout.space.menu_of[table].candidates if one.shape == shape]


def _as_fast(one: Candidate, other: Candidate) -> bool:
    return bool(np.all(_shard_ms(one) <= _shard_ms(other)))


def _shard_ms(candidate: Candidate) -> Floats:
    return np.array(candidate.ms) if candidate.block_ms is None else candidate.block_ms


def _next_size(layout: Layout, table: int) -> list[tuple[float, int, Candidate]]:
    """The smallest cache that is faster, if there is one, with its time for each added byte."""
    old = layout.choices[table].candidate
    for new in _sizes(layout, table):
        if not _as_fast(old, new):
            change_ms = float((_shard_ms(new) - _shard_ms(old)).mean()) * new.span
            return [(change_ms / max(1, new.device.total - old.device.total), table, new)]
    return []
