"""The errors that users catch, and helpers for wording them."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

_MOST_LISTED = 12


class PlanningError(Exception):
    """Base of every error that shardplan raises."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: only the message, as our stack frames say nothing of the job."""
        return f"{type(self).__name__}: {self}".split("\n")


class InputError(PlanningError, ValueError):
    """A table, profile, rule, option, file or model cannot be used as given."""


class Conflict(str):
    """A sentence that names one limit or rule that stands in the way of a plan.

    For a rule, `rule` is its key and `place` is where it was written.
    """

    rule: str | None
    place: str | None
    tables: tuple[str, ...]
    missing_bytes: int | None

    def __new__(
        cls,
        text: str,
        *,
        rule: str | None = None,
        place: str | None = None,
        tables: Sequence[str] = (),
        missing_bytes: int | None = None,
    ) -> "Conflict":
        self = super().__new__(cls, text)
        self.rule, self.place = rule, place
        self.tables, self.missing_bytes = tuple(tables), missing_bytes
        return self


class Fix(str):
    """A sentence on one remedy. `arguments` holds any arguments of `plan()` that it changes."""

    arguments: dict[str, Any]

    def __new__(cls, text: str, arguments: Mapping[str, Any] | None = None) -> "Fix":
        self = super().__new__(cls, text)
        self.arguments = dict(arguments or {})
        return self


class InfeasibleError(PlanningError):
    """It is proven that no valid plan exists.

    conflicts: The limits and the user's rules that clash.
    fixes: Remedies. A plan was found with each of them.
    minimal: Whether it was shown that removing any one of these rules ends the clash.
    job: The arguments of the `plan()` that raised it, if one did. Pickling leaves them out.
    """

    # A slot keeps `job` out of pickles, since a job can hold a model or a process group.
    __slots__ = ("job",)
    job: dict[str, Any]

    def __init__(
        self, conflicts: Sequence[str], fixes: Sequence[Fix] = (), minimal: bool = True
    ) -> None:
        self.conflicts = tuple(c if isinstance(c, Conflict) else Conflict(c) for c in conflicts)
        self.fixes, self.minimal, self.job = tuple(fixes), minimal, {}
        super().__init__(self.conflicts, self.fixes, minimal)

    def __str__(self) -> str:
        parts = [bulleted("No valid plan exists:", self.conflicts)]
        if not self.minimal and any(conflict.rule for conflict in self.conflicts):
            parts.append("Fewer of these rules may be enough to clash.")
        if self.fixes:
            heading = (
                "This fix gave a plan:" if len(self.fixes) == 1 else "Each of these gave a plan:"
            )
            parts.append(bulleted(heading, self.fixes))
        return "\n".join(parts)

    def _render_traceback_(self) -> list[str]:
        """Adds lines to paste, which plan with the first fix that has arguments."""
        lines = super()._render_traceback_()
        for index, fix in enumerate(self.fixes if self.job else ()):
            if fix.arguments:
                return [
                    *lines,
                    "",
                    f"To plan with the fix {fix.rstrip('.')!r}, run this next:",
                    "import sys, planner",
                    "error = sys.last_value",
                    f"fixed = planner.plan(**error.job | error.fixes[{index}].arguments)",
                ]
        return lines


class TimeLimitError(PlanningError):
    """The time limit passed before a plan was found. One may still exist."""


class MissingRuntimeError(PlanningError, ImportError):
    """The call needs torch and torchrec, and they cannot be imported."""


class PlanningWarning(UserWarning):
    """Warns of a choice that changes training, or of an input that was guessed or ignored."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists some."""
    names = list(dict.fromkeys(known))
    by_folded = {name.casefold(): name for name in names}
    # Prefer names that start with the word: for "a100", a100-80gb is nearer than h100.
    longer = [name for name in by_folded if name.startswith(word.casefold())]
    nearest = get_close_matches(word.casefold(), longer, n=1, cutoff=0.5)
    nearest = nearest or get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from {some_of(names, _MOST_LISTED)}."


def some_of(names: Sequence[str], most: int = 3) -> str:
    """The first few names, quoted so that control characters in them stay inert."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


def bulleted(heading: str, items: Sequence[str]) -> str:
    """The heading with the first few items as a list, or with a single item on the same line."""
    if len(items) == 1:
        return f"{heading} {items[0]}"
    lines = [heading, *(f"  - {item}" for item in items[:_MOST_LISTED])]
    if len(items) > _MOST_LISTED:
        lines.append(f"  ... and {len(items) - _MOST_LISTED} more")
    return "\n".join(lines)
