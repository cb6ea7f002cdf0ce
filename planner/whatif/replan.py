"""Plans a saved job again, and sets the new plan beside the old one under today's job."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from constraints.errors import (
    InfeasibleError,
    InputError,
    PlanningError,
    TimeLimitError,
    suggestion,
)
from constraints.warning import Remark, warn, warn_here
from planner.api.grouping import solve_prepared
from planner.audit.verdict import verdict_on
from planner.candidates.resuming import Resumption
from planner.cost.gain import Advice
from planner.cost.moved_bytes import matching_tables
from planner.inputs.anchor import anchored_on_previous
from planner.inputs.arguments import Prepared
from planner.pipeline import cut_short_warning
from planner.problem.problem import Problem
from planner.problem.replicas import groupings_of, of_one_group
from planner.problem.result import Result, without_defaults
from planner.problem.settings import SETTINGS
from planner.problem.traits import traits_of
from planner.report.changes import changes_of
from planner.report.diff import Priced
from planner.verify import fault_messages
from planner.verify.drop_in import drop_in_warnings
from planner.verify.warnings import warnings_of
from planner.whatif.check import Verdict, mismatches, planned_step_ms
from planner.whatif.replanning import Replanning
from planner.whatif.saved import RESERVED, SavedJob
from planner.whatif.today import Today


class _Search(NamedTuple):
    job: Prepared
    result: Result
    # The warnings to emit if this plan is the one returned.
    to_warn: list[str]


def replan(
    old: Result, tables: Any, changes: Mapping[str, Any], process_group: Any, progress: bool
) -> tuple[Result, Replanning]:
    """`Plan.replan()`: checks its arguments, and gives every rank of a group the first one's."""
    for name in changes:
        if name == "previous":
            raise InputError("replan takes no previous: this plan is. For another, use plan().")
        if name not in SETTINGS:
            raise InputError(f"replan takes no {name!r}. {suggestion(name, SETTINGS)}")
    if tables is None and changes.get("sharders") is not None:
        raise InputError("replan: a Plan keeps its sharders. For others, give the model too.")
    arguments = {**changes, "tables": tables}
    if process_group is None:
        return replanned(Today.of(old, arguments, progress), progress, warn)
    from planner.runtime.ranks.collective import from_first_rank, group_or_world

    group = group_or_world(process_group)
    return from_first_rank(
        group, lambda: replanned(Today.of(old, arguments, progress), progress, warn_here)
    )


def replanned(
    today: Today, progress: bool = False, warn: Callable[[str], None] | None = None
) -> tuple[Result, Replanning]:
    """The plan for today's job, and the reasons. It has the old placements if they are to stay."""
    old, start = today.plan, time.monotonic()
    job = _following(old, today.job(), today.settings)
    search = in_old_groups = _searched(old, job, start, progress)
    new, request = search.result, search.job.replicas
    if request and request.replicas is None and _groups_of(new) != _groups_of(old):
        # "auto" allows the old plan's groups too, so that plan is judged in those.
        replicas, layout = _groups_of(old)
        pinned = replace(job, replicas=replicas, replica_layout=request.layout or layout)
        with suppress(InputError, InfeasibleError):
            in_old_groups = _searched_if_time(old, pinned, start, progress, new)
    faults, kept, verdict = mismatches(today, in_old_groups.result), None, None
    if not faults:
        kept = _as_before(old, in_old_groups.result)
        faults = fault_messages(kept.problem, kept.placements)
    advice: Advice = "switch"
    chosen, to_warn, new_priced, old_step_ms = new, search.to_warn, Priced.of(new), None
    if kept and not faults:
        old_priced = Priced.of(kept)
        verdict, old_step_ms = verdict_on(old_priced, new_priced), old_priced.usage.step_ms
        # These policies aim at something other than time, and were asked for.
        asked = search.job.policy.name in ("headroom", "simple")
        if verdict.gain and not (asked and kept.placements != new.placements):
            # Unknown pooling factors can cast doubt on a gain, but they alone move no table.
            in_doubt = verdict.advice == "measure" and verdict.gain.advice != "keep"
            advice = "measure" if in_doubt else verdict.gain.advice
        if advice == "keep":
            chosen, to_warn = _kept(old, old_priced, in_old_groups)
    if warn:
        for text in to_warn:
            warn(text)

    changes = list(changes_of(old, new))
    losses = Resumption(new.problem, traits_of(new.problem), old).losses(new.placements)
    return chosen, Replanning(
        advice=advice,
        faults=faults,
        planned_step_ms=planned_step_ms(old, new.problem),
        old_step_ms=old_step_ms,
        new_step_ms=new_priced.usage.step_ms,
        verdict=verdict,
        replicas=(old.problem.cluster.replicas, new.problem.cluster.replicas),
        policy=new.policy,
        changed_tables=len(changes),
        moved_bytes=sum(change.moved_bytes for change in changes),
        loses_state={label: change for label, _, change in losses},
        state_is_known=new.problem.inference or all(e.optimizer for e in new.problem.entries),
        warnings=[*chosen.warnings, *_policy_warnings(old, chosen)],
    )


def with_faster_plan(verdict: Verdict, today: Today, progress: bool) -> Verdict:
    """Adds to a check the step of the plan that a replan would write, if there is one."""
    # A check takes the hosts to be the plan's, unless it is told otherwise.
    hosts = {"local_world_size": today.plan.problem.cluster.host_ranks}
    try:
        _, found = replanned(today._replace(settings=hosts | today.settings), progress)
    except PlanningError as error:
        failed = f"Could not look for a faster plan. {error}"
        return verdict._replace(warnings=[*verdict.warnings, failed])
    is_faster = found.verdict and found.advice != "keep"
    return verdict._replace(faster_step_ms=found.new_step_ms) if is_faster else verdict


def states_another_job(today: Today) -> bool:
    """Whether today's job differs from the plan's in more than its tables' traffic."""
    replication = today.plan.problem.cluster.replication

    def as_saved(job: SavedJob) -> dict[str, Any]:
        problem = replace(job, policy=None, statistics=None).prepared().problem
        if replication:
            synced = replication.model_copy(update={"sync_every": job.sync_every})
            problem = of_one_group(problem, synced)
        return _without_traffic(problem)

    return as_saved(SavedJob.of(today.plan)) != as_saved(today.job())


def _following(old: Result, job: SavedJob, given: Mapping[str, Any]) -> SavedJob:
    """The job with the old plan as `previous`, unless another policy is asked for."""
    policy = str(given.get("policy", "stable")).strip().lower()
    slowdown = given.get("slowdown", old.policy.slowdown if old.policy else None)
    previous = old if policy == "stable" else None
    return replace(job, policy=policy, slowdown=slowdown, previous=previous)


def _searched(old: Result, job: SavedJob, start: float, progress: bool) -> _Search:
    prepared, to_warn = job.prepared(), list[str]()
    result = solve_prepared(prepared, start, progress, to_warn.append)
    return _Search(prepared, anchored_on_previous(result, old), to_warn)


def _searched_if_time(
    old: Result, job: SavedJob, start: float, progress: bool, new: Result
) -> _Search:
    """Searches the old plan's groups for a bound. Without time, it gives only their problem."""
    try:
        return _searched(old, job, start, progress)
    except TimeLimitError:
        prepared = job.prepared()
        prepared.warnings.append(cut_short_warning(prepared.options))
        problem = groupings_of(prepared.problem, prepared.replicas)[0]
        unsearched = new.model_copy(update={"problem": problem, "lower_bound_ms": 0.0})
        return _Search(prepared, anchored_on_previous(unsearched, old), [])


def _groups_of(result: Result) -> tuple[int, str | None]:
    """The plan's number of replicas, and their layout if there are several."""
    replication = result.problem.cluster.replication
    return (replication.count, replication.layout) if replication else (1, None)


def _as_before(old: Result, new: Result) -> Result:
    """The new plan's job with the old plan's placements. Both must have the same tables."""
    indices = matching_tables(old.problem, new.problem)
    placements = tuple(
        old.placements[indices[index]].model_copy(update={"module": placement.module})
        for index, placement in enumerate(new.placements)
    )
    return new.model_copy(update={"placements": placements})


def _kept(old: Result, priced: Priced, search: _Search) -> tuple[Result, list[str]]:
    """Finishes the plan that keeps the old placements. Also returns the warnings to emit."""
    (kept, usage), (job, new, to_warn) = priced, search
    changes: dict[str, Any] = {}
    if old.policy and kept.policy:
        changes["policy"] = kept.policy.model_copy(update={"name": old.policy.name})
    if kept.placements != new.placements:
        problem, traits = kept.problem, traits_of(kept.problem)
        found = [*job.warnings, *warnings_of(problem, traits, kept.placements)]
        if problem.drop_in:
            found += drop_in_warnings(problem, traits, kept.placements, None, usage.step_ms)
        to_warn = [text for text in found if not isinstance(text, Remark)]
        changes |= {"warnings": tuple(found), "replica_options": ()}
        if old.imported:
            changes |= {"imported": True, "lower_bound_ms": 0.0}
    return kept.model_copy(update=changes), to_warn


def _policy_warnings(old: Result, chosen: Result) -> list[str]:
    was, now = (one.policy and one.policy.name for one in (old, chosen))
    if was not in ("headroom", "simple") or now != "stable":
        return []
    return [
        f"The old plan was made for the policy {was}. The new one stays close to it, and does not "
        f"aim at that. To plan afresh for it, give the policy {was} again."
    ]


def _without_traffic(problem: Problem) -> dict[str, Any]:
    """The problem as data, without pooling factors, skew, and the reserve that grows with them."""
    # Each table holds what the rules come to, however they were written.
    plain = without_defaults(problem.model_copy(update={"rules": ()}))
    for entry in plain["entries"]:
        entry.pop("skew", None)
        entry["table"].pop("pooling_factors", None)
    plain["entries"].sort(key=lambda one: (one["table"].get("module", ""), one["table"]["name"]))
    for name in RESERVED:
        plain["cluster"].pop(name, None)
    if "dense_bytes" in plain.get("reserve", {}):
        plain["reserve"].pop("per_rank", None)
    return plain
