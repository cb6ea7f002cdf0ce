"""The `Sweep` that `sweep()` returns."""

import os
from collections.abc import Sequence
from typing import Any

import pandas as pd

from constraints.vocabulary import OFFLOADED_KERNELS
from hardware_profiles.units import format_size
from planner.api.plan import Plan
from planner.report.frames import Frame, records_of
from planner.report.html import as_html
from planner.report.memory_use import pools_in_use, pools_of
from planner.report.text import as_text
from planner.report.view import Bullets, Listing, View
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
}
_HEADER = ("status", "step ms", "gap", "samples/s", "peak memory", "offloaded")
_SPARE = ("samples/s", "gap", "offloaded")


class Sweep:
    """The plans and figures of each point of a `sweep()`. Times and memory are estimates."""

    def __init__(
        self, axes: Sequence[str], settings: Sequence[dict[str, Any]], points: Sequence[Point]
    ) -> None:
        self._axes, self._points = list(axes), list(points)
        self._rows = [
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

    def plot(self, y: str = "step_ms", *, x: str | None = None, ax: Any = None) -> Any:
        """Draws a column of `points` against an axis, and returns the matplotlib axes."""
        from planner.report.plots.sweep import plot_sweep

        return plot_sweep(self.points, self._axes, y, x, ax)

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
        aligns = "".join(">" if name.endswith("size") else "<" for name in self._axes) + "<>>>>>"
        cells = [[*label, *_cells(row)] for label, row in pairs]
        reasons = [f"{', '.join(label)}: {row['reason']}" for label, row in pairs if row["reason"]]
        # After its colon a warning lists tables, which differ from plan to plan.
        warnings = {
            one.partition(": '")[0]: one for made in self.plans if made for one in made.warnings
        }
        others = [name for name in AXES if name not in self._axes]
        fixed = {name: {str(row[name]) for row in self._rows} for name in others}
        shared = [f"{name} {min(values)}" for name, values in fixed.items() if len(values) == 1]
        facts = [("All with", ", ".join(shared))] if shared else []
        if objective := self._objective:
            facts.append(("Steps", f"estimated on {objective_in_words(objective)}"))
        return View(
            f"A sweep of {counted(len(self._rows), 'point')}",
            facts,
            [
                Listing("Estimates", [*self._axes, *_HEADER], aligns, cells, spare=_SPARE),
                Bullets("Without a plan", first_few(reasons, 10)),
                Bullets(
                    "Warnings of some plans", first_few([*warnings.values()], 10), alarming=True
                ),
            ],
        )


def _figures(made: Plan | None) -> dict[str, Any]:
    if made is None:
        return {}
    result, usage = made._result, made._usage
    cluster = result.problem.cluster
    samples = result.problem.batch_size
    if not result.problem.inference:
        samples *= cluster.job_world_size
    return {
        "world_size": cluster.job_world_size,
        "step_ms": made.step_ms,
        "lower_bound_ms": made.lower_bound_ms,
        "gap": made.gap,
        "waiting_ms": float(usage.waiting_ms.mean()),
        "samples_per_s": 1000 * samples / made.step_ms if made.step_ms else None,
        "peak_device_bytes": int(pools_of(result, usage, "device").used.max()),
        "peak_host_bytes": int(pools_of(result, usage, "host").used.max()),
        "peak_memory_share": float(pools_in_use(result, usage)[0].fullness.max()),
        "offloaded_tables": sum(p.compute_kernel in OFFLOADED_KERNELS for p in result.placements),
        "hosts": cluster.job_hosts,
    }


def _cells(row: dict[str, Any]) -> list[str]:
    if row["reason"]:
        return [row["status"], *[""] * (len(_HEADER) - 1)]
    return [
        row["status"],
        format_ms(row["step_ms"]),
        f"{row['gap']:.1%}",
        f"{row['samples_per_s']:,.0f}" if row["samples_per_s"] else "",
        format_size(row["peak_device_bytes"] or row["peak_host_bytes"]),
        str(row["offloaded_tables"]),
    ]
