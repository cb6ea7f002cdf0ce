"""A map of tables over ranks, coloured by the time that each costs there."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from constraints.vocabulary import OFFLOADED_KERNELS, SHARDING_TYPES
from planner.cost.usage import Usage
from planner.problem.arrays import Ints
from planner.problem.result import Result
from planner.report.plots import style
from planner.report.plots.labels import labels_of, lettering_for

MOST_ROWS = 30
_MOST_HOST_LINES = 16
# The colours span at most this ratio, so that one tiny table does not flatten the rest.
_WIDEST_RANGE = 1000
# Without its ends, which vanish on white and on black.
_COLOURS = ListedColormap(colormaps["viridis"](np.linspace(0.85, 0.1, 64)))


def plot_map(result: Result, usage: Usage, ax: Axes) -> Axes:
    world, local = usage.world_size, result.problem.cluster.local_world_size
    labels, row_of_table = _rows(result, usage)
    cells, size = row_of_table[usage.tables] * world + usage.ranks, len(labels) * world
    ms, held = np.bincount(cells, usage.times.total, size), np.bincount(cells, minlength=size) > 0
    top = ms.max() or 1.0
    least = np.clip(ms[held].min(), top / _WIDEST_RANGE, top / 10)
    mesh = ax.pcolormesh(
        style.edges_of(world),
        style.edges_of(len(labels)),
        np.ma.masked_array(np.maximum(ms, least), ~held).reshape(-1, world),
        cmap=_COLOURS,
        norm=LogNorm(least, top),
        # An outline keeps one rank in hundreds visible.
        edgecolors="face",
        linewidth=0.6,
    )
    between_rows = style.edges_of(len(labels))[1:-1]
    ax.hlines(between_rows, -0.5, world - 0.5, color=ax.get_facecolor(), linewidth=1.5)
    if world // local <= _MOST_HOST_LINES:
        for first in range(local, world, local):
            ax.axvline(first - 0.5, color=style.GREY, linewidth=0.6)
    ax.set_yticks(range(len(labels)), labels, fontsize="small", **lettering_for(labels))
    ax.set_ylim(len(labels) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.grid(False)
    style.number_columns(ax, world, "rank")
    ax.set_title("Tables over ranks", loc="left")

    bar = ax.figure.colorbar(mesh, cax=ax.inset_axes((1.02, 0, 0.025, 1)))
    bar.set_label("estimated ms on the rank")
    bar.ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    bar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    bar.ax.yaxis.set_minor_formatter(NullFormatter())
    return ax


def _rows(result: Result, usage: Usage) -> tuple[list[str], Ints]:
    """The map's row labels, and each table's row.

    The tables that take longest on one rank get a row each. The rest share one for each type.
    """
    count = len(result.placements)
    cells, cell_of_shard = np.unique(
        usage.tables * usage.world_size + usage.ranks, return_inverse=True
    )
    peaks = np.zeros(count)
    np.maximum.at(peaks, cells // usage.world_size, np.bincount(cell_of_shard, usage.times.total))
    kinds = np.array([placement.sharding_type for placement in result.placements])
    named = count if count <= MOST_ROWS else MOST_ROWS - len(set(kinds))

    labels: list[str] = []
    rows = np.full(count, -1)
    heaviest = np.argsort(-peaks, kind="stable")[:named].tolist()
    names = labels_of([result.problem.entries[index].label for index in heaviest])
    for index, name in zip(heaviest, names, strict=True):
        offloaded = result.placements[index].compute_kernel in OFFLOADED_KERNELS
        rows[index] = len(labels)
        labels.append(f"{name} ({kinds[index]}{', offloaded' * offloaded})")
    for kind in SHARDING_TYPES:
        rest = (rows < 0) & (kinds == kind)
        if rest.any():
            rows[rest] = len(labels)
            labels.append(f"{rest.sum():,} more {kind}")
    return labels, rows
