"""What was collected, as frozen data, and its file."""

import os
from collections import Counter
from typing import Annotated, Any, Final, Literal

from pydantic import Field, ValidationError, model_validator

from constraints.errors import InputError, bulleted, some_of
from constraints.matching import qualified
from constraints.schema import Count, Frozen, NoBool, describe
from planner.io.stored_json import laid_out, parse
from planner.skew import Skew

FORMAT_VERSION: Final = 1
_REMEDY = "Restore it, or collect again"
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


class Recorded(Frozen):
    format: Literal["shardplan-statistics"]
    format_version: Literal[1]
    batches: _Total
    warnings: tuple[str, ...] = ()
    features: tuple[FeatureRecord, ...] = Field(min_length=1)
    tables: tuple[TableRecord, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _named_once(self) -> "Recorded":
        for names in ([f.name for f in self.features], [t.label for t in self.tables]):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"these appear twice: {some_of(repeated)}.")
        return self


def dumps(recorded: Recorded) -> str:
    return laid_out(recorded.model_dump(mode="json", exclude_defaults=True)) + "\n"


def recorded_of(given: Any) -> Recorded:
    """Of a `Statistics`, its JSON text or its file."""
    if isinstance(found := getattr(given, "_recorded", given), Recorded):
        return found
    if not isinstance(given, str | bytes | os.PathLike):
        raise InputError(
            f"statistics must be a Statistics or its JSON file, not a {type(given).__name__}. "
            "Statistics.collect(batches, tables) makes one."
        )
    source, document = parse(given, "shardplan-statistics", FORMAT_VERSION, _REMEDY)
    if not isinstance(document, dict) or document.get("format") != "shardplan-statistics":
        raise InputError(f"{source} is not from Statistics.to_json(). Check the path.")
    try:
        return Recorded.model_validate(document)
    except ValidationError as error:
        heading = f"{source} holds no valid statistics. {_REMEDY}:"
        raise InputError(bulleted(heading, describe(error, Recorded))) from None
