"""The errors that users catch, and helpers for wording them."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_MOST_LISTED = 12


class PlanningError(Exception):
    """Base of every error that shardplan raises."""


class InputError(PlanningError, ValueError):
    """A table, profile, rule, option, file or model cannot be used as given."""


class InfeasibleError(PlanningError):
    """It is proven that no valid plan exists. `conflicts` holds one sentence for each reason."""

    def __init__(self, conflicts: Sequence[str]) -> None:
        self.conflicts = tuple(conflicts)
        super().__init__(self.conflicts)

    def __str__(self) -> str:
        return bulleted("No valid plan exists:", self.conflicts)


class TimeLimitError(PlanningError):
    """The time limit passed before a plan was found. One may still exist."""


class MissingRuntimeError(PlanningError, ImportError):
    """The call needs torch and torchrec, and they cannot be imported."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    names = list(dict.fromkeys(known))
    by_folded = {name.casefold(): name for name in names}
    nearest = get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from {some_of(names, _MOST_LISTED)}."


def some_of(names: Sequence[str], most: int = 3) -> str:
    """The first few names, quoted so that control characters in them stay inert."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def bulleted(heading: str, items: Sequence[str]) -> str:
    if len(items) == 1:
        return f"{heading} {items[0]}"
    lines = [heading, *(f"  - {item}" for item in items[:_MOST_LISTED])]
    if len(items) > _MOST_LISTED:
        lines.append(f"  ... and {len(items) - _MOST_LISTED} more")
    return "\n".join(lines)
