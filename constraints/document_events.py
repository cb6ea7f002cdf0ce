"""Turns YAML or JSON text into one stream of parser events."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from constraints.errors import InputError

QUOTE_THE_STAR = 'YAML reads a leading * as an alias. Quote a wildcard, as in "*" or "*:fused".'

_MOST_YAML_MIB = 4
_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[][{}\n]|[^][{}\s,:"]+')
_JSON_COMMENT = re.compile(r"^([ \t]*)/[/*]", re.MULTILINE)
# After a colon, before a comment or at a line's end. YAML allows them, and ruamel does not.
_HARMLESS_TABS = re.compile(r"(?<=:)[ \t]+|(?<![ \t])[ \t]+(?=#|$)", re.MULTILINE)
_BRACKETS = {"[": "list", "{": "mapping", "]": "end", "}": "end"}
_KINDS = {
    events.DocumentStartEvent: "document",
    events.SequenceStartEvent: "list",
    events.MappingStartEvent: "mapping",
    events.SequenceEndEvent: "end",
    events.MappingEndEvent: "end",
    events.ScalarEvent: "scalar",
    events.AliasEvent: "alias",
}


class Event(NamedTuple):
    kind: str
    line: int
    column: int
    text: str = ""
    quoted: bool = False
    anchor: str | None = None
    tag: str | None = None


def refusal(source: str, line: int, column: int, cause: str) -> InputError:
    return InputError(f"{source}: line {line}, column {column}: {cause}")


def events_of(text: str, source: str) -> Iterator[Event]:
    """JSON is YAML, but ruamel reads it slowly, and refuses its tabs and surrogate pairs."""
    meant = source.lower().endswith((".json", ".jsonl", ".ndjson"))
    if meant and (comment := _JSON_COMMENT.search(text)):
        line = text.count("\n", 0, comment.end()) + 1
        raise refusal(source, line, len(comment[1]) + 1, "JSON has no comments. Remove it.")
    if not text.lstrip().startswith(("{", "[")):
        return _yaml_events(text, source)
    broken = _json_error(text)
    if broken is None:
        return _json_events(text)
    if not any(_json_error(line) for line in text.split("\n") if line.strip()):
        return _json_lines_events(text)
    return _yaml_events(text, source, broken if meant else None)


def _json_error(text: str) -> Exception | None:
    try:
        json.loads(text, parse_int=str)
    except (json.JSONDecodeError, RecursionError) as error:
        return error
    return None


def _json_events(text: str) -> Iterator[Event]:
    line, line_start = 1, 0
    for match in _JSON_TOKEN.finditer(text):
        token, column = match[0], match.start() - line_start + 1
        if token == "\n":
            line, line_start = line + 1, match.end()
        elif token[0] == '"':
            yield Event("scalar", line, column, json.loads(token), quoted=True)
        else:
            yield Event(_BRACKETS.get(token, "scalar"), line, column, token)


def _json_lines_events(text: str) -> Iterator[Event]:
    yield Event("list", 1, 1)
    yield from _json_events(text)
    yield Event("end", 1, 1)


def _yaml_events(text: str, source: str, as_json: Exception | None = None) -> Iterator[Event]:
    """`as_json` is the error to give in place of YAML's, for a file that is meant as JSON."""
    try:
        if len(text) > _MOST_YAML_MIB * 2**20:
            raise InputError(f"{source}: YAML may be up to {_MOST_YAML_MIB} MiB. Use JSON or CSV.")
        yield from _parsed(_HARMLESS_TABS.sub(_as_spaces, text), source)
    except InputError:
        if not isinstance(as_json, json.JSONDecodeError):
            raise
        cause = f"{as_json.msg.removesuffix(' at')}. Check the commas, quotes and brackets there."
        raise refusal(source, as_json.lineno, as_json.colno, cause) from None


def _as_spaces(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _parsed(text: str, source: str) -> Iterator[Event]:
    try:
        for event in YAML(typ="safe", pure=True).parse(text):
            if type(event) in _KINDS:
                yield Event(
                    _KINDS[type(event)],
                    event.start_mark.line + 1,
                    event.start_mark.column + 1,
                    getattr(event, "value", ""),
                    bool(getattr(event, "style", None)),
                    getattr(event, "anchor", None),
                    getattr(event, "tag", None),
                )
    except ReaderError as error:
        lines = text[: error.position].split("\n")
        cause = f"the character {text[error.position]!r} is not allowed. Remove it."
        raise refusal(source, len(lines), len(lines[-1]) + 1, cause) from None
    except MarkedYAMLError as error:
        mark: Any = error.problem_mark
        raise refusal(source, mark.line + 1, mark.column + 1, _explained(error, text)) from None
    except (AssertionError, ValueError, OverflowError) as error:
        # ruamel's own answer to an unknown %YAML version, or to an escape beyond Unicode.
        raise InputError(f"{source}: not valid YAML: {error}.") from None


def _explained(error: Any, text: str) -> str:
    *above, line = text.split("\n")[: error.problem_mark.line + 1]
    if line.startswith("```"):
        return "a Markdown fence. Remove the lines of backticks."
    for number, near in list(enumerate([*above, line], 1))[-2:]:
        if re.search("(^|[:-]) *\u00a0", near):
            return f"line {number} has a no-break space, as web pages do. Type a plain space there."
    if re.search(r"(?:^|[\s\[{,])\*(?![\w-]+\s*(?:$|[,\]}]))", line):
        return QUOTE_THE_STAR
    if "\\t" in error.problem:
        return "YAML does not allow a tab here. Use spaces."
    opened = error.context_mark and error.context_mark.line != error.problem_mark.line
    context = f", {error.context} from line {error.context_mark.line + 1}" if opened else ""
    return f"{error.problem}{context}. Check the indentation, quotes and brackets there."
