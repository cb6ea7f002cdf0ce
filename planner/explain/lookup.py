"""Finds the table that a user names."""

from typing import Any

from constraints.errors import InputError, some_of, suggestion
from planner.problem import Problem

_MOST_CHOICES = 12


def index_of(problem: Problem, name: Any) -> int:
    """A qualified name goes before a bare one, so that every table can be reached."""
    if not isinstance(name, str):
        raise InputError(f"explain takes a table's name, not a {type(name).__name__}.")
    labels = [entry.label for entry in problem.entries]
    if name in labels:
        return labels.index(name)
    names = [entry.table.name for entry in problem.entries]
    found = [index for index, bare in enumerate(names) if bare == name]
    if not found:
        raise InputError(f"The plan has no table {name!r:.80}. {suggestion(name, names + labels)}")
    if len(found) > 1:
        choices = some_of([labels[index] for index in found], _MOST_CHOICES)
        raise InputError(f"{len(found)} tables are named {name!r}. Choose from {choices}.")
    return found[0]
