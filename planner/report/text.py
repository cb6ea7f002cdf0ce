"""A plan as plain text, at most 100 columns wide."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from hardware_profiles.units import format_size
from planner.cost.usage import Usage
from planner.result import Result

_WIDTH = 100
_MOST_TABLES = 30


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def describe_plan(result: Result, usage: Usage, proof: str) -> str:
    cluster = result.problem.cluster
    kinds = Counter(placement.sharding_type for placement in result.placements)
    heading = [
        f"Plan for {len(result.placements)} table(s) on {cluster.world_size} x {cluster.name} "
        f"({cluster.hosts} host(s)), batch {result.problem.batch_size} per rank",
        f"Estimated step: {usage.step_ms:.4g} ms on the slowest rank, {proof}",
        *_memory_lines(result, usage),
        "Types: " + ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()),
    ]
    warnings = [f"Warning: {warning}" for warning in result.warnings]
    parts = (_wrapped(heading), _table_lines(result, usage), _wrapped(warnings))
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _memory_lines(result: Result, usage: Usage) -> list[str]:
    cluster = result.problem.cluster
    on_hosts = usage.by_rank(usage.memory.host).reshape(cluster.hosts, -1).sum(axis=1)
    lines = []
    for unit, used, usable in (
        ("device", usage.by_rank(usage.memory.device), cluster.usable_device_bytes()),
        ("host", on_hosts, cluster.usable_host_bytes()),
    ):
        if used.any():
            fullest = int((used / np.maximum(usable, 1)).argmax())
            lines.append(
                f"Fullest {unit}: {format_size(used[fullest])} of the "
                f"{format_size(usable[fullest])} left after the reserve"
            )
    return lines


def _table_lines(result: Result, usage: Usage) -> list[str]:
    ms = np.bincount(usage.tables, usage.times.total)
    size = np.bincount(usage.tables, usage.memory.device + usage.memory.host)
    shown = np.argsort(-ms, kind="stable")[:_MOST_TABLES]
    rows = [("table", "shape", "type:kernel", "ranks", "ms", "memory")]
    for index in shown.tolist():
        entry, placement = result.problem.entries[index], result.placements[index]
        rows.append(
            (
                printable(entry.label),
                f"{entry.table.num_embeddings}x{entry.table.embedding_dim}",
                f"{placement.sharding_type}:{placement.compute_kernel}",
                _shortened(_ranges(placement.ranks), 15),
                f"{ms[index]:.3f}",
                format_size(size[index]),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = min(widths[0], max(8, _WIDTH - sum(widths[1:]) - 2 * len(widths[1:])))
    lines = [
        "  ".join(
            f"{_shortened(cell, width):{align}{width}}"
            for cell, align, width in zip(row, "<><<>>", widths, strict=True)
        )
        for row in rows
    ]
    if len(ms) > len(shown):
        lines.append(f"... and {len(ms) - len(shown)} cheaper tables: see Plan.tables")
    return lines


def _ranges(ranks: Sequence[int]) -> str:
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ranks), key=lambda item: item[1] - item[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _shortened(text: str, width: int) -> str:
    """Keeps the end, where names that share a module differ."""
    return text if len(text) <= width else "..." + text[3 - width :]


def _wrapped(lines: Sequence[str]) -> list[str]:
    return [textwrap.fill(printable(line), _WIDTH, subsequent_indent="  ") for line in lines]
