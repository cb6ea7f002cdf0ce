"""Reads the job of a what-if once, for all of its points."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from constraints.errors import InputError, suggestion
from planner.arguments import Arguments, checked_options
from planner.hardware import as_profiles
from planner.io.job_flags import is_plan_file
from planner.planned import Plan
from planner.whatif.saved import SavedJob

_SETTINGS = [one.name for one in fields(Arguments) if one.name not in ("tables", "notes")]


def job_of(given: Any, settings: Mapping[str, Any], caller: str) -> Arguments:
    """`given` is what `plan()` takes as tables, a `Plan` or a plan's file."""
    for name in settings:
        if name not in _SETTINGS:
            raise InputError(f"{caller} takes no {name!r}. {suggestion(name, _SETTINGS)}")
    settings = {name: value for name, value in settings.items() if value is not None}
    if isinstance(given, str | os.PathLike) and is_plan_file(given):
        given = Plan.from_json(given)
    if isinstance(given, Plan):
        if "sharders" in settings:
            raise InputError(f"{caller}: a Plan keeps its sharders. For others, give the model.")
        job: Arguments = replace(SavedJob.of(given._result), **settings)
    else:
        tables = list(given) if isinstance(given, Iterator) else given
        job = Arguments(tables, **settings).with_files_read()
    return replace(job, options=checked_options(job.options))


def with_profiles(job: Arguments) -> Arguments:
    """So that a file is read, and `auto` detected, only once."""
    return job if job.hardware is None else replace(job, hardware=as_profiles(job.hardware))


def hardware_name(job: Arguments) -> str:
    hardware = job.hardware
    if hardware is None and isinstance(job, SavedJob):
        return job.saved.cluster.name
    hosts = hardware if isinstance(hardware, list) else [hardware]
    return "+".join(dict.fromkeys(getattr(one, "name", "Topology") for one in hosts))
