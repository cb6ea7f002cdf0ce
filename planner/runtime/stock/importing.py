"""Reads the decisions of a torchrec `ShardingPlan`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchrec.distributed.types import EnumerableShardingSpec, ParameterSharding, ShardingPlan

from constraints.errors import InputError, bulleted, suggestion
from constraints.matching import qualified
from constraints.rule import CacheSettings, Role, Rule, fields_with
from constraints.vocabulary import SHARDING_TYPES, described_kernel
from planner.problem.problem import Cluster, Entry, Problem
from planner.problem.result import Placement, shard_array
from planner.problem.traits import DEFAULT_LOAD_FACTOR
from planner.verify.layout import layout_faults

# A table's module path and name in the `ShardingPlan`.
Key = tuple[str, str]


class Decision(NamedTuple):
    placement: Placement
    # The kernel settings in which the plan differs from the job's rule. At run time the plan's win.
    settings: dict[str, Any]


def decisions_of(plan: Any, problem: Problem, keys: Sequence[Key]) -> list[Decision]:
    """Read each table's placement and kernel settings from a `ShardingPlan`.

    Raises `InputError` for a plan that cannot even be priced.
    """
    shardings = shardings_of(plan)
    labels, known = [qualified(*key) for key in keys], set(keys)
    faults = [
        f"{qualified(*key)!r} is not in the model, so torchrec would ignore it. "
        + suggestion(qualified(*key), labels)
        for key in shardings
        if key not in known
    ]
    decisions = []
    for entry, key in zip(problem.entries, keys, strict=True):
        try:
            if key not in shardings:
                raise InputError("the plan leaves it out, so it would not be sharded. Add it.")
            placement = placement_of(shardings[key], entry, problem)
            decisions.append(Decision(placement, _settings(shardings[key], entry, problem)))
        except InputError as error:
            faults.append(f"{entry.label!r}: {error}")
    faults = faults or list(layout_faults(problem, [one.placement for one in decisions]))
    if faults:
        raise InputError(
            bulleted("The ShardingPlan does not suit this model and hardware:", faults)
        )
    return decisions


def shardings_of(plan: Any) -> dict[Key, Any]:
    if not isinstance(plan, ShardingPlan):
        raise InputError(f"from_torchrec takes a ShardingPlan, not a {type(plan).__name__}.")
    for path, tables in plan.plan.items():
        if not isinstance(tables, dict) or not all(
            isinstance(one, ParameterSharding) for one in tables.values()
        ):
            raise InputError(f"The plan of {path!r} must map table names to ParameterShardings.")
    return {(path, name): one for path, tables in plan.plan.items() for name, one in tables.items()}


def placement_of(sharding: Any, entry: Entry, problem: Problem) -> Placement:
    kind, kernel, cluster = sharding.sharding_type, sharding.compute_kernel, problem.cluster
    for name, known in ((kind, SHARDING_TYPES), (kernel, problem.kernels)):
        if name not in known:
            raise InputError(
                f"shardplan cannot price {described_kernel(name)}. It knows {', '.join(known)}."
            )
    fields = {
        "module": entry.table.module,
        "table": entry.table.name,
        "sharding_type": kind,
        "compute_kernel": kernel,
    }
    if kind == "data_parallel":
        if sharding.ranks and max(sharding.ranks) >= cluster.world_size:
            raise _beyond(max(sharding.ranks), cluster)
        return Placement(**fields, ranks=tuple(range(cluster.world_size)))
    ranks = _ranks(sharding, cluster)
    blocks = [
        (one.shard_offsets[0], one.shard_sizes[0], one.shard_offsets[1], one.shard_sizes[1])
        for one in sharding.sharding_spec.shards
    ]
    if problem.inference:
        blocks = _true_columns(kind, blocks, entry.table.embedding_dim)
    usual = Placement(**fields, ranks=ranks)
    return (
        usual
        if _implies(usual, blocks, entry, problem)
        else Placement(**{**dict(usual), "blocks": blocks})
    )


def _true_columns(kind: str, blocks: list[Any], dim: int) -> list[Any]:
    """Return a quantised table's blocks with their widths in columns.

    torchrec's planner can take a quantised row's bytes for its columns. That harms only column_wise
    shards, which are then refused.
    """
    if kind != "column_wise":
        return [(top, rows, 0, dim) for top, rows, _, _ in blocks]
    if (columns := sum(width for *_, width in blocks)) != dim:
        raise InputError(
            f"its column shards add up to {columns} columns of {dim}, so its outputs would be "
            "silently wrong. torchrec's planner counted each row's scale and padding. Plan again."
        )
    return blocks


def _ranks(sharding: Any, cluster: Cluster) -> tuple[int, ...]:
    spec = sharding.sharding_spec
    if not isinstance(spec, EnumerableShardingSpec) or any(
        len(one.shard_sizes) != 2 or one.placement.rank() is None for one in spec.shards
    ):
        raise InputError("its sharding_spec must list shards of rows and columns, with ranks.")
    ranks = [one.placement.rank() for one in spec.shards]
    if max(ranks) >= cluster.world_size:
        raise _beyond(max(ranks), cluster)
    # torchrec reads none of a row_wise table's ranks, and only the first of a table_row_wise one's.
    read = {"row_wise": 0, "table_row_wise": 1}.get(sharding.sharding_type)
    if list(sharding.ranks or ())[:read] != ranks[:read]:
        raise InputError("its ranks are not those of its sharding_spec. Make them agree.")
    return tuple(ranks)


def _beyond(rank: int, cluster: Cluster) -> InputError:
    return InputError(
        f"it uses rank {rank}, and world_size is {cluster.world_size}. Give the plan's world_size."
    )


def _implies(usual: Placement, blocks: Sequence[Any], entry: Entry, problem: Problem) -> bool:
    """Whether `blocks` are the shards that follow from the type and ranks of `usual` alone."""
    if any(layout_faults(problem.model_copy(update={"entries": (entry,)}), [usual])):
        return False
    table = entry.table
    implied = shard_array(usual, table.num_embeddings, table.embedding_dim, problem.cluster)
    return bool((implied[:, 1:] == blocks).all())


def _settings(sharding: Any, entry: Entry, problem: Problem) -> dict[str, Any]:
    stated = {name: getattr(sharding, name) for name in fields_with(Role.CARRIED)}
    params = {**problem.sharder_of(entry.table).fused_params, **entry.backward_params}
    usual: Any = params.get("cache_load_factor", DEFAULT_LOAD_FACTOR)
    cache = sharding.cache_params
    if cache is not None and cache.stats is not None and cache.load_factor is None:
        stated["cache_params"] = dataclasses.replace(cache, load_factor=usual)
    rule = Rule(**stated)
    found = {name: getattr(rule, name) for name in fields_with(Role.CARRIED)}
    says_nothing = (CacheSettings(), CacheSettings(load_factor=usual))
    if entry.rule.cache_params is None and found["cache_params"] in says_nothing:
        found["cache_params"] = None
    return {name: value for name, value in found.items() if value != getattr(entry.rule, name)}
