"""Turns legal options into priced candidates, all tables in one pass."""

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from constraints.vocabulary import ROW_SPLIT_TYPES, ShardingType
from planner.candidates.candidate import CACHE_COLUMN, DEVICE, HOST, TIME, Candidate
from planner.candidates.legal import Option, Request, must_reach_every_rank
from planner.cost.batch import ShardBatch, ShardKind, block_heats
from planner.cost.memory import kernel_group, shard_memory
from planner.cost.time import shard_times
from planner.problem.arrays import Floats, Ints
from planner.problem.problem import Cluster, for_each
from planner.problem.traits import Traits

BY_ROWS_WITH_MEAN, NOT_BY_ROWS = 1, 0


class _RowBlocks(NamedTuple):
    """How the rows of one piece are split among its ranks."""

    # The rows and the heat of each distinct block.
    distinct: list[tuple[int, float]]
    # Which block each rank holds, and how many ranks hold each block.
    of_rank: Ints
    counts: list[int]


def speed_classes(cluster: Cluster) -> list[int]:
    """For each host, the index of its speeds among the distinct ones in `Candidate.costs`."""
    distinct = list(dict.fromkeys(cluster.host_speeds))
    return [distinct.index(speeds) for speeds in for_each(cluster.host_speeds, cluster.hosts)]


def needs_companion(rows: int, span: int, cluster: Cluster) -> bool:
    """Whether splitting the rows over `span` CPU ranks leaves a shard empty.

    Only FBGEMM's CPU kernels mind that. They need another table's rows on the same rank.
    """
    return cluster.device == "cpu" and -(-rows // span) * (span - 1) >= rows


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Turns garbage collection off for a while.

    Pricing makes many lasting objects and no cycles, and scanning them took half its time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_gc_paused()
def priced(
    requests: Sequence[Request], options: Sequence[Sequence[Option]], cluster: Cluster
) -> list[list[Candidate]]:
    if not any(options):
        return [[] for _ in requests]
    kinds: list[ShardKind] = []
    splits: list[_RowBlocks] = []
    for index, (request, offered) in enumerate(zip(requests, options, strict=True)):
        types = {option.sharding_type for option in offered}
        split = {kind: _row_blocks(request.traits, kind, cluster.span(kind)) for kind in types}
        for kind, kernel, width, factor in offered:
            splits.append(split[kind])
            for rows, heat in split[kind].distinct:
                kinds.append(ShardKind(index, kind, kernel, rows, width, heat, factor))
    costs = _costs(ShardBatch(kinds, [request.traits for request in requests], cluster))

    edges = np.cumsum([0, *(len(split.counts) for split in splits)])
    counts = np.array([count for split in splits for count in split.counts])
    sizes = (
        np.add.reduceat(costs[:, 0, DEVICE] * counts, edges[:-1]).tolist(),
        np.add.reduceat(costs[:, 0, HOST] * counts, edges[:-1]).tolist(),
        np.maximum.reduceat(costs[:, 0, DEVICE], edges[:-1]).tolist(),
    )
    candidates: list[list[Candidate]] = [[] for _ in requests]
    for option, blocks, (first, end), device, host, largest in zip(
        chain.from_iterable(options), splits, pairwise(edges.tolist()), *sizes, strict=True
    ):
        index, (kind, kernel, width, factor) = kinds[first].table, option
        request, span = requests[index], len(blocks.of_rank)
        table = request.traits
        exchanged = must_reach_every_rank(table, cluster, kind)
        candidates[index].append(
            Candidate(
                option=option,
                sharding_type=kind,
                kernel=kernel,
                width=width,
                load_factor=factor,
                pieces=table.dim // width,
                span=span,
                costs=costs[first:end],
                blocks=blocks.of_rank,
                device_bytes=int(device),
                host_bytes=int(host),
                largest_shard=int(largest),
                group=kernel_group(table, kind, kernel, width),
                position=request.position,
                shared_setting=_shared_setting(request, option),
                leaves_empty=kind in ROW_SPLIT_TYPES
                and not table.inference
                and needs_companion(table.rows, span, cluster),
                exchange=(table.collection, kind) if exchanged else None,
                rank_rules=request.rank_rules,
            )
        )
    return candidates


def _costs(batch: ShardBatch) -> Floats:
    """`Candidate.costs` for each shard of the batch."""
    classes, memory = speed_classes(batch.cluster), shard_memory(batch)
    costs = np.empty((len(batch.kinds), max(classes) + 1, CACHE_COLUMN + 1))
    for speed in range(max(classes) + 1):
        costs[:, speed, TIME] = shard_times(batch, np.array([classes.index(speed)])).by_activity.T
        costs[:, speed, DEVICE:] = np.transpose([memory.device, memory.host, memory.cache_column])
    return costs


def _row_blocks(table: Traits, kind: ShardingType, span: int) -> _RowBlocks:
    if kind not in ROW_SPLIT_TYPES:
        return _RowBlocks([(table.rows, 1.0)], _runs((span,)), [span])
    block = -(-table.rows // span)
    if (heats := block_heats(table, kind, span)) is None:
        full, rest = divmod(table.rows, block)
        runs = [(block, full), (rest, int(rest > 0)), (0, span - full - (rest > 0))]
        counts = [count for _, count in runs if count]
        return _RowBlocks([(rows, 1.0) for rows, n in runs if n], _runs(tuple(counts)), counts)
    heights = np.diff(np.minimum(table.rows, np.arange(span + 1) * block))
    # Complex numbers are pairs that numpy sorts quickly.
    pairs, of_rank = np.unique(heights + 1j * heats, return_inverse=True)
    distinct = [(int(pair.real), pair.imag) for pair in pairs.tolist()]
    return _RowBlocks(distinct, of_rank, np.bincount(of_rank).tolist())


@lru_cache(4096)
def _runs(counts: tuple[int, ...]) -> Ints:
    """`counts[0]` zeros, then `counts[1]` ones, and so on. Most tables share one such array."""
    return np.repeat(np.arange(len(counts)), counts)


def _shared_setting(request: Request, option: Option) -> tuple[Hashable, int] | None:
    """The option's `Candidate.shared_setting`, or None if it binds no other table.

    The column shards of a sequence collection agree on a width. A pooled collection agrees on
    whether it has a mean-pooled table split by rows, which rules out every other type.
    """
    table = request.traits
    if table.sequence:
        return (table.collection, option.width) if option.sharding_type == "column_wise" else None
    if not request.beside_mean:
        return None
    if option.sharding_type not in ("row_wise", "table_row_wise"):
        return (table.collection, NOT_BY_ROWS)
    return (table.collection, BY_ROWS_WITH_MEAN) if table.mean else None
