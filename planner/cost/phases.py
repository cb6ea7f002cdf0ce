"""The phases of a step. Ranks wait after each, so a phase takes its slowest rank's time.

This is the "Critical Path" of torchrec's planner log, with the exchange of ids added.
"""

from collections.abc import Hashable
from typing import Final, Literal, NamedTuple

from constraints.vocabulary import ShardingType
from planner.problem.traits import Traits

Activity = Literal["lookups", "ids", "outputs", "sync"]
# What a shard spends its time on, in the order of `Times.by_activity`.
ACTIVITIES: Final[tuple[Activity, ...]] = ("lookups", "ids", "outputs", "sync")


class Phase(NamedTuple):
    """A part of the step after which ranks wait for each other.

    Each sharding type of a collection has collectives of its own for its ids and outputs.
    """

    activity: Activity | Literal["all"]
    collection: Hashable = None
    sharding_type: ShardingType | None = None


def phases_of(table: Traits, sharding_type: ShardingType) -> tuple[Phase, ...]:
    """The phase in which a shard of this table and type does each of the `ACTIVITIES`."""
    if table.objective == "slowest_rank":
        return (Phase("all"),) * len(ACTIVITIES)
    return (
        Phase("lookups"),
        Phase("ids", table.collection, sharding_type),
        Phase("outputs", table.collection, sharding_type),
        Phase("sync"),
    )
