"""Which pairs of sharding type and kernel a job may use."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationError, model_validator

from constraints.errors import InputError
from constraints.schema import Frozen, OneOrMany, describe, lower_name, one_or_many
from constraints.shorthand import Shorthand, canonical, parse
from constraints.vocabulary import PAIRS, SHARDING_TYPES, Pair, ShardingType


def _checked(text: str) -> str:
    if not pairs_of(parse(text)):
        raise ValueError(
            f"{text!r:.80} allows nothing: data_parallel and the dense kernel go only with "
            "each other."
        )
    return text


Shorthands = Annotated[
    tuple[Annotated[str, AfterValidator(_checked)], ...], Field(min_length=1), OneOrMany
]


class Use(Frozen):
    """The sharding types and kernels that a job may use: all that any of `pairs` allows."""

    pairs: Shorthands = ("*",)
    # False puts all tables in one sharding type.
    mix_types: bool = True
    # Types that `pairs` spells out only because wildcards were expanded.
    wildcard_types: tuple[ShardingType, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _from_any_form(cls, given: Any) -> Any:
        if isinstance(given, str | Enum | list | tuple | set | frozenset):
            return {"pairs": _flat(given)}
        if not isinstance(given, Mapping | Use):
            raise ValueError(
                f"{given!r:.40} names no types or kernels. Give text such as 'row_wise:fused', "
                "or a list such as ['table_*', 'data_parallel']."
            )
        fields = dict(given)
        if "pairs" in fields:
            return {**fields, "pairs": _flat(fields["pairs"])}
        sides = [fields.pop(name, None) or "*" for name in ("sharding_types", "compute_kernels")]
        return {**fields, "pairs": ":".join("|".join(map(str, _flat(side))) for side in sides)}

    def allowed(self) -> tuple[Pair, ...]:
        return allowed_by(self.pairs)

    def named_types(self) -> frozenset[ShardingType]:
        """The types named outright, not by a wildcard. An opt-in type is used only if named."""
        spelt = {name for text in self.pairs for name in getattr(parse(text).types, "spelt", ())}
        return frozenset(kind for kind in SHARDING_TYPES if kind in spelt - {*self.wildcard_types})

    def within(self, supported: Sequence[Pair], hardware: str) -> "Use":
        """This `Use` narrowed to the `supported` pairs, and written in full names.

        Raises `InputError` if a name, or all that one shorthand allows, is not supported.
        """
        for text in self.pairs:
            sides = parse(text)
            left = [pair for pair in pairs_of(sides) if pair in supported]
            spelt = [name for side in sides if side for name in side.spelt]
            named = {name for pair in pairs_of(sides) for name in pair}
            lacking = [n for n in spelt if n in named and not any(n in pair for pair in left)]
            if lacking or not left:
                what = repr(text) if not left else f"{lacking[0]!r} in {text!r}"
                choices = list(spelt_out(supported))
                raise InputError(f"{hardware!r} does not support {what}. Choose from {choices}.")
        pairs = [pair for pair in self.allowed() if pair in supported]
        return use_of(pairs, self.mix_types, self.named_types())


def read_use(given: Any) -> Use:
    """Builds a `Use` from shorthand, a list of it, or a mapping of its or a rule's fields."""
    try:
        return Use.model_validate(given)
    except ValidationError as error:
        faults = (
            fault.split(": ", 1)[-1] if fault.startswith("pairs.") else fault
            for fault in describe(error, Use)
        )
        raise InputError(" ".join(faults)) from None


def use_of(pairs: Collection[Pair], mix_types: bool, named: Collection[str] = ()) -> Use:
    """A `Use` that allows exactly `pairs`. `named` are the types that the user spelt out."""
    unnamed = {kind for kind, _ in pairs}.difference(named)
    wild = tuple(kind for kind in SHARDING_TYPES if kind in unnamed)
    return Use(pairs=spelt_out(pairs), mix_types=mix_types, wildcard_types=wild)


def pairs_of(shorthand: Shorthand) -> list[Pair]:
    return pairs_among(*(side and side.names for side in shorthand))


def pairs_among(types: Collection[str] | None, kernels: Collection[str] | None) -> list[Pair]:
    """The valid pairs of these sharding types and kernels. None allows any."""
    return [(t, k) for t, k in PAIRS if t in (types or [t]) and k in (kernels or [k])]


def allowed_by(shorthands: Sequence[str]) -> tuple[Pair, ...]:
    found = {pair for text in shorthands for pair in pairs_of(parse(text))}
    return tuple(pair for pair in PAIRS if pair in found)


def spelt_out(pairs: Collection[Pair]) -> tuple[str, ...]:
    """The pairs as canonical shorthands, one for each set of types with the same kernels."""
    by_kernels: dict[tuple[str, ...], list[str]] = {}
    for kind in SHARDING_TYPES:
        if kernels := tuple(k for t, k in PAIRS if t == kind and (t, k) in pairs):
            by_kernels.setdefault(kernels, []).append(kind)
    return tuple(canonical(types, kernels) for kernels, types in by_kernels.items())


def _flat(given: Any) -> list[Any]:
    """Flattens nested lists into lower-case names. Lists nest where YAML aliases a list."""
    items = one_or_many(given) or ()
    if mapping := next((item for item in items if isinstance(item, Mapping)), None):
        raise ValueError(
            f"{mapping!r:.60} is not shorthand. Write it like row_wise:fused, with no space after "
            "the ':'."
        )
    nested = (_flat(item) if isinstance(item, list | tuple) else [item] for item in items)
    return [lower_name(item) for part in nested for item in part]
