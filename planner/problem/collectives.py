"""The collectives that carry a table's outputs, and the batch sizes that their codecs need."""

import math

from constraints.vocabulary import ROW_SPLIT_TYPES, ShardingType
from planner.problem.problem import Cluster, Collective
from planner.problem.traits import Traits


def collectives_of(table: Traits, kind: ShardingType, cluster: Cluster) -> set[Collective]:
    """The collectives that carry the table's outputs. torchrec skips any with a single rank."""
    if kind == "data_parallel":
        return set()
    summed = cluster.span(kind) if kind in ROW_SPLIT_TYPES and not table.sequence else 1
    ranks: dict[Collective, int] = {
        "reduce_scatter": summed,
        "all_to_all": cluster.world_size // summed,
    }
    return {collective for collective, count in ranks.items() if count > 1}


def batch_multiple(table: Traits, kind: ShardingType, width: int, cluster: Cluster) -> int:
    """What each rank's batch must be a multiple of, for the codecs to run shards of this width."""
    if table.codec_block == 1 or "all_to_all" not in collectives_of(table, kind, cluster):
        return 1
    return table.codec_block // math.gcd(table.codec_block, width)
