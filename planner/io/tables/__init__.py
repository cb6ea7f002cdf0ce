"""Reads tables from a file of any known kind, or from a DataFrame."""

import os
from typing import TYPE_CHECKING

from constraints.errors import InputError
from constraints.files.document import SUFFIXES, read_document
from constraints.files.error_list import ErrorList
from planner.io.tables.csv import read_csv
from planner.io.tables.document import read_tables_document
from planner.io.tables.excel import read_excel
from planner.io.tables.parquet import read_parquet
from planner.io.tables.rows import RowReader, field_of
from planner.problem.table import Table

if TYPE_CHECKING:
    import pandas as pd

_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


def read_tables_file(path: str | os.PathLike[str]) -> tuple[list[Table], list[str]]:
    """Reads a file's tables, with warnings. A file with no known suffix is read as CSV."""
    source = os.fspath(path)
    with ErrorList(source) as errors:
        if source.lower().endswith(SUFFIXES):
            return read_tables_document(read_document(path, errors), errors)
        if source.lower().endswith((".xlsx", ".xlsm")):
            return read_excel(source, errors)
        if source.lower().endswith((".parquet", ".pq")):
            return read_parquet(source, errors)
        try:
            return read_csv(source, errors)
        except InputError:
            if source.lower().endswith(_OTHER_SPREADSHEETS) and os.path.isfile(source):
                raise InputError(
                    f"{source}: this kind of spreadsheet is not read. Save it as .xlsx or as CSV."
                ) from None
            raise


def read_tables_frame(frame: "pd.DataFrame") -> tuple[list[Table], list[str]]:
    if field_of(str(frame.index.name)) == "name" and frame.index.name not in frame.columns:
        frame = frame.reset_index()
    filled = frame.astype(object).where(frame.notna(), "")
    lines = ((f"row {label!r}", values) for label, *values in filled.itertuples(name=None))
    with ErrorList("The DataFrame") as errors:
        reader = RowReader(errors)
        reader.add_grid("", [str(column) for column in frame.columns], lines)
        return reader.tables(".")
