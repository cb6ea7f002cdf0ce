"""Writes a file whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path

from constraints.errors import InputError


def write_text(path: str | os.PathLike[str], text: str) -> None:
    write_bytes(path, text.encode("utf-8"))


def write_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A pipe or a device must be written to, never replaced.
            Path(path).write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise InputError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror}. "
            "Name a file in a folder that exists and that you may write to."
        ) from None


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
