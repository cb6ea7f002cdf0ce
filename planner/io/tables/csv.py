"""Reads tables from delimited text."""

import csv
import io
from collections.abc import Iterator, Sequence

from constraints.errors import InputError
from constraints.files.error_list import ErrorList
from constraints.files.text import read_text
from planner.io.tables.rows import MOST_TITLE_LINES, NO_HEADER, RowReader, required_in
from planner.problem.table import Table

_DELIMITERS = ",;\t|"
_MOST_MIB = 32
_MOST_COLUMNS = 16_384


def read_csv(source: str, errors: ErrorList) -> tuple[list[Table], list[str]]:
    lines = io.StringIO(read_text(source, _MOST_MIB), newline="").readlines()
    start, delimiter = _find_header(source, lines)
    rows = _rows(lines, start, delimiter, errors)
    reader = RowReader(errors)
    for place, header in rows:
        reader.add_grid(place, header, rows)
    # Spreadsheets separate with commas only where a point marks decimals.
    return reader.tables(reader.decimal_mark("." if delimiter == "," else None))


def has_header(text: str) -> bool:
    lines = text.split("\n", MOST_TITLE_LINES)[:MOST_TITLE_LINES]
    splits = (line.split(mark, _MOST_COLUMNS) for line in lines for mark in _DELIMITERS)
    return any(required_in(cells) > 1 for cells in splits)


def _find_header(source: str, lines: Sequence[str]) -> tuple[int, str]:
    """The index of the line, and the delimiter, that give the most required columns."""
    known, before, delimiter = max(
        (
            (required_in(line.split(mark, _MOST_COLUMNS)), -index, mark)
            for index, line in enumerate(lines[:MOST_TITLE_LINES])
            for mark in _DELIMITERS
        ),
        key=lambda found: found[:2],
        default=(0, 0, ","),
    )
    if not known:
        raise InputError(f"{source}: {NO_HEADER}")
    if lines[-before].count(delimiter) >= _MOST_COLUMNS:
        raise InputError(f"{source}: over {_MOST_COLUMNS:,} columns. Check the path.")
    return -before, delimiter


def _rows(
    lines: Sequence[str], start: int, delimiter: str, errors: ErrorList
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in reader:
            if any(row) and row != ["```"]:
                yield f"line {line}", row
            line = start + reader.line_num + 1
    except csv.Error as error:
        errors.add(f"line {line}", f"{error}. Check its quotation marks.")
