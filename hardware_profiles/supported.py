"""What a device's runtime can do. The defaults are stock torchrec's."""

from typing import Annotated

from pydantic import Field, field_validator, model_validator

from constraints.errors import suggestion
from constraints.rule import Rule
from constraints.schema import Count, DTypeName, Frozen, OneOrMany
from constraints.use import Shorthands, allowed_by, spelt_out
from constraints.vocabulary import PAIRS


class Range(Frozen):
    min: Count = 1
    max: Count | None = None
    multiple_of: Count = 1

    def admits(self, value: int) -> bool:
        return self.min <= value <= (self.max or value) and value % self.multiple_of == 0

    def __str__(self) -> str:
        span = f"at least {self.min:,}" if self.max is None else f"{self.min:,} to {self.max:,}"
        span = f"only {self.min:,}" if self.min == self.max else span
        return span + (f", in multiples of {self.multiple_of}" if self.multiple_of > 1 else "")

    @model_validator(mode="after")
    def _is_not_empty(self) -> "Range":
        if self.max is not None and self.max < self.min:
            raise ValueError(f"max {self.max} is below min {self.min}. Swap them.")
        return self


class Limits(Frozen):
    hosts: Range = Range()
    world_size: Range = Range()
    batch_size: Range = Range()
    tables: Range = Range()
    num_embeddings: Range = Range()
    embedding_dim: Range = Range()
    dtypes: Annotated[tuple[DTypeName, ...], Field(min_length=1), OneOrMany] | None = None
    weighted: bool = True
    # Characters and ranges of them, such as "A-Za-z0-9_".
    name_characters: str | None = Field(default=None, min_length=1, max_length=200)


class Supported(Frozen):
    pairs: Shorthands = ("*",)
    mix_types: bool = True
    # The fields that a rule may set. None allows all.
    rule_fields: Annotated[tuple[str, ...], OneOrMany] | None = None
    # FBGEMM's limit on CUDA.
    widest_fused_shard: Annotated[int, Field(ge=4, le=2**16, multiple_of=4)] = 2048
    limits: Limits = Limits()

    @field_validator("pairs")
    @classmethod
    def _in_full_names(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        """Expands aliases, since plans store the pairs and must open without those aliases."""
        allowed = allowed_by(pairs)
        return ("*",) if allowed == PAIRS else spelt_out(allowed)

    @field_validator("rule_fields")
    @classmethod
    def _are_fields(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for name in names or ():
            if name not in Rule.model_fields:
                raise ValueError(
                    f"{name!r:.60} is not a field of a rule. {suggestion(name, Rule.model_fields)}"
                )
        return names
