"""Reads tables from a CSV file or a DataFrame."""

import csv
import io
import os
import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from constraints.errors import InputError, bulleted, some_of
from planner.io import cells
from planner.io.text_file import read_text
from planner.table import FIELD_SPELLINGS, Table

if TYPE_CHECKING:
    import pandas as pd

_REQUIRED = ("name", "num_embeddings", "embedding_dim")
_NUMERIC = ("num_embeddings", "embedding_dim", "pooling_factors")
_DELIMITERS = ",;\t|"
_MOST_MIB = 32
_MOST_TITLE_LINES = 50
_FIELDS = {
    spelling.replace("_", ""): field
    for spelling, field in ({name: name for name in Table.model_fields} | FIELD_SPELLINGS).items()
}

_Row = tuple[str, Sequence[Any]]


def read_tables_file(path: str | os.PathLike[str]) -> tuple[list[Table], list[str]]:
    """The tables, and warnings."""
    source = os.fspath(path)
    if source.lower().endswith((".xlsx", ".xls", ".parquet", ".json", ".yaml", ".yml")):
        raise InputError(
            f"{source}: tables are read from CSV. Save it as CSV, or pass a DataFrame."
        )
    lines = io.StringIO(read_text(path, _MOST_MIB, fallback="cp1252"), newline="").readlines()
    start, delimiter = _find_header(source, lines)
    (_, header), *rows = _csv_rows(source, lines, start, delimiter)
    columns = _columns(source, header)
    numbers = (
        part.strip()
        for _, row in rows
        for index, field in columns.items()
        if field in _NUMERIC and index < len(row)
        for part in row[index].split("|")
    )
    marks = set(map(cells.decimal_mark_of, numbers)) - {None}
    # Spreadsheets separate with commas only where a point marks decimals.
    mark = marks.pop() if len(marks) == 1 else "." if delimiter == "," and not marks else None
    return _tables(source, header, rows, mark)


def read_tables_frame(frame: "pd.DataFrame") -> tuple[list[Table], list[str]]:
    if _field_of(str(frame.index.name)) == "name" and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    filled = frame.astype(object).where(frame.notna(), "")
    rows = [(f"row {label!r}", values) for label, *values in filled.itertuples(name=None)]
    return _tables("The DataFrame", [str(column) for column in frame.columns], rows, ".")


def _find_header(source: str, lines: Sequence[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most required columns."""
    known, before, delimiter = max(
        (
            (len({_field_of(cell) for cell in line.split(mark)} & set(_REQUIRED)), -index, mark)
            for index, line in enumerate(lines[:_MOST_TITLE_LINES])
            for mark in _DELIMITERS
        ),
        key=lambda found: found[:2],
        default=(0, 0, ","),
    )
    if not known:
        raise InputError(f"{source}: no header line. Begin with {','.join(_REQUIRED)}.")
    return -before, delimiter


def _csv_rows(source: str, lines: Sequence[str], start: int, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            yield f"line {line}", row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{source}, line {line}: {error}. Check its quotation marks.") from None


def _field_of(heading: str) -> str | None:
    return _FIELDS.get(_folded(heading))


def _folded(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading).casefold()


def _columns(source: str, header: Sequence[str]) -> dict[int, str]:
    columns = {index: field for index, cell in enumerate(header) if (field := _field_of(cell))}
    fields = list(columns.values())
    faults = [f"there is no column {field!r}." for field in _REQUIRED if field not in fields]
    faults += [f"two columns give {f!r}." for f in dict.fromkeys(fields) if fields.count(f) > 1]
    for heading in header:
        near = get_close_matches(_folded(heading), _FIELDS, n=1, cutoff=0.85)
        if near and _FIELDS[near[0]] not in fields:
            faults.append(f"the column {heading!r} is unknown. Did you mean {_FIELDS[near[0]]!r}?")
    if faults:
        raise InputError(bulleted(f"{source}, in the header {some_of(header, 8)}:", faults))
    return columns


def _tables(
    source: str, header: Sequence[str], rows: Sequence[_Row], mark: str | None
) -> tuple[list[Table], list[str]]:
    columns = _columns(source, header)
    tables: list[Table] = []
    faults: list[str] = []
    first_seen: dict[tuple[str, str], str] = {}
    for place, row in rows:
        values = {i: v.strip() if isinstance(v, str) else v for i, v in enumerate(row)}
        values = {i: v for i, v in values.items() if not isinstance(v, str) or v}
        if not values or [str(cell) for cell in row] == list(header):
            continue
        if max(values) >= len(header):
            faults.append(
                f"{place}: more cells than columns. Quote any cell with a delimiter in it."
            )
            continue
        fields, before = {}, len(faults)
        for index in sorted(values.keys() & columns.keys()):
            try:
                fields[columns[index]] = _value(columns[index], values[index], mark)
            except ValueError as error:
                faults.append(f"{place}, column {header[index]!r}: {error}")
        if len(faults) > before:
            continue
        try:
            table = Table(**fields)
        except InputError as error:
            faults.append(f"{place}: {' '.join(str(error).split())}")
            continue
        if _is_total(table, tables):
            faults.append(
                f"{place}: {table.name!r} sums the rows above it. Remove it, or rename it."
            )
        earlier = first_seen.setdefault((table.module, table.name), place)
        if earlier is not place:
            faults.append(f"{place}: {table.name!r} is also on {earlier}. Rename or remove one.")
        tables.append(table)
    if faults or not tables:
        raise InputError(bulleted(f"{source}:", faults or ["no tables under the header."]))
    unused = [cell for index, cell in enumerate(header) if index not in columns and cell.strip()]
    return tables, [f"These columns were not used: {some_of(unused, 8)}."] if unused else []


def _is_total(table: Table, above: Sequence[Table]) -> bool:
    labelled = _folded(table.name) in ("total", "totals", "grandtotal", "subtotal", "sum")
    return labelled and table.num_embeddings == sum(other.num_embeddings for other in above)


def _value(field: str, cell: Any, mark: str | None) -> Any:
    if field in ("name", "module"):
        return str(cell)
    if not isinstance(cell, str):
        return cell
    if field in ("num_embeddings", "embedding_dim"):
        return cells.whole_number(cell, mark)
    if field == "pooling_factors":
        return [cells.real_number(part.strip(), mark) for part in cell.split("|")]
    if field == "feature_names":
        return [part.strip() for part in cell.split("|")]
    return cells.flag(cell) if field in ("sequence", "is_weighted") else cell
