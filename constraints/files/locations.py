"""Values that remember where in a file they were written, so that errors can say so."""

from collections.abc import Mapping
from typing import Any


class PlacedMapping(dict[str, Any]):
    """A dict whose `places` say where each key was written, such as `job.yaml, line 12`."""

    def __init__(self, items: Mapping[str, Any], places: Mapping[str, str]) -> None:
        super().__init__(items)
        self.places = dict(places)


class PlacedList(list[Any]):
    """A list whose `place` says where the whole list was written."""

    def __init__(self, items: list[Any], place: str) -> None:
        super().__init__(items)
        self.place = place


def place_of(value: Any, key: str | None = None) -> str:
    """Where a list, or a mapping's `key` (by default its first), was written.

    Empty for values that come from no file.
    """
    if isinstance(value, PlacedMapping):
        return value.places.get(key or next(iter(value), ""), "")
    return value.place if isinstance(value, PlacedList) else ""
