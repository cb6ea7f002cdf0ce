"""Reads tables from an Excel workbook, and undoes or refuses what Excel did to names."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse

from constraints.errors import InputError, some_of
from constraints.files.error_list import ErrorList
from constraints.files.text import read_bytes
from planner.io.tables.rows import (
    MOST_ROWS,
    MOST_TITLE_LINES,
    NO_HEADER,
    TOO_MANY_ROWS,
    RowReader,
    field_of,
    is_blank,
    required_in,
)
from planner.problem.table import Table

_MOST_MIB = 32
_MOST_UNPACKED_MIB = 64
_MOST_COLUMNS = 256
_EXCEL_ROWS = 2**20


class SheetCell(NamedTuple):
    """A cell's value and its number format.

    `value` is a `ValueError` for a cell that holds an error, or a formula with no result.
    """

    value: Any
    number_format: str = ""


class Sheet(NamedTuple):
    title: str
    # By row number and column index, from the header down, without empty cells.
    rows: dict[int, dict[int, SheetCell]]
    others: list[str]


def read_sheet(source: str) -> Sheet | None:
    """Reads the visible sheet with the best header. None if none has one. Raises on a tie."""
    content = read_bytes(source, _MOST_MIB)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            # About styles and extensions that openpyxl would lose, were it to save the file.
            warnings.simplefilter("ignore")
            if sum(part.file_size for part in archive.infolist()) > _MOST_UNPACKED_MIB * 2**20:
                raise InputError(
                    f"{source}: unpacks to over {_MOST_UNPACKED_MIB} MiB. "
                    "Save the sheet of tables alone, or as CSV."
                )
            return _sheet(source, content, archive)
    except InputError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file.
        raise InputError(
            f"{source}: not a readable Excel workbook: {str(error)!r:.200}. "
            "Save it as .xlsx with no password, or as CSV."
        ) from None


def _sheet(source: str, content: bytes, archive: zipfile.ZipFile) -> Sheet | None:
    from openpyxl import load_workbook

    book = load_workbook(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    visible: list[Any] = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    headers = [(*_header(sheet), sheet) for sheet in visible]
    most = max((known for known, _, _ in headers), default=0)
    best = [(start, sheet) for known, start, sheet in headers if known == most]
    if not most:
        return None
    if len(best) > 1:
        titles = ", ".join(repr(sheet.title) for _, sheet in best[:8])
        raise InputError(f"{source}: the sheets {titles} all hold tables. Hide all but one.")
    start, sheet = best[0]
    has_formulas, merged = False, []
    for _, element in iterparse(archive.open(sheet._worksheet_path)):
        name = element.tag.rpartition("}")[2]
        has_formulas |= name == "f"
        merged += [element.get("ref", "")] if name == "mergeCell" else []
        element.clear()
    rows: dict[int, dict[int, SheetCell]] = {}
    empty_results = set()
    for cell in _cells(sheet, start):
        if cell.data_type == "e":
            cause = f"holds the error {cell.value!r:.20}. Correct its formula."
            rows.setdefault(cell.row, {})[cell.column - 1] = SheetCell(ValueError(cause))
        elif not is_blank(cell.value):
            found = SheetCell(cell.value, cell.number_format)
            rows.setdefault(cell.row, {})[cell.column - 1] = found
        elif cell.data_type != "n":
            empty_results.add((cell.row, cell.column))
        if len(rows) > MOST_ROWS:
            raise InputError(f"{source}: {TOO_MANY_ROWS}")
    if has_formulas:
        formulas = load_workbook(io.BytesIO(content), read_only=True, keep_links=False)
        cause = "a formula with no saved result. Open the file in a spreadsheet, and save it."
        for cell in _cells(formulas[sheet.title], start):
            if cell.data_type == "f" and (cell.row, cell.column) not in empty_results:
                row = rows.setdefault(cell.row, {})
                row.setdefault(cell.column - 1, SheetCell(ValueError(cause)))
    _fill_merged(rows, merged, start)
    return Sheet(sheet.title, rows, [other.title for other in visible if other is not sheet])


def _header(sheet: Any) -> tuple[int, int]:
    """How many required columns the likeliest header has, and its row."""
    top = sheet.iter_rows(max_row=MOST_TITLE_LINES, max_col=_MOST_COLUMNS, values_only=True)
    scores = [(required_in(row), number) for number, row in enumerate(top, 1)]
    return max(scores, key=lambda score: score[0], default=(0, 1))


def _cells(sheet: Any, start: int) -> Iterator[Any]:
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # Some writers state a size that leaves rows out.
    for row in islice(sheet.iter_rows(min_row=start), _EXCEL_ROWS):
        yield from (cell for cell in row[:_MOST_COLUMNS] if cell is not EMPTY_CELL)


def _fill_merged(rows: dict[int, dict[int, SheetCell]], merged: list[str], header: int) -> None:
    """Copies each merged cell down its column, since Excel stores it only in its first row."""
    from openpyxl.worksheet.cell_range import CellRange

    spans: dict[int, list[tuple[int, int]]] = {}
    for span in map(CellRange, merged):
        spans.setdefault(span.min_row, []).append((span.min_col - 1, span.max_row))
    running: dict[int, tuple[SheetCell, int]] = {}
    for number, row in sorted(rows.items()):
        for column, (cell, bottom) in running.items():
            if number <= bottom:
                row.setdefault(column, cell)
        if number > header:
            running |= {c: (row[c], bottom) for c, bottom in spans.get(number, []) if c in row}


_NAMES = ("name", "module", "feature_names")
_RETYPE = "Format the column as Text, and type it again."


def read_excel(source: str, errors: ErrorList) -> tuple[list[Table], list[str]]:
    sheet = read_sheet(source)
    if sheet is None:
        raise InputError(f"{source}: {NO_HEADER}")
    errors.source = f"{source}, sheet {sheet.title!r}"
    (start, top), *rows = sorted(sheet.rows.items())
    width = max(max(row) for row in sheet.rows.values()) + 1
    header = [str(top[index].value) if index in top else "" for index in range(width)]
    fields = [field_of(heading) for heading in header]
    numbered: list[str] = []
    lines = (
        (f"row {number}", [_value(row.get(i), name, numbered) for i, name in enumerate(fields)])
        for number, row in rows
    )
    reader = RowReader(errors)
    reader.add_grid(f"row {start}", header, lines)
    if numbered:
        reader.warnings.append(
            f"Excel holds these names as numbers, so any leading zeros are lost: "
            f"{some_of(numbered)}. If they had some, format the column as Text and type them again."
        )
    if sheet.others:
        reader.warnings.append(f"Read the sheet {sheet.title!r}, and not {some_of(sheet.others)}.")
    return reader.tables(reader.decimal_mark(None))


def _value(cell: SheetCell | None, field: str | None, numbered: list[str]) -> Any:
    """A cell's value for `field`, or a `ValueError` if Excel has changed it beyond repair.

    Adds to `numbered` each name that may have lost its leading zeros.
    """
    if cell is None:
        return ""
    value = cell.value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return ValueError(f"Excel made this a date or a time, {value}. {_RETYPE}")
    if field not in _NAMES or not isinstance(value, int | float):
        return value
    if isinstance(value, bool) or value % 1 or re.search("E[+-]|%", cell.number_format):
        return ValueError(f"Excel made this name the value {value}. {_RETYPE}")
    if re.fullmatch("00+", cell.number_format):
        return f"{int(value):0{len(cell.number_format)}}"
    numbered.append(str(int(value)))
    return numbered[-1]
