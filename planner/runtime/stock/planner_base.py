"""The names of torchrec's planner that modules outside the runtime need."""

from torchrec.distributed.planner.types import Proposer
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan, ShardingPlanner

__all__ = ["Proposer", "ShardingPlan", "ShardingPlanner", "get_default_sharders"]
