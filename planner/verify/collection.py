"""Checks for mixes of tables in one collection that torchrec gets wrong."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from constraints import vocabulary as words
from constraints.errors import some_of
from planner.cost.memory import kernel_group
from planner.problem.arrays import Ints
from planner.problem.problem import Cluster
from planner.problem.result import Shard, shard_array
from planner.problem.traits import feature_names
from planner.verify.tables import Placed


def collection_faults(
    tables: Sequence[Placed], cluster: Cluster, on_cpu: bool
) -> Iterator[tuple[str | None, str]]:
    """Yields each fault's table, or None if several cause it together, and its message."""
    if tables[0].traits.inference:
        yield from _sequence_width_faults(tables)
        return
    yield from _mean_pooling_faults(tables)
    yield from _sequence_width_faults(tables)
    if on_cpu:
        yield from _empty_shard_faults(tables, cluster)
    yield from _output_dtype_faults(tables, cluster)


def shared_output_faults(tables: Sequence[Placed]) -> Iterator[str]:
    """Finds tables whose output dtypes clash in a variable batch on GPUs.

    There, the fused kernels of one sharding type and rank write into one tensor.
    """
    if tables[0].traits.sequence or all(t.traits.output_dtype == "fp32" for t in tables):
        return
    kernels: dict[tuple[str, int], dict[Hashable, Placed]] = defaultdict(dict)
    for placed in tables:
        kind, kernel = placed.placement.sharding_type, placed.placement.compute_kernel
        group = kernel_group(placed.traits, kind, kernel, placed.first.columns)
        for rank in placed.placement.ranks if words.KERNEL[kernel].fused else ():
            kernels[kind, rank].setdefault(group, placed)
    clashes: dict[str, list[str]] = {}
    for (name, _), firsts in kernels.items():
        dtypes = {placed.traits.output_dtype for placed in firsts.values()}
        if len(firsts) > 1 and dtypes not in ({"fp32"}, {"fp16"}):
            clashes.setdefault(name, [placed.entry.label for placed in firsts.values()])
    for name, labels in clashes.items():
        yield (
            f"The {name} tables {some_of(labels)} have kernels of their own, which crash on a "
            "variable batch unless all have the same output_dtype, fp32 or fp16."
        )


def _mean_pooling_faults(tables: Sequence[Placed]) -> Iterator[tuple[str, str]]:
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
        text = (
            f"{culprit!r} is mean-pooled and split by rows, so torchrec would compute "
            f"wrong outputs for {some_of(harmed)} in the same collection."
        )
        yield culprit, text


def _sequence_width_faults(tables: Sequence[Placed]) -> Iterator[tuple[None, str]]:
    split = [t for t in tables if t.traits.sequence and t.placement.sharding_type == "column_wise"]
    if len({width for t in split for width in t.widths}) > 1:
        text = (
            f"The column_wise tables {some_of([t.entry.label for t in split])} of one "
            "EmbeddingCollection have shards of differing widths, which corrupts memory."
        )
        yield None, text


def _empty_shard_faults(tables: Sequence[Placed], cluster: Cluster) -> Iterator[tuple[str, str]]:
    # By kernel group: each block of columns, with its table, its ranks and their rows.
    kernels: dict[Hashable, list[tuple[Placed, Ints, Ints]]] = defaultdict(list)
    for placed in tables:
        _, table, placement, first = placed
        kind, kernel = placement.sharding_type, placement.compute_kernel
        # Row shards of other shapes are a fault already.
        if kind in words.ROW_SPLIT_TYPES and not placement.blocks:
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
        # The narrowest and the widest of the shards that come later on each rank.
        narrowest, widest = np.full(cluster.world_size, np.inf), np.zeros(cluster.world_size)
        for placed, ranks, rows in reversed(blocks):
            label, width, empty = placed.entry.label, placed.first.columns, ranks[rows == 0]
            for rank in empty[~has_rows[empty]][:1]:
                stranded.setdefault(label, f"CPU rank {rank}, where no table like it has rows")
            unsafe = (narrowest[empty] != width) | (widest[empty] != width)
            for rank in empty[unsafe][:1]:
                stranded.setdefault(
                    label, f"CPU rank {rank}, and is not followed by tables of its width only"
                )
            narrowest[ranks] = np.minimum(narrowest[ranks], width)
            widest[ranks] = np.maximum(widest[ranks], width)
    for label, where in stranded.items():
        yield (
            label,
            f"{label!r} has an empty shard on {where}. FBGEMM would crash or train wrongly.",
        )


def _output_dtype_faults(tables: Sequence[Placed], cluster: Cluster) -> Iterator[tuple[None, str]]:
    reached: dict[str, set[int]] = defaultdict(set)
    for _, table, placement, _ in tables:
        narrow = table.output_dtype != "fp32" and not table.has_codec
        if narrow and cluster.span(placement.sharding_type) < cluster.world_size:
            reached[placement.sharding_type].update(placement.ranks)
    mixed = len({t.traits.output_dtype for t in tables}) > 1
    for kind, ranks in reached.items():
        if mixed or len(ranks) < cluster.world_size:
            text = (
                f"The {kind} tables of the collection with {tables[0].entry.label!r} must give "
                "every rank a shard of the same output_dtype, or their all-to-all crashes."
            )
            yield None, text
