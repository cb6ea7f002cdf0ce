"""Reads a YAML or JSON file into `Node`s, with limits on size so that reading stays quick."""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from constraints.errors import InputError
from constraints.files.error_list import ErrorList
from constraints.files.node import Node
from constraints.files.text import read_text

SUFFIXES = (".yaml", ".yml", ".json", ".jsonl", ".ndjson")

_QUOTE_THE_STAR = 'YAML reads a leading * as an alias. Quote a wildcard, as in "*" or "*:fused".'
_MOST_YAML_MIB = 4
_MOST_DEPTH = 32
_TOO_DEEP = f"nested over {_MOST_DEPTH} levels deep. Check the file."
_MOST_VALUES = 1_500_000
_MOST_ALIASED_VALUES = 200_000
_CHARACTERS_PER_VALUE = 64
_JSON_COMMENT = re.compile(r"^([ \t]*)/[/*]", re.MULTILINE)
# Tabs after a colon, before a comment or at a line's end. YAML allows them, and ruamel does not.
_HARMLESS_TABS = re.compile(r"(?<=:)[ \t]+|(?<![ \t])[ \t]+(?=#|$)", re.MULTILINE)
_NO_TAG, _TEXT_TAG = "untagged", "tag:yaml.org,2002:str"
_TAGS = (
    _NO_TAG,
    *(f"tag:yaml.org,2002:{n}" for n in ("str", "int", "float", "bool", "null", "seq", "map")),
)


def read_document(path: str | os.PathLike[str], errors: ErrorList, most_mib: float = 32) -> Node:
    """Parses a YAML or JSON file, and returns its root.

    Errors that do not stop the parsing, such as a duplicate key, go to `errors`. Others are raised.
    """
    text = read_text(path, most_mib).replace("\r\n", "\n").replace("\r", "\n")
    root, found = _parse(text, os.fspath(path))
    for node, cause in found:
        errors.add(node, cause)
    return root


# Cached, because a file is read once to tell a job from tables, and again for its content.
@lru_cache(maxsize=1)
def _parse(text: str, source: str) -> tuple[Node, list[tuple[Node, str]]]:
    """The root of the document, and the errors that did not stop the parsing.

    JSON is tried first. It is YAML too, but ruamel is slow, and refuses JSON's tabs and surrogate
    pairs.
    """
    meant, broken = source.lower().endswith(SUFFIXES[2:]), None
    if meant and (comment := _JSON_COMMENT.search(text)):
        raise _Document(text, source).refusal(comment.end(1), "JSON has no comments. Remove it.")
    if text.lstrip().startswith(("{", "[")):
        try:
            return (document := _Document(text, source)).as_json(), document.found
        except json.JSONDecodeError as error:
            broken = error
    try:
        return (document := _Document(text, source)).as_yaml(), document.found
    except InputError:
        if not (meant and broken):
            raise
        cause = f"{broken.msg.removesuffix(' at')}. Check the commas, quotes and brackets there."
        raise document.refusal(broken.pos, cause) from None


class _Untyped(VersionedResolver):
    """Leaves scalars untyped, so that each field's reader decides whether one is a number."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Tag:
        return Tag(suffix=_NO_TAG)


class _Document:
    def __init__(self, text: str, source: str) -> None:
        self.found: list[tuple[Node, str]] = []
        self._text, self._source = text, source
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._decoder = json.JSONDecoder(parse_int=str)
        self._values = self._aliased = 0
        self._seen: set[int] = set()

    def as_json(self) -> Node:
        """Parses the text as one JSON value or, as JSON Lines, into a list of values."""
        values = [self._json(m.start(), 1) for m in self._json_starts()]
        return values[0][0] if len(values) == 1 else self._node([n for n, _ in values], 0)

    def as_yaml(self) -> Node:
        if len(self._text) > _MOST_YAML_MIB * 2**20:
            limit = f"YAML may be up to {_MOST_YAML_MIB} MiB"
            raise InputError(f"{self._source}: {limit}. Use JSON or CSV.")
        yaml = YAML(typ="safe", pure=True)
        yaml.Resolver, yaml.composer.warn_double_anchors = _Untyped, False
        try:
            spaced = _HARMLESS_TABS.sub(lambda tabs: " " * len(tabs[0]), self._text)
            trees = list(yaml.compose_all(spaced))
        except RecursionError:
            raise InputError(f"{self._source}: {_TOO_DEEP}") from None
        except ReaderError as error:
            cause = f"the character {self._text[error.position]!r} is not allowed. Remove it."
            raise self.refusal(error.position, cause) from None
        except MarkedYAMLError as error:
            mark: Any = error.problem_mark
            raise self.refusal(mark.index, _explained(error, self._text)) from None
        except (AssertionError, ValueError, OverflowError) as error:
            # ruamel raises these for an unknown %YAML version, or an escape beyond Unicode.
            raise InputError(f"{self._source}: not valid YAML: {error}.") from None
        filled = [(node, tree) for tree in trees if not (node := self._yaml(tree, ())).is_null]
        if len(filled) > 1:
            cause = "a second document begins. Remove the '---' above it."
            raise self.refusal(filled[1][1].start_mark.index, cause)
        return filled[0][0] if filled else self._node("", 0)

    def refusal(self, at: int, cause: str) -> InputError:
        line, column = self._position(at)
        return InputError(f"{self._source}: line {line}, column {column}: {cause}")

    def _json_starts(self) -> Iterator[re.Match[str]]:
        try:
            self._decoder.decode(self._text)
        except RecursionError:
            raise InputError(f"{self._source}: {_TOO_DEEP}") from None
        except json.JSONDecodeError as whole:
            for line in re.finditer(r"[^ \t\n].*", self._text):
                try:
                    self._decoder.decode(line[0])
                except (json.JSONDecodeError, RecursionError):
                    raise whole from None
                yield line
        else:
            yield next(re.finditer(r"\S", self._text))

    def _json(self, at: int, depth: int) -> tuple[Node, int]:
        """The JSON value that starts at the offset `at`, and the offset where it ends.

        json's parsers call `child` for each item, which is how items get their positions.
        """
        text, children, end = self._text, list[Node](), at

        def child(_: str, start: int) -> tuple[None, int]:
            nonlocal end
            if text[at] == "{":
                children.append(self._json(text.index('"', end), depth)[0])
            node, end = self._json(start, depth + 1)
            children.append(node)
            return None, end

        self._check_depth(at, depth)
        parsers: Any = self._decoder
        if text[at] == "{":
            _, end = parsers.parse_object((text, at + 1), True, child, None, None)
            return self._node(self._mapping(children), at), end
        if text[at] == "[":
            _, end = parsers.parse_array((text, at + 1), child)
            return self._node(children, at), end
        value, end = self._decoder.raw_decode(text, at)
        quoted = text[at] == '"'
        return self._node(value if quoted else text[at:end], at, quoted), end

    def _yaml(self, tree: Any, parents: tuple[Any, ...]) -> Node:
        at = tree.start_mark.index
        if any(tree is parent for parent in parents):
            raise self.refusal(at, "an alias lies inside its own anchor. Remove the cycle.")
        self._check_depth(at, len(parents) + 1)
        if tree.tag not in _TAGS:
            raise self.refusal(
                at, f"the tag {tree.tag!r:.60} is unknown. Remove it, or quote the value."
            )
        scalar = isinstance(tree, nodes.ScalarNode)
        self._aliased += (id(tree) in self._seen) * (
            1 + scalar * len(tree.value) // _CHARACTERS_PER_VALUE
        )
        self._seen.add(id(tree))
        if self._aliased > _MOST_ALIASED_VALUES:
            raise self.refusal(
                at, f"aliases expand to over {_MOST_ALIASED_VALUES:,} values. Use fewer."
            )
        if scalar:
            quoted = bool(tree.style) if tree.tag == _NO_TAG else tree.tag == _TEXT_TAG
            return self._node(tree.value, at, quoted)
        keyed = isinstance(tree, nodes.MappingNode)
        items = [item for pair in tree.value for item in pair] if keyed else tree.value
        children = [self._yaml(item, (*parents, tree)) for item in items]
        return self._node(self._mapping(children) if keyed else children, at)

    def _node(
        self, value: str | list[Node] | dict[str, Node], at: int, quoted: bool = False
    ) -> Node:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise self.refusal(at, f"over {_MOST_VALUES:,} keys and values. Check the path.")
        return Node(value, self._source, *self._position(at), quoted)

    def _position(self, at: int) -> tuple[int, int]:
        line = bisect_right(self._line_starts, at)
        return line, at - self._line_starts[line - 1] + 1

    def _check_depth(self, at: int, depth: int) -> None:
        if depth > _MOST_DEPTH:
            raise self.refusal(at, _TOO_DEEP)

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        """A dict from alternating keys and values, with YAML's `<<` merges applied."""
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            node = replace(value, key_at=(key.line, key.column))
            if not isinstance(key.value, str):
                self.found.append((key, "a key must be text. Quote it."))
            elif key.value == "<<" and not key.quoted:
                for other in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(other.value, dict):
                        self.found.append((node, "<< takes a mapping, as in '<<: *defaults'."))
                    merged |= {k: v for k, v in other.mapping.items() if k not in merged}
            elif key.value.isdecimal() and not key.quoted and node.is_null and not node.value:
                # {rows: 12,000} is valid YAML, for 12 rows and a key 000.
                cause = f"{key.value!r:.40} has no value. Quote a number that has commas in it."
                self.found.append((key, cause))
            elif (first := own.setdefault(key.value, node)) is not node:
                line = first.key_at[0] if first.key_at else first.line
                cause = f"duplicate key {key.value!r:.60}, also on line {line}. Keep one."
                self.found.append((key, cause))
        return {key: node for key, node in merged.items() if key not in own} | own


def _explained(error: Any, text: str) -> str:
    """The likely cause of a YAML syntax error, with a remedy."""
    *above, line = text.split("\n")[: error.problem_mark.line + 1]
    if line.startswith("```"):
        return "a Markdown fence. Remove the lines of backticks."
    for number, near in list(enumerate([*above, line], 1))[-2:]:
        if re.search("(^|[:-]) *\u00a0", near):
            return f"line {number} has a no-break space, as web pages do. Type a plain space there."
    if re.search(r"(?:^|[\s\[{,])\*(?![\w-]+\s*(?:$|[,\]}]))", line):
        return _QUOTE_THE_STAR
    if "undefined alias" in error.problem:
        return f"no anchor above has this name. {_QUOTE_THE_STAR}"
    if "\\t" in error.problem:
        return "YAML does not allow a tab here. Use spaces."
    opened = error.context_mark and error.context_mark.line != error.problem_mark.line
    context = f", {error.context} from line {error.context_mark.line + 1}" if opened else ""
    return f"{error.problem}{context}. Check the indentation, quotes and brackets there."
