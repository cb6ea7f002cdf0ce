"""Collected statistics as frozen data, in the form that their file has."""

from collections import Counter
from typing import Annotated, Final, Literal

from pydantic import Field, model_validator

from constraints.errors import some_of
from constraints.matching import qualified
from constraints.schema import Count, Frozen, NoBool
from planner.problem.skew import Skew

FORMAT_VERSION: Final = 1


_Total = Annotated[int, Field(ge=0, lt=2**63), NoBool]


class FeatureRecord(Frozen):
    name: str
    ids: _Total
    # Fewer than `samples` where the feature has a smaller batch of its own.
    bags: _Total
    samples: Annotated[_Total, Field(gt=0)]


class TableRecord(Frozen):
    module: str = ""
    name: str
    num_embeddings: Count
    feature_names: tuple[str, ...] = Field(min_length=1)
    ids: _Total
    skew: Skew = Skew()

    @property
    def label(self) -> str:
        return qualified(self.module, self.name)


class StatisticsRecord(Frozen):
    format: Literal["shardplan-statistics"]
    format_version: Literal[1]
    batches: _Total
    warnings: tuple[str, ...] = ()
    features: tuple[FeatureRecord, ...] = Field(min_length=1)
    tables: tuple[TableRecord, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _named_once(self) -> "StatisticsRecord":
        for names in ([f.name for f in self.features], [t.label for t in self.tables]):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"these appear twice: {some_of(repeated)}.")
        return self
