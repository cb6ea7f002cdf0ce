"""Turns a user's `constraints` mapping into one rule for each table."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum
from fnmatch import translate
from operator import itemgetter
from typing import Any

from constraints.errors import InputError, bulleted, suggestion
from constraints.files.locations import place_of
from constraints.rule import NO_RULE, Rule, fields_set, named_types, overlaid, rule_from_torchrec
from constraints.schema import Frozen
from constraints.use import pairs_among

# How a key matches a table, from the least to the most specific.
_GLOB, _NAME, _QUALIFIED_NAME = range(3)


class KeyedRule(Frozen):
    """One item of `constraints`, as the user gave it."""

    key: str
    rule: Rule
    # Where it was written, such as `job.yaml, line 12`. Empty if it came from no file.
    place: str = ""


def qualified(module: str, table: str) -> str:
    return f"{module}.{table}" if module else table


class Matcher:
    """Matches the keys of `constraints` to tables, which are given as `(module, name)` pairs."""

    def __init__(self, tables: Sequence[tuple[str, str]]) -> None:
        self._count = len(tables)
        self._named: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for index, (module, name) in enumerate(tables):
            self._named[name].append((_NAME, index))
            if module:
                self._named[qualified(module, name)].append((_QUALIFIED_NAME, index))

    def read(self, constraints: Mapping[str, Any] | None) -> tuple[KeyedRule, ...]:
        """Converts `constraints` to rules. One `InputError` lists all bad keys and values."""
        if constraints is not None and not isinstance(constraints, Mapping):
            raise InputError(
                "constraints must map table names to rules, not be a "
                f'{type(constraints).__name__}. For one rule on every table, pass {{"*": rule}}.'
            )
        rules, faults = [], []
        for given, value in (constraints or {}).items():
            key = str(given)
            place = place_of(constraints, key)
            name = described_key(key, place)
            if not self._matches(key):
                faults.append(f"{name} matches no table. {suggestion(key, self._named)}")
            try:
                rules.append(KeyedRule(key=key, rule=as_rule(value), place=place))
            except InputError as error:
                faults.append(f"{name}: {error}")
        if faults:
            raise InputError(bulleted("In constraints:", faults))
        return tuple(rules)

    def sources(self, rules: Sequence[KeyedRule]) -> list[dict[str, KeyedRule]]:
        """For each table, the rule that sets each of its fields.

        The more specific key wins and, among equally specific ones, the later.
        """
        found: list[list[tuple[int, KeyedRule]]] = [[] for _ in range(self._count)]
        for keyed in rules:
            for exactness, index in self._matches(keyed.key):
                found[index].append((exactness, keyed))
        fields = {id(keyed): list(fields_set(keyed.rule)) for keyed in rules}
        return [
            _sources([keyed for _, keyed in sorted(hits, key=itemgetter(0))], fields)
            for hits in found
        ]

    def finds(self, key: Any) -> bool:
        return bool(self._matches(str(key)))

    def indices(self, key: str) -> list[int]:
        """The index of each table that the key matches."""
        return [index for _, index in self._matches(key)]

    def _matches(self, key: str) -> list[tuple[int, int]]:
        if key in self._named:
            return self._named[key]
        glob = re.compile(translate(key))
        return [
            (_GLOB, i) for name, hits in self._named.items() if glob.match(name) for _, i in hits
        ]


def merged(sources: Mapping[str, KeyedRule]) -> Rule:
    """One rule that takes each field from its source, as found by `Matcher.sources`."""
    return overlaid(NO_RULE, {field: keyed.rule for field, keyed in sources.items()})


def _sources(rules: Sequence[KeyedRule], fields: Mapping[int, list[str]]) -> dict[str, KeyedRule]:
    """The rule that sets each field of one table. Later rules win.

    Kernels that are inherited from an earlier rule are dropped or widened where they would rule out
    a sharding type that a later rule names.
    """
    sources: dict[str, KeyedRule] = {}
    for keyed in rules:
        own, parent = keyed.rule, sources.get("compute_kernels")
        if own.sharding_types and not own.compute_kernels and parent:
            kernels = parent.rule.compute_kernels or ()
            usable = {kind for kind, _ in pairs_among(None, kernels)}
            stranded = named_types(own) - usable
            if usable.isdisjoint(own.sharding_types) or stranded - {"data_parallel"}:
                del sources["compute_kernels"]
            elif stranded:
                # The other types keep the inherited kernels.
                widened = parent.rule.model_copy(update={"compute_kernels": (*kernels, "dense")})
                sources["compute_kernels"] = parent.model_copy(update={"rule": widened})
        sources |= dict.fromkeys(fields[id(keyed)], keyed)
    return sources


def described_key(key: str, place: str) -> str:
    return f"{key!r} ({place})" if place else repr(key)


def as_rule(value: Any) -> Rule:
    try:
        if isinstance(value, Rule):
            return value
        if isinstance(value, str | Enum):
            return Rule(value.name if isinstance(value, Enum) else value)
        if isinstance(value, list | tuple) and value and all(type(one) is str for one in value):
            raise InputError(
                f"{value!r:.40} is not a rule. Join names with '|', as in 'row_wise|table_wise', "
                "or give the list as sharding_types."
            )
        if isinstance(value, Mapping):
            return Rule(**{str(name): field for name, field in value.items()})
        if dataclasses.is_dataclass(value) and hasattr(value, "sharding_types"):
            return rule_from_torchrec(value)
    except InputError as error:
        raise InputError(str(error).removeprefix("Rule:").strip()) from None
    raise InputError(
        f"{value!r:.40} is not a rule. Give a ParameterConstraints, a Rule, "
        "a mapping of their fields, or text such as 'row_wise:fused'."
    )
