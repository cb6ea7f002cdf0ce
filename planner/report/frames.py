"""A plan's tables, shards and ranks as DataFrames. Times are estimates."""

import numpy as np
import pandas as pd

from planner.cost.batch import Floats, Ints
from planner.cost.usage import Usage
from planner.problem import for_each
from planner.result import Result, Shard


def shards_frame(result: Result, usage: Usage) -> pd.DataFrame:
    names = _choices(result).iloc[usage.tables].reset_index(drop=True)
    shapes = pd.DataFrame(usage.shards, columns=list(Shard._fields))
    return pd.concat([names, shapes, pd.DataFrame(_costs(usage))], axis=1)


def tables_frame(result: Result, usage: Usage) -> pd.DataFrame:
    tables = [entry.table for entry in result.problem.entries]
    first_shards = np.unique(usage.tables, return_index=True)[1]
    frame = _choices(result).assign(
        num_embeddings=[table.num_embeddings for table in tables],
        embedding_dim=[table.embedding_dim for table in tables],
        num_shards=[len(placement.ranks) for placement in result.placements],
        shard_columns=usage.shards[first_shards, Shard._fields.index("columns")],
        ranks=pd.Series([placement.ranks for placement in result.placements], dtype=object),
    )
    return frame.join(pd.DataFrame(_costs(usage)).groupby(usage.tables).sum())


def ranks_frame(result: Result, usage: Usage) -> pd.DataFrame:
    cluster = result.problem.cluster
    ranks = np.arange(cluster.world_size)
    sums = {name: usage.by_rank(cost).astype(cost.dtype) for name, cost in _costs(usage).items()}
    return pd.DataFrame(
        {
            "rank": ranks,
            "host": ranks // cluster.local_world_size,
            "num_shards": np.bincount(usage.ranks, minlength=cluster.world_size),
            "step_ms": sums.pop("total_ms"),
            **sums,
            "reserved_device_bytes": for_each(cluster.reserved_device_memory, cluster.world_size),
            "device_capacity_bytes": for_each(cluster.device_memory, cluster.world_size),
        }
    )


def _choices(result: Result) -> pd.DataFrame:
    return pd.DataFrame(
        [(p.module, p.table, p.sharding_type, p.compute_kernel) for p in result.placements],
        columns=["module", "table", "sharding_type", "compute_kernel"],
    )


def _costs(usage: Usage) -> dict[str, Floats | Ints]:
    return {
        "total_ms": usage.times.total,
        "lookup_ms": usage.times.lookup,
        "comms_ms": usage.times.comms,
        "device_bytes": usage.memory.device,
        "host_bytes": usage.memory.host,
        "weight_bytes": usage.memory.weights,
        "optimizer_bytes": usage.memory.optimizer,
        "cache_bytes": usage.memory.cache,
        "buffer_bytes": usage.memory.buffers,
    }
