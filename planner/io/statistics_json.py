"""The statistics file."""

import os
from typing import Any

from pydantic import ValidationError

from constraints.errors import InputError, bulleted
from constraints.schema import describe
from planner.io.stored_json import laid_out, parse
from planner.statistics.records import FORMAT_VERSION, StatisticsRecord

_REMEDY = "Restore it, or collect again"


def dumps(recorded: StatisticsRecord) -> str:
    return laid_out(recorded.model_dump(mode="json", exclude_defaults=True)) + "\n"


def recorded_of(given: Any) -> StatisticsRecord:
    """The record of a `Statistics` object, of its JSON text or of its file."""
    if isinstance(found := getattr(given, "_recorded", given), StatisticsRecord):
        return found
    if not isinstance(given, str | bytes | os.PathLike):
        raise InputError(
            f"statistics must be a Statistics or its JSON file, not a {type(given).__name__}. "
            "Statistics.collect(batches, tables) makes one."
        )
    try:
        source, document = parse(given, "shardplan-statistics", FORMAT_VERSION, _REMEDY)
    except InputError:
        from planner.io.dataset.files import may_be_data

        if isinstance(given, bytes) or not may_be_data(os.fspath(given)):
            raise
        raise InputError(
            f"{given} is no statistics file. If it is data, make one with Statistics.collect, or "
            f"with: shardplan statistics {given} TABLES --output statistics.json"
        ) from None
    if not isinstance(document, dict) or document.get("format") != "shardplan-statistics":
        raise InputError(f"{source} is not from Statistics.to_json(). Check the path.")
    try:
        return StatisticsRecord.model_validate(document)
    except ValidationError as error:
        heading = f"{source} holds no valid statistics. {_REMEDY}:"
        raise InputError(bulleted(heading, describe(error, StatisticsRecord))) from None
