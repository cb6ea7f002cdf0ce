"""Warnings about choices that change how a model trains."""

from collections.abc import Sequence

from constraints.errors import some_of
from constraints.vocabulary import COLUMN_SPLIT_TYPES
from planner.problem import Problem
from planner.result import Placement
from planner.traits import Traits

# Their updates use a mean or a norm over a row, which each column shard takes for itself.
_ROW_COUPLED = (
    "rowwise_adagrad",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "lamb",
    "lars_sgd",
)
REPLICA_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad", "adam")


def cautions_of(
    problem: Problem, traits: Sequence[Traits], placements: Sequence[Placement]
) -> list[str]:
    found: dict[str, list[str]] = {}
    for entry, table, placement in zip(problem.entries, traits, placements, strict=True):
        kind = placement.sharding_type
        replicated = kind == "data_parallel"
        split = kind in COLUMN_SPLIT_TYPES and len(placement.ranks) > problem.cluster.span(kind)
        applies = {
            "The fused optimizer does not update data_parallel tables. Use Plan.make_optimizer(), "
            "or give them to your dense optimizer": replicated,
            f"{table.optimizer} exists only fused, so the dense optimizer trains these "
            "data_parallel tables": replicated and table.optimizer not in REPLICA_OPTIMIZERS,
            f"{table.optimizer} treats each column shard as a row of its own, so splitting columns "
            "changes the updates. To avoid it, set min_partition to the table's width": split
            and table.optimizer in _ROW_COUPLED,
            "data_parallel sequence tables work only on CUDA, where shardplan has never "
            "run them": replicated and table.sequence,
            "No optimizer was named, so memory is counted for SGD, which keeps no "
            "state": entry.optimizer is None,
        }
        for caution, holds in applies.items():
            if holds:
                found.setdefault(caution, []).append(entry.label)
    return [f"{caution}: {some_of(tables)}." for caution, tables in found.items()]
