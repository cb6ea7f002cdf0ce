"""The JSON that shardplan writes and reads back: plans and statistics."""

import json
import os
from typing import Any

from constraints.errors import InputError
from constraints.files.text import read_text

_MOST_MIB = 512


def parse(given: Any, kind: str, newest_version: int, remedy: str) -> tuple[str, Any]:
    """Parses JSON text or a file. Returns its name for messages, and its value.

    Raises `InputError` if it is damaged, or is of this `kind` and newer than `newest_version`.
    """
    text: str | bytes
    if isinstance(given, bytes):
        source, text = "The JSON text", given
    elif (
        isinstance(given, str)
        and given.lstrip("\ufeff \t\r\n")[:1] in "{["
        and not os.path.exists(given)
    ):
        source, text = "The JSON text", given.lstrip("\ufeff")
    elif isinstance(given, str | os.PathLike):
        source, text = os.fspath(given), read_text(given, _MOST_MIB)
    else:
        raise InputError(f"from_json takes JSON text or a path, not a {type(given).__name__}.")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is damaged: {error}. {remedy}.") from None
    fields = document if isinstance(document, dict) else {}
    # Another kind of file has its own version numbers, and the caller refuses it.
    version = fields.get("format_version") if fields.get("format", kind) == kind else None
    if type(version) is int and version > newest_version:
        raise InputError(
            f"{source} has format_version {version}, which is newer than this shardplan reads "
            f"({newest_version}). Upgrade shardplan."
        )
    return source, document


def laid_out(value: Any, indent: str = "") -> str:
    """The value as JSON with one line for each table, so that a diff shows which changed."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{inner}{json.dumps(key)}: {laid_out(value[key], inner)}" for key in value]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict | str):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice")
        found[key] = value
    return found
