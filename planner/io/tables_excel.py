"""Reads tables from an Excel workbook, and undoes or refuses what Excel did to names."""

import datetime
import re
from typing import Any

from constraints.errors import InputError, some_of
from constraints.faults import Faults
from planner.io.header import NO_HEADER, field_of
from planner.io.rows import RowReader
from planner.io.workbook import SheetCell, read_sheet
from planner.table import Table

_NAMES = ("name", "module", "feature_names")
_RETYPE = "Format the column as Text, and type it again."


def read_excel(source: str, faults: Faults) -> tuple[list[Table], list[str]]:
    sheet = read_sheet(source)
    if sheet is None:
        raise InputError(f"{source}: {NO_HEADER}")
    faults.source = f"{source}, sheet {sheet.title!r}"
    (start, top), *rows = sorted(sheet.rows.items())
    width = max(max(row) for row in sheet.rows.values()) + 1
    header = [str(top[index].value) if index in top else "" for index in range(width)]
    fields = [field_of(heading) for heading in header]
    numbered: list[str] = []
    lines = (
        (f"row {number}", [_value(row.get(i), name, numbered) for i, name in enumerate(fields)])
        for number, row in rows
    )
    reader = RowReader(faults)
    reader.add_grid(f"row {start}", header, lines)
    if numbered:
        reader.notes.append(
            f"Excel holds these names as numbers, so any leading zeros are lost: "
            f"{some_of(numbered)}. If they had some, format the column as Text and type them again."
        )
    if sheet.others:
        reader.notes.append(f"Read the sheet {sheet.title!r}, and not {some_of(sheet.others)}.")
    return reader.tables(reader.decimal_mark(None))


def _value(cell: SheetCell | None, field: str | None, numbered: list[str]) -> Any:
    """Adds to `numbered` each name that may have lost its zeros."""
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
