"""Writes a file whole or not at all."""

import errno
import os
import shutil
import uuid
from pathlib import Path

from constraints.errors import InputError

_REMEDIES = dict.fromkeys(
    (errno.ENOSPC, errno.EDQUOT), "Free some space, or name a file on another disk."
)
_USUAL_REMEDY = "Name a file in a folder that exists and that you may write to."


class _Saved(str):
    """A saved file's text, whose repr shows only its length and path, to keep notebooks tidy."""

    path: str

    def __repr__(self) -> str:
        return f"<{len(self):,} characters, written to {self.path!r}>"


def saved(text: str, path: str | os.PathLike[str] | None) -> str:
    """Returns the text, and also writes it to `path` if there is one."""
    if path is None:
        return text
    write_text(path, text)
    shown = _Saved(text)
    shown.path = os.fspath(path)
    return shown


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
            + _REMEDIES.get(error.errno or 0, _USUAL_REMEDY)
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
