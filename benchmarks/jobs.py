"""The published jobs, and a seeded generator of unlike tables with tight memory."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, cast

from constraints.vocabulary import SHARDING_TYPES, Objective, Optimizer
from planner import Plan, Profile, Rule, SolveOptions, Table, plan
from planner.inputs.hardware import read_hardware
from planner.problem.build import Inventory, problem_of
from planner.problem.problem import Entry, Problem, Reserve
from planner.problem.reserve import with_reserve

GIB = 2**30
RESERVED_SHARE = 0.15
# torchrec's planner splits columns under any optimizer, so the opt-in choices are named.
EVERY_TYPE = "|".join(SHARDING_TYPES)
_HERE = Path(__file__).parent
_STATE_COPIES: dict[Optimizer, int] = {"sgd": 1, "rowwise_adagrad": 1, "adagrad": 2, "adam": 3}
# Memory, within a host and network, in GB/s.
_SPEEDS = [(900, 150, 12.5), (1555, 300, 6.25), (2039, 300, 25), (3350, 450, 50), (300, 32, 3)]


@dataclass(frozen=True)
class Job:
    name: str
    tables: list[Table]
    world: int
    local: int
    device_gib: float
    host_gib_per_rank: float
    speeds: tuple[float, ...]
    batch: int
    optimizer: Optimizer
    sharding_types: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()


def published_jobs() -> dict[str, Job]:
    with (_HERE / "jobs.csv").open(newline="") as file:
        return {
            row["name"]: Job(
                name=row["name"],
                tables=workload(row["workload"]),
                world=int(row["world"]),
                local=int(row["local"]),
                device_gib=float(row["device_gib"]),
                host_gib_per_rank=float(row["host_gib_per_rank"]),
                speeds=tuple(float(speed) for speed in row["speeds_gbps"].split()),
                batch=int(row["batch"]),
                optimizer=cast(Optimizer, row["optimizer"]),
                sharding_types=tuple(row["sharding_types"].split()),
                kernels=tuple(row["kernels"].split()),
            )
            for row in csv.DictReader(file)
        }


def unlike_tables(count: int, random: Random) -> list[Table]:
    dims = random.choice([(128,), (16, 32, 64, 128), (32, 48, 64, 96, 128, 192, 256), (64, 512)])
    largest = random.choice([7, 7.5, 8])
    return [
        Table(
            f"t{index}",
            int(10 ** random.uniform(random.choice([0.5, 3, 5]), largest)),
            random.choice(dims),
            pooling_factors=round(min(200, max(1, random.lognormvariate(1.2, 1.4))), 1),
        )
        for index in range(count)
    ]


def generated_job(
    seed: int, tables: int | None = None, world: int | None = None, fill: float | None = None
) -> Job:
    """`fill` is the share of usable device memory that weights and optimizer state need."""
    random = Random(seed)
    members = unlike_tables(tables or int(math.exp(random.uniform(1.6, 4.8))), random)
    world = world or random.choice([2, 3, 4, 6, 8, 12, 16, 24, 32])
    fill = fill or random.choice([0.3, 0.7, 0.9, 0.97, 1.3])
    optimizer = random.choice(list(_STATE_COPIES))
    size = sum(t.num_embeddings * t.embedding_dim * 4 for t in members) * _STATE_COPIES[optimizer]
    types, kernels = random.choice(
        [((), ())] * 4 + [(("table_wise", "column_wise"), ()), ((), ("fused", "dense"))]
    )
    return Job(
        name=f"generated-{seed}",
        tables=members,
        world=world,
        local=next(n for n in (8, 6, 4, 3, 2, 1) if world % n == 0),
        device_gib=size / GIB / world / fill / (1 - RESERVED_SHARE),
        host_gib_per_rank=size / GIB / world * 2,
        speeds=random.choice(_SPEEDS),
        batch=random.choice([8192, 32768, 65536]) // world,
        optimizer=optimizer,
        sharding_types=types,
        kernels=kernels if fill < 1 else (),
    )


def workload(name: str) -> list[Table]:
    """A file of runs of equal tables, or `unlike-N` for N generated ones."""
    if name.startswith("unlike-"):
        count = int(name.removeprefix("unlike-"))
        return unlike_tables(count, Random(count))
    with (_HERE / "workloads" / f"{name}.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) for _ in range(int(row["count"]))]
    return [
        Table(
            f"t{index}",
            row["num_embeddings"],
            row["embedding_dim"],
            pooling_factors=row["pooling_factor"].split("|"),
        )
        for index, row in enumerate(rows)
    ]


def job_profile(job: Job) -> Profile:
    memory, intra_host, inter_host = (speed * 1e9 for speed in job.speeds)
    return Profile(
        name="device",
        device_memory=int(job.device_gib * GIB),
        host_memory=int(job.host_gib_per_rank * GIB) * job.local,
        memory_bandwidth=memory,
        host_link_bandwidth=32 * GIB,  # The default of a torchrec Topology.
        intra_host_bandwidth=intra_host,
        inter_host_bandwidth=inter_host,
    )


def our_plan(job: Job, options: SolveOptions | None = None, **arguments: Any) -> Plan:
    """Without torch. The comparison with torchrec goes through `CpSatPlanner` instead."""
    rule = Rule(sharding_types=job.sharding_types or None, compute_kernels=job.kernels or None)
    return plan(
        job.tables,
        job_profile(job),
        world_size=job.world,
        local_world_size=job.local,
        batch_size=job.batch,
        optimizer=job.optimizer,
        constraints={"*": rule},
        reserve=RESERVED_SHARE,
        options=options,
        **arguments,
    )


def job_problem(job: Job, cost_model: str, objective: Objective = "critical_path") -> Problem:
    """For judging any planner's plan."""
    cluster = read_hardware(job_profile(job), job.world, job.local, [])
    inventory = Inventory([Entry(table=table) for table in job.tables])
    problem = problem_of(
        inventory,
        cluster,
        job.batch,
        job.optimizer,
        None,
        cost_model=cost_model,
        objective=objective,
    )
    return with_reserve(problem, Reserve(share=RESERVED_SHARE))
