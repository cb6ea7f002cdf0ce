"""What a user says about one table: torchrec's `ParameterConstraints`, without torch."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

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
    one_or_many,
)
from constraints.vocabulary import KERNELS, SHARDING_TYPES, Kernel, ShardingType

_NotEmpty = Field(min_length=1)
_Rank = Annotated[int, Field(ge=0), NoBool]
_CHOICES = {"sharding_types": SHARDING_TYPES, "compute_kernels": KERNELS}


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

    sharding_types: (
        Annotated[tuple[Annotated[ShardingType, ByName], ...], _NotEmpty, OneOrMany] | None
    ) = None
    compute_kernels: (
        Annotated[tuple[Annotated[Kernel, ByName], ...], _NotEmpty, OneOrMany] | None
    ) = None
    min_partition: Count | None = None
    pooling_factors: Annotated[tuple[PerSample, ...], _NotEmpty, OneOrMany] | None = None
    num_poolings: Annotated[tuple[PerSample, ...], _NotEmpty, OneOrMany] | None = None
    batch_sizes: Annotated[tuple[Count, ...], _NotEmpty, OneOrMany] | None = None
    is_weighted: bool | None = None
    cache_params: CacheSettings | None = None
    enforce_hbm: bool | None = None
    stochastic_rounding: bool | None = None
    bounds_check_mode: (
        Annotated[
            Literal["fatal", "warning", "ignore", "none", "v2_fatal", "v2_warning", "v2_ignore"],
            ByName,
        ]
        | None
    ) = None
    feature_names: Annotated[tuple[str, ...], _NotEmpty, OneOrMany] | None = None
    output_dtype: DTypeName | None = None
    device_group: str | None = None
    key_value_params: None = None
    use_virtual_table: bool | None = None
    ranks: Annotated[tuple[_Rank, ...], _NotEmpty, OneOrMany] | None = None
    together: Annotated[str, _NotEmpty] | None = None
    apart: str | tuple[str, ...] | None = None

    def __init__(self, text: str | None = None, /, **fields: Any) -> None:
        if text is not None and not isinstance(text, str):
            raise InputError(f"Rule takes only shorthand by position, not {text!r:.60}.")
        for name, side in zip(
            _CHOICES, shorthand.parse("*" if text is None else text), strict=True
        ):
            if side and name in fields:
                raise InputError(f"Rule: {text!r} and {name} say the same thing. Give one.")
            if side:
                fields[name] = side.names
        super().__init__(**fields)

    @property
    def shorthand(self) -> str:
        """The canonical text of the rule's types and kernels."""
        return shorthand.canonical(self.sharding_types, self.compute_kernels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and _meaning(self) == _meaning(other)

    def __hash__(self) -> int:
        return hash(_meaning(self))

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        return list(fields_set(self).items())

    @field_validator(*_CHOICES, mode="before")
    @classmethod
    def _expand_aliases(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None or isinstance(value, Mapping):
            return value
        known = _CHOICES[str(info.field_name)]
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


NO_RULE = Rule()


def rule_from_torchrec(constraints: Any) -> Rule:
    """Fields left at torchrec's defaults stay open, so they override nothing."""
    defaults = _fields_of(type(constraints)())
    given = {
        name: value
        for name, value in _fields_of(constraints).items()
        if not _equal(value, defaults[name]) and not _equal(value, [])
    }
    return Rule(**given)


def fields_set(rule: Rule) -> dict[str, Any]:
    return {name: value for name, value in vars(rule).items() if value is not None}


def apart_labels(rule: Rule) -> tuple[str, ...]:
    return tuple(dict.fromkeys(one_or_many(rule.apart) or ()))


def _meaning(rule: Rule) -> tuple[Any, ...]:
    """The order of types and kernels has none."""
    others = (value for name, value in vars(rule).items() if name not in _CHOICES)
    return rule.shorthand, *others


def _equal(value: Any, other: Any) -> bool:
    return type(value) is type(other) and bool(value == other)


def _fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
