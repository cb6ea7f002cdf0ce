"""Matches the headings of a file to the fields of `Table`."""

import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from planner.table import FIELD_SPELLINGS, Table

REQUIRED = ("name", "num_embeddings", "embedding_dim")
MOST_TITLE_LINES = 50
NO_HEADER = f"no header line. Begin with {','.join(REQUIRED)}."

_FIELDS = {
    spelling.replace("_", ""): field
    for spelling, field in ({name: name for name in Table.model_fields} | FIELD_SPELLINGS).items()
}


def folded(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading).casefold()


@lru_cache(maxsize=1024)
def field_of(heading: str) -> str | None:
    return _FIELDS.get(folded(heading))


def required_in(cells: Iterable[Any]) -> int:
    """How much a row looks like the header."""
    return len({field_of(cell) for cell in cells if isinstance(cell, str)} & set(REQUIRED))


def doubts(header: Sequence[str], noun: str = "column") -> list[tuple[int, str]]:
    """Headings that repeat a field, or that look like a misspelling of one that is not given."""
    fields = [field_of(heading) for heading in header]
    given, seen, found = set(fields), set(), []
    for index, (heading, field) in enumerate(zip(header, fields, strict=True)):
        if field and field in seen:
            found.append((index, f"two {noun}s give {field!r}. Keep one."))
        elif not field and (near := _nearest(heading)) and near not in given:
            found.append((index, f"the {noun} {heading!r:.60} is unknown. Did you mean {near!r}?"))
        seen.add(field)
    return found


@lru_cache(maxsize=1024)
def _nearest(heading: str) -> str | None:
    near = get_close_matches(folded(heading), _FIELDS, n=1, cutoff=0.85)
    return _FIELDS[near[0]] if near else None
