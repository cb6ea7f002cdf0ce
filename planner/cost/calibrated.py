"""What a calibration adds to torchrec's formulas, or puts in their place."""

from collections.abc import Sequence

import numpy as np

from constraints.vocabulary import ShardingType
from planner.cost import terms
from planner.cost.batch import HostSpeeds, ShardBatch
from planner.cost.inference import gather_seconds
from planner.cost.links import latency_ms, wire_seconds
from planner.problem.arrays import Floats
from planner.problem.problem import Cluster
from planner.problem.traits import STATE_BYTES, Traits

_MS_PER_SECOND = 1000
_MOST_MARGIN = 0.1


def reprices_shards(cluster: Cluster) -> bool:
    """Whether the cluster's calibration changes shards' times from torchrec's formulas."""
    return bool(cluster.calibration and (cluster.calibration.links or cluster.calibration.steps))


def base_ms(cluster: Cluster, traits: Sequence[Traits]) -> float:
    """The time that every rank pays for these tables under any plan."""
    if any(table.inference for table in traits[:1]):
        return gather_seconds(cluster, traits) * _MS_PER_SECOND
    steps = cluster.calibration and cluster.calibration.steps
    return float(terms.ms_of(terms.of_job(traits), steps.ns)) if steps else 0.0


def fixed_ms(cluster: Cluster, sharding_type: ShardingType, sequence: bool) -> float:
    """The time that every rank pays when a collection has any table of this type."""
    calibration = cluster.calibration
    if calibration is None:
        return 0.0
    steps = calibration.steps
    fitted = terms.ms_of(terms.of_type(sharding_type, sequence), steps.ns) if steps else 0.0
    return calibration.type_ms + latency_ms(cluster, sharding_type, sequence) + float(fitted)


def type_margin(cluster: Cluster) -> float:
    """The share of the step that one more sharding type must save to be worth using.

    A search exploits the errors of the fit, and each further type gives it more of them to find.
    """
    steps = cluster.calibration and cluster.calibration.steps
    if steps and steps.margin is not None:
        return steps.margin
    return min(_MOST_MARGIN, steps.error.median / 2) if steps and steps.error else 0.0


def offload_margin(cluster: Cluster) -> float:
    """The share of the step that offloading must save, in a job that fits without it.

    The estimate of offloading rests on a single measurement.
    """
    steps = cluster.calibration and cluster.calibration.steps
    return _MOST_MARGIN if steps and steps.host_link_efficiency else 0.0


def contention(cluster: Cluster) -> float:
    """The share of the mean rank's shard time that every rank pays on top of its own."""
    steps = cluster.calibration and cluster.calibration.steps
    return steps.contention if steps else 0.0


def calibrated_ms(
    shards: ShardBatch, on_device: dict[str, Floats], speeds: HostSpeeds
) -> dict[str, Floats]:
    """The fields of `Times` under the cluster's calibration.

    `on_device` has the same fields by torchrec's formulas, with infinitely fast links between
    ranks.
    """
    parts, cluster = dict(on_device), shards.cluster
    if steps := cluster.calibration and cluster.calibration.steps:
        by_rows = steps.host_link_efficiency is not None
        parts = {name: ms * (shards.offloaded & (not by_rows)) for name, ms in parts.items()}
        slowness = (steps.memory_bandwidth or speeds.memory) / speeds.memory

        def ms_of(counts: dict[str, Floats]) -> Floats:
            return np.asarray(terms.ms_of(counts, steps.ns) * slowness)

        # The two passes are timed as one. Their split is torchrec's assumption.
        lookup = ms_of(terms.of_lookups(shards)) / (1 + cluster.backward_multiplier)
        alone = cluster.world_size == 1 and bool(
            cluster.calibration and cluster.calibration.network
        )
        counts = terms.of_exchanges(shards)
        exchange = ms_of(counts) / 2 * (not alone)
        parts["ids"] += ms_of({name: counts[name] for name in terms.OF_IDS}) * (not alone)
        parts["forward_lookup"] += lookup
        parts["backward_lookup"] += lookup * cluster.backward_multiplier
        parts["forward_comms"] += exchange
        parts["backward_comms"] += exchange + ms_of(terms.of_data_parallel(shards))
        if steps.host_link_efficiency:
            seconds = _host_link_bytes(shards) / (speeds.host_link * steps.host_link_efficiency)
            # A cache sorts and finds the ids a second time.
            parts["prefetch"] += seconds * _MS_PER_SECOND + ms_of(
                {"id": shards.ids * shards.cached}
            )
    ids, forward, backward = wire_seconds(shards, speeds.intra_host, speeds.inter_host)
    parts["ids"] = parts["ids"] + ids * _MS_PER_SECOND
    parts["forward_comms"] = parts["forward_comms"] + (forward + ids) * _MS_PER_SECOND
    parts["backward_comms"] = parts["backward_comms"] + backward * _MS_PER_SECOND
    return parts


def _host_link_bytes(shards: ShardBatch) -> Floats:
    """The bytes that each offloaded shard moves between its device and its host in a step.

    A row in host memory is read twice and written once. A cache reads and writes its misses. No
    cache holds optimizer state.
    """
    rows = terms.distinct(shards.ids, shards.rows)
    stated = shards.number(lambda table: table.cache_misses) / shards.row_parts
    misses = np.where(stated > 0, stated, rows * (1 - shards.load_factor))
    misses = np.where(np.isnan(shards.miss_rate), misses, shards.ids * shards.miss_rate)
    enforced = shards.flag(lambda table: table.enforce_hbm)
    weights = np.where(shards.cached, 2 * misses, 3 * rows) * shards.element_bytes * ~enforced
    states = np.maximum(shards.number(lambda table: table.element_states) - enforced, 0)
    return np.asarray((weights + 2 * rows * states * STATE_BYTES) * shards.width * shards.offloaded)


def prices_narrow_columns(cluster: Cluster) -> bool:
    """Whether the cost model charges each column shard for its own copy of the ids."""
    return bool(cluster.calibration and cluster.calibration.steps)
