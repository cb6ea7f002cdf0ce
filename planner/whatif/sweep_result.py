"""The `Sweep` that `sweep()` returns."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from constraints.vocabulary import OFFLOADED_KERNELS
from hardware_profiles.units import format_size
from planner.api.plan import Plan
from planner.cost.whole_step import samples_of, why_unknown
from planner.report.frames import Frame, records_of
from planner.report.html import as_html
from planner.report.memory_use import pools_in_use, pools_of
from planner.report.text import as_text
from planner.report.view import Bullets, Listing, View
from planner.report.whole_step import (
    basis_in_words,
    cautions,
    format_price,
    format_rate,
    whole_step_figures,
)
from planner.report.wording import counted, first_few, format_ms, objective_in_words
from planner.whatif.points import Point

AXES = ("hardware", "world_size", "batch_size", "policy")
# Counts can be missing, and must not turn into floats.
_COLUMNS = {
    "hardware": "str",
    "world_size": "Int64",
    "batch_size": "Int64",
    "policy": "str",
    "status": "str",
    "step_ms": "float64",
    "lower_bound_ms": "float64",
    "gap": "float64",
    "waiting_ms": "float64",
    "samples_per_s": "float64",
    "peak_device_bytes": "Int64",
    "peak_host_bytes": "Int64",
    "peak_memory_share": "float64",
    "offloaded_tables": "Int64",
    "hosts": "Int64",
    "reason": "object",
    "whole_step_ms": "float64",
    "price_per_hour": "float64",
    "price_per_billion_samples": "float64",
}
# The columns that are printed where some point has a value: their headers, and how to write them.
_SHOWN: dict[str, tuple[str, Callable[[Any], str]]] = {
    "status": ("status", str),
    "step_ms": ("embedding ms", format_ms),
    "gap": ("gap", "{:.1%}".format),
    "whole_step_ms": ("step ms", format_ms),
    "whole_samples_per_s": ("samples/s", format_rate),
    "price_per_hour": ("price/hour", format_price),
    "price_per_billion_samples": ("price/billion", format_price),
    "peak_bytes": ("peak memory", format_size),
    "offloaded_tables": ("offloaded", str),
}
_SPARE = ("gap", "offloaded", "peak memory", "price/hour", "embedding ms", "step ms")
# After its first sentence or colon, a warning has figures and tables that differ between plans.
_DETAILS = re.compile(r"\. |: '")


class Sweep:
    """The plans and figures of each point of a `sweep()`. Times and memory are estimates."""

    def __init__(
        self, axes: Sequence[str], settings: Sequence[dict[str, Any]], points: Sequence[Point]
    ) -> None:
        self._axes, self._points = list(axes), list(points)
        self._rows: list[dict[str, Any]] = [
            given | {"status": point.status, "reason": point.reason} | _figures(point.plan)
            for given, point in zip(settings, points, strict=True)
        ]
        # All points share it. None if no point has a plan.
        self._objective = next((p.objective for p in self.plans if p), None)

    @property
    def points(self) -> pd.DataFrame:
        """A row for each point."""
        return Frame(self._rows, columns=list(_COLUMNS)).astype(_COLUMNS)

    @property
    def plans(self) -> list[Plan | None]:
        """Each point's plan, in the order of `points`, with None where there is none."""
        return [point.plan for point in self._points]

    def plot(self, y: str | None = None, *, x: str | None = None, ax: Any = None) -> Any:
        """Draws a column of `points` against an axis, and returns the matplotlib axes.

        `y` defaults to `samples_per_s` where the whole step is known, and else to `step_ms`.
        """
        from planner.report.plots.sweep import plot_sweep

        floor = any(made and made._result.problem.anchor is None for made in self.plans)
        return plot_sweep(self.points, self._axes, y, x, ax, floor)

    def to_spreadsheet(self, path: str | os.PathLike[str]) -> None:
        """Writes `points` to an .xlsx or .csv file."""
        from planner.report.spreadsheet import write_spreadsheet

        numbers = {name: "float64" for name, kind in _COLUMNS.items() if kind == "Int64"}
        write_spreadsheet(path, {"points": lambda: self.points.astype(numbers)}, "points")

    def to_dict(self) -> dict[str, Any]:
        """The axes, the objective and `points`, ready for JSON. It holds no plans."""
        points = records_of(self.points)
        return {"over": list(self._axes), "objective": self._objective, "points": points}

    def __repr__(self) -> str:
        return as_text(self._view())

    def _repr_html_(self) -> str:
        return as_html(self._view())

    def _view(self) -> View:
        labels = [[str(row[name]) for name in self._axes] for row in self._rows]
        pairs = list(zip(labels, self._rows, strict=True))
        shown = {n: _SHOWN[n] for n in _SHOWN if any(row.get(n) is not None for row in self._rows)}
        header = [*self._axes, *(title for title, _ in shown.values())]
        aligns = "".join(">" if name.endswith("size") else "<" for name in [*self._axes, "status"])
        aligns = aligns.ljust(len(header), ">")
        cells = [
            [
                *label,
                *("" if row.get(n) is None else write(row[n]) for n, (_, write) in shown.items()),
            ]
            for label, row in pairs
        ]
        reasons = [f"{', '.join(label)}: {row['reason']}" for label, row in pairs if row["reason"]]
        warnings = {
            _DETAILS.split(one)[0]: one for made in self.plans if made for one in made.warnings
        }
        others = [name for name in AXES if name not in self._axes]
        fixed = {name: {str(row[name]) for row in self._rows} for name in others}
        shared = [f"{name} {min(values)}" for name, values in fixed.items() if len(values) == 1]
        facts = [("All with", ", ".join(shared))] if shared else []
        if objective := self._objective:
            facts.append(("Embedding times", f"estimated on {objective_in_words(objective)}"))
        facts += self._whole_step_facts(labels)
        return View(
            f"A sweep of {counted(len(self._rows), 'point')}",
            facts,
            [
                Listing(
                    "Estimates", header, aligns, cells, spare=[s for s in _SPARE if s in header]
                ),
                Bullets("Without a plan", first_few(reasons, 10)),
                Bullets(
                    "Warnings of some plans", first_few([*warnings.values()], 10), alarming=True
                ),
            ],
        )

    def _whole_step_facts(self, labels: list[list[str]]) -> list[tuple[str, str]]:
        """What the whole steps rest on or lack, and the fastest and the cheapest point."""
        plans = [made for made in self.plans if made]
        known = [made._result.problem for made in plans if made.whole_step_ms]
        unknown = [made._result.problem for made in plans if not made.whole_step_ms]
        facts = []
        floors = bool(known) and known[0].anchor is None
        if floors:
            advice = "so the rates are ceilings: give measured_step_ms"
            facts.append(("Whole steps", f"floors, {basis_in_words(known[0])}, {advice}"))
        elif known:
            facts.append(("Whole steps", f"estimated, {basis_in_words(known[0])}"))
            facts += dict.fromkeys(one for problem in known for one in cautions(problem))
        if unknown:
            label = "Where a step is blank" if known else "Whole steps"
            facts.append((label, f"unknown: {why_unknown(unknown[0])}"))
        for title, name, best in (
            ("Most samples a second", "whole_samples_per_s", max),
            ("Lowest price of a billion samples", "price_per_billion_samples", min),
        ):
            values = {i: row[name] for i, row in enumerate(self._rows) if row.get(name) is not None}
            if len(values) > 1:
                label = ", ".join(labels[best(values, key=values.__getitem__)])
                among = ", of those that are known" * bool(unknown)
                facts.append((title + ", at the peak" * floors + among, label))
        return facts


def _figures(made: Plan | None) -> dict[str, Any]:
    if made is None:
        return {}
    result, usage = made._result, made._usage
    problem, cluster = result.problem, result.problem.cluster
    whole = whole_step_figures(problem, made.step_ms)
    rate = whole["samples_per_s"]
    if not (problem.dense or problem.anchor) and made.step_ms:
        # The released meaning of this column. It is no throughput, and so is never printed.
        rate = 1000 * samples_of(problem) / made.step_ms
    device, host = (int(pools_of(result, usage, kind).used.max()) for kind in ("device", "host"))
    return whole | {
        "world_size": cluster.job_world_size,
        "step_ms": made.step_ms,
        "lower_bound_ms": made.lower_bound_ms,
        "gap": made.gap,
        "waiting_ms": float(usage.waiting_ms.mean()),
        "samples_per_s": rate,
        "whole_samples_per_s": whole["samples_per_s"],
        "peak_device_bytes": device,
        "peak_host_bytes": host,
        "peak_bytes": device or host,
        "peak_memory_share": float(pools_in_use(result, usage)[0].fullness.max()),
        "offloaded_tables": sum(p.compute_kernel in OFFLOADED_KERNELS for p in result.placements),
        "hosts": cluster.job_hosts,
    }
