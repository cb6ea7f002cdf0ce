"""Solves one variant of a job, and turns the lack of a plan into data."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from constraints.errors import InfeasibleError, InputError, TimeLimitError
from planner.api.plan import Plan
from planner.api.solve import solve_job
from planner.inputs.arguments import Arguments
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
    try:
        made = Plan(solve_job(job, diagnosed=False), job.sharders)
    except InfeasibleError as error:
        return Point("infeasible", reason=" ".join(error.conflicts))
    except TimeLimitError as error:
        return Point("out_of_time", reason=str(error))
    except InputError as error:
        if refusal_of(job) is None:
            # It came from the search's settings, which all points share.
            raise
        return Point("unsupported", reason=" ".join(str(error).replace("\n  - ", " ").split()))
    return Point(made.status, made)


def refusal_of(job: Arguments) -> str | None:
    try:
        problem = job.prepared().problem
        traits_of(groupings_of(problem, job.replica_request())[0])
    except InputError as error:
        return str(error)
    return None


def first_usable(jobs: Iterable[Arguments]) -> Arguments:
    """The first job whose inputs are valid. If none is, raises their most common error."""
    refusals: Counter[str] = Counter()
    for job in jobs:
        refusal = refusal_of(job)
        if refusal is None:
            return job
        refusals[refusal] += 1
    raise InputError(refusals.most_common(1)[0][0])


def show_point(label: str, point: Point) -> None:
    found = point.status.replace("_", " ")
    if point.plan:
        step, bound = format_ms(point.plan.step_ms), format_ms(point.plan.lower_bound_ms)
        found = f"estimated step {step} ms, bound {bound} ms"
    Progress(True).keep(f"{label}: {found}")
