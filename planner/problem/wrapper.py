"""The torchrec module that wraps a table's collection, and what it forbids.

docs/safety.md has the evidence.
"""

from typing import Literal

from pydantic import Field

from constraints.schema import Count, Frozen
from constraints.vocabulary import ROW_SPLIT_TYPES, Kernel, ShardingType

_AGAINST_ROWS = {
    "processor": "its feature processor has no pre_process_input, so row shards would show it "
    "only parts of each bag (add that method)",
    "neighbour": "with row shards its feature processors overwrite the batch's weights, which "
    "another pooled collection of the model may read",
    "release": "torchrec before 1.5 shows a feature processor only parts of each bag",
}


class Wrapper(Frozen):
    kind: Literal["feature_processed", "managed_collision", "tower", "fused"]
    # Tables with the same label must lie on one host.
    host_group: str | None = None

    # Why a feature-processed table cannot be split by rows, if it cannot.
    whole_rows: Literal["processor", "neighbour", "release"] | None = None

    # What a managed-collision module holds for each row, and for each id of a step.
    row_bytes: int = Field(default=0, ge=0, le=2**20)
    id_bytes: int = Field(default=0, ge=0, le=2**40)
    # A managed-collision table is cut only between its buckets, into at most `most_shards` shards.
    buckets: Count | None = None
    most_shards: Count | None = None

    # The tower's place in its EmbeddingTowerCollection, if it is in one.
    tower_index: int | None = Field(default=None, ge=0)
    sequence_tower: bool = False

    def objection(self, sharding_type: ShardingType, kernel: Kernel) -> str | None:
        """Why torchrec cannot run the table with this type and kernel. None if it can."""
        if self.whole_rows and sharding_type in ROW_SPLIT_TYPES:
            return _AGAINST_ROWS[self.whole_rows]
        if self.kind == "managed_collision" and sharding_type != "row_wise":
            return "a managed-collision collection supports only row_wise"
        if self.kind == "fused" and sharding_type == "data_parallel":
            return "a FusedEmbeddingBagCollection wraps data_parallel tables twice, and crashes"
        if self.sequence_tower and sharding_type != "table_row_wise":
            return "a tower's sequence tables are planned only as table_row_wise"
        if self.kind == "tower" and sharding_type not in ("table_row_wise", "table_column_wise"):
            return "a tower supports only table_row_wise and table_column_wise"
        return None

    def misfit(self, rows: int, world_size: int) -> str | None:
        """Why no plan for so many ranks can hold the table, if none can."""
        if self.kind != "managed_collision":
            return None
        if self.most_shards and world_size > self.most_shards:
            return (
                f"its managed-collision module takes at most {self.most_shards} ranks. "
                "Use fewer, or a HashZchManagedCollisionModule."
            )
        if self.buckets and self.buckets % world_size:
            return (
                f"its {self.buckets} managed-collision buckets do not divide among {world_size} "
                f"ranks. Make total_num_buckets a multiple of {world_size}."
            )
        block = -(-rows // world_size)
        if block * (world_size - 1) >= rows:
            return (
                f"its {rows} rows leave one of {world_size} ranks without any, which a "
                f"managed-collision module cannot run. Give it {block * world_size} rows."
            )
        return None
