"""Checks each table's shards. A `*_checks` function maps each fault's text to True if found."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from constraints import vocabulary as words
from constraints.errors import some_of
from constraints.rule import apart_labels
from planner.problem.collectives import collectives_of
from planner.problem.hardware_limits import refused_fields
from planner.problem.hazards import demands_data_parallel
from planner.problem.problem import Cluster, Entry, Problem
from planner.problem.replicas import replica_objection
from planner.problem.result import Placement, Shard
from planner.problem.traits import Traits


class Placed(NamedTuple):
    """A table with its placement and its first shard."""

    entry: Entry
    traits: Traits
    placement: Placement
    first: Shard

    @property
    def widths(self) -> set[int]:
        return {columns for *_, columns in self.placement.blocks} or {self.first.columns}


def rule_checks(problem: Problem, placed: Placed, named_by_use: bool) -> dict[str, bool]:
    rule, sharder = placed.entry.rule, problem.sharder_of(placed.entry.table)
    kind, kernel = placed.placement.sharding_type, words.as_ruled(placed.placement.compute_kernel)
    hosts = (rank // problem.cluster.local_world_size for rank in placed.placement.ranks)
    narrowest = min(rule.min_partition or 0, placed.traits.dim)
    offered = sharder.offered is None or kernel in sharder.offered.get(kind, ())
    unasked = kind in sharder.on_request and not (rule.sharding_types or named_by_use)
    refused = refused_fields(rule, problem.cluster)
    sized, ruled = placed.placement.load_factor, rule.cache_params and rule.cache_params.load_factor
    return {
        f"the hardware does not allow its rule's {some_of(refused)}": bool(refused),
        "it has shards outside its rule's ranks": bool(rule.ranks)
        and not set(placed.placement.ranks) <= set(rule.ranks or ()),
        "its rule does not allow this sharding type": kind not in (rule.sharding_types or [kind]),
        "its rule does not allow this kernel": kernel not in (rule.compute_kernels or [kernel]),
        "its shards are narrower than its min_partition": min(placed.widths) < narrowest,
        "only fused_uvm_caching takes a load_factor": bool(sized) and kernel != "fused_uvm_caching",
        "its load_factor is not its rule's": bool(sized and ruled) and sized != ruled,
        "the sharder does not offer this choice": not offered or unasked,
        "in shardplan, data_parallel and the dense kernel go only with each other": (
            (kernel == "dense") != (kind == "data_parallel")
        ),
        "this type must stay on one host": kind == "table_column_wise" and len(set(hosts)) > 1,
        "a CPU has no memory to offload from": problem.cluster.device == "cpu"
        and kernel in words.OFFLOADED_KERNELS,
    }


def kernel_checks(placed: Placed, cluster: Cluster, on_cpu: bool) -> dict[str, bool]:
    table, kind = placed.traits, placed.placement.sharding_type
    fused, first = placed.placement.compute_kernel != "dense", placed.first
    fused_on_cpu, widest = fused and on_cpu, cluster.widest_fused_shard
    odd = min((width for width in placed.widths if width % 4 or width > widest), default=None)
    wrapper = placed.entry.wrapper
    objection = wrapper and wrapper.objection(kind, placed.placement.compute_kernel)
    return {
        "torchrec routes ids as if each of its ranks, in order, held a block of ceil(rows / ranks) "
        "rows, so other row shards compute wrong numbers or crash": bool(placed.placement.blocks)
        and kind in words.ROW_SPLIT_TYPES,
        f"a fused shard's width must be a multiple of 4 up to {widest}, not {odd}": fused
        and odd is not None,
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
        str(objection): objection is not None,
        "the quant kernel cannot train": placed.placement.compute_kernel == "quant",
    }


def inference_checks(placed: Placed, cluster: Cluster, device: words.Device) -> dict[str, bool]:
    table, kind = placed.traits, placed.placement.sharding_type
    step = words.quant_width_step(table.dtype, device)
    widest = table.dim if device == "cpu" else cluster.widest_fused_shard
    return {
        "inference has only table_wise, row_wise and column_wise, with the quant kernel": (
            kind not in words.INFERENCE_TYPES or placed.placement.compute_kernel != "quant"
        ),
        "quantised row shards must be blocks of ceil(rows / ranks) on every device, in order": (
            kind == "row_wise" and bool(placed.placement.blocks)
        ),
        f"an {table.dtype} shard's width must be a multiple of {step} up to {widest}": any(
            width % step or width > widest for width in placed.widths
        ),
        "torchrec cannot split the tables of a quantised collection that has a float one": (
            table.beside_float and kind != "table_wise"
        ),
        "row shards of a quantised table compute a mean wrongly": table.mean and kind == "row_wise",
        "on a CPU a quantised sequence table cannot be split by columns": table.sequence
        and kind == "column_wise"
        and device == "cpu",
    }


def release_checks(
    problem: Problem, placed: Placed, device: words.Device, variable_batch: bool
) -> dict[str, bool]:
    """Checks the limits of the job's torchrec release on this kind of device."""
    table, kind, release = placed.traits, placed.placement.sharding_type, problem.release
    dense, variable = kind == "data_parallel", variable_batch and not table.sequence
    widest, widest_pooled = problem.cluster.widest_fused_shard, release.widest_pooled_shard
    too_wide = not table.sequence and max(placed.widths) > (widest_pooled or table.dim)
    return {
        f"on a GPU the dense kernel needs a width that is a multiple of 4 up to {widest}, not "
        f"{table.dim}": dense and device != "cpu" and (table.dim % 4 > 0 or table.dim > widest),
        f"{release.name} returns zeros for pooled shards over {widest_pooled} wide": too_wide
        and device == "cuda",
        f"{release.name} lacks this type": kind in release.lacks,
        f"{release.name} cannot run variable batches on this type": variable
        and kind in release.variable_batch_lacks,
        "row shards get the divisor of a mean wrong in a variable batch": variable
        and table.mean
        and kind in words.ROW_SPLIT_TYPES,
        f"FBGEMM's fused {table.optimizer} cannot run variable batches": variable
        and not dense
        and table.optimizer not in ("sgd", "rowwise_adagrad", "adam"),
        "on a CPU the dense kernel cannot run variable batches": variable
        and dense
        and device == "cpu",
    }


def codec_checks(placed: Placed, cluster: Cluster) -> dict[str, bool]:
    used = collectives_of(placed.traits, placed.placement.sharding_type, cluster)
    return {
        f"the sharder's codecs cannot run its {collective}": collective in used
        for collective in placed.traits.broken_collectives
    }


def optimizer_checks(placed: Placed, device: words.Device) -> dict[str, bool]:
    fused_on_gpu = device == "cuda" and words.KERNEL[placed.placement.compute_kernel].fused
    return {
        "torchrec asks for the state of fused lars_sgd as it shards, which FBGEMM cannot give": (
            fused_on_gpu and placed.traits.optimizer == "lars_sgd"
        )
    }


def hazard_checks(problem: Problem, placed: Placed) -> dict[str, bool]:
    harm = placed.traits.hazards.data_parallel
    if harm is None or placed.placement.sharding_type != "data_parallel":
        return {}
    return {harm: not demands_data_parallel(problem, placed.entry)}


def replica_checks(problem: Problem, placed: Placed) -> dict[str, bool]:
    if not problem.is_sharding_group:
        return {}
    objection = problem.cluster.replication and replica_objection(placed.entry)
    cached = placed.placement.compute_kernel == "fused_uvm_caching"
    return {
        "a sync of replicas does not flush the cache, so cached rows are not averaged": cached,
        "DMPCollection crashes on a rank that holds no shard of this type of table": (
            placed.placement.sharding_type == "table_column_wise"
            and len(set(placed.placement.ranks)) < problem.cluster.world_size
        ),
        str(objection): objection is not None,
    }


def group_faults(problem: Problem, placements: Sequence[Placement]) -> Iterator[tuple[str, str]]:
    """Yields `(unit, message)` for each broken `together`, `apart` or tower group.

    The unit is what the tables must, or must not, share: "device" or "host".
    """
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
                yield "device", f"{both} must be apart, and share rank {rank}."
            apart[label] |= dict.fromkeys(placement.ranks, entry.label)
    for (unit, _), tables in sharing.items():
        if len(set.union(*tables.values())) > 1:
            yield unit, f"{some_of(list(tables))} must lie together on one {unit}."
