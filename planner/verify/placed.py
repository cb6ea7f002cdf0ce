"""One table with its finished shards."""

from typing import NamedTuple

from planner.problem import Entry
from planner.result import Placement, Shard
from planner.traits import Traits


class Placed(NamedTuple):
    entry: Entry
    traits: Traits
    placement: Placement
    first: Shard

    @property
    def widths(self) -> set[int]:
        return {columns for *_, columns in self.placement.blocks} or {self.first.columns}
