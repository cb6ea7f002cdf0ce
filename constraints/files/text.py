"""Reads a text file in the encodings that editors and spreadsheets save."""

import os

from bs4.dammit import UnicodeDammit

from constraints.errors import InputError

_ENCODINGS = ("utf-8", "cp1252")


def read_bytes(path: str | os.PathLike[str], most_mib: float) -> bytes:
    name, most = os.fspath(path), int(most_mib * 2**20)
    try:
        with open(path, "rb") as file:
            content = file.read(most + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name!r:.200}: {cause}. Check the path.") from None
    if len(content) > most:
        limit = f"{most_mib} MiB" if most_mib >= 1 else f"{most // 1024} KiB"
        raise InputError(f"{name}: over the limit of {limit}. Check the path.")
    return content


def read_text(path: str | os.PathLike[str], most_mib: float) -> str:
    """Reads a file, and decodes it by its byte order mark, or else as UTF-8 or Windows-1252."""
    name, content = os.fspath(path), read_bytes(path, most_mib)
    if not content:
        return ""
    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    known = (
        encoding.startswith(("utf", *_ENCODINGS)) and not decoded.contains_replacement_characters
    )
    if not known or text.count("\0") > text.count("\n") or "\0" in text.partition("\n")[0]:
        raise InputError(f"{name}: not a text file in a known encoding. Save it as UTF-8 text.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}: line {line}: a NUL character. Remove it.")
    return text
