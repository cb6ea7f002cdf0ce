"""An order of the tables that depends on neither their names nor the order that they came in."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from constraints.rule import apart_labels
from planner.candidates.pricing import needs_companion
from planner.problem.problem import Problem
from planner.problem.traits import Traits


def canonical_order(problem: Problem, traits: Sequence[Traits]) -> list[int]:
    """The tables' indices, largest first, or as given if a CPU shard could be empty.

    On CPUs the order of the tables decides which empty shards are safe.
    """
    cluster, indices = problem.cluster, range(len(traits))
    spans = (cluster.world_size, cluster.local_world_size)
    if any(needs_companion(table.rows, span, cluster) for table in traits for span in spans):
        return list(indices)
    own: list[Any] = []
    # The tables of each collection and group, which stand in for its name.
    members: dict[Hashable, list[int]] = defaultdict(list)
    groups: list[list[Hashable]] = []
    for index, (entry, table) in enumerate(zip(problem.entries, traits, strict=True)):
        rule = entry.rule
        rest = (replace(table, collection=None), rule.shorthand, rule.min_partition, rule.ranks)
        own.append((-table.rows * table.dim, -table.ids, repr(rest)))
        groups.append([("collection", table.collection)])
        groups[-1] += [("together", rule.together)] if rule.together else []
        groups[-1] += [("apart", label) for label in apart_labels(rule)]
        for group in groups[-1]:
            members[group].append(index)
    ranked = sorted(members, key=lambda group: sorted(own[index] for index in members[group]))
    places = {group: place for place, group in enumerate(ranked)}
    return sorted(indices, key=lambda i: (own[i], sorted(places[group] for group in groups[i])))
