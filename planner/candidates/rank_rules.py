"""What ties a table to certain ranks, or to other tables: `ranks`, `together`, `apart`, towers."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from constraints.rule import apart_labels
from constraints.vocabulary import ShardingType
from planner.problem.arrays import Bools
from planner.problem.problem import Cluster, Entry, Problem


class Window(NamedTuple):
    """The rule that all shards of a group's tables lie in one aligned run of `size` ranks."""

    group: Hashable
    size: int


@dataclass(frozen=True)
class RankRules:
    """The limits on which ranks one table's shards may take."""

    # The ranks that it is pinned to, narrowed to those of the tables that it must be together with.
    # None allows all.
    ranks: frozenset[int] | None
    windows: tuple[Window, ...]
    # Each `apart` label, with the number of its tables.
    apart: tuple[tuple[str, int], ...]
    # The table's index, if it must be kept apart. That stops it sharing variables with alike
    # tables.
    identity: int | None

    def sites(self, span: int, world: int) -> Bools:
        """For each site (an aligned run of `span` ranks), whether `ranks` allows all of it."""
        return _sites(self.ranks, span, world)

    def most_sites(self, span: int, world: int) -> int:
        """Over how many sites the pieces of one table can spread."""
        return min(
            [
                int(self.sites(span, world).sum()),
                *(window.size // span for window in self.windows),
                *((world - others + 1) // span for _, others in self.apart),
            ]
        )

    def objection(self, kind: ShardingType, cluster: Cluster) -> str | None:
        span, world = cluster.span(kind), cluster.world_size
        spread = "every rank" if span == world else "a whole host"
        if self.ranks is not None and not self.ranks:
            return "it must be together with tables whose ranks have none in common with its own"
        for label, count in self.apart:
            if count > world:
                return f"{count} tables must be apart ({label!r}), and there are {world} rank(s)"
            if span > world - count + 1:
                return f"{kind} takes {spread}, and it must be apart from others ({label!r})"
        for window in self.windows:
            if span > window.size:
                unit = "device" if window.size == 1 else "host"
                return f"{kind} takes {spread}, and it must lie on one {unit} with its group"
        if not self.sites(span, world).any():
            return f"{kind} takes {spread}, which is more than its ranks"
        return None


def rank_rules_of(problem: Problem) -> list[RankRules | None]:
    cluster = problem.cluster
    sizes = Counter(label for entry in problem.entries for label in apart_labels(entry.rule))
    pins: dict[str | None, list[frozenset[int]]] = defaultdict(list)
    for entry in problem.entries:
        if entry.rule.ranks and entry.rule.together:
            pins[entry.rule.together].append(frozenset(entry.rule.ranks))
    shared = {label: frozenset.intersection(*sets) for label, sets in pins.items()}

    found: list[RankRules | None] = []
    for index, entry in enumerate(problem.entries):
        rule = entry.rule
        ranks = shared.get(rule.together, frozenset(rule.ranks) if rule.ranks else None)
        if ranks is not None and len(ranks) == cluster.world_size:
            ranks = None
        windows = _windows(entry, cluster)
        apart = tuple((label, sizes[label]) for label in apart_labels(rule) if sizes[label] > 1)
        free = ranks is None and not windows and not apart
        found.append(None if free else RankRules(ranks, windows, apart, index if apart else None))
    return found


class Region(NamedTuple):
    """A set of tables, by index, that must fit on `size` of `ranks`. None means all ranks."""

    members: list[int]
    ranks: frozenset[int] | None
    size: int


def regions_of(rank_rules: Sequence[RankRules | None]) -> list[Region]:
    """A region for each `together` group or tower, and one for each set of pinned ranks."""
    grouped: dict[Window, list[int]] = defaultdict(list)
    pinned: dict[frozenset[int], list[int]] = defaultdict(list)
    for index, one in enumerate(rank_rules):
        for window in one.windows if one else ():
            grouped[window].append(index)
        if one and one.ranks:
            pinned[one.ranks].append(index)
    regions = []
    for window, members in grouped.items():
        first = rank_rules[members[0]]
        shared = first.ranks if first and window.size == 1 else None
        regions.append(Region(members, shared, window.size))
    for ranks in pinned:
        within = [index for other, members in pinned.items() if other <= ranks for index in members]
        regions.append(Region(within, ranks, len(ranks)))
    return regions


def joined_pins(rank_rules: Sequence[RankRules | None]) -> list[Region]:
    """A region for each union of overlapping sets of pinned ranks, unless it is one of them."""
    pins = {index: one.ranks for index, one in enumerate(rank_rules) if one and one.ranks}
    distinct = dict.fromkeys(pins.values())
    unions: list[frozenset[int]] = []
    for ranks in distinct:
        touched = [union for union in unions if union & ranks]
        unions = [*(union for union in unions if not union & ranks), ranks.union(*touched)]
    return [
        Region([index for index, ranks in pins.items() if ranks <= union], union, len(union))
        for union in unions
        if union not in distinct
    ]


def _windows(entry: Entry, cluster: Cluster) -> tuple[Window, ...]:
    tower = entry.wrapper.host_group if entry.wrapper else None
    windows = (
        Window(("together", entry.rule.together), 1) if entry.rule.together else None,
        Window(("host", tower), cluster.local_world_size) if tower is not None else None,
    )
    return tuple(window for window in windows if window and window.size < cluster.world_size)


@lru_cache(maxsize=4096)
def _sites(ranks: frozenset[int] | None, span: int, world: int) -> Bools:
    allowed = np.full(world, ranks is None)
    allowed[list(ranks or ())] = True
    return np.asarray(allowed.reshape(-1, span).all(axis=1))
