"""A value of a YAML or JSON document, as it was written and where."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

# The nulls and booleans of YAML 1.2, in which `no` and `NA` are text.
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_DIGITS = r"\d+(?:_\d+)*"
_WHOLE = re.compile(rf"[+-]?{_DIGITS}", re.ASCII)
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+")
_REAL = re.compile(rf"[+-]?(?:{_DIGITS}(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_LONGEST_NUMBER = 100


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, list or mapping of a document, with its position in the file.

    A scalar stays text until its reader converts it, so that `007` can be a name.
    """

    value: "str | list[Node] | dict[str, Node]"
    source: str
    line: int
    column: int
    quoted: bool = False
    # For a value of a mapping: the line and column of its key.
    key_at: tuple[int, int] | None = None

    @property
    def place(self) -> str:
        """The file and line of this value's key, or of the value itself if it has no key."""
        return f"{self.source}, line {self.key_at[0] if self.key_at else self.line}"

    @property
    def is_null(self) -> bool:
        return isinstance(self.value, str) and not self.quoted and _WORDS.get(self.value, 0) is None

    @property
    def text(self) -> str | None:
        return self.value if isinstance(self.value, str) and not self.is_null else None

    @property
    def mapping(self) -> "dict[str, Node]":
        """The children by key. Empty for a list or a scalar."""
        return self.value if isinstance(self.value, dict) else {}

    def data(self, names: Container[str] = (), as_written: bool = False) -> Any:
        """Converts to plain Python values. Scalars under a key in `names` stay text."""
        if isinstance(self.value, dict):
            return {
                key: node.data(names, as_written or key in names)
                for key, node in self.value.items()
            }
        if isinstance(self.value, list):
            return [node.data(names, as_written) for node in self.value]
        if self.is_null:
            return None
        return self.value if self.quoted or as_written else _typed(self.value)

    def nearest(self, path: str) -> "Node":
        """The node at a path such as `supported.pairs.0`, or the deepest one that exists."""
        step, _, rest = path.partition(".")
        items = self.value if isinstance(self.value, list) else []
        children = self.mapping or {str(index): node for index, node in enumerate(items)}
        return children[step].nearest(rest) if step in children else self


def _typed(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if len(text) > _LONGEST_NUMBER:
        return text
    if _WHOLE.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    return float(text) if _REAL.fullmatch(text) else text
