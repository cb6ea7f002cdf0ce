"""The tables that differ between two plans."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from constraints.vocabulary import WEIGHT_BITS
from planner.cost.moved_bytes import matching_tables, moved_elements
from planner.problem.arrays import Ints
from planner.problem.result import Result, shard_array
from planner.problem.table import Table
from planner.problem.traits import traits_of

Kind = Literal["added", "removed", "resized", "resharded", "moved", "recached"]


class Change(NamedTuple):
    """How one table changed. `old` and `new` are its index in each plan, or None if absent."""

    kind: Kind
    old: int | None
    new: int | None
    moved_bytes: int = 0


def changes_of(old: Result, new: Result) -> Iterator[Change]:
    """Yields the changed tables in the order of `new`, and then the removed ones."""
    matches = matching_tables(old.problem, new.problem)
    for index in range(len(new.placements)):
        if index not in matches:
            yield Change("added", None, index)
        elif change := _change(old, matches[index], new, index):
            yield change
    for index in sorted(set(range(len(old.placements))) - set(matches.values())):
        yield Change("removed", index, None)


def _change(old: Result, old_index: int, new: Result, new_index: int) -> Change | None:
    (was, old_shards), (table, shards) = _laid_out(old, old_index), _laid_out(new, new_index)
    before, after = old.placements[old_index], new.placements[new_index]
    held, needed = _in_all_groups(old_shards, old), _in_all_groups(shards, new)
    kind: Kind
    if _size(was) != _size(table):
        kind = "resized"
    elif (
        before.sharding_type != after.sharding_type
        or before.compute_kernel != after.compute_kernel
        or not np.array_equal(old_shards[:, 1:], shards[:, 1:])
    ):
        kind = "resharded"
    elif not np.array_equal(held, needed):
        kind = "moved"
    elif before.load_factor != after.load_factor and (
        load_factor_of(old, old_index) != load_factor_of(new, new_index)
    ):
        kind = "recached"
    else:
        return None
    moved_bytes = moved_elements(held, needed) * WEIGHT_BITS[table.dtype] // 8
    return Change(kind, old_index, new_index, moved_bytes)


def load_factor_of(result: Result, index: int) -> float:
    """A table's cache load factor: the solver's choice, or else the table's own."""
    alone = result.problem.model_copy(update={"entries": (result.problem.entries[index],)})
    return result.placements[index].load_factor or traits_of(alone)[0].load_factor


def _laid_out(result: Result, index: int) -> tuple[Table, Ints]:
    table, cluster = result.problem.entries[index].table, result.problem.cluster
    placement = result.placements[index]
    return table, shard_array(placement, table.num_embeddings, table.embedding_dim, cluster)


def _in_all_groups(shards: Ints, result: Result) -> Ints:
    """A copy of the shards for each sharding group, on the ranks of the whole job."""
    groups = result.problem.cluster.ranks_by_group()
    copies = np.tile(shards, (len(groups), 1))
    copies[:, 0] = np.concatenate([group.start + group.step * shards[:, 0] for group in groups])
    return copies


def _size(table: Table) -> tuple[int, int, str]:
    return table.num_embeddings, table.embedding_dim, table.dtype
