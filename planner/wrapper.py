"""The torchrec module that wraps a table's collection, and what it forbids."""

from typing import Literal

from constraints.schema import Frozen
from constraints.vocabulary import Kernel, ShardingType


class Wrapper(Frozen):
    kind: Literal["feature_processed", "managed_collision", "tower"]
    # Tables with the same label must lie on one host.
    host_group: str | None = None

    def objection(self, sharding_type: ShardingType, kernel: Kernel) -> str | None:
        """Why torchrec cannot run the table so, if it cannot."""
        return None
