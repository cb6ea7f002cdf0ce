"""Reads what was measured of a job's whole step, and finds the plan that it ran under."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from constraints.errors import InputError
from hardware_profiles.detect import profile_of_gpu
from planner.cost.comparable import comparable, estimated_like
from planner.cost.usage import usage_of
from planner.cost.whole_step import anchored_on
from planner.inputs.previous import previous_result
from planner.problem.previous import PreviousSharding
from planner.problem.problem import Anchor, Problem
from planner.problem.result import Result
from planner.problem.traits import traits_of


def anchor_of(measured_step_ms: Any, trace: Any, say: Callable[[str], None]) -> Anchor | None:
    """The anchor of these two arguments. With both, the trace says only how the step divides."""
    fields = {} if trace is None else _traced(trace, say)
    if measured_step_ms is not None:
        fields["step_ms"] = measured_step_ms
    try:
        return Anchor(**fields) if fields else None
    except ValidationError:
        raise InputError(
            "measured_step_ms must be a time above 0, in milliseconds, "
            f"not {measured_step_ms!r:.60}."
        ) from None


def _traced(trace: Any, say: Callable[[str], None]) -> dict[str, Any]:
    """The fields of an `Anchor` that a `Trace`, its `Anatomy`, or its file or folder gives."""
    from planner.traces.anatomy import Anatomy, read_anatomy
    from planner.traces.parts import Part

    anatomy = getattr(trace, "_anatomy", trace)
    if not isinstance(anatomy, Anatomy):
        anatomy = read_anatomy(trace, say)
    if not anatomy.has_steps:
        raise InputError(
            "The trace marks no steps, so it does not say how long one takes. Give "
            "measured_step_ms in its place. `shardplan trace` names the profiler's settings for it."
        )
    # A plan's step is one batch.
    batches = max(one.batches for one in anatomy.ranks.values())
    fields: dict[str, Any] = {
        "step_ms": anatomy.step_ms / batches,
        "traced_ranks": anatomy.world_size,
        "trace_lacks_embeddings": not anatomy.shows_embeddings,
        "traced_gpu": anatomy.gpu and profile_of_gpu(*anatomy.gpu),
    }
    # Embeddings that were not recognised lie among the dense work, so neither time is known.
    if anatomy.shows_embeddings:
        fields["embeddings_ms"] = (anatomy.most_saved_ms or 0.0) / batches
        fields["dense_ms"] = float(anatomy.exposed_ms[:, Part.dense].mean()) / batches
    return fields


def anchored_on_previous(result: Result, previous: Result | PreviousSharding | None) -> Result:
    """The result with its measured step taken to be that of the plan that ran before.

    That plan is priced for today's traffic if it has this job's tables and ranks. Otherwise only a
    saved plan knows its own job, and a checkpoint or a log is passed over.
    """
    problem = result.problem
    if problem.anchor is None or problem.anchor.baseline or previous is None:
        return result
    if not isinstance(previous, Result):
        return anchored_on(result, priced_in(problem, previous_result(previous, problem, [])[0]))
    today = priced_in(problem, previous) or previous
    problem = with_baseline_repriced(anchored_on(result, today).problem, today)
    return result.model_copy(update={"problem": problem})


def priced_in(problem: Problem, old: Result) -> Result | None:
    """The old placements as a plan for `problem`. None if its tables, devices or batch differ."""
    same = _outline(old.problem) == _outline(problem)
    return old.model_copy(update={"problem": problem}) if same else None


def with_baseline_repriced(problem: Problem, old: Result) -> Problem:
    """Estimates the measured job, which ran `old`, in the way that `problem` is estimated.

    That job had the pooling factors that are now known all along, and took as long under any cost
    model. So another estimate of it must not count as a change of the job.
    """
    anchor, was = problem.anchor, old.problem
    if anchor is None or anchor.baseline is None:
        return problem
    repriced, _ = comparable(was, problem)
    # Unlike a diff, this also takes over a new calibration of the same device.
    repriced = estimated_like(repriced, problem).with_objective(problem.objective)
    if _shapes(was) == _shapes(problem):
        entries = tuple(
            now if now.has_pooling_factors and not then.has_pooling_factors else then
            for then, now in zip(was.entries, problem.entries, strict=True)
        )
        repriced = repriced.model_copy(update={"entries": entries})
    if repriced == was:
        return problem
    then_ms, now_ms = (
        usage_of(old.placements, traits_of(one), one.cluster).step_ms for one in (was, repriced)
    )
    step_ms = anchor.baseline.step_ms * (now_ms / then_ms)
    anchor = anchor.model_copy(
        update={"baseline": anchor.baseline.model_copy(update={"step_ms": step_ms})}
    )
    return problem.model_copy(update={"anchor": anchor})


def _shapes(problem: Problem) -> list[tuple[str, int, int]]:
    return [(e.label, e.table.num_embeddings, e.table.embedding_dim) for e in problem.entries]


def _outline(problem: Problem) -> tuple[Any, ...]:
    cluster = problem.cluster
    ranks = (cluster.name, cluster.world_size, cluster.local_world_size, cluster.replicas)
    return problem.mode, problem.batch_size, ranks, _shapes(problem)
