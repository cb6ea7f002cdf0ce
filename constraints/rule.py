"""What a user says about one table: torchrec's `ParameterConstraints`, without torch."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from constraints.schema import ByName, Count, Declared, DTypeName, Frozen, OneOrMany, PerSample
from constraints.vocabulary import Kernel, ShardingType

_NotEmpty = Field(min_length=1)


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
    """Every field of `ParameterConstraints`, under the same name. `None` leaves a field open."""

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

    def __init__(self, /, **fields: Any) -> None:
        super().__init__(**fields)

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


def merged(rules: list[Rule]) -> Rule:
    """Field by field, the last rule that sets it."""
    fields = {name: value for rule in rules for name, value in rule if value is not None}
    return NO_RULE.model_copy(update=fields)


def _equal(value: Any, other: Any) -> bool:
    return type(value) is type(other) and bool(value == other)


def _fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
