"""Rechecks any plan against its inputs and against what torchrec gets wrong.

The rules are stated here a second time, on finished shards, so that a slip in the candidates or
in the solver cannot pass unseen. docs/safety.md gives the evidence for each.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from constraints import vocabulary as words
from constraints.errors import some_of
from constraints.rule import apart_labels
from hardware_profiles.units import format_size
from planner.capabilities import limit_faults, refused_fields
from planner.cost.batch import Ints
from planner.cost.memory import kernel_group
from planner.cost.usage import Usage, usage_of
from planner.problem import Cluster, Entry, Problem
from planner.result import Placement, Shard, shard_array
from planner.traits import Traits, feature_names, traits_of


class _Placed(NamedTuple):
    entry: Entry
    traits: Traits
    placement: Placement
    first: Shard


def faults_of(
    problem: Problem, placements: Sequence[Placement], runs_on: words.Device | None = None
) -> list[str]:
    """Every reason why the plan must not run. `runs_on` defaults to the planned device."""
    cluster, traits = problem.cluster, traits_of(problem)
    on_cpu = (runs_on or cluster.device) == "cpu"
    faults = list(_layout_faults(problem, placements))
    if faults:
        return faults

    faults += limit_faults(problem) + list(_group_faults(problem, placements))
    kinds = list(dict.fromkeys(placement.sharding_type for placement in placements))
    if len(kinds) > 1 and not problem.mixes_types:
        faults.append(f"The job must keep to one sharding type, and has {some_of(kinds)}.")
    by_use = problem.use_names_types
    used = problem.use.allowed() if problem.use else words.PAIRS
    permits = {"the hardware does not support": cluster.supported_pairs(), "`use` leaves out": used}
    collections: dict[Hashable, list[_Placed]] = defaultdict(list)
    for entry, table, placement in zip(problem.entries, traits, placements, strict=True):
        first = shard_array(placement, table.rows, table.dim, cluster)[0]
        placed = _Placed(entry, table, placement, Shard(*first.tolist()))
        collections[table.collection].append(placed)
        broken = {
            **_rule_checks(problem, placed, by_use),
            **_kernel_checks(placed, cluster, on_cpu),
        }
        pair = (placement.sharding_type, placement.compute_kernel)
        broken |= {
            f"{who} this choice": pair in words.PAIRS and pair not in pairs
            for who, pairs in permits.items()
        }
        if entry.wrapper:
            objection = entry.wrapper.objection(placement.sharding_type, placement.compute_kernel)
            broken[str(objection)] = objection is not None
        choice = f"{placement.sharding_type}:{placement.compute_kernel}"
        faults += [f"{entry.label!r} ({choice}): {why}." for why, fails in broken.items() if fails]
    for tables in collections.values():
        faults += _mean_pooling_faults(tables)
        faults += _sequence_width_faults(tables)
        faults += _empty_shard_faults(tables, cluster, on_cpu)
        faults += _output_dtype_faults(tables, cluster)
    return faults + list(_memory_faults(usage_of(placements, traits, cluster), cluster))


def _layout_faults(problem: Problem, placements: Sequence[Placement]) -> Iterator[str]:
    cluster = problem.cluster
    if len(placements) != len(problem.entries):
        yield f"There are {len(placements)} placements for {len(problem.entries)} tables."
        return
    for entry, placement in zip(problem.entries, placements, strict=True):
        if (placement.module, placement.table) != (entry.table.module, entry.table.name):
            yield f"{entry.label!r} has the placement of {placement.table!r}. Keep their order."
            continue
        kind, ranks = placement.sharding_type, placement.ranks
        span = cluster.span(kind)
        blocks = [ranks[start : start + span] for start in range(0, len(ranks), span)]
        whole = all(
            block[0] % span == 0 and block == tuple(range(block[0], block[0] + span))
            for block in blocks
        )
        if not ranks or min(ranks) < 0 or max(ranks) >= cluster.world_size:
            yield f"{entry.label!r}: its ranks must be from 0 to {cluster.world_size - 1}."
        elif not whole:
            unit = "every rank" if kind in words.WORLD_WIDE_TYPES else "whole hosts"
            yield f"{entry.label!r}: {kind} must list the ranks of {unit}, in order."
        elif len(blocks) > 1 and kind not in words.COLUMN_SPLIT_TYPES:
            yield f"{entry.label!r}: {kind} cannot split columns, so it takes {span} rank(s)."
        elif entry.table.embedding_dim % len(blocks):
            yield f"{entry.label!r}: its columns do not divide into {len(blocks)} equal blocks."


def _rule_checks(problem: Problem, placed: _Placed, named_by_use: bool) -> dict[str, bool]:
    rule, sharder = placed.entry.rule, problem.sharder_of(placed.entry.table)
    kind, kernel = placed.placement.sharding_type, placed.placement.compute_kernel
    hosts = {rank // problem.cluster.local_world_size for rank in placed.placement.ranks}
    narrowest = min(rule.min_partition or 0, placed.traits.dim)
    offered = sharder.offered is None or kernel in sharder.offered.get(kind, ())
    unasked = kind in sharder.on_request and not (rule.sharding_types or named_by_use)
    refused = refused_fields(rule, problem.cluster)
    return {
        f"the hardware does not allow its rule's {some_of(refused)}": bool(refused),
        "it has shards outside its rule's ranks": bool(rule.ranks)
        and not set(placed.placement.ranks) <= set(rule.ranks or ()),
        "its rule does not allow this sharding type": kind not in (rule.sharding_types or [kind]),
        "its rule does not allow this kernel": kernel not in (rule.compute_kernels or [kernel]),
        "its shards are narrower than its min_partition": placed.first.columns < narrowest,
        "the sharder does not offer this choice": not offered or unasked,
        "this type must stay on one host": kind == "table_column_wise" and len(hosts) > 1,
        "a CPU has no memory to offload from": problem.cluster.device == "cpu"
        and kernel in words.OFFLOADED_KERNELS,
    }


def _kernel_checks(placed: _Placed, cluster: Cluster, on_cpu: bool) -> dict[str, bool]:
    table, kind = placed.traits, placed.placement.sharding_type
    fused, first = placed.placement.compute_kernel != "dense", placed.first
    fused_on_cpu, widest = fused and on_cpu, cluster.widest_fused_shard
    return {
        "data_parallel and the dense kernel go only with each other": fused
        == (kind == "data_parallel"),
        f"a fused shard's width must be a multiple of 4 up to {widest}, not {first.columns}": fused
        and (first.columns % 4 > 0 or first.columns > widest),
        "an EmbeddingCollection does not support this type": table.sequence
        and kind not in words.SEQUENCE_TYPES,
        "on a CPU the dense kernel pools a sequence table's rows": table.sequence
        and not fused
        and on_cpu,
        "grid_shard computes mean pooling wrongly": table.mean and kind == "grid_shard",
        "row shards change a weighted mean's divisor": table.mean
        and table.weighted
        and kind in words.ROW_SPLIT_TYPES,
        f"FBGEMM has no fused {table.optimizer} for CPUs": fused_on_cpu
        and table.optimizer not in ("sgd", "adagrad", "rowwise_adagrad"),
        "FBGEMM has no bf16 output for CPUs": fused_on_cpu and table.output_dtype == "bf16",
        "a CPU shard must have under 2**31 - 1 rows": fused_on_cpu and first.rows >= 2**31 - 1,
    }


def _group_faults(problem: Problem, placements: Sequence[Placement]) -> Iterator[str]:
    local = problem.cluster.local_world_size
    sharing: dict[tuple[str, str], dict[str, set[int]]] = defaultdict(dict)
    apart: dict[str, dict[int, str]] = defaultdict(dict)
    for entry, placement in zip(problem.entries, placements, strict=True):
        if entry.rule.together:
            sharing["device", entry.rule.together][entry.label] = set(placement.ranks)
        if entry.wrapper and entry.wrapper.host_group is not None:
            hosts = {rank // local for rank in placement.ranks}
            sharing["host", entry.wrapper.host_group][entry.label] = hosts
        for label in apart_labels(entry.rule):
            for rank in sorted(apart[label].keys() & set(placement.ranks))[:1]:
                both = f"{apart[label][rank]!r} and {entry.label!r}"
                yield f"{both} must be apart, and share rank {rank}."
            apart[label] |= dict.fromkeys(placement.ranks, entry.label)
    for (unit, _), tables in sharing.items():
        if len(set.union(*tables.values())) > 1:
            yield f"{some_of(list(tables))} must lie together on one {unit}."


def _mean_pooling_faults(tables: Sequence[_Placed]) -> Iterator[str]:
    by_rows = [t for t in tables if t.placement.sharding_type in ("row_wise", "table_row_wise")]
    culprit = next((t.entry.label for t in by_rows if t.traits.mean), None)
    if culprit is None:
        return
    uses = Counter(name for t in tables for name in feature_names(t.entry))
    harmed = [
        t.entry.label
        for t in tables
        if t.placement.sharding_type not in ("row_wise", "table_row_wise")
        or any("@" in f or (uses[f] > 1 and not t.traits.mean) for f in feature_names(t.entry))
    ]
    if harmed:
        yield (
            f"{culprit!r} is mean-pooled and split by rows, so torchrec would compute "
            f"wrong outputs for {some_of(harmed)} in the same collection."
        )


def _sequence_width_faults(tables: Sequence[_Placed]) -> Iterator[str]:
    split = [t for t in tables if t.traits.sequence and t.placement.sharding_type == "column_wise"]
    if len({t.first.columns for t in split}) > 1:
        yield (
            f"The column_wise tables {some_of([t.entry.label for t in split])} of one "
            "EmbeddingCollection have shards of differing widths, which corrupts memory."
        )


def _empty_shard_faults(tables: Sequence[_Placed], cluster: Cluster, on_cpu: bool) -> Iterator[str]:
    # By kernel group: each block of columns, with its table, its ranks and their rows.
    kernels: dict[Hashable, list[tuple[_Placed, Ints, Ints]]] = defaultdict(list)
    for placed in tables:
        _, table, placement, first = placed
        kind, kernel = placement.sharding_type, placement.compute_kernel
        if kind in words.ROW_SPLIT_TYPES:
            shards = shard_array(placement, table.rows, table.dim, cluster)
            for block in shards.reshape(-1, cluster.span(kind), len(Shard._fields)):
                ranks, _, rows, _, _ = block.T
                kernels[kernel_group(table, kind, kernel, first.columns)].append(
                    (placed, ranks, rows)
                )
    stranded: dict[str, str] = {}
    for blocks in kernels.values():
        has_rows = np.zeros(cluster.world_size, dtype=bool)
        for _, ranks, rows in blocks:
            has_rows[ranks] |= rows > 0
        # Of the shards that come later on each rank.
        narrowest, widest = np.full(cluster.world_size, np.inf), np.zeros(cluster.world_size)
        for placed, ranks, rows in reversed(blocks):
            label, width, empty = placed.entry.label, placed.first.columns, ranks[rows == 0]
            for rank in empty[~has_rows[empty]][:1]:
                stranded.setdefault(label, f"rank {rank}, where no table like it has rows")
            unsafe = (narrowest[empty] != width) | (widest[empty] != width)
            for rank in empty[unsafe & on_cpu][:1]:
                stranded.setdefault(
                    label, f"CPU rank {rank}, and is not followed by tables of its width only"
                )
            narrowest[ranks] = np.minimum(narrowest[ranks], width)
            widest[ranks] = np.maximum(widest[ranks], width)
    for label, where in stranded.items():
        yield f"{label!r} has an empty shard on {where}. FBGEMM would crash or train wrongly."


def _output_dtype_faults(tables: Sequence[_Placed], cluster: Cluster) -> Iterator[str]:
    reached: dict[str, set[int]] = defaultdict(set)
    for _, table, placement, _ in tables:
        narrow = table.output_dtype != "fp32" and not table.quantised
        if narrow and cluster.span(placement.sharding_type) < cluster.world_size:
            reached[placement.sharding_type].update(placement.ranks)
    mixed = len({t.traits.output_dtype for t in tables}) > 1
    for kind, ranks in reached.items():
        if mixed or len(ranks) < cluster.world_size:
            yield (
                f"The {kind} tables of the collection with {tables[0].entry.label!r} must give "
                "every rank a shard of the same output_dtype, or their all-to-all crashes."
            )


def _memory_faults(usage: Usage, cluster: Cluster) -> Iterator[str]:
    on_hosts = usage.by_rank(usage.memory.host).reshape(cluster.hosts, -1).sum(axis=1)
    for unit, memory, used, usable in (
        ("Rank", "device", usage.by_rank(usage.memory.device), cluster.usable_device_bytes()),
        ("Host", "host", on_hosts, cluster.usable_host_bytes()),
    ):
        for index, (need, have) in enumerate(zip(used, usable, strict=True)):
            if need > have:
                yield (
                    f"{unit} {index} needs {format_size(need)} of {memory} memory and has "
                    f"{format_size(have)} after the reserve: {format_size(need - have)} short."
                )
