"""The choices that harm a table's training when the job's own code applies the plan.

`Plan.shard()` and `Plan.make_optimizer()` make a table start and step alike under every plan.
After `CpSatPlanner`, the job's own `DistributedModelParallel` and optimizers do not.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from constraints.use import pairs_among
from constraints.vocabulary import PAIRS
from planner.problem.problem import Entry, Problem

ZERO_RATE = "the dense optimizer trains a data_parallel table despite its learning rate of 0"
# torchrec's planner makes no narrower column shards unless min_partition asks for them.
_STOCK_NARROWEST = 128
_FP16_UPDATES = "an fp16 data_parallel table rounds its updates to nearest, and loses small ones"
_SAME_SEED = "ranks that share a seed start the column shards of a table as copies of each other"
_OWN_INIT = "a table's own init_fn runs on each shard, and sees the shard's shape"
_NODE_GROUP = "DMPCollection drops the row shards of a host that lie beyond its node_group_size"


class Hazards(NamedTuple):
    """For each kind of choice, how it would harm one table. None where it would not."""

    column_shards: str | None = None
    row_shards: str | None = None
    # Row shards on the ranks of one host.
    host_shards: str | None = None
    data_parallel: str | None = None
    # Whether row shards are allowed despite their harm, because no device could hold the table
    # whole and torchrec's planner would split it too.
    needs_row_shards: bool = False


def hazards_of(
    problem: Problem, entry: Entry, kernel_params: Mapping[str, Any], bytes_per_weight: int
) -> Hazards:
    """The table's hazards, which exist only in a training job with `problem.drop_in`.

    `bytes_per_weight` includes the optimizer's state.
    """
    if not problem.drop_in or problem.inference:
        return Hazards()
    table, cluster, data_parallel = entry.table, problem.cluster, None
    if kernel_params.get("learning_rate") == 0:
        data_parallel = ZERO_RATE
    elif table.dtype == "fp16":
        data_parallel = _FP16_UPDATES
    size = table.num_embeddings * table.embedding_dim * bytes_per_weight
    return Hazards(
        column_shards=_OWN_INIT if entry.own_init else _SAME_SEED,
        row_shards=_OWN_INIT if entry.own_init else None,
        host_shards=_NODE_GROUP if problem.part_of_job else None,
        data_parallel=data_parallel,
        needs_row_shards=entry.own_init
        and cluster.device != "cpu"
        and size > max(cluster.usable_device_bytes()),
    )


def demands_data_parallel(problem: Problem, entry: Entry) -> bool:
    """Whether the table's rule, its sharder and `use` leave it no type but data_parallel."""
    offered = problem.sharder_of(entry.table).offered
    used = problem.use.allowed() if problem.use else PAIRS
    return not any(
        kind != "data_parallel"
        and (kind, kernel) in used
        and (offered is None or kernel in offered.get(kind, ()))
        for kind, kernel in pairs_among(entry.rule.sharding_types, entry.rule.compute_kernels)
    )


def stock_width(dim: int) -> int:
    """The width of the column shards that torchrec's planner gives a table by default."""
    return next((width for width in range(_STOCK_NARROWEST, dim, 4) if dim % width == 0), dim)
