"""Runs torchrec's own planner on a problem, and notes what that planner cannot be told."""

import inspect
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import PipelineType

from constraints.errors import some_of
from constraints.use import pairs_among
from constraints.vocabulary import KERNELS, PAIRS, SHARDING_TYPES, Pair, Pipeline
from planner.problem.problem import Entry, Problem
from planner.problem.traits import traits_of
from planner.runtime.applying.sharding_plan import kernel_settings
from planner.runtime.ranks.devices import STOCK_DEVICES
from planner.runtime.stock.importing import Key
from planner.runtime.stock.parameter_constraints import traffic_of
from planner.runtime.stock.topology import usable_topology

PIPELINE_TYPES: dict[Pipeline, Any] = {
    "base": PipelineType.TRAIN_BASE,
    "sparse_dist": PipelineType.TRAIN_SPARSE_DIST,
    "prefetch": PipelineType.TRAIN_PREFETCH_SPARSE_DIST,
}


class StockRun(NamedTuple):
    # `plan` is a `ShardingPlan`, or None if the planner raised the error in `failure`.
    plan: Any
    failure: str | None
    seconds: float
    # What torchrec's planner could not be told, and whether it ran out of time.
    notes: list[str]


def run_stock_planner(
    problem: Problem,
    model: nn.Module,
    keys: Sequence[Key],
    sharders: Sequence[Any],
    timeout_seconds: float,
    proposer: Any,
) -> StockRun:
    constraints, notes = _constraints(problem, keys)
    # Early releases have no time limit.
    limited = "timeout_seconds" in inspect.signature(EmbeddingShardingPlanner).parameters
    limit = {"timeout_seconds": timeout_seconds} if limited else {}
    with quietly():
        topology = usable_topology(problem.cluster)
        plan, failure, start = None, None, time.perf_counter()
        try:
            plan = EmbeddingShardingPlanner(
                topology,
                problem.batch_size,
                enumerator=_enumerator(problem, topology, constraints),
                storage_reservation=FixedPercentageStorageReservation(0.0),
                proposer=proposer,
                constraints=constraints,
                **limit,
            ).plan(model, list(sharders))
        except Exception as error:  # Not only PlannerError: no options at all is a RuntimeError.
            failure = f"{type(error).__name__}: {' '.join(str(error).split())}"
        seconds = time.perf_counter() - start
    if limited and seconds > timeout_seconds:
        notes.append(f"torchrec passed its time limit of {timeout_seconds:g} s, and stopped early.")
    return StockRun(plan, failure, seconds, [*notes, *_untold(problem)])


def _enumerator(problem: Problem, topology: Any, constraints: dict[str, Any]) -> Any:
    """An enumerator whose storage estimator knows the pipeline, or None for the default one.

    Only that estimator can be told the pipeline, and it counts "base" the same as no pipeline.
    """
    pipeline = traits_of(problem)[0].pipeline
    if pipeline == "base":
        return None
    estimators = [
        EmbeddingPerfEstimator(topology, constraints),
        EmbeddingStorageEstimator(topology, constraints, PIPELINE_TYPES[pipeline]),
    ]
    return EmbeddingEnumerator(topology, problem.batch_size, constraints, estimators)


def _constraints(problem: Problem, keys: Sequence[Key]) -> tuple[dict[str, Any], list[str]]:
    permitted = set(problem.cluster.supported_pairs())
    permitted &= set(problem.use.allowed() if problem.use else PAIRS)
    found: dict[str, dict[str, Any]] = {}
    lost: dict[str, list[str]] = defaultdict(list)
    for entry, (_, name) in zip(problem.entries, keys, strict=True):
        rule = entry.rule
        pairs = permitted.intersection(pairs_among(rule.sharding_types, rule.compute_kernels))
        choices = _choices(entry, pairs, problem.use_names_types)
        fields = {**choices, **traffic_of(entry), **kernel_settings(entry)}
        fields["min_partition"] = rule.min_partition
        told = set(pairs_among(choices["sharding_types"], choices["compute_kernels"]))
        untold = {
            "takes no ranks, together or apart": rule.ranks or rule.together or rule.apart,
            "takes types and kernels, but not pairs of them": told != pairs,
            "knows tables by name alone, and got the first namesake's rule": (
                found.setdefault(name, fields) != fields
            ),
        }
        for what in (what for what, holds in untold.items() if holds):
            lost[what].append(entry.label)
    constraints = {
        name: ParameterConstraints(**{k: v for k, v in fields.items() if v is not None})
        for name, fields in found.items()
    }
    return constraints, [f"torchrec {what}: {some_of(tables)}." for what, tables in lost.items()]


def _choices(entry: Entry, pairs: set[Pair], named_by_use: bool) -> dict[str, Any]:
    """The `sharding_types` and `compute_kernels` constraints that allow these pairs.

    Each is None unless something narrowed it, since naming every type would ask for grid_shard.
    """
    types = [kind for kind in SHARDING_TYPES if any(kind == pair[0] for pair in pairs)]
    kernels = [kernel for kernel in KERNELS if any(kernel == pair[1] for pair in pairs)]
    implied = {kind for kind, _ in pairs_among(None, kernels)}
    narrowed = entry.rule.sharding_types or named_by_use or implied != set(types)
    return {
        "sharding_types": types if narrowed else None,
        "compute_kernels": kernels if len(kernels) < len(KERNELS) else None,
    }


def _untold(problem: Problem) -> Iterator[str]:
    cluster = problem.cluster
    if cluster.replication:
        yield "torchrec planned one group, without its sync. Both plans are priced with it."
    if not problem.mixes_types:
        yield "torchrec cannot be told to keep to one sharding type."
    if cluster.device not in STOCK_DEVICES:
        yield f"Stock torchrec rejects the device {cluster.device!r}, so it planned for cuda."
    if len(cluster.host_speeds) > 1:
        yield "torchrec knows one speed for each kind of link, so it was given the slowest host's."
    if cluster.calibration:
        yield "torchrec searched by its own formulas. Both plans are priced by ours."


@contextmanager
def quietly() -> Iterator[None]:
    """Silence logging up to warnings.

    torchrec's planner logs a table hundreds of columns wide, and warns of every `Topology`.
    """
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(level)
