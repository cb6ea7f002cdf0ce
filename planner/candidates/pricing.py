"""Turns legal options into priced candidates, all tables in one pass."""

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np

from constraints.vocabulary import ROW_SPLIT_TYPES
from planner.candidates.candidate import Blocks, Candidate
from planner.candidates.legal import Option, Request, must_reach_every_rank
from planner.cost.batch import ShardBatch, ShardKind
from planner.cost.memory import kernel_group, shard_memory
from planner.cost.time import shard_times
from planner.problem import Cluster, for_each

BY_ROWS_WITH_MEAN, NOT_BY_ROWS = 1, 0


def speed_classes(cluster: Cluster) -> list[int]:
    """For each host, the index into `Candidate.ms`."""
    distinct = list(dict.fromkeys(cluster.host_speeds))
    return [distinct.index(speeds) for speeds in for_each(cluster.host_speeds, cluster.hosts)]


def leaves_empty(rows: int, span: int) -> bool:
    return -(-rows // span) * (span - 1) >= rows


@cache
def _no_bytes(span: int) -> Blocks:
    return Blocks(span, span, 0, 0, 0)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pricing makes many lasting objects and no cycles. Searching them took half its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def priced(
    requests: Sequence[Request], options: Sequence[Sequence[Option]], cluster: Cluster
) -> list[list[Candidate]]:
    if not any(options):
        return [[] for _ in requests]
    kinds: list[ShardKind] = []
    starts = []
    for index, (request, offered) in enumerate(zip(requests, options, strict=True)):
        rows = request.traits.rows
        for kind, kernel, width in offered:
            block = -(-rows // cluster.span(kind)) if kind in ROW_SPLIT_TYPES else rows
            sizes = (block, rows % block, 0) if kind in ROW_SPLIT_TYPES else (rows,)
            starts.append(len(kinds))
            kinds += [ShardKind(index, kind, kernel, size, width) for size in sizes]

    batch = ShardBatch(kinds, [request.traits for request in requests], cluster)
    classes = speed_classes(cluster)
    hosts = [np.array([classes.index(speed)]) for speed in range(max(classes) + 1)]
    times = zip(*(shard_times(batch, host).total[starts].tolist() for host in hosts), strict=True)
    memory = shard_memory(batch)
    device, host, column = (
        part.tolist() for part in (memory.device, memory.host, memory.cache_column)
    )

    def blocks(sizes: list[int], start: int, span: int) -> Blocks:
        shard = kinds[start]
        if not sizes[start]:
            return _no_bytes(span)
        if shard.sharding_type not in ROW_SPLIT_TYPES:
            return Blocks(span, span, sizes[start], 0, 0)
        full_count = requests[shard.table].traits.rows // shard.rows
        return Blocks(span, full_count, *sizes[start : start + 3])

    candidates: list[list[Candidate]] = [[] for _ in requests]
    for start, ms in zip(starts, times, strict=True):
        index, kind, kernel, _, width = kinds[start]
        request, span = requests[index], cluster.span(kind)
        table = request.traits
        exchanged = must_reach_every_rank(table, cluster, kind)
        candidates[index].append(
            Candidate(
                sharding_type=kind,
                kernel=kernel,
                width=width,
                pieces=table.dim // width,
                span=span,
                ms=ms,
                device=blocks(device, start, span),
                host=blocks(host, start, span),
                cache_column=blocks(column, start, span) if column[start] else None,
                group=kernel_group(table, kind, kernel, width),
                position=request.position,
                switch=_switch(request, Option(kind, kernel, width)),
                leaves_empty=kind in ROW_SPLIT_TYPES and leaves_empty(table.rows, span),
                exchange=(table.collection, kind) if exchanged else None,
                bonds=request.bonds,
            )
        )
    return candidates


def _switch(request: Request, option: Option) -> tuple[Hashable, int] | None:
    """The column shards of a sequence collection agree on a width, and a pooled collection on
    whether it has a mean-pooled table split by rows, which rules out every other type."""
    table = request.traits
    if table.sequence:
        return (table.collection, option.width) if option.sharding_type == "column_wise" else None
    if not request.beside_mean:
        return None
    if option.sharding_type not in ("row_wise", "table_row_wise"):
        return (table.collection, NOT_BY_ROWS)
    return (table.collection, BY_ROWS_WITH_MEAN) if table.mean else None
