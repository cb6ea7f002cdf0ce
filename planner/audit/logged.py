"""Compares the plan in a planner's log with ours for the same job. It needs no torch."""

import time
from dataclasses import replace

from constraints.errors import InputError, bulleted
from planner.audit.comparison import PlannerRuns
from planner.inputs.arguments import Arguments, Prepared
from planner.inputs.logged import logged_arguments
from planner.io.logged_plan import PlannerLog
from planner.pipeline import solve_problem
from planner.problem.options import FASTEST, Policy
from planner.problem.problem import Problem
from planner.problem.result import Placement, Result
from planner.problem.traits import traits_of
from planner.report.progress import Progress
from planner.verify.imported import imported_faults
from planner.verify.layout import layout_faults
from planner.verify.warnings import warnings_of

_UNCONSTRAINED = (
    "The log holds none of the types and kernels that your constraints or sharders rule out. "
    "Give them as rules, or shardplan is free of them."
)
_UNORDERED = "The log sorts each table's ranks, so the bytes that column shards move are a guess."
_UNSIZED = (
    "This log does not bear out its tables' dtypes: an fp16 table with optimizer state looks like "
    "one of fp32. If yours are fp16, the overflow is not there."
)


def runs_from_log(log: PlannerLog, job: Arguments, progress: bool) -> PlannerRuns:
    prepared = _prepared(log, job, progress)
    problem, origins, warnings, options, *_ = prepared
    theirs, notes, may_be_sound = None, [_UNCONSTRAINED], False
    if problem.cluster.calibration and not log.by_shardplan:
        notes.append("torchrec searched by its own formulas. Both plans are priced by ours.")
    if all(row.ranks for row in log.rows):
        theirs = _imported(log, prepared)
        if may_be_sound := bool(imported_faults(theirs)) and _is_sound_in_fp16(log, theirs):
            notes.append(_UNSIZED)
        if not log.by_shardplan and any(r.shard_width < r.table.embedding_dim for r in log.rows):
            notes.append(_UNORDERED)
    start = time.perf_counter()
    # Of the plans that are as fast as the fastest, the one that moves the fewest weights.
    policy = Policy("stable", 0.0, theirs, bool(job.keep_optimizer_state)) if theirs else FASTEST
    with Progress(progress) as line:
        ours = solve_problem(problem, options, warnings, line.say_figures, policy, origins)
    ours = ours.model_copy(update={"policy": None})
    failure = None if theirs else "The log lists the tables without ranks: torchrec found no plan."
    seconds = time.perf_counter() - start
    author = "the log" if log.by_shardplan else "torchrec"
    return PlannerRuns(
        ours, seconds, theirs, log.seconds, failure, notes, True, author, may_be_sound
    )


def logged_result(log: PlannerLog, job: Arguments) -> Result:
    """The plan in a log alone, without a search for ours."""
    if not all(row.ranks for row in log.rows):
        raise InputError(f"{log.source} holds tables, but no plan. Give the log of a job that ran.")
    return _imported(log, _prepared(log, job, progress=False))


def _prepared(log: PlannerLog, job: Arguments, progress: bool) -> Prepared:
    # A job that runs `CpSatPlanner` is limited to the choices that `CpSatPlanner` can make.
    job = replace(job, **logged_arguments(log, vars(job)), drop_in=log.by_shardplan)
    with Progress(progress) as line:
        return job.with_objects_loaded(line.say).prepared()


def _imported(log: PlannerLog, job: Prepared) -> Result:
    placements = _placements(log, job.problem)
    return Result(
        problem=job.problem,
        options=job.options,
        placements=placements,
        lower_bound_ms=0.0,
        warnings=(*job.warnings, *warnings_of(job.problem, traits_of(job.problem), placements)),
        imported=True,
    )


def _is_sound_in_fp16(log: PlannerLog, theirs: Result) -> bool:
    """Whether the plan has no fault if the tables that the log leaves open are fp16.

    Only state for each weight makes an fp16 table as large as one of fp32.
    """
    entries = list(theirs.problem.entries)
    for index, (row, traits) in enumerate(zip(log.rows, traits_of(theirs.problem), strict=True)):
        if not row.sized and traits.element_states:
            table = entries[index].table.model_copy(update={"dtype": "fp16"})
            entries[index] = entries[index].model_copy(update={"table": table})
    problem = theirs.problem.model_copy(update={"entries": tuple(entries)})
    return not imported_faults(theirs.model_copy(update={"problem": problem}))


def _placements(log: PlannerLog, problem: Problem) -> tuple[Placement, ...]:
    if unknown := [row for row in log.rows if row.kernel not in problem.kernels]:
        causes = [f"{row.place}: shardplan cannot price {row.kernel!r:.60}." for row in unknown]
        raise InputError(bulleted(f"{log.source} can be planned, but not audited:", causes))
    placements = tuple(row.placement(problem.cluster.local_world_size) for row in log.rows)
    if faults := list(layout_faults(problem, placements)):
        heading = (
            f"The plan in {log.source} does not suit hosts of {problem.cluster.local_world_size} "
            f"among {problem.cluster.world_size} ranks. Give its world_size and local_world_size:"
        )
        raise InputError(bulleted(heading, faults))
    return placements
