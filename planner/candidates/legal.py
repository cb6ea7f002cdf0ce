"""Which sharding types, kernels and widths one table may use. docs/safety.md has the evidence."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from constraints import vocabulary as words
from constraints.rule import Rule, named_types
from constraints.use import pairs_among, spelt_out
from constraints.vocabulary import KERNEL, Kernel, Pair, ShardingType
from planner.candidates.rank_rules import RankRules
from planner.problem.collectives import batch_multiple, collectives_of
from planner.problem.hazards import stock_width
from planner.problem.problem import Cluster, Problem, Sharder
from planner.problem.release import Release
from planner.problem.traits import DEFAULT_LOAD_FACTOR, Traits
from planner.problem.wrapper import Wrapper

USUAL_NARROWEST = 32
_MOST_CPU_ROWS = 2**31 - 2
_CPU_OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")


class Option(NamedTuple):
    sharding_type: ShardingType
    kernel: Kernel
    width: int
    load_factor: float | None = None


@dataclass(frozen=True)
class Request:
    """All that decides a table's candidates. Tables with equal requests share them."""

    traits: Traits
    sharding_types: tuple[ShardingType, ...] | None
    compute_kernels: tuple[Kernel, ...] | None
    min_partition: int | None
    # The sharding types whose opt-in choices the table may take.
    opened: frozenset[ShardingType]
    # The types whose opt-in choices it may take only as far as torchrec's planner would, given the
    # same rule.
    opened_as_stock: frozenset[ShardingType]
    # Why it must not be data_parallel, although torchrec could run it so.
    against_data_parallel: str | None
    rank_rules: RankRules | None
    wrapper: Wrapper | None
    # The module, if it has a sharder of its own.
    own_sharder: str | None
    # Facts about the job.
    release: Release
    variable_batch: bool
    exact_partition: bool
    sharding_group: bool
    # Facts about the table's collection.
    beside_mean: bool
    awkward_feature: str | None
    mixed_output_dtypes: bool
    # The sharding types that are kept for tables with which it cannot share an output tensor.
    left_to_others: frozenset[ShardingType]
    # Its order in the collection. Consecutive tables share a position unless they differ in whether
    # they would have empty row shards.
    position: int
    # Whether it is among the job's largest tables, which are offered caches of several sizes.
    is_large: bool = True


@dataclass(frozen=True)
class AllowedPairs:
    """The pairs of type and kernel that the hardware supports, and those the job may use."""

    supported: tuple[Pair, ...]
    used: tuple[Pair, ...]
    # Whether `use` narrows the types. Like a rule, that asks for a sharder's `on_request` types.
    names_types: bool
    mixes_types: bool = True
    # The types that `use` names outright, and not through a wildcard.
    named: frozenset[ShardingType] = frozenset()


def allowed_pairs_of(problem: Problem) -> AllowedPairs:
    supported = problem.cluster.supported_pairs()
    used = supported
    if problem.use:
        used = tuple(pair for pair in problem.use.allowed() if pair in supported)
    return AllowedPairs(
        supported, used, problem.use_names_types, problem.mixes_types, problem.named_types
    )


def opened_by(rule: Rule, problem: Problem) -> frozenset[ShardingType]:
    """The sharding types whose opt-in choices the rule allows in full, by naming them.

    Under `CpSatPlanner` column types are left out. Its rules were written for torchrec's planner,
    to which naming column_wise means only wide shards.
    """
    return named_types(rule).difference(words.COLUMN_SPLIT_TYPES if problem.drop_in else ())


def options_of(
    request: Request,
    sharder: Sharder,
    allowed_pairs: AllowedPairs,
    cluster: Cluster,
    narrow_columns: bool,
) -> tuple[list[Option], list[str]]:
    """A table's legal options, simplest first, and the reasons against the others asked for.

    `narrow_columns` adds column shards that are narrower than `USUAL_NARROWEST`.
    """
    options, reasons = [], []
    asked = pairs_among(request.sharding_types, request.compute_kernels)
    by_name = bool(request.sharding_types) or allowed_pairs.names_types
    caches = any(KERNEL[kernel].cached for _, kernel in allowed_pairs.used)
    sizes = tuple(cache_sizes(request.traits)) if caches else ()
    if len(sizes) > 1 and not request.is_large:
        sizes = (DEFAULT_LOAD_FACTOR,)
    withheld = cache(partial(why_withheld, request, cluster))
    for kind, ruled in (pair for pair in asked if pair in allowed_pairs.used):
        kernel = planned_kernel(request.traits, ruled)
        reason = (
            _inference_objection(request, cluster, kind, kernel)
            if request.traits.inference
            else (
                (request.wrapper and request.wrapper.objection(kind, kernel))
                or _sharder_objection(sharder, by_name or kind in allowed_pairs.named, kind, kernel)
                or (request.rank_rules and request.rank_rules.objection(kind, cluster))
                or _type_objection(request, cluster, kind)
                or _codec_objection(request.traits, cluster, kind)
                or _kernel_objection(request, cluster, kind, kernel)
            )
        )
        widths = [] if reason else _widths(request, cluster, kind, kernel, narrow_columns)
        offered = tuple(width for width in widths if not withheld(kind, width))
        options += _options(kind, kernel, offered, sizes if KERNEL[kernel].cached else (None,))
        if not widths:
            step = _width_step(request.traits, cluster, kernel)
            reasons.append(reason or _width_objection(request, cluster, kind, step))
    if not asked:
        reasons.append("data_parallel and the dense kernel go only with each other")
    elif not set(asked) & set(allowed_pairs.used) and not allowed_pairs.mixes_types:
        reasons.append(f"its rules allow none of {list(spelt_out(allowed_pairs.used))}")
    elif not set(asked) & set(allowed_pairs.used):
        limit = "`use`" if set(asked) & set(allowed_pairs.supported) else "the hardware"
        reasons.append(f"{limit} allows none of the types and kernels that its rules do")
    return options, list(dict.fromkeys(reasons))


@lru_cache(2**14)
def _options(
    kind: ShardingType, kernel: Kernel, widths: tuple[int, ...], sizes: tuple[float | None, ...]
) -> list[Option]:
    """Cached, so that thousands of tables share a few objects."""
    return [Option(kind, kernel, width, size) for width in widths for size in sizes]


def planned_kernel(table: Traits, ruled: Kernel) -> Kernel:
    return "quant" if table.inference and ruled == "fused" else ruled


def _inference_objection(
    request: Request, cluster: Cluster, kind: ShardingType, kernel: Kernel
) -> str | None:
    table = request.traits
    if kernel != "quant" or kind not in words.INFERENCE_TYPES:
        return "inference has only table_wise, row_wise and column_wise, with the quant kernel"
    if table.beside_float and kind != "table_wise":
        return "torchrec cannot split the tables of a quantised collection that has a float one"
    if table.mean and kind == "row_wise":
        return "row shards of a quantised table compute a mean wrongly"
    if table.sequence and kind == "column_wise" and cluster.device == "cpu":
        return "on a CPU a quantised sequence table cannot be split by columns"
    return request.rank_rules.objection(kind, cluster) if request.rank_rules else None


def why_withheld(request: Request, cluster: Cluster, kind: ShardingType, width: int) -> str | None:
    """Why this type and width are withheld from the table as opt-in. None if it may take them."""
    if kind in request.opened:
        return None
    splits = width < request.traits.dim and not request.min_partition
    if kind in request.opened_as_stock:
        narrower = splits and width < stock_width(request.traits.dim)
        return request.traits.hazards.column_shards if narrower else None
    return why_opt_in(request.traits, cluster, kind, splits)


def _sharder_objection(
    sharder: Sharder, by_name: bool, kind: ShardingType, kernel: Kernel
) -> str | None:
    if sharder.offered is None:
        return None
    if kind not in sharder.offered or (kind in sharder.on_request and not by_name):
        return f"the sharder does not offer {kind}"
    return None if kernel in sharder.offered[kind] else f"the sharder does not offer {kernel}"


def _type_objection(request: Request, cluster: Cluster, kind: ShardingType) -> str | None:
    table = request.traits
    if table.sequence and kind not in words.SEQUENCE_TYPES:
        return f"an EmbeddingCollection does not support {kind}"
    if table.sequence and kind == "data_parallel" and cluster.device == "cpu":
        return "on a CPU the dense kernel of data_parallel pools a sequence table's rows"
    if kind == "data_parallel" and request.against_data_parallel:
        return request.against_data_parallel
    if request.sharding_group and kind == "table_column_wise":
        return "DMPCollection crashes on table_column_wise (use column_wise)"
    if kind in request.release.lacks:
        return f"{request.release.name} lacks {kind}"
    if request.variable_batch and not table.sequence:
        if kind in request.release.variable_batch_lacks:
            return f"{request.release.name} cannot run variable batches on {kind}"
        if kind == "data_parallel" and cluster.device == "cpu":
            return "on a CPU the dense kernel of data_parallel cannot run variable batches"
        if kind != "data_parallel" and table.optimizer not in words.VARIABLE_BATCH_OPTIMIZERS:
            return (
                f"FBGEMM's fused {table.optimizer} cannot run variable batches (use sgd, "
                "rowwise_adagrad or adam, or set variable_batch=False if features share one size)"
            )
    if table.mean and kind in words.ROW_SPLIT_TYPES:
        if kind == "grid_shard":
            return "grid_shard computes mean pooling wrongly"
        if request.variable_batch:
            return "row shards get the divisor of a mean wrong in a variable batch"
        if table.weighted:
            return "row shards change the divisor of a weighted mean"
        if request.awkward_feature:
            return (
                "mean pooling over row shards goes wrong for the feature "
                f"{request.awkward_feature!r}, which a sum-pooled table shares or holds an '@'"
            )
    if kind in request.left_to_others:
        return (
            "in a variable batch, the kernels of one sharding type need the same output_dtype, "
            "fp32 or fp16 (give all tables of the collection one of those)"
        )
    if request.mixed_output_dtypes and must_reach_every_rank(table, cluster, kind):
        return (
            f"output_dtype {table.output_dtype} differs from that of other tables in the "
            "collection, which only row_wise and data_parallel can exchange"
        )
    return None


def must_reach_every_rank(table: Traits, cluster: Cluster, kind: ShardingType) -> bool:
    """Whether the collection's tables of this type must together put a shard on every rank.

    That is so for 16-bit outputs: a rank with no table of the type sends FP32, and crashes ranks
    that expect half the bytes.
    """
    narrow_output = table.output_dtype != "fp32" and not (table.has_codec or table.inference)
    return narrow_output and cluster.span(kind) < cluster.world_size


def _codec_objection(table: Traits, cluster: Cluster, kind: ShardingType) -> str | None:
    for collective in table.broken_collectives:
        if collective in collectives_of(table, kind, cluster):
            return f"the sharder's codecs cannot run its {collective} on {cluster.device}"
    return None


def _kernel_objection(
    request: Request, cluster: Cluster, kind: ShardingType, kernel: Kernel
) -> str | None:
    table = request.traits
    if request.sharding_group and KERNEL[kernel].cached:
        return "a sync of replicas does not flush the cache, so cached rows would not be averaged"
    on_host = KERNEL[kernel].offloaded or (table.states_on_host and KERNEL[kernel].fused)
    in_pod = cluster.pod_size > 1 and cluster.device != "cpu"
    if on_host and in_pod and kind not in words.ROW_SPLIT_TYPES:
        return "in a pod, only row shards use host memory, so that each host holds an equal share"
    if cluster.device == "cuda" and KERNEL[kernel].fused and table.optimizer == "lars_sgd":
        return "torchrec cannot shard a table under fused lars_sgd (use another optimizer)"
    if cluster.device != "cpu" or not KERNEL[kernel].fused:
        return None
    if not words.runs_on(kernel, "cpu"):
        return f"{kernel} needs a GPU"
    if table.optimizer not in _CPU_OPTIMIZERS:
        return f"FBGEMM has no fused {table.optimizer} for CPUs"
    if table.output_dtype == "bf16":
        return "FBGEMM has no bf16 output_dtype for CPUs"
    if -(-table.rows // cluster.span(kind)) > _MOST_CPU_ROWS:
        return "FBGEMM's CPU kernels need shards of under 2**31 - 1 rows"
    return None


def _widths(
    request: Request, cluster: Cluster, kind: ShardingType, kernel: Kernel, narrow_columns: bool
) -> list[int]:
    dim = request.traits.dim
    step = _width_step(request.traits, cluster, kernel)
    if step == 1 and kind not in words.COLUMN_SPLIT_TYPES:
        return [dim]
    if batch_multiple(request.traits, kind, step, cluster) > 1:
        # A split must not cost the table any batch size that its codecs can run.
        step = math.lcm(step, math.gcd(dim, request.traits.codec_block))
    narrowest = dim
    if kind in words.COLUMN_SPLIT_TYPES:
        usual = step if narrow_columns else USUAL_NARROWEST
        narrowest = min(dim, request.min_partition or usual)
    widths = [
        width for width in _divisors(dim, _widest(request, cluster), step) if width >= narrowest
    ]
    return widths[-1:] if request.exact_partition and request.min_partition else widths


def _width_step(table: Traits, cluster: Cluster, kernel: Kernel) -> int:
    if kernel == "quant":
        return words.quant_width_step(table.dtype, cluster.device)
    facts = KERNEL[kernel]
    return (cluster.device == "cpu" and facts.width_step_on_cpu) or facts.width_step


def _widest(request: Request, cluster: Cluster) -> int:
    limited = cluster.device == "cuda" and not request.traits.sequence
    widest = cluster.widest_fused_shard
    return min(widest, (limited and request.release.widest_pooled_shard) or widest)


@cache
def _divisors(dim: int, widest: int, step: int) -> list[int]:
    return [width for width in range(widest - widest % step, 0, -step) if dim % width == 0]


def _width_objection(request: Request, cluster: Cluster, kind: ShardingType, step: int) -> str:
    dim, widest = request.traits.dim, _widest(request, cluster)
    if dim % step and request.traits.inference:
        return (
            f"its width {dim} is not a multiple of {step}, which {request.traits.dtype} needs on "
            f"{cluster.device} (pad embedding_dim to {dim + -dim % step})"
        )
    if dim % step:
        on_cpu = cluster.device == "cpu"
        return (
            f"its width {dim} is not a multiple of {step}, which "
            f"{'fused kernels need' if on_cpu else 'every kernel needs on a GPU'} (pad "
            f"embedding_dim to {dim + -dim % step} and use the output's first {dim} "
            f"columns{', or use data_parallel:dense' * on_cpu})"
        )
    remedy = "lower min_partition" if kind in words.COLUMN_SPLIT_TYPES else "use column_wise"
    under = f" under {request.release.name}" * (widest < cluster.widest_fused_shard)
    return f"its width {dim} is over the {widest} that a shard may have{under} ({remedy})"


def why_opt_in(
    table: Traits, cluster: Cluster, kind: ShardingType, splits_columns: bool
) -> str | None:
    """Why this choice is opt-in for the table. None if it is not."""
    hazards = table.hazards
    if splits_columns and table.optimizer in words.ROW_COUPLED_OPTIMIZERS:
        return f"splitting columns changes the updates of {table.optimizer}"
    if splits_columns and hazards.column_shards:
        return hazards.column_shards
    if kind == "grid_shard":
        return "torchrec's own planner uses grid_shard only on request"
    if kind in words.ROW_SPLIT_TYPES and hazards.row_shards and not hazards.needs_row_shards:
        return hazards.row_shards
    if kind in words.ROW_SPLIT_TYPES and table.clipped_mean:
        return "row shards change what gradient_clipping does to a mean-pooled table"
    if kind in words.HOST_WIDE_TYPES and hazards.host_shards:
        return hazards.host_shards
    if batch_multiple(table, kind, table.dim, cluster) > 1:
        return f"the sharder's codec takes only multiples of {table.codec_block} numbers"
    if kind == "data_parallel" and table.needs_fused_optimizer:
        return "a data_parallel table would train without the fused optimizer's settings"
    if _needs_equal_batches(table, cluster, kind):
        return "on CPUs, row shards need the same batch size on all ranks"
    return None


def _needs_equal_batches(table: Traits, cluster: Cluster, kind: ShardingType) -> bool:
    """Whether the choice needs the same batch size on all ranks.

    On CPUs, gloo cannot reduce-scatter or gather parts of unequal size.
    """
    by_rows = kind in words.ROW_SPLIT_TYPES and cluster.span(kind) > 1
    return by_rows and cluster.device == "cpu" and not (table.sequence or table.inference)


_SIZES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, DEFAULT_LOAD_FACTOR, 0.35, 0.5, 0.75, 1.0)
_MOST_SIZES = 7
_LEAST_SAVING = 0.001


def cache_sizes(table: Traits) -> list[float | None]:
    """The load factors to offer for the table's cache, rising. `[None]` if its size is fixed.

    They lie where the miss rate bends most. The smallest and the default are always among them.
    """
    if not (table.sizes_cache and table.skew):
        return [None]
    rates = table.skew.miss_rate(np.array(_SIZES)).tolist()
    points = [(_SIZES[0], rates[0])]
    for size, rate in zip(_SIZES[1:], rates[1:], strict=True):
        if rate < points[-1][1] - _LEAST_SAVING or size == DEFAULT_LOAD_FACTOR:
            points.append((size, rate))

    def loss(index: int) -> float:
        """The cost of dropping this size: the misses added for a job with just room for it.

        They are weighted by the range, on a log scale, up to the next size.
        """
        (_, rate_before), (size, rate), (size_after, _) = points[index - 1 : index + 2]
        return float((rate_before - rate) * np.log(size_after / size))

    while len(points) > _MOST_SIZES:
        inner = [i for i in range(1, len(points) - 1) if points[i][0] != DEFAULT_LOAD_FACTOR]
        del points[min(inner, key=loss)]
    return [size for size, _ in points]
