"""One way to shard a table, with its costs, before its ranks are chosen."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from constraints.vocabulary import KERNEL, OFFLOADED_KERNELS, Kernel, ShardingType
from hardware_profiles.units import format_size
from planner.candidates.legal import Option
from planner.candidates.rank_rules import RankRules
from planner.cost.phases import ACTIVITIES
from planner.problem.arrays import Floats, Ints

# The last axis of `Candidate.costs`. Cached shards of one kernel are padded to its widest on their
# rank, and `CACHE_COLUMN` is the bytes that a column of that padding takes.
TIME = slice(len(ACTIVITIES))
DEVICE, HOST, CACHE_COLUMN = range(len(ACTIVITIES), len(ACTIVITIES) + 3)


@dataclass(eq=False, slots=True)
class Candidate:
    """A table cut into `pieces` equal column blocks, each on `span` consecutive ranks.

    The span is one rank, the ranks of a host, or all ranks.
    """

    option: Option
    # Copies of the option's fields, because the search reads them so often.
    sharding_type: ShardingType
    kernel: Kernel
    width: int
    load_factor: float | None
    pieces: int
    span: int
    # By distinct row block and host speed: a shard's ms for each activity, and then its bytes.
    costs: Floats
    # For each rank of a piece, which of those row blocks it holds.
    blocks: Ints
    # The bytes of one piece on devices and on hosts, and those of its largest shard on a device.
    device_bytes: int
    host_bytes: int
    largest_shard: int
    # Its `kernel_group`, and its table's `Request.position` in the collection.
    group: Hashable
    position: int
    # A key and a value. All chosen candidates with the same key must have the same value.
    shared_setting: tuple[Hashable, int] | None
    # Whether it has an empty row shard on a CPU, which crashes unless another table covers it.
    leaves_empty: bool
    # If any chosen candidate has this key, every rank needs a piece of one that does.
    exchange: Hashable | None
    rank_rules: RankRules | None

    def bytes_by_rank(self, memory: int) -> Ints:
        """A piece's bytes on each of its ranks, of `DEVICE`, `HOST` or `CACHE_COLUMN`."""
        return np.asarray(self.costs[self.blocks, 0, memory], np.int64)

    def costs_by_rank(self, speeds: Ints) -> Floats:
        """Each rank's costs if a piece covered it, given each rank's class of host speed."""
        return np.asarray(self.costs[np.resize(self.blocks, len(speeds)), speeds])

    @property
    def shard_ms(self) -> float:
        """The time of its busiest shard, on the slowest kind of host."""
        return float(self.costs[..., TIME].sum(axis=-1).max())

    @property
    def cached(self) -> bool:
        return KERNEL[self.kernel].cached

    @property
    def shape(self) -> tuple[ShardingType, Kernel, int]:
        """Its option without the load factor."""
        return self.sharding_type, self.kernel, self.width

    @property
    def shards(self) -> int:
        return self.pieces * self.span

    @property
    def offloaded(self) -> bool:
        return self.kernel in OFFLOADED_KERNELS

    @property
    def one_host(self) -> bool:
        """Whether it has several pieces that must all lie on one host."""
        return self.sharding_type == "table_column_wise" and self.pieces > 1

    @property
    def depends_on_others(self) -> bool:
        """Whether it is valid only beside the right choices for other tables."""
        return self.leaves_empty or self.exchange is not None

    def covers_empty_shard(self, other: "Candidate") -> bool:
        """Whether a piece of this keeps `other`'s empty shards on the same ranks from crashing."""
        later = self.position > other.position
        return later and not self.leaves_empty and self.group == other.group

    def corrupts_empty_shard(self, other: "Candidate") -> bool:
        """Whether FBGEMM's CPU kernel could update this with the width of `other`'s empty shard."""
        not_earlier = self.position >= other.position
        return not_earlier and self.width != other.width and self.group == other.group


class Shortfall(NamedTuple):
    """The device or host memory that a table lacks, under the choice closest to fitting."""

    missing_bytes: int
    memory: str
    choice: str

    def __str__(self) -> str:
        return (
            f"it does not fit: at best, as {self.choice}, it lacks "
            f"{format_size(self.missing_bytes)} of {self.memory} memory after the reserve"
        )


@dataclass(eq=False, slots=True)
class Menu:
    """A group of interchangeable tables, and the candidates that each of them chooses from."""

    tables: list[int]
    candidates: list[Candidate]
    # Why the other options that the rule allows are not legal.
    reasons: list[str]
    # Set when there are legal candidates, and none of them fits.
    shortfall: Shortfall | None = None
    # The fewest bytes that one of the tables can take: on devices, on hosts, and on both together.
    least_bytes: tuple[int, int, int] = (0, 0, 0)

    @property
    def rank_rules(self) -> RankRules | None:
        return self.candidates[0].rank_rules
