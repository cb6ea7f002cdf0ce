"""Counts what takes time in a step. A calibration gives each of these `Terms` its nanoseconds.

Pricing and fitting both count with these functions, so the two cannot drift apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from constraints.vocabulary import (
    COLUMN_SPLIT_TYPES,
    HOST_WIDE_TYPES,
    ROW_SPLIT_TYPES,
    ShardingType,
)
from hardware_profiles.calibration import Terms
from planner.cost.batch import ShardBatch
from planner.problem.arrays import Floats
from planner.problem.traits import Traits

MS_PER_NS = 1e-6
# The terms of `of_exchanges` that are paid for ids and their lengths. The rest are for outputs.
OF_IDS = ("sent_bag", "sent_id", "column_id", "row_id")
_PAGE_BYTES = 4096
# Shards well below these sizes stay within a processor's caches: of addresses, and of data.
_ADDRESS_CACHE_BYTES, _DATA_CACHE_BYTES = 2**23, 2**22


def ms_of(counts: Mapping[str, Any], ns: Terms) -> Any:
    return sum(count * getattr(ns, name) for name, count in counts.items()) * MS_PER_NS


def of_job(traits: Sequence[Traits]) -> dict[str, float]:
    """Counts the terms that every rank pays under any plan.

    Each rank sorts its own batch's ids by table, and joins the outputs that come back.
    """
    return {
        "step": 1,
        "collection": len({table.collection for table in traits}),
        "table": len(traits),
        "batch_id": sum(table.ids for table in traits),
        "batch_output": sum(table.outputs * table.dim for table in traits),
    }


def of_type(sharding_type: ShardingType, sequence: bool) -> dict[str, float]:
    """Counts the terms that every rank pays when a collection uses this sharding type.

    A type pays for each thing that it does, so that noise cannot make it beat a simpler one.
    """
    return {
        "exchanged_type": sharding_type != "data_parallel",
        "replicated_type": sharding_type == "data_parallel",
        "column_type": sharding_type in COLUMN_SPLIT_TYPES,
        "row_type": sharding_type in ROW_SPLIT_TYPES,
        "host_type": sharding_type in HOST_WIDE_TYPES,
        "sequence_type": sequence,
    }


def of_lookups(shards: ShardBatch) -> dict[str, Floats]:
    """Counts the terms of each shard's lookups and updates in FBGEMM's kernels."""
    width = shards.width
    size = shards.rows * width * shards.element_bytes
    touched = distinct(shards.ids, shards.rows)
    pages = np.minimum(touched, distinct(shards.ids, size / _PAGE_BYTES))
    cold = size / (size + _ADDRESS_CACHE_BYTES)
    fused, reads = ~shards.dense, shards.ids * width
    updated = touched * width * fused
    element_states, row_states = _states(shards)
    return {
        "shard": np.ones_like(width),
        "bag": shards.output_elements / width,
        "id": shards.ids,
        "weighted_id": shards.ids * shards.weighted,
        "read": reads,
        "weighted_read": reads * shards.weighted,
        "write": shards.output_elements,
        "sequence_write": shards.output_elements * shards.sequence,
        "cold_page": pages * cold,
        "cold_row": touched * cold,
        "cold_read": touched * width * size / (size + _DATA_CACHE_BYTES),
        "update": updated,
        "stateful_row": touched * fused * (element_states + row_states),
        "element_state": updated * element_states,
        "row_state": updated * row_states,
        "half_update": updated * (shards.element_bytes == 2),
        "dense_gradient": shards.rows * width * shards.dense,
    }


def of_exchanges(shards: ShardBatch) -> dict[str, Floats]:
    """Counts each shard's terms for copying, sorting and joining what is sent."""
    by_rows, outputs = shards.row_wise | shards.host_wide, shards.output_elements
    return {
        "sent_shard": np.where(shards.replicated, 0.0, 1.0),
        "sent_bag": outputs / shards.width * ~shards.replicated,
        "sent_id": shards.ids * ~shards.replicated,
        "column_id": shards.ids * shards.by_columns,
        "row_id": shards.ids * by_rows,
        "output": outputs * ~shards.replicated,
        "column_output": outputs * shards.by_columns,
        "row_output": outputs * (by_rows & ~shards.sequence),
        "host_output": outputs * shards.host_wide,
        "column_sequence": outputs * (shards.by_columns & shards.sequence),
        "row_sequence": outputs * (by_rows & shards.sequence),
    }


def of_data_parallel(shards: ShardBatch) -> dict[str, Floats]:
    """Counts the terms of each data_parallel shard's gradient.

    That gradient is copied and applied whole, however few rows were read.
    """
    elements = shards.rows * shards.width * shards.replicated
    element_states, row_states = _states(shards)
    return {
        "replica_shard": shards.replicated.astype(np.float64),
        "replica": elements,
        "replica_element_state": elements * element_states,
        "replica_row_state": elements * row_states,
    }


def distinct(draws: Floats, among: Floats) -> Floats:
    """The expected number of distinct items in `draws` uniform draws from `among` items."""
    return np.asarray(among * -np.expm1(-draws / np.maximum(among, 1)))


def _states(shards: ShardBatch) -> tuple[Floats, Floats]:
    return shards.number(lambda t: t.element_states), shards.number(lambda t: t.row_states)
