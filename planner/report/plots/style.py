"""Colours, stacked bars and safe labels, shared by the plots."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from planner.problem.arrays import Floats

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, SKY, GREEN = "#0072b2", "#56b4e9", "#009e73"
ORANGE, VERMILION, PURPLE, GREY = "#e69f00", "#d55e00", "#cc79a7", "#999999"

FIGURE_WIDTH = 10
# Text properties under which `$` and `_` are plain characters.
LITERAL: Final[dict[str, Any]] = {"parse_math": False, "usetex": False}
_MOST_BARS = 64
_MOST_TICK_DIGITS = 32


def ink() -> str:
    """The colour of lines, which follows a dark style."""
    return str(rcParams["text.color"])


def edges_of(count: int) -> Floats:
    return np.arange(-0.5, count, dtype=np.float64)


def stack(
    ax: Axes, layers: Mapping[str, Floats], colours: Mapping[str, str], floor: float = 0.0
) -> None:
    """Draws stacked bars, or filled steps where gaps between many bars would shimmer."""
    count = len(next(iter(layers.values())))
    bottom = np.full(count, floor)
    for name, heights in layers.items():
        if not heights.any():
            continue
        look: dict[str, Any] = {"color": colours[name], "label": name, "linewidth": 0}
        if count <= _MOST_BARS:
            ax.bar(np.arange(count), heights, bottom=bottom, **look)
        else:
            ax.stairs(bottom + heights, edges_of(count), baseline=bottom, fill=True, **look)
        bottom = bottom + heights


def number_columns(ax: Axes, count: int, noun: str) -> None:
    ax.set_xlim(-0.5, count - 0.5)
    ax.set_xlabel(noun)
    # Powers of two fall on the first ranks of hosts.
    step = 1 << ((count - 1) * len(str(count)) // _MOST_TICK_DIGITS).bit_length()
    ax.set_xticks(range(0, count, step))


def finish(ax: Axes, title: str, unit: str, top: float) -> Axes:
    ax.set_title(title, loc="left", **LITERAL)
    ax.set_ylabel(unit)
    ax.set_ylim(0, top * 1.08 or 1)
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.spines[["top", "right"]].set_visible(False)
    handles, labels = ax.get_legend_handles_labels()
    if handles:
        # In the order of the stack, beside it: inside, it would hide a full rank.
        layers_first = sorted(zip(handles, labels, strict=True), key=lambda p: _is_mark(p[0]))
        ax.legend(
            *zip(*reversed(layers_first), strict=True),
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            fontsize="small",
        )
    return ax


def _is_mark(handle: Any) -> bool:
    return getattr(handle, "zorder", 1) > 1
