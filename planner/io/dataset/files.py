"""Finds the files of a data set, and opens each as a stream."""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from constraints.errors import InputError
from planner.io.dataset.csv import open_csv
from planner.io.dataset.part import BATCH_SAMPLES, Part, reading

_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_COLUMNAR_NAME = re.compile(r"\.(parquet|pq|arrow|feather)$", re.IGNORECASE)
_TEXT_NAME = re.compile(r"\.(csv|tsv)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
# Without a buffer, Arrow reads a column of a whole row group at once.
_BUFFER_BYTES = 2**16


def files_in(path: str | os.PathLike[str]) -> tuple[list[str], list[str]]:
    """The file, or a folder's files in the order of their names. Also those that are left out.

    A folder gives its Parquet and Arrow files or, if it has none, its CSV files.
    """
    name = os.path.expanduser(os.fspath(path))
    if os.path.isfile(name):
        return [name], []
    if not os.path.isdir(name):
        raise InputError(f"There is no file or folder {name!r:.200}. Check the path.")
    with reading(name):
        found = sorted(_walk(name), key=_by_numbers)
        files = [one for one in found if _COLUMNAR_NAME.search(one) or _magic(one) == _PARQUET]
    files = files or [one for one in found if _TEXT_NAME.search(one)]
    if not files:
        raise InputError(f"The folder {name!r:.200} has no Parquet, Arrow or CSV file. Check it.")
    return files, sorted(set(found).difference(files))


def may_be_data(path: str) -> bool:
    """Whether this is a folder, or a file that is named like those of a data set."""
    is_named = bool(_COLUMNAR_NAME.search(path) or _TEXT_NAME.search(path))
    return os.path.isdir(path) or (is_named and os.path.isfile(path))


def _walk(folder: str) -> Iterator[str]:
    with os.scandir(folder) as listing:
        # Spark and others start the names of their own records with these marks.
        entries = [entry for entry in listing if not entry.name.startswith((".", "_"))]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path)
        elif entry.is_file():
            yield entry.path


def _by_numbers(name: str) -> list[Any]:
    """A key that sorts day_2 before day_10."""
    return [int(x) if index % 2 else x for index, x in enumerate(re.split("([0-9]+)", name))]


def _magic(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(len(_PARQUET))


def open_file(path: str, wanted: Collection[str]) -> Part:
    """Opens a file by what it holds. `wanted` has the folded names that mark a CSV's header."""
    magic = _magic(path)
    if magic in (_ARROW_FILE, _ARROW_STREAM):
        return _open_arrow(path, magic)
    if magic != _PARQUET and not _COLUMNAR_NAME.search(path):
        return open_csv(path, wanted)
    file = pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    return Part(
        path,
        file.schema_arrow.names,
        lambda names: file.iter_batches(BATCH_SAMPLES, columns=names, use_threads=False),
        file.metadata.num_rows,
    )


def _open_arrow(path: str, magic: bytes) -> Part:
    if magic == _ARROW_STREAM:
        batches = reader = pa.ipc.open_stream(pa.OSFile(path))
    else:
        reader = pa.ipc.open_file(pa.OSFile(path))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    return Part(path, reader.schema.names, lambda names: (one.select(names) for one in batches))
