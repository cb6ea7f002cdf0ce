"""Time and memory of quantised shards, in one forward pass that one process drives.

The times are bytes over peak speeds. Nothing was fitted to measurements.
"""

from collections.abc import Sequence

import numpy as np

from constraints.vocabulary import DTYPE_BYTES, INTEGER_TYPES, WEIGHT_BITS
from planner.cost.batch import ID_BYTES, ID_WEIGHT_BYTES, HostSpeeds, ShardBatch
from planner.problem.arrays import Floats
from planner.problem.problem import Cluster
from planner.problem.traits import Traits

_SCALE_AND_BIAS_BYTES = 4
_GPU_ROW_ALIGNMENT = 16
_TABLE_ALIGNMENT = 128
# Memory is read in sectors of this size, however narrow a row is.
_LEAST_READ = 32


def row_bytes(shards: ShardBatch) -> Floats:
    """The bytes of one row of each shard, padded on a GPU.

    Each column shard has its own copy of a row's scale and bias.
    """
    size = np.ceil(shards.width * shards.number(lambda table: WEIGHT_BITS[table.dtype]) / 8)
    size += _SCALE_AND_BIAS_BYTES * shards.flag(lambda table: table.dtype in INTEGER_TYPES)
    return size if shards.cluster.device == "cpu" else _rounded_up(size, _GPU_ROW_ALIGNMENT)


def weight_bytes(shards: ShardBatch) -> Floats:
    return _rounded_up(shards.rows * row_bytes(shards), _TABLE_ALIGNMENT)


def buffer_bytes(shards: ShardBatch) -> Floats:
    """The bytes of each shard's ids and outputs.

    Any rank may be the one to receive all partial sums of a row-wise table.
    """
    assumed = shards.number(lambda table: table.assumed)
    outputs = _output_bytes(shards) * np.where(shards.sequence, 1 / assumed, shards.row_parts)
    return np.asarray(np.ceil(_id_bytes(shards) / assumed + outputs))


def forward_seconds(shards: ShardBatch, speeds: HostSpeeds) -> tuple[Floats, Floats, Floats]:
    """Seconds for the lookup, the ids, and the outputs that `gather_seconds` leaves out.

    Every rank sends a row-wise table's partial sums over the first device's one link, so each of
    its shards waits for them all.
    """
    world, outputs, ids = shards.cluster.world_size, _output_bytes(shards), _id_bytes(shards)
    read = shards.ids * np.maximum(row_bytes(shards), _LEAST_READ)
    partial_sums = outputs * (shards.row_parts - 1) * ~shards.sequence
    per_byte = (world - 1) / world / speeds.intra_host
    return (ids + read + outputs) / speeds.memory, ids * per_byte, partial_sums * per_byte


def gather_seconds(cluster: Cluster, traits: Sequence[Traits]) -> float:
    """Seconds to send one copy of every output to the first device, less its own share."""
    size = sum(table.outputs * table.dim * DTYPE_BYTES[table.output_dtype] for table in traits)
    world = cluster.world_size
    return size * (world - 1) / world / cluster.host_speeds[0].intra_host


def _id_bytes(shards: ShardBatch) -> Floats:
    return np.asarray(shards.ids * (ID_BYTES + ID_WEIGHT_BYTES * shards.weighted))


def _output_bytes(shards: ShardBatch) -> Floats:
    element = shards.number(lambda table: DTYPE_BYTES[table.output_dtype])
    return np.asarray(shards.output_elements * element)


def _rounded_up(sizes: Floats, step: int) -> Floats:
    return np.asarray(np.ceil(sizes / step) * step)
