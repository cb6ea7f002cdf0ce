"""Users' names on a plot: literal, distinct, and in a font that has their characters."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from matplotlib import font_manager, rcParams

from planner.report.plots.style import LITERAL
from planner.report.wording import printable, shortened_apart


def labels_of(names: Sequence[str], width: int = 28) -> list[str]:
    """Short, distinct labels, escaped where no font has a character. Use `lettering_for`."""
    return shortened_apart(names, width, _spelt)


def lettering_for(labels: Iterable[str]) -> dict[str, Any]:
    """Text properties, with other fonts after the user's for the characters that those lack."""
    found = (_family_with(char) for label in labels for char in label)
    families = dict.fromkeys([*rcParams["font.family"], *filter(None, found)])
    return {**LITERAL, "fontfamily": list(families)}


def _spelt(char: str) -> str:
    return printable(char) if _family_with(char) else ascii(char)[1:-1]


def _family_with(char: str) -> str | None:
    usual = (str(name) for name in rcParams["font.family"] if char.isascii() or _has(name, char))
    return next(usual, None) or _installed_family_with(char)


def _has(family: str, char: str) -> bool:
    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return bool(font_manager.get_font(path).get_char_index(ord(char)))


@cache
def _installed_family_with(char: str) -> str | None:
    # Last Resort has a box for every character, and Matplotlib cannot scale coloured bitmaps.
    names = {
        font.name
        for font in font_manager.fontManager.ttflist
        if (font.style, font.weight) == ("normal", 400)
        and not any(word in font.name for word in ("Last Resort", "LastResort", "Color"))
    }
    ordered = sorted(names, key=lambda name: ("Sans" not in name, "Mono" in name, name))
    return next((name for name in ordered if _has(name, char)), None)
