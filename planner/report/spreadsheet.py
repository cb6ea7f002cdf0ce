"""Frames as an Excel or CSV file, in which no name turns into a formula, a number or a date."""

import codecs
import io
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from constraints.errors import InputError, suggestion
from planner.io import atomic
from planner.report.wording import printable, ranges

_MOST_EXCEL_ROWS = 2**20 - 1
# openpyxl takes about a second for every 4,000 rows.
_MOST_UNASKED_SHARDS = 10_000
_WIDEST_COLUMN = 40
_MONTH = (
    "(jan|febr?)(uary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sept?|oct(ober)?"
    "|(sept|nov|dec)(ember)?"
)
# It starts like a word, and is neither a truth value nor a date.
_STAYS_TEXT = re.compile(rf"(?!(true|false)\s*$|({_MONTH})[ ./-]*\d)([^\W\d]|$)", re.IGNORECASE)
# Excel reads `_x1024_` as a character's code, unless it is split over two runs of text.
_INSIDE_ESCAPE = re.compile(r"(?<=_)(?=x[0-9a-fA-F]{4}_)")


def write_spreadsheet(
    path: str | os.PathLike[str], frames: Mapping[str, Callable[[], pd.DataFrame]], only: str | None
) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (".xlsx", ".csv"):
        raise InputError(f"to_spreadsheet: {os.fspath(path)!r} must end in .xlsx or .csv.")
    if only is not None and only not in list(frames):
        raise InputError(
            f"to_spreadsheet: there is no frame {only!r:.60}. {suggestion(str(only), frames)}"
        )
    if suffix == ".csv":
        atomic.write_bytes(path, _csv(frames[only or "tables"]()))
        return
    sheets = {name: frames[name]() for name in ([only] if only else frames)}
    if only and len(sheets[only]) > _MOST_EXCEL_ROWS:
        raise InputError(
            f"to_spreadsheet: {only} has {len(sheets[only]):,} rows, and a sheet holds "
            f"{_MOST_EXCEL_ROWS:,}. Write a .csv file."
        )
    if not only and len(sheets["shards"]) > _MOST_UNASKED_SHARDS:
        remedy = 'to_spreadsheet("shards.csv", "shards")'
        note = f"The {len(sheets['shards']):,} shards are left out. To write them, call {remedy}."
        sheets["shards"] = pd.DataFrame({"note": [note]})
    atomic.write_bytes(path, _workbook(sheets))


def _csv(frame: pd.DataFrame) -> bytes:
    import pyarrow
    import pyarrow.csv

    # A CSV cell has no type, and quotes do not give it one. A leading apostrophe does.
    marked = _with_text(frame, lambda text: text if _STAYS_TEXT.match(text) else f"'{text}")
    buffer = io.BytesIO()
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(marked, preserve_index=False), buffer)
    data = buffer.getvalue()
    # Without the mark, Excel reads the file in a legacy encoding.
    return data if data.isascii() else codecs.BOM_UTF8 + data


def _workbook(sheets: Mapping[str, pd.DataFrame]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.utils import get_column_letter

    book = Workbook(write_only=True)
    for name, frame in sheets.items():
        sheet, plain = book.create_sheet(name), _with_text(frame, str)
        sheet.freeze_panes = "A2"
        for number, column in enumerate(plain, start=1):
            widest = max(len(str(value)) for value in (column, *plain[column].head(100)))
            sheet.column_dimensions[get_column_letter(number)].width = min(
                widest + 2, _WIDEST_COLUMN
            )
        sheet.append(list(plain))
        # openpyxl cannot write the missing values of a column of whole numbers.
        for row in plain.astype(object).where(plain.notna(), None).itertuples(index=False):
            sheet.append([_text_cell(sheet, one) if isinstance(one, str) else one for one in row])
    buffer = io.BytesIO()
    book.save(buffer)
    return buffer.getvalue()


def _text_cell(sheet: Any, text: str) -> Any:
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.rich_text import CellRichText

    runs = _INSIDE_ESCAPE.split(text)
    cell = WriteOnlyCell(sheet)
    cell.value = CellRichText(runs) if len(runs) > 1 else text
    # The format keeps it text when someone edits the cell.
    cell.data_type, cell.number_format = "s", "@"
    return cell


def _with_text(frame: pd.DataFrame, mark: Callable[[str], str]) -> pd.DataFrame:
    """Turns every non-numeric column into printable text, and passes that through `mark`."""
    texts = {}
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        # Rules have values of any type, some of which cannot be hashed.
        codes, values = pd.factorize(frame[name].map(str) if name == "value" else frame[name])
        written = [ranges(v) if name == "ranks" else printable(str(v)) for v in values]
        # A missing value has the code -1.
        texts[str(name)] = pd.Series([*map(mark, written), ""], dtype=object).to_numpy()[codes]
    return frame.assign(**texts)
