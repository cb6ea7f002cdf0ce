"""What the user asked for that can rule out plans, and the problem without some of it."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from constraints.errors import Conflict, some_of
from constraints.files.locations import place_of
from constraints.matching import KeyedRule, described_key, merged
from constraints.rule import Role, Rule, fields_set, fields_with
from constraints.use import Use, read_use
from constraints.vocabulary import SHARDING_TYPES
from planner.problem.build import Origins
from planner.problem.problem import Problem
from planner.problem.traits import DEFAULT_LOAD_FACTOR

_RESTRICTING = fields_with(Role.RESTRICTS)


@dataclass(frozen=True, eq=False)
class Restriction:
    """The fields of one rule that can rule out plans, and its tables. No `key` means `use`."""

    key: str | None
    fields: dict[str, Any]
    tables: list[int]

    def __str__(self) -> str:
        if self.key is None:
            mixing = "" if self.fields["mix_types"] else " with mix_types=False"
            return f"{list(self.fields['pairs'])}{mixing}"
        return ", ".join(f"{name}={_shown(value)}" for name, value in self.fields.items())


class Restrictions:
    """All of a problem's restrictions, with ways to drop, change and name them."""

    def __init__(self, problem: Problem, origins: Origins) -> None:
        self.problem, self._origins = problem, origins
        self._sources = problem.rule_sources()
        reached: dict[str, dict[int, None]] = defaultdict(dict)
        fields: dict[str, dict[str, Any]] = defaultdict(dict)
        for index, sources in enumerate(self._sources):
            for name, keyed in sources.items():
                if _restricts(name, value := getattr(keyed.rule, name)):
                    reached[keyed.key][index], fields[keyed.key][name] = None, value
        self.all = [Restriction(key, fields[key], list(tables)) for key, tables in reached.items()]
        if problem.use:
            self.all.insert(
                0, Restriction(None, dict(problem.use), list(range(len(problem.entries))))
            )

    def keeping(self, kept: Collection[Restriction]) -> Problem:
        """The problem with only the restrictions in `kept`.

        The others' fields are unset, and no rule that they overrode takes their place.
        """
        keys = {restriction.key for restriction in kept}
        # Tables must agree on it, so leaving it open for some would restrict, and not relax.
        steady = {"output_dtype"} if any("output_dtype" in d.fields for d in kept) else set()
        entries = list(self.problem.entries)
        for restriction in self.all:
            for index in (
                () if restriction.key in keys or restriction.key is None else restriction.tables
            ):
                entry = entries[index]
                on_request = self.problem.sharder_of(entry.table).on_request
                opened = {
                    name: SHARDING_TYPES if name == "sharding_types" and on_request else None
                    for name in restriction.fields.keys() - steady
                    if self._sources[index][name].key == restriction.key
                }
                rule = entry.rule.model_copy(update=opened)
                entries[index] = entry.model_copy(update={"rule": rule})
        use = self.problem.use if None in keys else None
        return self.problem.model_copy(update={"entries": tuple(entries), "use": use})

    def rewritten(
        self, changes: Mapping[Restriction, Mapping[str, Any] | None]
    ) -> tuple[Problem, dict[str, Any]]:
        """The problem with these fields changed (None: removed), and the `plan()` arguments."""
        by_key = {
            restriction.key: new or dict.fromkeys(restriction.fields)
            for restriction, new in changes.items()
        }
        edited = (
            KeyedRule(key=one.key, rule=one.rule.model_copy(update=by_key[one.key]))
            if one.key in by_key
            else one
            for one in self.problem.rules
        )
        rules = tuple(keyed for keyed in edited if fields_set(keyed.rule))
        problem = self.problem.model_copy(update={"rules": rules})
        entries = tuple(
            entry.model_copy(update={"rule": merged(sources)})
            for entry, sources in zip(problem.entries, problem.rule_sources(), strict=True)
        )
        arguments: dict[str, Any] = {}
        if by_key.keys() - {None}:
            arguments["constraints"] = {keyed.key: keyed.rule for keyed in rules}
        use = problem.use
        if None in by_key:
            use = Use(**by_key[None]) if by_key[None]["pairs"] else None
            arguments["use"] = use.model_dump(mode="json") if use else "*"
        return problem.model_copy(update={"entries": entries, "use": use}), arguments

    def is_whole_rule(self, restriction: Restriction) -> bool:
        rule = next((k.rule for k in self.problem.rules if k.key == restriction.key), Rule())
        return fields_set(rule).keys() <= restriction.fields.keys()

    def name(self, restrictions: Sequence[Restriction]) -> str:
        keys = [restriction.key for restriction in restrictions if restriction.key is not None]
        names = [f"the rules {some_of(keys)}"] if len(keys) > 1 else []
        if len(keys) == 1:
            place = place_of(self._origins.constraints, keys[0])
            names = [f"the rule {described_key(keys[0], place)}"]
        if len(keys) < len(restrictions):
            place = place_of(self._origins.use)
            own = "`use`" + (f" ({place})" if place else "")
            names.append("the profile's default `use`" if self._origins.use is None else own)
        return " and ".join(names)

    def as_conflict(self, restriction: Restriction) -> Conflict:
        name, given = self.name([restriction]), self._origins
        tables = [self.problem.entries[index].label for index in restriction.tables]
        place = (
            place_of(given.constraints, restriction.key) if restriction.key else place_of(given.use)
        )
        verb = "allows only" if restriction.key is None else "sets"
        if restriction.key is None and given.use is not None:
            restriction = replace(restriction, fields=dict(read_use(given.use)))
        text = f"{name[0].upper()}{name[1:]} {verb} {restriction}."
        return Conflict(text, rule=restriction.key, tables=tables, place=place or None)


def _restricts(name: str, value: Any) -> bool:
    if name == "cache_params":
        return bool((value.load_factor or DEFAULT_LOAD_FACTOR) >= DEFAULT_LOAD_FACTOR)
    return name in _RESTRICTING and value is not False


def _shown(value: Any) -> str:
    if hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    text = repr(list(value) if isinstance(value, tuple) else value)
    return text if len(text) <= 120 else text[:117] + "..."
