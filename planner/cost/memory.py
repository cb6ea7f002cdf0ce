"""Bytes that a shard takes on its device and its host, at the peak of a training step."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from constraints.vocabulary import DTYPE_BYTES, KERNEL, Kernel, ShardingType
from planner.cost import inference
from planner.cost.batch import ID_BYTES, ID_WEIGHT_BYTES, ShardBatch
from planner.problem.arrays import Floats, Ints
from planner.problem.traits import STATE_BYTES, Traits

_CACHE_WAYS = 32
# Batches of ids that each pipeline has in flight, as in torchrec's EmbeddingStorageEstimator.
_BATCHES_IN_FLIGHT = {"base": 1, "sparse_dist": 2, "prefetch": 3}
# FBGEMM's backward pass sorts the ids with their bags, and counts the runs.
_BACKWARD_BYTES_PER_ID = 44
# FBGEMM builds a cache's index from Python lists, with an item for each row.
_CACHE_START_BYTES_PER_ROW = 24
# Far above any device, and low enough that absurd input cannot overflow a sum.
_CEILING = 2.0**52


@dataclass(frozen=True)
class Memory:
    # By purpose.
    weights: Ints
    optimizer: Ints
    cache: Ints
    buffers: Ints
    # By location.
    device: Ints
    host: Ints
    # The part of an offloaded shard's buffers that is on the host, while its cache is built.
    start_up: Ints
    # What one more column of padding would add to this shard's cache.
    cache_column: Ints


def kernel_group(
    table: Traits, sharding_type: ShardingType, kernel: Kernel, width: int
) -> Hashable:
    """A key that is equal for shards that share one FBGEMM kernel and its cache on a rank."""
    own_cache = width if table.prefetched and KERNEL[kernel].cached else None
    return (table.collection, sharding_type, table.kernel_settings, own_cache)


def shard_memory(shards: ShardBatch) -> Memory:
    """The memory of each shard, without the padding of its cache.

    That padding depends on the other shards of the rank, so `usage_of` adds it.
    """
    if shards.inference:
        return _inference_memory(shards)
    elements = shards.rows * shards.width
    weights = elements * shards.element_bytes
    element_states = shards.number(lambda table: table.element_states)
    one_state = elements * STATE_BYTES
    row_state = shards.number(lambda table: table.row_states) * shards.rows * STATE_BYTES
    gradient = weights * shards.dense
    optimizer = element_states * one_state + row_state + gradient
    cache_column, cache_index = _cache(shards)
    cache = cache_column * shards.width + cache_index
    buffers = _id_buffers(shards) + _output_buffers(shards) + _remapping(shards)
    # DistributedDataParallel keeps a bucket beside the gradient that the kernel returns.
    buffers += gradient
    total = weights + optimizer + cache + buffers

    if shards.cluster.device == "cpu":
        device, host = np.zeros_like(total), total
    else:
        offloaded = shards.offloaded
        managed = offloaded | (shards.flag(lambda table: table.states_on_host) & ~shards.dense)
        # enforce_hbm brings managed weights and the first state back to the device.
        enforced = shards.flag(lambda table: table.enforce_hbm)
        host_states = np.maximum(element_states - enforced, 0) * managed
        host = weights * (offloaded & ~enforced) + host_states * one_state
        device = total - host
        if shards.cluster.torchrec_margin:
            # torchrec believes that optimizer state is cached too, and that all of it is offloaded.
            cached_weights = weights * shards.load_factor
            device = device + np.ceil(cached_weights * element_states) * shards.cached
            host = np.maximum(host, (weights + optimizer) * offloaded)
    start_up = shards.rows * _CACHE_START_BYTES_PER_ROW * shards.cached
    buffers, host = buffers + start_up, host + start_up
    parts = (weights, optimizer, cache, buffers, device, host, start_up, cache_column)
    return _memory_of(*parts)


def _inference_memory(shards: ShardBatch) -> Memory:
    weights, buffers = inference.weight_bytes(shards), inference.buffer_bytes(shards)
    total, none = weights + buffers, np.zeros_like(weights)
    device, host = (none, total) if shards.cluster.device == "cpu" else (total, none)
    return _memory_of(weights, none, none, buffers, device, host, none, none)


def _memory_of(*parts: Floats) -> Memory:
    return Memory(*(np.minimum(part, _CEILING).astype(np.int64) for part in parts))


def _held_ids(shards: ShardBatch) -> Floats:
    """The ids of each shard that memory is counted for.

    An unknown pooling factor counts as 1 here, because a guess must not make a job infeasible.
    """
    return np.asarray(shards.ids / shards.number(lambda table: table.assumed))


def _id_buffers(shards: ShardBatch) -> Floats:
    copies = shards.number(lambda table: _BATCHES_IN_FLIGHT[table.pipeline])
    # What filling a cache ahead of the step takes, by torchrec's count.
    ahead = shards.number(lambda t: (1 + 6 / t.prefetch_passes) * (t.pipeline == "prefetch"))
    one_copy = ID_BYTES + ID_WEIGHT_BYTES * shards.weighted
    per_id = one_copy * (copies + ahead * shards.cached) + _BACKWARD_BYTES_PER_ID
    return np.asarray(np.ceil(_held_ids(shards) * per_id))


def _output_buffers(shards: ShardBatch) -> Floats:
    """The bytes of a shard's outputs as sent and as received, each with its gradient.

    The received part is charged to the sender. That is exact for row_wise and in total.
    """
    summed = np.where(shards.sequence, 1, shards.row_parts)
    sent = shards.output_elements / shards.number(lambda t: t.assumed if t.sequence else 1)
    received = sent / summed * ~shards.replicated
    element_bytes = shards.number(lambda table: DTYPE_BYTES[table.output_dtype])
    return np.asarray(np.ceil(2 * (sent + received) * element_bytes))


def _remapping(shards: ShardBatch) -> Floats:
    """The bytes of a managed-collision module's map and id history, which never offload."""
    held = shards.rows * shards.number(lambda table: table.row_bytes)
    history: Floats = np.ceil(_held_ids(shards) * shards.number(lambda table: table.id_bytes))
    return held + history


def _cache(shards: ShardBatch) -> tuple[Floats, Floats]:
    """The cache's bytes for each column, and the bytes of its index."""
    wanted = shards.rows * shards.load_factor
    if (uneven := shards.sized & (shards.row_parts > 1)).any():
        # torchrec averages a kernel's load factors by its tables' rows, and not by its shards'.
        # So a short block of one table can take on the factor of another, and a full one a row.
        even_rows = shards.number(lambda table: table.rows) / shards.row_parts
        wanted = np.where(uneven, even_rows * shards.load_factor + 1, wanted)
    slots = np.ceil(wanted / _CACHE_WAYS) * _CACHE_WAYS
    lock = 4 * shards.flag(lambda table: table.prefetched)
    # LRU keeps a time for each slot, LFU a count for each row.
    lfu = shards.flag(lambda table: table.cache_is_lfu)
    eviction = 8 * np.where(lfu, shards.rows + 1, slots)
    index = 4 * shards.rows + (8 + lock) * slots + eviction
    column = slots * shards.number(lambda table: table.cache_element_bytes)
    return column * shards.cached, index * shards.cached
