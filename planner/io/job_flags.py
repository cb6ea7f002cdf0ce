"""Lays a command's flags over a job file or a tables file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from constraints.errors import InputError
from constraints.matching import as_rule
from constraints.places import PlacedList, PlacedMapping
from hardware_profiles.catalogue import find_profile
from planner.io.job import Job, is_job_file, read_job
from planner.options import SolveOptions

_NEEDED = {"hardware": "--hardware a100-80gb", "world_size": "--world-size 8"}


def job_with_flags(
    path: Path,
    *,
    hardware: Sequence[str] | None = None,
    use: Sequence[str] | None = None,
    rules: Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    **others: Any,
) -> Job:
    """`others` are arguments of `plan()`. A value of None, there or in `options`, is not given."""
    is_job = is_job_file(path)
    job = read_job(path) if is_job else Job({"tables": path}, files=[path])
    arguments = job.arguments
    arguments |= _given(others)
    if hardware:
        found = {name: find_profile(name, Path(), job.files) for name in dict.fromkeys(hardware)}
        profiles = [found[name] for name in hardware]
        arguments["hardware"] = profiles if len(profiles) > 1 else profiles[0]
    if use:
        arguments["use"] = PlacedList(list(use), "--use")
    if rules:
        arguments["constraints"] = _with_rules(arguments.get("constraints"), rules)
    if changes := _given(options or {}):
        arguments["options"] = SolveOptions(**dict(arguments.get("options", {})) | changes)
    if lacking := [name for name in _NEEDED if name not in arguments]:
        raise InputError(
            f"{path} gives no {' and no '.join(lacking)}. "
            f"Add, for example, {' '.join(_NEEDED[name] for name in lacking)}."
        )
    return job


def check_output(output: Path, job: Job) -> None:
    """Before the search, so that a mistake costs none of its time."""
    if os.path.exists(output) and any(
        os.path.exists(file) and os.path.samefile(output, file) for file in job.files
    ):
        raise InputError(f"--output {str(output)!r} is an input file. Choose another name.")
    if not os.path.isdir(os.path.dirname(os.path.realpath(output))):
        raise InputError(f"--output: there is no folder {str(output.parent)!r}. Create it first.")


def _with_rules(from_file: PlacedMapping | None, flags: Sequence[str]) -> PlacedMapping:
    rules = PlacedMapping(from_file or {}, from_file.places if from_file else {})
    for flag in flags:
        key, _, shorthand = (part.strip() for part in flag.rpartition("="))
        if not key:
            raise InputError(f"--rule {flag!r:.80} has no key. Write it like 'user_*=row_wise'.")
        try:
            rule = as_rule(shorthand)
        except InputError as error:
            raise InputError(f"--rule {key!r:.80}: {error}") from None
        # Taken out and put last, because the later of two globs wins.
        earlier = rules.pop(key, None)
        if earlier is not None:
            chosen = {name: getattr(rule, name) for name in ("sharding_types", "compute_kernels")}
            rule = as_rule(earlier).model_copy(update=chosen)
        rules[key], rules.places[key] = rule, "--rule"
    return rules


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
