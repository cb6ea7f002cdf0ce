"""Checks that placements describe valid shards, before anything else is checked or priced."""

from collections.abc import Iterator, Sequence

from constraints import vocabulary as words
from planner.problem.problem import Entry, Problem
from planner.problem.result import Placement


def layout_faults(problem: Problem, placements: Sequence[Placement]) -> Iterator[str]:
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
        elif placement.blocks:
            yield from _tiling_faults(entry, placement)
        elif not whole:
            unit = "every rank" if kind in words.WORLD_WIDE_TYPES else "whole hosts"
            yield f"{entry.label!r}: {kind} must list the ranks of {unit}, in order."
        elif len(blocks) > 1 and kind not in words.COLUMN_SPLIT_TYPES:
            yield f"{entry.label!r}: {kind} cannot split columns, so it takes {span} rank(s)."
        elif entry.table.embedding_dim % len(blocks):
            yield f"{entry.label!r}: its columns do not divide into {len(blocks)} equal blocks."


def _tiling_faults(entry: Entry, placement: Placement) -> Iterator[str]:
    kind, blocks, table = placement.sharding_type, placement.blocks, entry.table
    strips: dict[tuple[int, int], list[tuple[int, int]]] = {}
    for top, rows, left, columns in blocks:
        strips.setdefault((left, columns), []).append((top, rows))
    if len(blocks) != len(placement.ranks):
        yield f"{entry.label!r} has {len(blocks)} shards and {len(placement.ranks)} ranks for them."
    elif (
        not all(columns for _, columns in strips)
        or not _cover(list(strips), table.embedding_dim)
        or not all(_cover(runs, table.num_embeddings) for runs in strips.values())
    ):
        shape = f"{table.num_embeddings} x {table.embedding_dim}"
        yield f"{entry.label!r}: its shards do not cover its {shape} weights exactly once."
    elif kind == "data_parallel" or (len(strips) > 1 and kind not in words.COLUMN_SPLIT_TYPES):
        yield f"{entry.label!r}: {kind} cannot split columns."
    elif len(blocks) > len(strips) and kind not in words.ROW_SPLIT_TYPES:
        yield f"{entry.label!r}: {kind} cannot split rows."


def _cover(runs: list[tuple[int, int]], size: int) -> bool:
    """Whether these `(start, length)` runs cover 0 to `size` with no gap or overlap."""
    end = 0
    for start, length in sorted(runs):
        if start != end:
            return False
        end += length
    return end == size
