"""A job's candidates as arrays, which is how the LP, the models and the local search read them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.candidates.candidate import CACHE_COLUMN, DEVICE, TIME, Candidate, Menu
from planner.candidates.legal import USUAL_NARROWEST
from planner.cost.calibrated import base_ms, contention, fixed_ms, offload_margin, type_margin
from planner.cost.phases import Phase, phases_of
from planner.problem.arrays import Bools, Floats, Ints
from planner.problem.problem import Cluster
from planner.problem.traits import Traits
from planner.solver.ranks import Ranks, ranks_of

# Stands for all phases that take every rank equally long, since those can be summed as one.
LEVEL = Phase("outputs")
_BY_CANDIDATE = (
    *("candidates", "menu", "pieces", "span", "kind", "dimensions", "least", "mean", "most"),
    *("first", "cost", "move_cost"),
)


class Feature(NamedTuple):
    """Something that a plan pays for, or must agree on, once any table uses it."""

    # "type" and "setting" belong to a collection, and "narrow" and "offload" to the job.
    name: str
    collection: Hashable = None
    value: Hashable = None


@dataclass(frozen=True)
class Features:
    names: list[Feature]
    # The fixed time of each, and the share of the step that it must gain to be chosen.
    ms: Floats
    margin: Floats
    # By kind of candidate: which features it uses.
    of_kind: Bools
    # Of each of these lists, a plan may use one feature at most.
    exclusive: list[list[int]]

    @property
    def free(self) -> Bools:
        """Which features a plan can add at no cost, and without a clash."""
        settings = np.array([one.name == "setting" for one in self.names])
        return np.asarray((self.ms == 0) & (self.margin == 0) & ~settings)


@dataclass(frozen=True)
class Space:
    """What a search chooses from. Candidates are sorted by menu. `only()` may empty a menu.

    A rank's load has dimensions: the time of each phase, then device memory, then host memory.
    """

    ranks: Ranks
    # Only their tables and rank rules count here. `candidates` may be fewer than theirs.
    menus: Sequence[Menu]
    phases: list[Phase]
    features: Features
    # What every plan pays, and the share of the mean rank's time that it pays on top.
    base_ms: float
    contention: float

    # By candidate.
    candidates: NDArray[Any]
    menu: Ints
    pieces: Ints
    span: Ints
    # Candidates of one kind use the same features.
    kind: Ints
    # The dimension to which each of a shard's costs adds.
    dimensions: Ints
    # By candidate, class of hosts and cost: the least, mean, most and first of a piece's shards.
    # The mean is over the shards that lie in the class.
    least: Floats
    mean: Floats
    most: Floats
    first: Floats
    # What a policy charges for the candidate, and on top for each shard that is not where it was.
    cost: Floats
    move_cost: Floats

    def only(self, kept: Ints | Bools) -> "Space":
        """The same job with fewer candidates."""
        return replace(self, **{name: getattr(self, name)[kept] for name in _BY_CANDIDATE})

    def resized(self, change: Callable[[Floats], Floats]) -> "Space":
        """The same job with `change` applied to `least`, `mean`, `most` and `first`."""
        least, mean, most, first = map(change, (self.least, self.mean, self.most, self.first))
        return replace(self, least=least, mean=mean, most=most, first=first)

    def by_host(self) -> "Space":
        """The same job with each host as a class of its own. It undoes `resized`."""
        ranks = replace(self.ranks, host_class=np.arange(self.ranks.world) // self.ranks.local)
        least, mean, most, first = _summaries(
            self.candidates, ranks, self.phases[0].activity == "all"
        )
        return replace(self, ranks=ranks, least=least, mean=mean, most=most, first=first)

    @property
    def device(self) -> int:
        """The dimension of device memory. That of host memory is the next."""
        return len(self.phases)

    @cached_property
    def counts(self) -> Ints:
        """The number of tables of each menu."""
        return np.array([len(menu.tables) for menu in self.menus])

    @cached_property
    def menu_of(self) -> Ints:
        """Each table's menu."""
        tables = np.concatenate([menu.tables for menu in self.menus])
        return np.repeat(np.arange(len(self.menus)), self.counts)[np.argsort(tables)]

    @cached_property
    def edges(self) -> Ints:
        """Menu m has the candidates from `edges[m]` up to `edges[m + 1]`."""
        return np.searchsorted(self.menu, np.arange(len(self.menus) + 1))

    @property
    def has_empty_menu(self) -> bool:
        return not np.diff(self.edges).all()

    @property
    def world_wide(self) -> Bools:
        return np.asarray(self.span == self.ranks.world)

    @cached_property
    def sites(self) -> Ints:
        """For each candidate, the number of sites over which its pieces can spread."""
        world = self.ranks.world
        sites = world // self.span
        for index in np.flatnonzero(self.ruled[self.menu]).tolist():
            sites[index] = self.candidates[index].rank_rules.most_sites(self.span[index], world)
        return np.maximum(sites, 1)

    @cached_property
    def ruled(self) -> Bools:
        """Whether each menu's tables are pinned or in a group."""
        return np.array([menu.rank_rules is not None for menu in self.menus])

    @cached_property
    def family(self) -> Ints:
        """An id shared by candidates with the same collection, type and shared setting."""
        binding = [one.name in ("type", "setting") for one in self.features.names]
        of_kind = np.unique(self.features.of_kind[:, binding], axis=0, return_inverse=True)[1]
        return np.asarray(of_kind.ravel()[self.kind])

    def uses(self, name: str) -> Bools:
        """Whether each candidate uses a feature of this name."""
        named = np.array([one.name == name for one in self.features.names])
        return np.asarray((self.features.of_kind @ named)[self.kind])

    @cached_property
    def worst_ms(self) -> float:
        """An upper bound on the step of any plan."""
        slowest = self.most[..., TIME].max(axis=1).sum(axis=1) * self.pieces
        shards_ms = np.maximum.reduceat(slowest, self.edges[:-1]) @ self.counts
        return float(shards_ms * (1 + self.contention) + self.base_ms + self.features.ms.sum())

    def least_by_menu(self, values: Floats) -> Floats:
        return np.asarray(np.minimum.reduceat(values, self.edges[:-1]))

    def cheapest_by_menu(self, values: Floats) -> Ints:
        """Each menu's first candidate with the least value."""
        best = np.flatnonzero(values <= self.least_by_menu(values)[self.menu])
        return best[np.searchsorted(best, self.edges[:-1])]

    def sizes(self, costs: Floats, dimension: int) -> Floats:
        """By candidate and class of hosts: one dimension of `least`, `mean` or `most`."""
        return np.asarray(np.einsum("ckx,cx->ck", costs, self.dimensions == dimension))

    def used_by(self, candidates: Ints) -> Bools:
        """The features of a plan that takes these candidates."""
        kinds = np.bincount(self.kind[candidates], minlength=len(self.features.of_kind)) > 0
        return np.asarray(self.features.of_kind[kinds].any(axis=0))

    def within(self, features: Bools) -> Bools:
        """Whether each candidate uses only these features."""
        return np.asarray(~(self.features.of_kind @ ~features)[self.kind])

    def picks_of(self, chosen: Sequence[Candidate]) -> Ints:
        """For each table, the index of the candidate with its option, or -1 if there is none."""
        keys = zip(self.menu.tolist(), (one.option for one in self.candidates), strict=True)
        index = {key: position for position, key in enumerate(keys)}
        wanted = zip(self.menu_of.tolist(), (one.option for one in chosen), strict=True)
        return np.array([index.get(key, -1) for key in wanted])


def space_of(menus: Sequence[Menu], traits: Sequence[Traits], cluster: Cluster) -> Space:
    """Builds the arrays from the menus, each of which must have a candidate."""
    candidates = np.array([one for menu in menus for one in menu.candidates], dtype=object)
    kinds: dict[Hashable, int] = {}
    examples: list[tuple[Traits, Candidate]] = []
    of_candidate = []
    for menu in menus:
        table = traits[menu.tables[0]]
        for one in menu.candidates:
            key = table.collection, one.sharding_type, one.shared_setting, one.offloaded
            of_candidate.append(kinds.setdefault((key, _is_narrow(one)), len(kinds)))
            if len(kinds) > len(examples):
                examples.append((table, one))
    kind = np.array(of_candidate)
    span = np.array([one.span for _, one in examples])[kind]
    ranks = ranks_of(cluster)
    least, mean, most, first = _summaries(candidates, ranks, traits[0].objective == "slowest_rank")

    # A phase joins `LEVEL` if only world-wide pieces with equal shards take part in it.
    uneven = (most.max(axis=1) > least.min(axis=1)) | (span < cluster.world_size)[:, None]
    own = [phases_of(table, one.sharding_type) for table, one in examples]
    kinds_in, activities = np.nonzero(_any_by_kind(uneven & most.any(axis=1), kind)[:, TIME])
    phases = list(dict.fromkeys(own[k][a] for k, a in zip(kinds_in, activities, strict=True)))
    phases.append(LEVEL if traits[0].objective == "critical_path" else own[0][0])
    index = {phase: position for position, phase in enumerate(dict.fromkeys(phases))}
    last = len(index) - 1
    dimensions = np.array([[*(index.get(p, last) for p in row), last + 1, last + 2] for row in own])
    return Space(
        ranks=ranks,
        menus=menus,
        phases=list(index),
        features=_features(examples, cluster),
        base_ms=base_ms(cluster, traits),
        contention=contention(cluster),
        candidates=candidates,
        menu=np.repeat(np.arange(len(menus)), [len(menu.candidates) for menu in menus]),
        pieces=np.array([one.pieces for one in candidates]),
        span=span,
        kind=kind,
        dimensions=dimensions[kind],
        least=least,
        mean=mean,
        most=most,
        first=first,
        cost=np.zeros(len(kind)),
        move_cost=np.zeros(len(kind)),
    )


def _is_narrow(candidate: Candidate) -> bool:
    return candidate.pieces > 1 and candidate.width < USUAL_NARROWEST


def _any_by_kind(flags: Bools, kind: Ints) -> Bools:
    return np.transpose([np.bincount(kind, column) > 0 for column in flags.T])


def _summaries(candidates: NDArray[Any], ranks: Ranks, one_phase: bool) -> tuple[Floats, ...]:
    """The least, mean, most and first of each cost among the shards of each candidate's piece."""
    costs = np.concatenate([one.costs for one in candidates])[:, ranks.class_speed, :CACHE_COLUMN]
    if one_phase:
        costs[..., 0], costs[..., 1:DEVICE] = costs[..., TIME].sum(axis=-1), 0
    patterns = {id(one.blocks): one.blocks for one in candidates}
    known = {key: _block_shares(blocks, ranks) for key, blocks in patterns.items()}
    shares = [known[id(one.blocks)] for one in candidates]
    first = np.cumsum([0, *map(len, shares[:-1])])
    weighted = costs * np.concatenate(shares)[..., None]
    return (
        np.minimum.reduceat(costs, first),
        np.add.reduceat(weighted, first),
        np.maximum.reduceat(costs, first),
        costs[first + [one.blocks[0] for one in candidates]],
    )


def _block_shares(blocks: Ints, ranks: Ranks) -> Floats:
    """By distinct row block and class: its share of a piece's shards there."""
    counts = np.zeros((blocks.max() + 1, len(ranks.class_size)))
    np.add.at(counts, (np.resize(blocks, ranks.world), ranks.host_class), 1)
    return np.asarray(counts / ranks.class_size)


def _features(examples: Sequence[tuple[Traits, Candidate]], cluster: Cluster) -> Features:
    """Lists and prices the features. `examples` has a table and a candidate of each kind."""
    prices: dict[Feature, tuple[float, float]] = {}
    used = []
    for table, one in examples:
        fixed = fixed_ms(cluster, one.sharding_type, table.sequence)
        own = {Feature("type", table.collection, one.sharding_type): (fixed, type_margin(cluster))}
        if _is_narrow(one):
            own[Feature("narrow")] = 0.0, type_margin(cluster)
        if one.offloaded:
            own[Feature("offload")] = 0.0, offload_margin(cluster)
        if one.shared_setting:
            own[Feature("setting", *one.shared_setting)] = 0.0, 0.0
        prices |= own
        used.append(own)
    settings: dict[Hashable, list[int]] = {}
    for index, feature in enumerate(prices):
        if feature.name == "setting":
            settings.setdefault(feature.collection, []).append(index)
    ms, margin = np.transpose(list(prices.values()))
    of_kind = np.array([[feature in own for feature in prices] for own in used])
    return Features(list(prices), ms, margin, of_kind, list(settings.values()))
