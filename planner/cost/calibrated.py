"""The terms that a calibration adds to torchrec's formulas."""

from constraints.vocabulary import ShardingType
from planner.problem import Cluster


def fixed_ms(cluster: Cluster, sharding_type: ShardingType, sequence: bool) -> float:
    """What every rank pays when a collection has any table of this type."""
    return cluster.calibration.type_ms if cluster.calibration else 0.0
