"""Shrinks a job to a size that CP-SAT can take: fewer candidates, and small tables in bundles."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.candidates.candidate import CACHE_COLUMN, DEVICE, HOST, TIME
from planner.problem.arrays import Bools, Floats, Ints
from planner.solver.pooled import Prices
from planner.solver.space import Space


class Bundles(NamedTuple):
    """Tables of one bundle take their candidates together, by one variable of the master model."""

    # By candidate.
    variable: Ints
    # By menu: whether it is in no bundle, so that each of its candidates has its own variable.
    single: Bools


def stand_ins(space: Space, prices: Prices, length: int) -> Ints:
    """For each candidate, the most similar one on a shortlist of about `length`.

    The list has each table's cheapest candidate of every type. The rest of it are those that are
    split more finely than all cheaper ones, by the most and at the least cost.
    """
    group = space.menu * (2 * space.family.max() + 2) + space.family
    # Pins can call for offloading where the prices see no need.
    group += (space.family.max() + 1) * (space.ruled[space.menu] & space.uses("offload"))
    order = np.lexsort((prices.cost, space.cost, group))
    group, step_ms, ranks = group[order], prices.bound_ms or 1.0, space.ranks
    shard = _shares(space, prices)[:, order]
    # By how much a candidate's shard is smaller than that of the nearest cheaper one.
    relief, nearest = np.full(len(order), np.inf), np.arange(len(order))
    for distance in range(1, len(order)):
        later = np.flatnonzero(group[distance:] == group[:-distance]) + distance
        if not len(later):
            break
        smaller = (shard[:, later - distance] - shard[:, later]).max(axis=0)
        closer = smaller < relief[later]
        relief[later[closer]], nearest[later[closer]] = smaller[closer], later[closer] - distance

    regret = np.clip(prices.floor_ms[order] / step_ms - 1, 0, 1e9)
    merit = relief * np.sqrt(space.counts[space.menu[order]]) / (1 + 10 * regret)
    length = max(length, np.isinf(relief).sum() + length // 2 // len(ranks.class_size))
    listed = np.argsort(-merit, kind="stable")[:length]
    nearest[listed] = listed
    while (nearest != nearest[nearest]).any():
        nearest = nearest[nearest]
    return order[nearest][np.argsort(order)]


def optimistic(space: Space, stand_in: Ints) -> Space:
    """Relaxes the space: a stand-in gets as finely split and as light as any it stands for."""
    pieces = space.pieces.copy()
    np.lcm.at(pieces, stand_in, space.pieces)

    def lightest(costs: Floats) -> Floats:
        own = costs * space.pieces[:, None, None]
        least = own.copy()
        np.minimum.at(least, stand_in, own)
        return np.asarray(least / pieces[:, None, None])

    return replace(space.resized(lightest), pieces=pieces)


def inflated(space: Space, of_time: float, of_memory: float, step_ms: float) -> Space:
    """The job with its caches padded, and with large pieces larger, since they pack badly."""
    cached = [(index, one) for index, one in enumerate(space.candidates) if one.cached]
    widest: dict[Hashable, int] = defaultdict(int)
    for _, one in cached:
        widest[one.group] = max(widest[one.group], one.width)
    padding = np.zeros_like(space.mean)
    for index, one in cached:
        padding[index, :, DEVICE] = (widest[one.group] - one.width) * one.costs[0, 0, CACHE_COLUMN]
    # The local search can put shards of one width together, and so avoid part of it.
    padding[~(space.world_wide | space.ruled[space.menu])] *= min(1, 10 * of_time)

    # Even small pieces leave some memory unused.
    of_step = space.most[..., TIME].sum(axis=-1, keepdims=True) / step_ms
    of_device = 0.1 + space.most[..., DEVICE] / max(space.ranks.device_bytes.min(), 1)
    growth = np.ones_like(space.mean)
    growth[..., TIME] += of_time * np.minimum(of_step, 1)
    growth[..., DEVICE] += of_memory * np.minimum(of_device, 1)
    growth[space.world_wide] = 1
    return space.resized(lambda costs: (costs + padding) * growth)


def bundles_of(space: Space, prices: Prices, unbundled: int) -> Bundles:
    """Bundles all but the largest tables with those that prefer the same kinds of candidate.

    A table has several candidates of one type because its shards are large. Such tables stay
    single more readily, and else join only tables whose shards are about as large.
    """
    bulk = space.counts * space.least_by_menu(prices.cost)
    place = np.argsort(np.argsort(-bulk, kind="stable"))
    by_preference = np.lexsort((prices.cost, space.cost, space.menu))
    share = _shares(space, prices).max(axis=0)[by_preference]
    sizes = np.log2(share.clip(0.1)).astype(int).tolist()
    kinds, names = space.family[by_preference].tolist(), list[Hashable]()
    single = space.ruled | (place < unbundled)
    for menu, (first, end) in enumerate(pairwise(space.edges.tolist())):
        own = [(kind, kinds[first:i].count(kind)) for i, kind in enumerate(kinds[first:end], first)]
        several = any(earlier for _, earlier in own)
        single[menu] |= several and place[menu] < 3 * unbundled
        bundle = (tuple(own[:2]), frozenset(own), several and sizes[first])
        names += range(first, end) if single[menu] else [(bundle, kind) for kind in own]
    numbers: dict[Hashable, int] = {}
    variable = np.array([numbers.setdefault(name, len(numbers)) for name in names])
    return Bundles(variable[np.argsort(by_preference)], single)


def _shares(space: Space, prices: Prices) -> Floats:
    """By candidate: its largest shard's share of half the step, of a device and of a host."""
    return np.array(
        [
            2 * space.most[..., TIME].sum(axis=-1).max(axis=1) / (prices.bound_ms or 1.0),
            space.most[:, 0, DEVICE] / max(space.ranks.device_bytes.max(), 1),
            space.most[:, 0, HOST] / max(space.ranks.host_bytes.max(), 1),
        ]
    )
