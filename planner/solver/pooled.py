"""A linear program that pools the ranks of each class of hosts, and so puts a price on every load.

At any prices, the cheapest candidates' cost less the worth of all memory bounds the step from below
(Lagrangian duality). The best prices come from column generation over a few groups of menus.
"""

from collections.abc import Hashable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from planner.candidates.candidate import DEVICE, TIME
from planner.problem.arrays import Bools, Floats, Ints
from planner.solver.engine import Engine
from planner.solver.linear_program import minimise
from planner.solver.space import Space

_GROUPS, _MOST_ITERATIONS, _TOLERANCE = 16, 80, 1e-4
# The LP may overfill all memory once at this many times the step, so that it always has a solution.
_OVERFILL_PRICE = 1e6
# Keeps rounding from lifting a bound above the optimum.
SAFETY = 1 - 1e-9


class Prices(NamedTuple):
    """The LP's dual prices, with the candidates' costs and lower bounds that they give."""

    # By dimension and class: the ms of step that one more ms or byte on one rank is worth.
    of_load: Floats
    # By candidate: what its load costs at these prices, on the class where that is least.
    cost: Floats
    # By candidate: no plan that takes it has a shorter step.
    floor_ms: Floats
    # The lower bound on the step of any plan.
    bound_ms: float

    def only(self, kept: Ints | Bools) -> "Prices":
        return self._replace(cost=self.cost[kept], floor_ms=self.floor_ms[kept])


def prices_of(space: Space, engine: Engine) -> Prices:
    pooled = _Pooled(space)
    if not np.isfinite(space.least_by_menu(pooled.closed.min(axis=1))).all():
        return Prices(pooled.even, space.cost, np.full(len(space.menu), np.inf), np.inf)
    prices = pooled.best_prices(engine)
    cost = pooled.costs(prices).min(axis=1)
    worth_ms = float((prices[space.device :] * space.ranks.class_memory).sum())
    floor_ms = np.maximum(_with_types(space, cost * SAFETY) - worth_ms, least_step_ms(space))
    return Prices(prices, cost, floor_ms, float(space.least_by_menu(floor_ms).max()))


def least_step_ms(space: Space) -> Floats:
    """The step of a job that had only one table, with each of the candidates."""
    stacked = -(-space.pieces // space.sites)
    piece_ms = space.most[..., TIME].min(axis=1).sum(axis=1)
    fixed_ms = (space.features.of_kind @ space.features.ms)[space.kind]
    return np.asarray((stacked * piece_ms + fixed_ms + space.base_ms) * SAFETY)


def open_classes(space: Space) -> Bools:
    """By candidate and class of hosts: whether a piece fits there, and its pins allow it."""
    ranks = space.ranks
    fits = space.most[:, :1, DEVICE] <= ranks.largest_device
    fits[space.world_wide] = True
    for index in np.flatnonzero(space.ruled[space.menu]).tolist():
        span = int(space.span[index])
        sites = space.candidates[index].rank_rules.sites(span, ranks.world)
        fits[index] &= np.bincount(ranks.host_class, sites.repeat(span)) > 0
    return np.asarray(fits)


def shards_by_class(space: Space) -> Ints:
    """By candidate and class: a table's shards there, if the class gets all that it can."""
    span = np.where(space.world_wide[:, None], space.ranks.class_size, space.span[:, None])
    return np.asarray(space.pieces[:, None] * span)


class _Pooled:
    """The linear program, solved by column generation."""

    def __init__(self, space: Space) -> None:
        self._space, ranks = space, space.ranks
        self._wide = space.world_wide
        # By candidate, class and cost: the sum over a table's shards.
        self._loads = space.mean * shards_by_class(space)[..., None]
        self._contention = self._loads[..., TIME].sum(axis=-1) * space.contention / ranks.world
        self.closed = np.where(open_classes(space), 0.0, np.inf)
        # Prices at which all ranks' time is worth the same, and memory nothing.
        self.even = np.zeros((space.device + 2, len(ranks.class_size)))
        self.even[: space.device] = 1 / ranks.world

    def costs(self, prices: Floats) -> Floats:
        """By candidate and class: the price of a table's load if it goes to that class."""
        costs = np.einsum("ckx,cxk->ck", self._loads, prices[self._space.dimensions])
        costs += self._contention
        costs[self._wide] = costs[self._wide].sum(axis=1, keepdims=True)
        return np.asarray(costs + self.closed)

    def best_prices(self, engine: Engine) -> Floats:
        space, prices, columns = self._space, self.even, []
        memory, phases = space.ranks.class_memory, space.device
        best_ms, best, upper_ms, unit_ms = -np.inf, prices, np.inf, 0.0
        for _ in range(_MOST_ITERATIONS):
            cost_ms, column = self._cheapest_choices(prices)
            columns.append(column)
            unit_ms = unit_ms or cost_ms or 1.0
            if (bound_ms := cost_ms - float((prices[phases:] * memory).sum())) > best_ms:
                best_ms, best = bound_ms, prices
            engine.charge(calls=300, cells=self._loads.size + len(columns) * column.size)
            if best_ms >= min(upper_ms * (1 - _TOLERANCE), space.worst_ms) or engine.out_of_time():
                break
            upper_ms, prices = self._best_mix(np.array(columns), unit_ms)
        return best

    def _cheapest_choices(self, prices: Floats) -> tuple[float, Floats]:
        """Takes each menu's cheapest candidate, and returns their cost and the LP's columns.

        A column is the load of one group of menus, followed by its contention.
        """
        space, costs = self._space, self.costs(prices)
        picks = space.cheapest_by_menu(costs.min(axis=1))
        classes = np.arange(costs.shape[1])
        there = self._wide[picks, None] | (costs[picks].argmin(axis=1)[:, None] == classes)
        tables = there * space.counts[:, None]
        groups = np.arange(len(picks)) % _GROUPS
        column = np.zeros((groups.max() + 1, prices.size + 1))
        rows = space.dimensions[picks, None] * len(classes) + classes[:, None]
        np.add.at(column, (groups[:, None, None], rows), self._loads[picks] * tables[..., None])
        column[:, -1] = np.bincount(groups, (self._contention[picks] * tables).sum(axis=1))
        return float(costs[picks].min(axis=1) @ space.counts), column

    def _best_mix(self, columns: Floats, unit_ms: float) -> tuple[float, Floats]:
        """The least step of any mix of each group's columns, and the prices that prove it."""
        phases, ranks = self._space.device, self._space.ranks
        (count, groups, _), classes = columns.shape, len(ranks.class_size)
        units = np.vstack([np.tile(ranks.class_size * unit_ms, (phases, 1)), ranks.class_memory])
        units = np.maximum(units, 1e-12).ravel()
        columns = columns.reshape(count * groups, -1)
        # One more variable is each phase's time, and the last is the overfill of all memory.
        limits = -np.eye(phases + 1)[[*range(phases), phases, phases]].repeat(classes, axis=0)
        whole = np.hstack([np.tile(np.eye(groups), count), np.zeros((groups, phases + 1))])
        matrix = np.vstack([np.hstack([(columns[:, :-1] / units).T, limits]), whole])
        objective = np.concatenate([columns[:, -1] / unit_ms, np.ones(phases), [_OVERFILL_PRICE]])
        upper = np.concatenate([np.zeros(phases * classes), np.ones(2 * classes + groups)])
        lower = np.concatenate([np.full(len(units), -np.inf), np.ones(groups)])
        bounds = np.zeros_like(objective), np.full_like(objective, np.inf)
        found = minimise(objective, bounds, matrix, (lower, upper), "use_preprocessing:false")
        if found is None:
            return -np.inf, self.even
        duals = np.maximum(-found.duals[: len(units)], 0).reshape(-1, classes)
        # A phase's prices may sum to 1 whether or not the mix uses it.
        duals[:phases] += np.maximum(1 - duals[:phases].sum(axis=1, keepdims=True), 0) * (
            ranks.class_size / ranks.world
        )
        duals[:phases] /= duals[:phases].sum(axis=1, keepdims=True)
        return found.objective * unit_ms, duals * unit_ms / units.reshape(duals.shape)


def _with_types(space: Space, cost: Floats) -> Floats:
    """By candidate: the least cost of all tables if one takes it, the types' fixed times included.

    At given prices the collections are independent, and each has few enough sets of types to list.
    """
    features = space.features
    is_type = np.array([feature.name == "type" for feature in features.names])
    type_of = (features.of_kind & is_type).argmax(axis=1)[space.kind]
    collections: dict[Hashable, list[int]] = {}
    for feature in np.unique(type_of).tolist():
        collections.setdefault(features.names[feature].collection, []).append(feature)
    total, regret = space.base_ms, np.zeros(len(cost))
    for types in collections.values():
        own = np.flatnonzero(np.isin(type_of, types))
        menus, row = np.unique(space.menu[own], return_inverse=True)
        column = np.searchsorted(types, type_of[own])
        cheapest, others = np.full((2, len(menus), len(types)), np.inf)
        np.minimum.at(cheapest, (row, column), cost[own])
        for size in range(1, len(types) + 1):
            for some in map(list, combinations(range(len(types)), size)):
                best = cheapest[:, some].min(axis=1)
                paid = features.ms[types][some].sum() + best @ space.counts[menus]
                if paid < np.inf:
                    others[:, some] = np.minimum(others[:, some], (paid - best)[:, None])
        regret[own] = others[row, column] + cost[own]
        total += regret[own].min()
        regret[own] -= regret[own].min()
    return total + regret
