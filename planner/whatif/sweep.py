"""`sweep()`: a plan for each combination of some settings."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from numbers import Integral
from typing import Any

from constraints.errors import InputError, suggestion
from planner.arguments import DEFAULT_BATCH_SIZE, Arguments
from planner.hardware import as_profiles
from planner.options import policy_of
from planner.problem import MOST_RANKS
from planner.whatif.job import hardware_name, job_of, with_profiles
from planner.whatif.points import first_usable, show_point, solve_point
from planner.whatif.swept import AXES, Sweep

_MOST_POINTS = 1000


def sweep(
    tables_or_job: Any,
    hardware: Any = None,
    *,
    over: Mapping[str, Iterable[Any]],
    progress: bool = False,
    **plan_arguments: Any,
) -> Sweep:
    """Plans every combination of the values in `over`.

    Args:
        tables_or_job: What `plan()` takes as tables, or a `Plan` or its file.
        hardware: As in `plan()`, unless it is swept.
        over: Lists of values for any of `hardware`, `world_size`, `batch_size` and `policy`.
        progress: Print a line for each point.
        plan_arguments: Other arguments of `plan()`, which all points share.

    Raises:
        InputError: An axis is wrong, or no point can be used as given.
    """
    axes, settings = _axes_of(over), {"hardware": hardware, **plan_arguments}
    for name in axes:
        if settings.get(name) is not None:
            raise InputError(f"sweep: {name} is both an argument and in over. Keep one.")
    base = job_of(tables_or_job, settings, "sweep")
    if "hardware" not in axes:
        base = with_profiles(base)
    jobs = [
        replace(base, **dict(zip(axes, values, strict=True))) for values in product(*axes.values())
    ]
    first_usable(jobs)
    names = _distinct_names(base, axes.get("hardware", [base.hardware]))
    rows = [_settings_of(job, names[id(job.hardware)]) for job in jobs]
    points = []
    for number, (job, row) in enumerate(zip(jobs, rows, strict=True), start=1):
        points.append(solve_point(job))
        if progress:
            values = ", ".join(f"{name} {row[name]}" for name in axes)
            show_point(f"{number} of {len(jobs)}, {values}", points[-1])
    return Sweep(list(axes), rows, points)


def _axes_of(over: Any) -> dict[str, list[Any]]:
    if not isinstance(over, Mapping) or not over:
        raise InputError("sweep: over must name what to vary, as in {'world_size': [8, 16]}.")
    axes = {}
    for name, values in over.items():
        if name not in AXES:
            raise InputError(f"sweep: cannot vary {name!r:.60}. {suggestion(str(name), AXES)}")
        listed = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        if not listed or hasattr(values, "model_fields_set") or not (items := list(values)):
            raise InputError(f"sweep: over[{name!r}] must be a list of one value or more.")
        axes[name] = items
    if (count := math.prod(map(len, axes.values()))) > _MOST_POINTS:
        raise InputError(f"sweep: {count:,} points are too many. Keep to {_MOST_POINTS:,}.")
    return {name: [_checked(name, value) for value in values] for name, values in axes.items()}


def _checked(name: str, value: Any) -> Any:
    if name == "hardware":
        return as_profiles(value)
    if name == "policy":
        return policy_of(value, None).name
    return whole_number(f"sweep: each {name}", value, MOST_RANKS if name == "world_size" else None)


def whole_number(what: str, value: Any, most: int | None = None) -> int:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or not 0 < int(value) <= (most or 2**31):
        span = f"from 1 to {most or 2**31}"
        raise InputError(f"{what} must be a whole number {span}, not {value!r:.60}.")
    return int(value)


def _distinct_names(base: Arguments, hardware: list[Any]) -> dict[int, str]:
    """By identity. Variants from `Profile.replace` share a name, and must not share a line."""
    names, seen = {}, Counter[str]()
    for one in hardware:
        name = hardware_name(replace(base, hardware=one))
        seen[name] += 1
        names[id(one)] = name if seen[name] == 1 else f"{name} #{seen[name]}"
    return names


def _settings_of(job: Arguments, hardware: str) -> dict[str, Any]:
    return {
        "hardware": hardware,
        "world_size": job.world_size or getattr(job.hardware, "world_size", None),
        "batch_size": job.batch_size or DEFAULT_BATCH_SIZE,
        "policy": (job.policy or "fastest"),
    }
