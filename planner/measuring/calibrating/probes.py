"""The probes: random models, each with three plans, that a calibration times.

Each model draws its own typical table, so that across models every term of the cost model varies
independently. Each has several plans, since a solver acts on the differences between plans.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import count, cycle, repeat
from random import Random
from typing import NamedTuple

import numpy as np

from constraints.vocabulary import COLUMN_SPLIT_TYPES, Optimizer, ShardingType, plain_kernel
from planner.problem.options import SolveOptions
from planner.problem.problem import Cluster, Entry, Problem
from planner.problem.result import Placement, Result
from planner.problem.table import Table
from planner.verify import fault_messages

_Types = tuple[ShardingType, ...]
_WHOLE: _Types = ("table_wise",)
# The types of a model's second and third plan. Its first deals whole tables to the ranks in turn.
_PLAN_TYPES: tuple[tuple[_Types, _Types], ...] = (
    (("table_wise", "data_parallel"), _WHOLE),
    (("row_wise",), ("column_wise",)),
    (("table_wise", "data_parallel"), ("table_wise", "row_wise")),
    (("table_wise", "column_wise"), _WHOLE),
    (("data_parallel",), ("table_row_wise", "grid_shard")),
    (("table_wise", "data_parallel"), ("column_wise", "data_parallel")),
    (("row_wise",), _WHOLE),
    (("table_wise", "column_wise", "row_wise", "data_parallel"), ("column_wise",)),
)
# The fewest models that cover every sharding type, and the fewest that determine every term.
ONE_ROUND, ENOUGH = len(_PLAN_TYPES), 40
_SEQUENCE_TYPES = {"table_wise", "column_wise", "row_wise"}
_WIDTHS = (8, 16, 32, 64, 128, 256)
_NARROWEST_SHARD = 8
_LEAST_ROWS, _MOST_TABLES = 64, 256
_OPTIMIZERS: tuple[Optimizer, ...] = ("sgd", "adagrad", "rowwise_adagrad")


class Scale(NamedTuple):
    """Upper limits on a probe's size for each rank, which keep a step near a tenth of a second."""

    batch_size: int
    tables: int
    weights: float
    replicated_weights: float
    ids: float
    read_elements: float
    output_elements: float
    # The largest message of the collectives that are timed alone.
    message_bytes: int


SCALES = {
    "cpu": Scale(2048, 24, 3e7, 4e6, 3e5, 2e7, 3e6, 2**24),
    "cuda": Scale(16384, 24, 3e8, 5e7, 2e7, 2e9, 1e8, 2**28),
}


def probes(cluster: Cluster, seed: int = 0) -> Iterator[list[Result]]:
    """Yield three valid plans for each of endlessly many random models, the same on every rank."""
    scale = SCALES[cluster.device]
    for index, mixes in zip(count(), cycle(_PLAN_TYPES)):
        random = Random(f"probe {seed} {index}")
        yield next(filter(None, (_probe(cluster, scale, mixes, random) for _ in count())))


def _probe(
    cluster: Cluster, scale: Scale, mixes: Sequence[_Types], random: Random
) -> list[Result] | None:
    """Draw one model and its three plans. Returns None if it is too large or a plan is faulty."""
    world, types = cluster.world_size, mixes[0]
    batch_size = round(_log_uniform(scale.batch_size / 16, scale.batch_size, random))
    most = min(scale.tables * world, _MOST_TABLES)
    kinds = [*types, *random.choices(types, k=round(_log_uniform(1, most, random)))]
    sequence = random.random() < 0.3 and {*types, *mixes[1]} <= _SEQUENCE_TYPES
    tables = _tables(kinds, sequence, scale, world, random)
    rows, dims, ids, features = np.array(
        [
            (t.num_embeddings, t.embedding_dim, sum(t.pooling_factors), len(t.pooling_factors))
            for t in tables
        ]
    ).T
    replicated = np.array(kinds) == "data_parallel"
    shares = (
        rows @ dims / world / scale.weights,
        rows @ (dims * replicated) / scale.replicated_weights,
        batch_size * ids.sum() / scale.ids,
        batch_size * ids @ dims / scale.read_elements,
        batch_size * (ids if sequence else features) @ dims / scale.output_elements,
    )
    if max(shares) > 1:
        return None
    optimizer = _OPTIMIZERS[random.randrange(len(_OPTIMIZERS))]
    entries = tuple(Entry(table=table, optimizer=optimizer) for table in tables)
    problem = Problem(
        batch_size=batch_size, cluster=cluster, entries=entries, objective="critical_path"
    )
    # Only the tables that were drawn to be replicated are small enough for it.
    split = [kind for kind in mixes[1] if kind != "data_parallel"]
    third = [
        kind if kind == "data_parallel" and kind in mixes[1] else split[index % len(split)]
        for index, kind in enumerate(kinds)
    ]
    one_rank = repeat(random.randrange(world))
    layouts = [
        _placements(tables, _WHOLE * len(tables), count(), cluster, random),
        _placements(tables, kinds, count(), cluster, random),
        _placements(tables, third, one_rank if mixes[1] == _WHOLE else count(), cluster, random),
    ]
    if any(fault_messages(problem, placements) for placements in layouts):
        return None
    return [
        Result(problem=problem, options=SolveOptions(), placements=placements, lower_bound_ms=0)
        for placements in layouts
    ]


def _tables(
    kinds: Sequence[ShardingType], sequence: bool, scale: Scale, world: int, random: Random
) -> list[Table]:
    typical_rows = _log_uniform(scale.weights / 1e5, scale.weights / 20, random)
    # Many real models look up one id for each feature.
    typical_length = 0 if random.random() < 0.2 else _log_uniform(1, 50, random)
    first = random.randrange(len(_WIDTHS))
    widths = _WIDTHS[first : first + (1 if sequence else 3)]
    weighted = not sequence and random.random() < 0.18
    dtype = "fp16" if random.random() < 0.18 else "fp32"
    modules = "ab" if random.random() < 0.15 else "a"
    tables = []
    for index, kind in enumerate(kinds):
        width, rows = random.choice(widths), typical_rows * _log_uniform(0.1, 10, random)
        if kind == "data_parallel":
            share = _log_uniform(0.002, 2, random) * scale.replicated_weights
            rows = min(rows, share / width / len(kinds))
        length = max(1, round(typical_length * _log_uniform(0.3, 3, random)))
        tables.append(
            Table(
                f"t{index}",
                max(_LEAST_ROWS, world**2, round(rows)),
                width,
                pooling_factors=[length] * random.choice((1, 1, 1, 1, 1, 2, 3)),
                sequence=sequence,
                is_weighted=weighted,
                dtype=dtype,
                module=random.choice(modules),
            )
        )
    return tables


def _placements(
    tables: Sequence[Table],
    kinds: Sequence[ShardingType],
    turns: Iterator[int],
    cluster: Cluster,
    random: Random,
) -> tuple[Placement, ...]:
    """Place each table as its type in `kinds`.

    `turns` numbers the rank, or the span of ranks, that gets each column block. It wraps around.
    """
    split = random.choice((2, 2, 4))
    placements = []
    for table, kind in zip(tables, kinds, strict=True):
        span, most = cluster.span(kind), table.embedding_dim // _NARROWEST_SHARD
        pieces = min(split, most) if kind in COLUMN_SPLIT_TYPES else 1
        firsts = [next(turns) * span % cluster.world_size for _ in range(pieces)]
        placements.append(
            Placement(
                module=table.module,
                table=table.name,
                sharding_type=kind,
                compute_kernel=plain_kernel(kind),
                ranks=tuple(first + step for first in firsts for step in range(span)),
            )
        )
    return tuple(placements)


def _log_uniform(low: float, high: float, random: Random) -> float:
    return math.exp(random.uniform(math.log(low), math.log(high)))
