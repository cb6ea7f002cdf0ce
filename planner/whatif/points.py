"""Solves one variant of a job, and turns the lack of a plan into data."""

import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from constraints.errors import InfeasibleError, InputError, TimeLimitError
from planner.api.grouping import solve_prepared
from planner.api.plan import Plan
from planner.inputs.arguments import Arguments, Prepared
from planner.problem.replicas import groupings_of
from planner.problem.traits import traits_of
from planner.report.progress import Progress
from planner.report.wording import format_ms


class Point(NamedTuple):
    """The outcome of planning one variant of a job.

    `status` is the plan's, or else `infeasible`, `unsupported` or `out_of_time`.
    """

    status: str
    plan: Plan | None = None
    reason: str | None = None


def solve_point(job: Arguments) -> Point:
    start = time.monotonic()
    try:
        prepared = _checked(job)
    except InputError as error:
        return Point("unsupported", reason=" ".join(str(error).replace("\n  - ", " ").split()))
    # An `InputError` of the search comes from settings that all points share, and is not caught.
    try:
        made = Plan(solve_prepared(prepared._replace(origins=None), start), job.sharders)
    except InfeasibleError as error:
        return Point("infeasible", reason=" ".join(error.conflicts))
    except TimeLimitError as error:
        return Point("out_of_time", reason=str(error))
    return Point(made.status, made)


def first_usable(jobs: Iterable[Arguments]) -> Arguments:
    """The first job whose inputs are valid. If none is, raises their most common error."""
    refusals: Counter[str] = Counter()
    for job in jobs:
        try:
            _checked(job)
        except InputError as error:
            refusals[str(error)] += 1
        else:
            return job
    raise InputError(refusals.most_common(1)[0][0])


def _checked(job: Arguments) -> Prepared:
    """Prepares the job, and also takes the search's first steps, which can still refuse it."""
    prepared = job.prepared()
    traits_of(groupings_of(prepared.problem, prepared.replicas)[0])
    return prepared


def show_point(label: str, point: Point) -> None:
    found = point.status.replace("_", " ")
    if point.plan:
        step, bound = format_ms(point.plan.step_ms), format_ms(point.plan.lower_bound_ms)
        found = f"estimated step {step} ms, bound {bound} ms"
    Progress(True).keep(f"{label}: {found}")
