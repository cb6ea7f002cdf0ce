"""Whether one table can change safely while the rest of its collection stays."""

from collections.abc import Sequence
from typing import NamedTuple

from constraints.vocabulary import PAIRS, as_ruled
from planner.candidates.candidate import Candidate
from planner.candidates.legal import AllowedPairs, Request, options_of
from planner.candidates.pricing import priced
from planner.explain.exclusions import unruled
from planner.problem.problem import Cluster, Sharder
from planner.problem.result import Placement, Result, column_blocks


class Placed(NamedTuple):
    candidate: Candidate
    ranks: frozenset[int]


def width_of(placement: Placement, dim: int, cluster: Cluster) -> int:
    return dim // column_blocks(placement, cluster)


class Neighbours:
    """The other tables of one table's collection, which limit how that table can be sharded."""

    def __init__(self, result: Result, requests: Sequence[Request], index: int) -> None:
        cluster, collection = result.problem.cluster, requests[index].traits.collection
        self._world = frozenset(range(cluster.world_size))
        members = [i for i, one in enumerate(requests) if one.traits.collection == collection]
        placed = _as_candidates(result, requests, members)
        own = placed.pop(index, None)
        self._others = list(placed.values())
        self._switches = {one.candidate.shared_setting for one in self._others}
        self._dependent = [one for one in self._others if one.candidate.depends_on_others]
        # The tables that rely on this one, each with the ranks on which no other supports it.
        self._reliant = [
            Placed(one.candidate, lacking)
            for one in self._dependent
            if own and self._helps(own.candidate, one.candidate) and (lacking := self._lacking(one))
        ]

    def cover(self, candidate: Candidate) -> frozenset[int]:
        """The ranks that can hold the candidate's shards.

        That is every rank, unless it has empty shards, which need another table's to cover them.
        """
        if not candidate.leaves_empty:
            return self._world
        return self._world - self._lacking(Placed(candidate, self._world))

    def accept(self, candidate: Candidate, ranks: Sequence[int]) -> bool:
        """Whether the collection stays safe if the table becomes `candidate` on `ranks`."""
        new = Placed(candidate, frozenset(ranks))
        key, value = candidate.shared_setting or (None, None)
        if any(one and one[0] == key and one[1] != value for one in self._switches):
            return False
        if candidate.depends_on_others and self._lacking(new):
            return False
        pairs = [(new, one) for one in self._dependent] + [(one, new) for one in self._others]
        return all(
            self._helps(candidate, one.candidate) and one.ranks <= new.ranks
            for one in self._reliant
        ) and not any(
            empty.candidate.leaves_empty
            and one.candidate.corrupts_empty_shard(empty.candidate)
            and one.ranks & empty.ranks
            for one, empty in pairs
        )

    def _helps(self, candidate: Candidate, depends_on_others: Candidate) -> bool:
        if depends_on_others.leaves_empty:
            return candidate.covers_empty_shard(depends_on_others)
        return candidate.exchange == depends_on_others.exchange

    def _lacking(self, depends_on_others: Placed) -> frozenset[int]:
        """The ranks on which a table needs another table's shard, and the others have none."""
        lacking = (
            depends_on_others.ranks
            if depends_on_others.candidate.leaves_empty
            else self._world - depends_on_others.ranks
        )
        for one in reversed(self._others):
            if not lacking:
                break
            if self._helps(one.candidate, depends_on_others.candidate):
                lacking -= one.ranks
        return lacking


def _as_candidates(
    result: Result, requests: Sequence[Request], members: Sequence[int]
) -> dict[int, Placed]:
    """Return the planned choice of each table in `members` as a candidate, by table index.

    An imported plan can hold choices that match no candidate. Those tables are left out.
    """
    cluster, sharder = result.problem.cluster, Sharder()
    free, options = [unruled(requests[index]) for index in members], []
    for index, request in zip(members, free, strict=True):
        placement = result.placements[index]
        alone = AllowedPairs(
            PAIRS, ((placement.sharding_type, as_ruled(placement.compute_kernel)),), True
        )
        width = width_of(placement, request.traits.dim, cluster)
        offered, _ = options_of(request, sharder, alone, cluster, True)
        options.append([option for option in offered if option.width == width][:1])
    return {
        index: Placed(found[0], frozenset(result.placements[index].ranks))
        for index, found in zip(members, priced(free, options, cluster), strict=True)
        if found
    }
