"""Gives one job to shardplan or to torchrec's planner, through the same torchrec objects."""

import logging
import multiprocessing
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.distributed.optim.apply_optimizer_in_backward import _apply_optimizer_in_backward
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import DynamicProgrammingProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.optim import RowWiseAdagrad

from benchmarks.jobs import EVERY_TYPE, GIB, RESERVED_SHARE, Job
from constraints.vocabulary import Objective
from planner import CpSatPlanner, PlanningError, Table
from planner.problem.result import Placement

# shardplan as it comes, and with torchrec's formulas and choices.
OURS, OURS_BY_FORMULAS = "shardplan", "shardplan by formulas"
# torchrec's planner as it comes, with min_partition=32, and with its DynamicProgrammingProposer.
SETTINGS = ("default", "narrow", "dynamic")

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "rowwise_adagrad": RowWiseAdagrad,
}
# torchrec checks its own limit only between proposals, and can take minutes to reach the first.
_GRACE = 1.75


@dataclass(frozen=True)
class Outcome:
    seconds: float
    step_ms: float | None = None
    gap: float | None = None
    at_limit: bool = False
    placements: tuple[Placement, ...] = ()


def outcome_of(
    job: Job,
    contestant: str,
    limit: float,
    told: bool = True,
    objective: Objective = "critical_path",
) -> Outcome:
    """Runs in a process of its own, which is ended if it far outruns the limit.

    Unless `told`, the planner gets no pooling factors. We plan for `objective`, and either
    planner's `step_ms` adds up its own prices by it.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(job, contestant, limit, told, objective, writer))
    process.start()
    writer.close()
    try:
        reader.recv()
        answered = reader.poll(limit * _GRACE)
        outcome: Outcome = reader.recv() if answered else Outcome(limit * _GRACE, at_limit=True)
        return outcome
    finally:
        process.kill()
        process.join()


def _run(
    job: Job, contestant: str, limit: float, told: bool, objective: Objective, writer: Connection
) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    model, arguments = meta_model(job.tables, job.optimizer), _arguments(job, contestant, told)
    make = EmbeddingShardingPlanner if contestant in SETTINGS else CpSatPlanner
    if make is CpSatPlanner:
        arguments["objective"] = objective
    writer.send("started")
    start = time.perf_counter()
    planner: Any = make(**arguments, timeout_seconds=limit)
    try:
        planner.plan(model, [EmbeddingBagCollectionSharder()])
        found = True
    except (PlannerError, PlanningError):
        found = False
    seconds = time.perf_counter() - start
    if not found:
        writer.send(Outcome(seconds, at_limit=seconds > limit))
    elif make is CpSatPlanner:
        ours = planner.result
        placements = tuple(one.model_copy(update={"module": ""}) for one in ours._result.placements)
        writer.send(Outcome(seconds, ours.step_ms, ours.gap, seconds > limit, placements))
    else:
        writer.send(_torchrec_outcome(job, planner._best_plan, objective, seconds, seconds > limit))


def _torchrec_step_ms(job: Job, options: list[Any], objective: Objective) -> float:
    """From torchrec's own prices of its shards, and with none of our code."""
    phases: dict[Any, list[float]] = defaultdict(lambda: [0.0] * job.world)
    for option in options:
        for shard in option.shards:
            comms = (
                shard.perf.fwd_comms + shard.perf.bwd_comms if objective == "critical_path" else 0
            )
            phases[option.path, option.sharding_type][shard.rank] += comms
            phases["the rest"][shard.rank] += shard.perf.total - comms
    return sum(map(max, phases.values()))


def _torchrec_outcome(
    job: Job, options: list[Any], objective: Objective, seconds: float, at_limit: bool
) -> Outcome:
    placements = {}
    for option in options:
        placements[option.name] = Placement(
            table=option.name,
            sharding_type=option.sharding_type,
            compute_kernel=option.compute_kernel,
            ranks=tuple(shard.rank for shard in option.shards),
        )
    in_order = tuple(placements[table.name] for table in job.tables)
    return Outcome(seconds, _torchrec_step_ms(job, options, objective), None, at_limit, in_order)


def meta_model(tables: Sequence[Table], optimizer: str) -> torch.nn.Module:
    configs = [
        EmbeddingBagConfig(
            name=table.name,
            num_embeddings=table.num_embeddings,
            embedding_dim=table.embedding_dim,
            data_type=DataType[table.dtype.upper()],
            feature_names=[f"{table.name}_{index}" for index in range(len(table.pooling_factors))],
        )
        for table in tables
    ]
    weighted = tables[0].is_weighted
    module = torch.nn.Sequential(EmbeddingBagCollection(configs, weighted, torch.device("meta")))
    _apply_optimizer_in_backward(OPTIMIZERS[optimizer], module.parameters(), {"lr": 0.1})
    return module


def _arguments(job: Job, contestant: str, told: bool) -> dict[str, Any]:
    memory, intra_host, inter_host = (gigabytes * 1e9 / 1000 for gigabytes in job.speeds)
    arguments = {
        "topology": Topology(
            job.world,
            "cuda",
            hbm_cap=int(job.device_gib * GIB),
            ddr_cap=int(job.host_gib_per_rank * GIB),
            local_world_size=job.local,
            hbm_mem_bw=memory,
            intra_host_bw=intra_host,
            inter_host_bw=inter_host,
        ),
        "batch_size": job.batch,
        "storage_reservation": FixedPercentageStorageReservation(RESERVED_SHARE),
        "constraints": {
            table.name: ParameterConstraints(
                sharding_types=list(job.sharding_types) or None,
                compute_kernels=list(job.kernels) or None,
                pooling_factors=[factor if told else 1.0 for factor in table.pooling_factors],
                min_partition=32 if contestant == "narrow" else None,
            )
            for table in job.tables
        },
    }
    if contestant == OURS_BY_FORMULAS:
        arguments |= {"use": EVERY_TYPE, "cost_model": "torchrec"}
    if contestant == "dynamic":
        arguments["proposer"] = DynamicProgrammingProposer()
    return arguments
