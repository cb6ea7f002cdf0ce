"""Gathers all that is wrong with a file, to report it in one error."""

import re
from collections.abc import Mapping
from types import TracebackType
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from constraints.errors import InputError
from constraints.files.node import Node
from constraints.schema import describe

_MOST_UNGROUPED = 24
_MOST_PLACES = 5
_PARTICULARS = re.compile(r"""'.*['.]|".*[".]|, not .*|[-+]?\d[\d.]*""")

_Model = TypeVar("_Model", bound=BaseModel)


class ErrorList:
    """Raises an `InputError` at the end of its `with` block, if anything was added."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._found: dict[tuple[str, str, str], tuple[int, int]] = {}

    def __enter__(self) -> "ErrorList":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: TracebackType | None) -> None:
        if error is None and self._found:
            raise self.error()

    def __len__(self) -> int:
        return len(self._found)

    def add(self, where: Node | str, cause: str, field: str = "") -> None:
        """Records an error. `where` is a node of a document, or text such as `line 3`."""
        if isinstance(where, str):
            number = re.match(r"\w+ (\d+)", where)
            order = (int(number[1]) if number else 0, 0)
        else:
            order = where.key_at or (where.line, where.column)
            elsewhere = "" if where.source == self.source else f"{where.source}, "
            where = f"{elsewhere}line {order[0]}, column {order[1]}"
        self._found.setdefault((where, field, cause), order)

    def build(self, model: type[_Model], node: Node, fields: Mapping[str, Any]) -> _Model | None:
        """Builds `model` from `fields`, or records each error at its value and returns None."""
        built, sentences = validated(model, fields)
        for sentence in sentences:
            path, colon, cause = sentence.partition(": ")
            if colon and " " not in path and path.partition(".")[0] in model.model_fields:
                self.add(node.nearest(path), cause, path)
            else:
                self.add(node.nearest(path), sentence)
        return built

    def error(self) -> InputError:
        """One `InputError` that lists all recorded errors, in the order of the file.

        If there are many, they are grouped by kind, so that a common one cannot hide a rare one.
        """
        kinds: dict[Any, list[tuple[str, str, str]]] = {}
        for fault in sorted(self._found, key=self._found.__getitem__):
            kind = _PARTICULARS.sub("", fault[1]), _PARTICULARS.sub("", fault[2][:300])
            kinds.setdefault(fault if len(self) <= _MOST_UNGROUPED else kind, []).append(fault)
        items = [_with_other_places(errors) for errors in kinds.values()]
        if len(items) == 1:
            return InputError(f"{self.source}: {items[0]}")
        bullets = ["  - " + item.replace("\n", "\n  ") for item in items]
        return InputError("\n".join([f"{self.source}:", *bullets]))


def validated(model: type[_Model], fields: Mapping[str, Any]) -> tuple[_Model | None, list[str]]:
    """Builds `model` from `fields`. Returns it, or None and a sentence for each error.

    It bypasses the model's own constructor, which would join the sentences and drop some.
    """
    built = model.__new__(model)
    try:
        BaseModel.__init__(built, **fields)
    except ValidationError as error:
        return None, describe(error, model)
    return built, []


def _with_other_places(errors: list[tuple[str, str, str]]) -> str:
    """The first error in full, followed by the places of the others of its kind."""
    first, *others = errors
    sentence = ": ".join(filter(None, first))
    if not others:
        return sentence
    places = ", ".join(where.partition(", column")[0] for where, _, _ in others[:_MOST_PLACES])
    more = f" and {len(others) - _MOST_PLACES:,} more" if len(others) > _MOST_PLACES else ""
    return f"{sentence} Likewise {places}{more}."
