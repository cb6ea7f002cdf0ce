"""The job and the plan that a planner's log holds."""

from collections import Counter
from typing import Any, NamedTuple

from constraints.errors import InputError
from constraints.rule import Rule
from constraints.vocabulary import KERNEL, ShardingType, described_kernel
from planner.problem.former import Former, FormerTable, Key
from planner.problem.result import Placement
from planner.problem.table import Table


class Logged(NamedTuple):
    """One table, and what was chosen for it. torchrec sorts `ranks`. Without a plan it has none."""

    table: Table
    place: str
    sharding_type: ShardingType
    kernel: str
    ranks: tuple[int, ...]
    shard_width: int
    rule: Rule

    def placement(self, local_world_size: int) -> Placement:
        table, ranks, blocks = self.table, self.ranks, []
        if self.sharding_type == "grid_shard":
            # Sorting has interleaved the column blocks that share a host.
            turns = Counter[int]()
            keys = []
            for rank in ranks:
                turns[rank] += 1
                keys.append((rank // local_world_size, turns[rank], rank))
            ranks = tuple(rank for _, _, rank in sorted(keys))
        elif self.shard_width < table.embedding_dim != self.shard_width * len(ranks):
            # The last shard takes the columns that are left.
            lefts = [index * self.shard_width for index in range(len(ranks))]
            rights = [*lefts[1:], max(lefts[-1], table.embedding_dim)]
            rows = table.num_embeddings
            blocks = [(0, rows, a, b - a) for a, b in zip(lefts, rights, strict=True)]
        return Placement.model_validate(
            {
                "module": table.module,
                "table": table.name,
                "sharding_type": self.sharding_type,
                "compute_kernel": self.kernel,
                "ranks": ranks,
                "blocks": blocks,
            }
        )


class PlannerLog(NamedTuple):
    """None stands for what the log does not hold."""

    source: str
    rows: list[Logged]
    world_size: int | None
    batch_size: int | None
    # Of one device, in bytes. Both are 0 for CPUs.
    device_memory: int | None
    reserve: int | None
    seconds: float | None
    # That lines may be missing, or that it holds several plans.
    doubts: tuple[str, ...]
    # Those, and what it leaves open about its tables.
    warnings: list[str]

    @property
    def local_world_size(self) -> int | None:
        """Only shards that span whole hosts give it away."""
        for row in self.rows:
            if row.ranks and row.sharding_type in ("table_row_wise", "grid_shard"):
                return len(row.ranks) // max(1, row.table.embedding_dim // row.shard_width) or None
        return None

    def settings(self) -> dict[str, Any]:
        """The arguments of `plan()` that it holds, beside tables and rules."""
        found = {
            "world_size": self.world_size,
            "local_world_size": self.local_world_size,
            "batch_size": self.batch_size,
            "reserve": f"{self.reserve}B" if self.device_memory else None,
        }
        return {name: value for name, value in found.items() if value is not None}

    def as_former(self) -> Former:
        """The logged plan, as one to stay close to."""
        if not all(row.ranks for row in self.rows):
            raise InputError(
                f"{self.source} holds tables, but no plan. Give the log of a job that ran."
            )
        local = self.local_world_size
        tables: dict[Key, FormerTable | str] = {}
        for row in self.rows:
            table = row.table
            tables[table.module, table.name] = (
                FormerTable(row.placement(local or 1), (table.num_embeddings, table.embedding_dim))
                if row.kernel in KERNEL
                else f"shardplan does not know {described_kernel(row.kernel)}."
            )
        return Former(tables, self.source, self.world_size, local, warnings=self.doubts)
