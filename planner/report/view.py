"""What to show, apart from its form. `text.py` and `html.py` render it, and escape all of it."""

from collections.abc import Sequence
from typing import NamedTuple


class Meter(NamedTuple):
    """A cell that is drawn as a bar. A share above 1 is an overflow."""

    share: float


class Bullets(NamedTuple):
    heading: str
    items: Sequence[str]
    alarming: bool = False


class Listing(NamedTuple):
    """A table, with `<` or `>` in `aligns` for each column. Text narrows column 0 first."""

    heading: str
    header: Sequence[str]
    aligns: str
    rows: Sequence[Sequence[str | Meter]]
    footnote: str = ""
    # The headers of columns that text leaves out, in this order, rather than cut the others.
    spare: Sequence[str] = ()


class View(NamedTuple):
    """A report: a title, facts, and parts. Parts without items or rows are not shown."""

    title: str
    # Pairs of a label and its text.
    facts: Sequence[tuple[str, str]]
    parts: Sequence[Bullets | Listing] = ()

    def filled_parts(self) -> list[Bullets | Listing]:
        return [p for p in self.parts if (p.items if isinstance(p, Bullets) else p.rows)]
