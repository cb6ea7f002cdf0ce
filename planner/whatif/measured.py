"""Ties a what-if's measured step to the job that runs today, so that its variants can differ."""

from dataclasses import replace

from constraints.errors import InputError
from planner.cost.whole_step import anchored_on
from planner.inputs.anchor import priced_in
from planner.inputs.arguments import Arguments
from planner.problem.result import Result
from planner.whatif.job import hardware_name, with_batch_split
from planner.whatif.points import solve_point
from planner.whatif.saved import SavedJob


def is_newly_measured(job: Arguments) -> bool:
    """Whether the job has a measured step of its own, and so also describes the job of today."""
    return job.anchor is not None and job.anchor.baseline is None


def with_baseline(job: Arguments, global_batch_size: int | None) -> Arguments:
    """The job with a new measurement tied to the job as given, under any saved plan."""
    if not is_newly_measured(job):
        return job
    today = _planned(job, global_batch_size)
    if job.anchored_plan:
        today = priced_in(today.problem, job.anchored_plan) or today
    return replace(job, anchor=anchored_on(today, today).problem.anchor, anchored_plan=today)


def _planned(job: Arguments, global_batch_size: int | None) -> Result:
    stated = {
        "hardware": job.hardware or isinstance(job, SavedJob),
        "world_size": job.world_size or getattr(job.hardware, "world_size", None),
        "batch_size": job.batch_size or global_batch_size,
    }
    if lacking := [name for name, value in stated.items() if not value]:
        raise InputError(
            f"The measured step needs the job that it was measured on. Give its "
            f"{' and its '.join(lacking)} too, beside the values to try."
        )
    job = job.with_profiles()
    point = solve_point(job if job.batch_size else with_batch_split(job, global_batch_size))
    if point.plan is None:
        raise InputError(
            f"The measured job, on {stated['world_size']} x {hardware_name(job)}, has no plan: "
            f"{point.reason} Check its settings."
        )
    return point.plan._result
