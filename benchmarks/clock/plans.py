"""The plans that are timed for one model: five by planners, and six by rules of thumb."""

from collections.abc import Callable
from itertools import count
from random import Random
from typing import Any

from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from benchmarks.clock.models import Model
from benchmarks.contestants import meta_model
from constraints.vocabulary import Kernel, ShardingType
from planner import Profile, SolveOptions, Table, load_profile, plan
from planner.problem.build import cluster_of
from planner.problem.problem import Entry, Problem
from planner.problem.result import Placement, Result
from planner.verify import fault_messages

WORLD = 2
OURS, UNCALIBRATED, TORCHREC = "calibrated", "uncalibrated", "torchrec"
# Ours within what the stock sharder offers on a CPU, which is no split by rows.
STOCK_TYPES = "calibrated, stock types"
# With no pooling factors and no batch size, as DistributedModelParallel plans if given no plan.
UNTOLD = "torchrec, untold"
# torchrec's plan, built a second time. What parts the two is noise.
TWIN = "torchrec again"

_SMALL_TABLE_ELEMENTS = 200_000
_Choices = dict[str, tuple[Any, ...]]


def plans_of(model: Model, profile: Profile) -> dict[str, Result]:
    """All priced by `profile`. Both planners are told the pooling factors and the batch size."""
    choices = {
        OURS: _ours(model, profile),
        STOCK_TYPES: _ours(model, profile, EmbeddingBagCollectionSharder().sharding_types("cpu")),
        TORCHREC: _torchrec(model, batch_size=model.batch, constraints=_constraints(model)),
        UNTOLD: _torchrec(model),
        UNCALIBRATED: _ours(model, load_profile("cpu")),
        **_rules_of_thumb(model),
    }
    choices[TWIN] = choices[TORCHREC]
    problem = Problem(
        batch_size=model.batch,
        cluster=cluster_of([profile], WORLD, WORLD),
        entries=tuple(Entry(table=table, optimizer=model.optimizer) for table in model.tables),
        objective="critical_path",
    )
    plans = {}
    for name, chosen in choices.items():
        placements = tuple(_placement(table.name, *chosen[table.name]) for table in model.tables)
        if faults := fault_messages(problem, placements):
            raise RuntimeError(f"{model.name}, {name}: {faults[0]}")
        plans[name] = Result(
            problem=problem, options=SolveOptions(), placements=placements, lower_bound_ms=0
        )
    return plans


def _placement(table: str, kind: ShardingType, ranks: tuple[int, ...]) -> Placement:
    kernel: Kernel = "dense" if kind == "data_parallel" else "fused"
    return Placement(table=table, sharding_type=kind, compute_kernel=kernel, ranks=ranks)


def _ours(model: Model, profile: Profile, use: list[str] | None = None) -> _Choices:
    found = plan(
        model.tables,
        profile,
        world_size=WORLD,
        batch_size=model.batch,
        optimizer=model.optimizer,
        use=use,
    )
    return {str(row.table): (row.sharding_type, row.ranks) for row in found.tables.itertuples()}


def _torchrec(model: Model, **told: Any) -> _Choices:
    planner = EmbeddingShardingPlanner(Topology(WORLD, "cpu"), **told)
    module = meta_model(model.tables, model.optimizer)
    [tables] = planner.plan(module, [EmbeddingBagCollectionSharder()]).plan.values()
    return {name: (one.sharding_type, tuple(one.ranks)) for name, one in tables.items()}


def _rules_of_thumb(model: Model) -> dict[str, _Choices]:
    everyone, random = tuple(range(WORLD)), Random(model.name)

    def in_turn() -> Callable[[Table], tuple[Any, ...]]:
        turns = count()
        return lambda _: ("table_wise", (next(turns) % WORLD,))

    def small_replicated(other: Callable[[Table], Any]) -> Callable[[Table], Any]:
        def choose(table: Table) -> Any:
            small = table.num_embeddings * table.embedding_dim <= _SMALL_TABLE_ELEMENTS
            return ("data_parallel", everyone) if small else other(table)

        return choose

    def at_random(_: Table) -> tuple[Any, ...]:
        whole = ("table_wise", (random.randrange(WORLD),))
        return random.choice([whole, ("row_wise", everyone), ("column_wise", everyone)])

    rules = {
        "tables in turn": in_turn(),
        "one rank": lambda _: ("table_wise", (0,)),
        "rows": lambda _: ("row_wise", everyone),
        "columns": lambda _: ("column_wise", everyone),
        "small replicated": small_replicated(in_turn()),
        "random": at_random,
    }
    return {name: {t.name: rule(t) for t in model.tables} for name, rule in rules.items()}


def _constraints(model: Model) -> dict[str, Any]:
    return {
        table.name: ParameterConstraints(
            pooling_factors=list(table.pooling_factors), is_weighted=table.is_weighted
        )
        for table in model.tables
    }
