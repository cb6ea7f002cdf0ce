"""Models that two CPU ranks can train. A calibration draws its own, with other code."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.jobs import workload
from constraints.vocabulary import Optimizer
from planner import Table


@dataclass(frozen=True)
class Model:
    name: str
    tables: list[Table]
    batch: int
    optimizer: Optimizer


def published_models() -> list[Model]:
    """Published shapes, with rows and widths cut down to what two cores can hold."""
    return [
        Model("kaggle", _cut_down("criteo_kaggle", 1_000_000, 16), 2048, "sgd"),
        Model("mlperf", _cut_down("mlperf_dlrm_dcnv2", 50_000, 128), 256, "adagrad"),
        Model("nvidia-tiny", _cut_down("nvidia_tiny", 100_000, 16), 1024, "adagrad"),
        Model("hugectr7", _cut_down("hugectr_7", 80_000, 256), 512, "rowwise_adagrad"),
    ]


def generated_models(seed: int) -> list[Model]:
    random = Random(f"models {seed}")

    def tables(
        count: int, rows: tuple[int, int], dims: Sequence[int], ids: tuple[int, int], **others: Any
    ) -> list[Table]:
        def between(low: int, high: int) -> int:
            return round(math.exp(random.uniform(math.log(low), math.log(high))))

        return [
            Table(
                f"t{i}",
                between(*rows),
                random.choice(dims),
                pooling_factors=between(*ids),
                **others,
            )
            for i in range(count)
        ]

    busy = Table("busy", random.randrange(100_000, 300_000), 128, pooling_factors=100)
    weighted = tables(12, (100, 300_000), (32, 64), (1, 20), is_weighted=True)
    half = tables(12, (100, 500_000), (64, 128), (1, 20), dtype="fp16")
    return [
        Model("one-hot", tables(24, (10, 500_000), (32, 64), (1, 1)), 1024, "sgd"),
        Model("multi-hot", tables(16, (1000, 300_000), (64, 128), (1, 40)), 512, "rowwise_adagrad"),
        Model("many-small", tables(50, (10, 20_000), (16, 32), (1, 5)), 256, "adagrad"),
        Model("few-wide", tables(5, (20_000, 100_000), (256, 512), (1, 20)), 512, "sgd"),
        Model(
            "one-busy", [busy, *tables(8, (100, 100_000), (32, 64), (1, 4))], 512, "rowwise_adagrad"
        ),
        Model("long-bags", tables(8, (1000, 1_000_000), (16, 32), (20, 100)), 512, "adagrad"),
        Model("weighted", weighted, 1024, "sgd"),
        Model("fp16", half, 512, "rowwise_adagrad"),
    ]


def _cut_down(name: str, rows: int, dim: int) -> list[Table]:
    return [
        Table(
            table.name,
            min(table.num_embeddings, rows),
            min(table.embedding_dim, dim),
            pooling_factors=table.pooling_factors,
        )
        for table in workload(name)
    ]
