"""Turns a user's `constraints` mapping into one rule for each table."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from constraints.errors import InputError, bulleted, suggestion
from constraints.rule import Rule, merged, rule_from_torchrec

_GLOB, _NAME, _QUALIFIED_NAME = range(3)


def qualified(module: str, table: str) -> str:
    return f"{module}.{table}" if module else table


def rules_by_table(
    constraints: Mapping[str, Any] | None, tables: Sequence[tuple[str, str]]
) -> list[Rule]:
    """The merged rule of each `(module, name)`: the more exact key wins, then the later."""
    if constraints is not None and not isinstance(constraints, Mapping):
        raise InputError(
            f"constraints must map table names to rules, not be a {type(constraints).__name__}. "
            'For one rule on every table, pass {"*": rule}.'
        )
    named: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, (module, name) in enumerate(tables):
        named[name].append((_NAME, index))
        if module:
            named[qualified(module, name)].append((_QUALIFIED_NAME, index))

    found: list[list[tuple[int, Rule]]] = [[] for _ in tables]
    faults = []
    for key, value in (constraints or {}).items():
        matches = named.get(key) or _glob_matches(str(key), named)
        if not matches:
            faults.append(f"{key!r} matches no table. {suggestion(str(key), named)}")
        try:
            rule = _as_rule(value)
        except InputError as error:
            faults.append(f"{key!r}: {str(error).removeprefix('Rule:').strip()}")
            continue
        for exactness, index in matches:
            found[index].append((exactness, rule))
    if faults:
        raise InputError(bulleted("In constraints:", faults))
    return [merged([rule for _, rule in sorted(hits, key=lambda hit: hit[0])]) for hits in found]


def _glob_matches(
    pattern: str, named: Mapping[str, list[tuple[int, int]]]
) -> list[tuple[int, int]]:
    return [
        (_GLOB, index)
        for name, hits in named.items()
        if fnmatchcase(name, pattern)
        for _, index in hits
    ]


def _as_rule(value: Any) -> Rule:
    if isinstance(value, Rule):
        return value
    if isinstance(value, str):
        return _from_shorthand(value)
    if isinstance(value, Mapping):
        return Rule(**{str(name): field for name, field in value.items()})
    if dataclasses.is_dataclass(value) and hasattr(value, "sharding_types"):
        return rule_from_torchrec(value)
    raise InputError(
        f"a {type(value).__name__} is not a rule. Give a ParameterConstraints, a Rule, "
        "a mapping of their fields, or text such as 'row_wise:fused'."
    )


def _from_shorthand(text: str) -> Rule:
    """Reads `types[:kernels]`, where each side is `*` or names joined by `|`."""
    types, colon, kernels = text.partition(":")
    return Rule(
        sharding_types=None if types.strip() == "*" else types.split("|"),
        compute_kernels=None if not colon or kernels.strip() == "*" else kernels.split("|"),
    )
