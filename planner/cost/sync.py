"""Estimated time of averaging a shard with its replicas, under 2D parallelism."""

import numpy as np

from hardware_profiles.calibration import traffic_share
from planner.cost.batch import HostSpeeds, ShardBatch
from planner.problem.arrays import Floats
from planner.problem.traits import STATE_BYTES


def sync_seconds(shards: ShardBatch, speeds: HostSpeeds) -> Floats:
    """Each shard's seconds per step to sync with its replicas, averaged over `sync_every`.

    A sync all-reduces every weight and state, whichever rows have changed.
    """
    replication = shards.cluster.replication
    assert replication is not None
    states = shards.width * shards.number(lambda table: table.element_states)
    states += shards.number(lambda table: table.row_states)
    weights = shards.rows * shards.width * shards.element_bytes
    # A data_parallel table has no sync: its gradient crosses the groups in every step.
    synced = (weights + shards.rows * states * STATE_BYTES) / replication.sync_every
    size = np.where(shards.replicated, weights, synced)

    within, across = _ring_speeds(shards, speeds)
    share = traffic_share("all_reduce", replication.count)
    # The replicas on one host pool their network links for a ring.
    per_byte = np.maximum(
        share / within * (replication.per_host > 1),
        share / across / replication.per_host * (replication.per_host < replication.count),
    )
    return np.asarray(size * np.maximum(per_byte, shards.offloaded / speeds.host_link))


def _ring_speeds(shards: ShardBatch, speeds: HostSpeeds) -> tuple[Floats, Floats]:
    """The bandwidths of the replicas' all-reduce: within a host, and between hosts."""
    within, across, calibration = speeds.intra_host, speeds.inter_host, shards.cluster.calibration
    if calibration is None:
        return within, across
    if (
        calibration.links
        and (links := calibration.links_for(shards.cluster.host_ranks, 1)).hosts == 1
    ):
        within = np.full_like(within, links.bandwidth) if links.bandwidth else within
        within = within * links.all_reduce.efficiency
    return within, across * (calibration.network.efficiency if calibration.network else 1.0)
