"""Draws one plot or all of them, on the user's axes or on a new figure."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from constraints.errors import InputError, suggestion
from planner.cost.usage import Usage
from planner.problem.result import Result
from planner.report.plots.map import MOST_ROWS, plot_map
from planner.report.plots.memory import plot_memory
from planner.report.plots.style import FIGURE_WIDTH, VERMILION
from planner.report.plots.time import plot_time
from planner.verify.imported import imported_faults

PLOTS: dict[str, Callable[[Result, Usage, Axes], Axes]] = {
    "memory": plot_memory,
    "time": plot_time,
    "map": plot_map,
}


def draw(result: Result, usage: Usage, kind: str | None, ax: Any) -> Any:
    """Draws one kind of plot and returns its axes, or all kinds and an array of theirs."""
    if kind is not None and kind not in list(PLOTS):
        raise InputError(f"plot: there is no plot {kind!r:.60}. {suggestion(str(kind), PLOTS)}")
    kinds = [kind] if kind else list(PLOTS)
    axes = np.ravel(_new_axes([height_of(one, result) for one in kinds]) if ax is None else ax)
    if len(axes) != len(kinds) or not all(isinstance(one, Axes) for one in axes):
        raise InputError(
            "plot: ax must be one matplotlib Axes for one plot, as in plot('memory', ax=ax), "
            f"or {len(PLOTS)} of them for all plots."
        )
    faulty = bool(imported_faults(result, usage))
    for name, one in zip(kinds, axes, strict=True):
        PLOTS[name](result, usage, one)
        if faulty:
            one.set_title("FAULTY PLAN", loc="right", color=VERMILION, fontweight="bold")
    return axes[0] if kind else axes


def height_of(kind: str, result: Result) -> float:
    """The height of a plot, in inches."""
    return max(2.6, 1 + 0.16 * min(len(result.placements), MOST_ROWS) * (kind == "map"))


def _new_axes(heights: list[float]) -> Any:
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(FIGURE_WIDTH, sum(heights)), layout="constrained")
    return figure.subplots(len(heights), height_ratios=heights)


def image_of(draw: Callable[[], Any], file_format: str) -> bytes:
    """Renders a plot to bytes and closes it. `draw` returns axes on a new figure."""
    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, image = draw().figure, io.BytesIO()
    figure.savefig(image, format=file_format)
    pyplot.close(figure)
    return image.getvalue()
