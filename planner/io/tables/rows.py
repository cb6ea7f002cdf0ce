"""Turns a header and rows into `Table`s, whatever kind of file they came from."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from constraints.errors import some_of
from constraints.files.error_list import ErrorList, validated
from constraints.files.node import Node
from planner.io.tables import cells
from planner.io.tables.log_columns import BESIDE_FQN, FEATURE_COUNT, LOG_FIELDS, in_our_words
from planner.problem.table import FIELD_SPELLINGS, Table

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
    """How many of the required columns these cells name, to tell which row is the header."""
    texts = (cell for cell in cells if isinstance(cell, str))
    return len({field_of(text) or LOG_FIELDS.get(folded(text)) for text in texts} & set(REQUIRED))


def _columns(header: Sequence[str]) -> dict[int, str]:
    """The field of each column that gives one."""
    columns = {index: name for index, cell in enumerate(header) if (name := field_of(cell))}
    headings = list(map(folded, header))
    logged = LOG_FIELDS | (BESIDE_FQN if "fqn" in headings else {})
    for index, heading in enumerate(headings):
        if heading in logged and logged[heading] not in columns.values():
            columns[index] = logged[heading]
    return columns


def doubts(header: Sequence[str], noun: str = "column") -> list[tuple[int, str]]:
    """An index and a message for each heading that repeats a field or misspells an absent one."""
    fields = [field_of(heading) for heading in header]
    given, seen, found = set(fields), set(), []
    for index, (heading, name) in enumerate(zip(header, fields, strict=True)):
        if name and name in seen:
            found.append((index, f"two {noun}s give {name!r}. Keep one."))
        elif not name and (near := _nearest(heading)) and near not in given:
            found.append((index, f"the {noun} {heading!r:.60} is unknown. Did you mean {near!r}?"))
        seen.add(name)
    return found


@lru_cache(maxsize=1024)
def _nearest(heading: str) -> str | None:
    near = get_close_matches(folded(heading), _FIELDS, n=1, cutoff=0.85)
    return _FIELDS[near[0]] if near else None


MOST_ROWS = 100_000
TOO_MANY_ROWS = f"over {MOST_ROWS:,} rows, which is more than can be planned. Check the file."

_MOST_FEATURES = 10_000
_NUMERIC = ("num_embeddings", "embedding_dim", "pooling_factors")
_STAND_INS = {"name": "?", "num_embeddings": 1, "embedding_dim": 1}
_TOTALS = ("total", "totals", "grandtotal", "subtotal", "sum")


class Cell(NamedTuple):
    """A value, and where it was written.

    `value` is text to parse, a typed value, or a `ValueError` that says why there is none.
    """

    at: Node | str
    value: Any
    label: str = ""


class Row(NamedTuple):
    at: Node | str
    cells: dict[str, Cell]


@dataclass
class RowReader:
    errors: ErrorList
    rows: list[Row] = field(default_factory=list)
    unused: dict[str, None] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Required fields whose lack has been reported once, for the whole file.
    absent: set[str] = field(default_factory=set)

    def add(self, row: Row) -> None:
        if len(self.rows) + len(self.errors) >= MOST_ROWS:
            self.errors.add("", TOO_MANY_ROWS)
            raise self.errors.error()
        self.rows.append(row)

    def add_grid(
        self, at: str, header: Sequence[str], lines: Iterable[tuple[str, Sequence[Any]]]
    ) -> None:
        """Adds the rows under a header. `at` is the header's place, and each line has its own."""
        columns = _columns(header)
        qualified = "module" not in columns.values() and any(
            folded(header[index]) == "fqn" for index in columns
        )
        for name in REQUIRED:
            if name not in columns.values():
                self.absent.add(name)
                self.errors.add(at, f"there is no column {name!r} among {some_of(header, 8)}.")
        for _, cause in doubts([columns.get(index, cell) for index, cell in enumerate(header)]):
            self.errors.add(at, cause)
        self.unused |= {c: None for i, c in enumerate(header) if i not in columns and c.strip()}
        for place, line in lines:
            filled = {index: cell for index, cell in enumerate(line) if not is_blank(cell)}
            if not filled or [str(cell) for cell in line] == list(header):
                continue
            if max(filled) >= len(header):
                cause = "more cells than columns. Quote any cell with a delimiter in it."
                self.errors.add(place, cause)
                self.add(Row(place, {}))
                continue
            found = {
                name: Cell(f"{place}, column {header[index]!r:.60}", value)
                for index, cell in filled.items()
                if index in columns
                for name, value in in_our_words(columns[index], cell, qualified).items()
            }
            self.add(Row(place, found or {"name": Cell(place, "")}))

    def decimal_mark(self, default: str | None) -> str | None:
        """The decimal mark that the file's numbers prove, or `default` if they prove none.

        None if they prove both.
        """
        marks = {
            cells.decimal_mark_of(part)
            for row in self.rows
            for name, cell in row.cells.items()
            if name in _NUMERIC and isinstance(cell.value, str)
            for part in cells.parts(cell.value)
        } - {None}
        return marks.pop() if len(marks) == 1 else None if marks else default

    def tables(self, mark: str | None) -> tuple[list[Table], list[str]]:
        """The tables without errors, and warnings. `mark` is the file's decimal mark."""
        tables: list[Table] = []
        first_seen: dict[tuple[str, str], Row] = {}
        rows_above = 0
        for row in filter(lambda row: row.cells, self.rows):
            fields, table = self._table(row, mark)
            name = fields.get("name")
            if not isinstance(name, str):
                continue
            if folded(name) in _TOTALS and fields.get("num_embeddings") == rows_above:
                self.errors.add(
                    row.at, f"{name!r} sums the rows above it. Remove it, or rename it."
                )
            earlier = first_seen.setdefault((str(fields.get("module", "")), name), row)
            if earlier is not row:
                at = earlier.at
                at = at if isinstance(at, str) else at.place.rpartition(", ")[2]
                self.errors.add(row.at, f"{name!r:.60} is also on {at}. Rename or remove one.")
            if table:
                tables.append(table)
                rows_above += table.num_embeddings
        if not self.rows and not self.errors:
            self.errors.add("", "no tables. Give a row for each.")
        unused = f"These columns were not used: {some_of(list(self.unused), 8)}."
        return tables, [unused, *self.warnings] if self.unused else self.warnings

    def _table(self, row: Row, mark: str | None) -> tuple[dict[str, Any], Table | None]:
        fields, unread = {}, set()
        for name, cell in row.cells.items():
            try:
                if not is_blank(cell.value):
                    fields[name] = _value(name, cell.value, mark)
            except ValueError as error:
                unread.add(name)
                self.errors.add(cell.at, str(error), cell.label)
        features = fields.pop(FEATURE_COUNT, 1)
        if features > 1 and len(total := np.ravel(fields.get("pooling_factors", ()))) == 1:
            # torchrec logs the sum over a table's features.
            fields["pooling_factors"] = [float(total[0]) / features] * features
        lacking = [name for name in REQUIRED if name not in fields]
        for name in lacking:
            if name not in unread | self.absent:
                self.errors.add(row.at, "is required. Fill it in, or remove the row.", name)
        # With stand-ins, the row's other faults come in the same error.
        table, sentences = validated(Table, _STAND_INS | fields)
        for sentence in sentences:
            path, _, cause = sentence.partition(": ")
            blamed = row.cells.get(path.partition(".")[0], Cell(row.at, None))
            self.errors.add(blamed.at, sentence if blamed.value is None else cause, blamed.label)
        return fields, None if unread or lacking else table


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _value(name: str, cell: Any, mark: str | None) -> Any:
    if isinstance(cell, ValueError):
        raise cell
    if name in ("name", "module"):
        return str(cell).strip()
    if name == FEATURE_COUNT:
        count = cells.whole_number(str(cell).strip(), mark)
        if not 0 < count <= _MOST_FEATURES:
            raise ValueError(f"must be a count of features from 1 to {_MOST_FEATURES:,}.")
        return count
    if name == "pooling_factors" and isinstance(cell, str | list):
        items = cells.parts(cell) if isinstance(cell, str) else cell
        return [cells.real_number(i.strip(), mark) if isinstance(i, str) else i for i in items]
    if not isinstance(cell, str):
        return cell
    if name in ("num_embeddings", "embedding_dim"):
        return cells.whole_number(cell.strip(), mark)
    if name == "feature_names":
        return cells.parts(cell)
    return cells.flag(cell.strip()) if name in ("sequence", "is_weighted") else cell.strip()
