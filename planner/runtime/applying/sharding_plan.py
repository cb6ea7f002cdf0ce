"""Builds torchrec's `ShardingPlan`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec import DataType
from torchrec.distributed import types as torchrec_types

from constraints.errors import some_of
from constraints.rule import CacheSettings, CacheStats
from constraints.vocabulary import KERNEL, Device
from constraints.warning import warn
from planner.problem.problem import Cluster, Entry
from planner.problem.result import Placement, Result, shards_of
from planner.problem.traits import Traits, traits_of
from planner.runtime.applying.binding import bind
from planner.runtime.applying.frozen import refuse_frozen
from planner.runtime.ranks.devices import device_type
from planner.runtime.ranks.gpus import gpu_indices
from planner.runtime.ranks.pods import prepare_for_export
from planner.runtime.reading.sharders import sharders_for
from planner.verify.drop_in import export_warnings
from planner.verify.imported import refuse_faulty
from planner.verify.runnable import runnable


def export(result: Result, model: nn.Module | None, sharders: Any, device: Any) -> Any:
    """`Plan.to_torchrec`: checks what can be checked, then builds the plan."""
    problem = result.problem
    kind = device_type(device, problem.cluster.device, None, torch.cuda.is_available())
    if model is not None:
        used = sharders_for(problem, sharders)
        bound = bind(result, model, used, kind)
        if not problem.inference:
            refuse_frozen(model, used)
        for warning in export_warnings(bound.problem, bound.placements):
            warn(warning)
        return build(bound, kind, given=device)
    refuse_faulty(result)
    result, warnings = runnable(result, kind, f"The plan cannot run on {kind}. Plan again for it:")
    if not problem.from_model and not all(entry.table.module for entry in problem.entries):
        warnings.append(
            "These tables have no module path, so the ShardingPlan applies only if the collection "
            "itself is the model, and leaves any other model unsharded. Call to_torchrec(model)."
        )
    if frozen := [entry.label for entry in problem.entries if entry.frozen]:
        warnings.append(
            f"{some_of(frozen)}: DistributedModelParallel trains a frozen table like any other. "
            "Use Plan.shard(), or call to_torchrec(model), which checks the model."
        )
    for warning in (*warnings, *export_warnings(problem, result.placements)):
        warn(warning)
    return build(result, kind, given=device)


def build(result: Result, device: Device, group: Any = None, given: Any = None) -> Any:
    """Build a `ShardingPlan` for the user's own DistributedModelParallel on `group`.

    It runs no collective.
    """
    cluster = result.problem.cluster
    pairs = zip(result.problem.entries, result.placements, strict=True)
    if exposed := [e.label for e, p in pairs if e.frozen and p.sharding_type == "data_parallel"]:
        warn(
            f"{some_of(exposed)}: torchrec lists a frozen data_parallel table as trainable. Leave "
            "it out of your dense optimizer, or use Plan.shard()."
        )
    prepare_for_export(result)
    if cluster.replication:
        warn(
            f"This ShardingPlan is for one of {cluster.replicas} groups. Give it to one "
            "DMPCollection, with **Plan.replica_arguments, or use Plan.shard()."
        )
    if device == "cpu":
        return build_on(result, [f"rank:{rank}/cpu" for rank in range(cluster.world_size)])
    if result.problem.inference:
        return build_on(result, [f"rank:{rank}/cuda:{rank}" for rank in range(cluster.world_size)])
    indices = gpu_indices(cluster.world_size, cluster.host_ranks, group, given)
    return build_on(result, [f"rank:{rank}/cuda:{index}" for rank, index in enumerate(indices)])


def build_on(result: Result, places: Sequence[str]) -> Any:
    """Build the `ShardingPlan`, given each rank's device in `places`, such as `rank:9/cuda:1`."""
    problem = result.problem
    modules: dict[str, Any] = {}
    for entry, table, placement in zip(
        problem.entries, traits_of(problem), result.placements, strict=True
    ):
        module = modules.setdefault(placement.module, torchrec_types.EmbeddingModuleShardingPlan())
        module[placement.table] = torchrec_types.ParameterSharding(
            sharding_type=placement.sharding_type,
            compute_kernel=placement.compute_kernel,
            ranks=list(placement.ranks),
            sharding_spec=_spec(placement, table, problem.cluster, places),
            **kernel_settings(entry, _load_factor(table, placement)),
        )
        if table.prefetched and KERNEL[placement.compute_kernel].cached:
            module[placement.table].cache_params.prefetch_pipeline = True
    return torchrec_types.ShardingPlan(modules)


class _RecordedStats(torchrec_types.CacheStatistics):
    """The user's cache statistics at the planned load factor, which is all that a plan keeps."""

    def __init__(self, stats: CacheStats) -> None:
        self._stats = stats

    @property
    def expected_lookups(self) -> float:
        return self._stats.expected_lookups

    @property
    def cacheability(self) -> float:
        return self._stats.cacheability

    def expected_miss_rate(self, clf: float) -> float:
        return self._stats.miss_rate


def _spec(placement: Placement, table: Traits, cluster: Cluster, places: Sequence[str]) -> Any:
    if placement.sharding_type == "data_parallel":
        return None
    shards = [
        torchrec_types.ShardMetadata(
            shard_offsets=[shard.row_offset, shard.column_offset],
            shard_sizes=[shard.rows, shard.columns],
            placement=places[shard.rank],
        )
        for shard in shards_of(placement, table.rows, table.dim, cluster)
    ]
    return torchrec_types.EnumerableShardingSpec(shards)


def _load_factor(table: Traits, placement: Placement) -> float | None:
    """A cached table's load factor, or None for any other table.

    It is always stated, or the table would take on the factor of its neighbours.
    """
    cached = KERNEL[placement.compute_kernel].cached
    return (placement.load_factor or table.load_factor) if cached else None


def kernel_settings(entry: Entry, load_factor: float | None = None) -> dict[str, Any]:
    """The fields that `ParameterSharding` and `ParameterConstraints` share."""
    rule = entry.rule
    return {
        "cache_params": _cache_params(entry, load_factor),
        "enforce_hbm": rule.enforce_hbm,
        "stochastic_rounding": rule.stochastic_rounding,
        "bounds_check_mode": _member(torchrec_types.BoundsCheckMode, rule.bounds_check_mode),
        "output_dtype": _member(DataType, rule.output_dtype),
    }


def _cache_params(entry: Entry, load_factor: float | None) -> Any:
    if entry.rule.cache_params is None and load_factor is None:
        return None
    cache = entry.rule.cache_params or CacheSettings()
    passes = cache.multipass_prefetch_config
    return torchrec_types.CacheParams(
        algorithm=_member(torchrec_types.CacheAlgorithm, cache.algorithm),
        load_factor=load_factor or cache.load_factor,
        reserved_memory=cache.reserved_memory,
        precision=_member(DataType, cache.precision),
        prefetch_pipeline=cache.prefetch_pipeline,
        stats=_RecordedStats(cache.stats) if cache.stats else None,
        multipass_prefetch_config=passes and torchrec_types.MultiPassPrefetchConfig(*passes),
    )


def _member(enum: Any, name: str | None) -> Any:
    return None if name is None else enum[name.upper()]
