"""What a user says about one table: torchrec's `ParameterConstraints`, without torch."""

import dataclasses
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_serializer, model_validator

from constraints import shorthand
from constraints.errors import InputError
from constraints.schema import (
    ByName,
    Count,
    Declared,
    DTypeName,
    Frozen,
    NoBool,
    OneOrMany,
    PerSample,
    lower_name,
    one_or_many,
)
from constraints.vocabulary import (
    KERNELS,
    SHARDING_TYPES,
    UNPLANNED_KERNELS,
    Kernel,
    ShardingType,
    described_kernel,
)

_NotEmpty = Field(min_length=1)
_Rank = Annotated[int, Field(ge=0), NoBool]
_CHOICES = {"sharding_types": SHARDING_TYPES, "compute_kernels": KERNELS}
_WILDCARD_KEY = "wildcard_types"


class Role(Enum):
    """What a field of a rule does, beside describing its table."""

    RESTRICTS = "can rule plans out"
    BINDS_RANKS = "ties the table to ranks or to other tables"
    CARRIED = "is handed to FBGEMM, through torchrec's ParameterSharding"
    TEXT = "stays text in a file, even if it looks like a number"


class CacheStats(Frozen):
    """torchrec's `CacheStatistics`, read at the table's load factor."""

    expected_lookups: float = Field(ge=0)
    miss_rate: float = Field(ge=0, le=1)
    cacheability: float


class CacheSettings(Frozen):
    """torchrec's `CacheParams`."""

    algorithm: Annotated[Literal["lru", "lfu"], ByName] | None = None
    load_factor: float | None = Field(default=None, gt=0, le=1)
    reserved_memory: float | None = Field(default=None, ge=0)
    precision: DTypeName | None = None
    prefetch_pipeline: bool | None = None
    stats: CacheStats | None = None
    multipass_prefetch_config: tuple[Count, Count] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_torchrec(cls, given: Any) -> Any:
        fields = _fields_of(given) if dataclasses.is_dataclass(given) else given
        stats = fields.get("stats") if isinstance(fields, Mapping) else None
        if stats is None:
            return fields
        if fields.get("load_factor") is None:
            raise ValueError("stats give a miss rate only at a known cache size: set load_factor.")
        if not hasattr(stats, "expected_miss_rate"):
            return fields
        read = {
            "expected_lookups": stats.expected_lookups,
            "miss_rate": stats.expected_miss_rate(fields["load_factor"]),
            "cacheability": stats.cacheability,
        }
        return {**fields, "stats": read}


class Rule(Declared):
    """Every field of `ParameterConstraints`, under the same name. `None` leaves a field open.

    ranks: The table's shards lie on these ranks only.
    together: Tables with the same label lie whole on one device.
    apart: Tables that share a label share no device.

    Types and kernels may be given as shorthand: `Rule("row_wise:fused", min_partition=64)`.
    """

    aliases: ClassVar[dict[str, str]] = shorthand.ALIASES

    sharding_types: Annotated[
        Annotated[tuple[Annotated[ShardingType, ByName], ...], _NotEmpty, OneOrMany] | None,
        Role.RESTRICTS,
    ] = None
    compute_kernels: Annotated[
        Annotated[tuple[Annotated[Kernel, ByName], ...], _NotEmpty, OneOrMany] | None,
        Role.RESTRICTS,
    ] = None
    min_partition: Annotated[Count | None, Role.RESTRICTS] = None
    pooling_factors: Annotated[tuple[PerSample, ...], _NotEmpty, OneOrMany] | None = None
    num_poolings: Annotated[tuple[PerSample, ...], _NotEmpty, OneOrMany] | None = None
    batch_sizes: Annotated[tuple[Count, ...], _NotEmpty, OneOrMany] | None = None
    is_weighted: bool | None = None
    cache_params: Annotated[CacheSettings | None, Role.RESTRICTS, Role.CARRIED] = None
    enforce_hbm: Annotated[bool | None, Role.RESTRICTS, Role.CARRIED] = None
    stochastic_rounding: Annotated[bool | None, Role.CARRIED] = None
    bounds_check_mode: Annotated[
        Annotated[
            Literal["fatal", "warning", "ignore", "none", "v2_fatal", "v2_warning", "v2_ignore"],
            ByName,
        ]
        | None,
        Role.CARRIED,
    ] = None
    feature_names: Annotated[Annotated[tuple[str, ...], _NotEmpty, OneOrMany] | None, Role.TEXT] = (
        None
    )
    output_dtype: Annotated[DTypeName | None, Role.RESTRICTS, Role.CARRIED] = None
    device_group: Annotated[str | None, Role.TEXT] = None
    key_value_params: None = None
    use_virtual_table: bool | None = None
    ranks: Annotated[
        Annotated[tuple[_Rank, ...], _NotEmpty, OneOrMany] | None, Role.RESTRICTS, Role.BINDS_RANKS
    ] = None
    together: Annotated[
        Annotated[str, _NotEmpty] | None, Role.RESTRICTS, Role.BINDS_RANKS, Role.TEXT
    ] = None
    apart: Annotated[str | tuple[str, ...] | None, Role.RESTRICTS, Role.BINDS_RANKS, Role.TEXT] = (
        None
    )
    # The sharding_types that came only from a wildcard. An opt-in type must be named to be used.
    _wildcard_types: tuple[str, ...] = ()

    def __init__(self, text: str | None = None, /, **fields: Any) -> None:
        if text is not None and not isinstance(text, str):
            raise InputError(f"Rule takes only shorthand by position, not {text!r:.60}.")
        sides = shorthand.parse("*" if text is None else text)
        wild = sides.types.unspelt if sides.types else _unspelt(fields.get("sharding_types"))
        wild = tuple(map(str, one_or_many(fields.pop(_WILDCARD_KEY, None) or wild)))
        for name, side in zip(_CHOICES, sides, strict=True):
            if side and name in fields:
                raise InputError(f"Rule: {text!r} and {name} say the same thing. Give one.")
            if side:
                fields[name] = side.names
        super().__init__(**fields)
        self._wildcard_types = wild

    @property
    def shorthand(self) -> str:
        """The canonical text of the rule's types and kernels."""
        return shorthand.canonical(self.sharding_types, self.compute_kernels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and _comparison_key(self) == _comparison_key(other)

    def __hash__(self) -> int:
        return hash(_comparison_key(self))

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return list(fields_set(self).items())

    @model_serializer(mode="wrap")
    def _with_wildcards(self, serialize: Any):  # type: ignore[no-untyped-def]
        # A return type would replace the fields in the schema.
        wild = {_WILDCARD_KEY: list(self._wildcard_types)} if self._wildcard_types else {}
        return serialize(self) | wild

    @field_validator(*_CHOICES, mode="before")
    @classmethod
    def _expand_aliases(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or isinstance(value, Mapping):
            return value
        known = _CHOICES[str(info.field_name)]
        if known is KERNELS and len(one_or_many(value)):
            if not (planned := _planned_kernels(value)):
                first = lower_name(next(iter(one_or_many(value))))
                raise ValueError(
                    f"shardplan cannot plan {described_kernel(first)}. "
                    "Also allow another kernel, such as fused_uvm_caching."
                )
            value = planned
        return [
            name
            for given in one_or_many(value)
            for item in (given.split("|") if isinstance(given, str) else [given])
            for name in (isinstance(item, str) and shorthand.expanded(item, known)) or [item]
        ]

    @field_validator("together", "apart", mode="before")
    @classmethod
    def _labels(cls, value: Any, info: ValidationInfo) -> Any:
        several = info.field_name == "apart" and isinstance(value, list | tuple | set | frozenset)
        labels = one_or_many(value) if several else [value]
        named = labels and all(type(one) is int or (isinstance(one, str) and one) for one in labels)
        if value is not None and not named:
            raise ValueError(f"must be a group's label, such as 'user', not {value!r:.60}.")
        return value if value is None else tuple(map(str, labels)) if several else str(value)

    @field_validator("key_value_params", "use_virtual_table", mode="before")
    @classmethod
    def _refuse_key_value(cls, value: Any) -> None:
        if value is not None and value is not False:
            raise ValueError(
                "key-value and virtual tables are not supported. Remove the field, and use "
                "the fused_uvm_caching kernel for a table that outgrows device memory."
            )


@cache
def fields_with(role: Role) -> tuple[str, ...]:
    """The names of the fields of `Rule` that have this role."""
    return tuple(name for name, field in Rule.model_fields.items() if role in field.metadata)


def rule_from_torchrec(constraints: Any) -> Rule:
    """Converts torchrec's `ParameterConstraints` to a `Rule`.

    Fields left at torchrec's defaults stay unset, so they override nothing.
    """
    given = _changed_fields(constraints)
    if given.get("use_dynamicemb"):
        raise InputError(
            "use_dynamicemb asks for a dynamic embedding table, whose kernel and memory shardplan "
            "does not know. Keep dynamicemb's own planner for this model."
        )
    given = {name: value for name, value in given.items() if name in Rule.model_fields}
    kernels = given.get("compute_kernels", ())
    if 0 < len(_planned_kernels(kernels)) < len(one_or_many(kernels)):
        # These parameters belong to a kernel that shardplan does not plan.
        given.pop("key_value_params", None)
    return Rule(**given)


def ignored_fields(constraints: Any) -> list[str]:
    """The fields that a subclass of `ParameterConstraints` sets and that `Rule` lacks."""
    fields = _changed_fields(constraints) if dataclasses.is_dataclass(constraints) else {}
    return [name for name in fields if name not in Rule.model_fields]


def fields_set(rule: Rule) -> dict[str, Any]:
    return {name: value for name, value in vars(rule).items() if value is not None}


def overlaid(rule: Rule, sources: Mapping[str, Rule]) -> Rule:
    """A copy of `rule`, with each field in `sources` taken from the rule given for it."""
    result = rule.model_copy(update={name: getattr(one, name) for name, one in sources.items()})
    result._wildcard_types = sources.get("sharding_types", rule)._wildcard_types
    return result


def named_types(rule: Rule) -> frozenset[ShardingType]:
    """The sharding types that the rule names outright, and not through a wildcard."""
    kinds = frozenset(rule.sharding_types or ())
    return kinds and kinds.difference(rule._wildcard_types)


def apart_labels(rule: Rule) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one_or_many(rule.apart) or ()))


def _comparison_key(rule: Rule) -> tuple[Any, ...]:
    """The key by which rules are compared. It ignores the order of types and kernels."""
    others = (item for item in fields_set(rule).items() if item[0] not in _CHOICES)
    return rule.shorthand, *others


def _unspelt(given: Any) -> tuple[str, ...]:
    texts = [] if given is None else [item for item in one_or_many(given) if isinstance(item, str)]
    return shorthand.wildcard_only([token for text in texts for token in text.split("|")])


def _planned_kernels(given: Any) -> list[Any]:
    return [one for one in one_or_many(given) if lower_name(one) not in UNPLANNED_KERNELS]


def _changed_fields(constraints: Any) -> dict[str, Any]:
    changed = {}
    for field in dataclasses.fields(constraints):
        made = field.default_factory
        default = field.default if made is dataclasses.MISSING else made()
        value = getattr(constraints, field.name)
        if not _equal(value, default) and not _equal(value, []):
            changed[field.name] = value
    return changed


def _equal(value: Any, other: Any) -> bool:
    return type(value) is type(other) and bool(value == other)


def _fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


NO_RULE = Rule()
