"""Whether a saved plan still holds for a job's tables and settings, or on other hardware."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from constraints.errors import InputError, bulleted
from constraints.matching import qualified
from constraints.vocabulary import Objective
from planner.candidates.resuming import Resumption
from planner.cost.comparable import comparable
from planner.cost.moved_bytes import matches_among, matching_tables
from planner.cost.usage import usage_of
from planner.inputs.hardware import as_profiles
from planner.inputs.previous import previous_result
from planner.problem.build import Inventory
from planner.problem.options import policy_of
from planner.problem.previous import PreviousSharding
from planner.problem.problem import MOST_RANKS, Cluster, Entry, Problem
from planner.problem.replicas import of_one_group
from planner.problem.reserve import compute_memory
from planner.problem.result import Result
from planner.problem.table import Table
from planner.problem.traits import traits_of
from planner.report.proof import ROUNDING
from planner.report.view import Bullets, View
from planner.report.wording import counted, first_few, format_ms, objective_in_words
from planner.verify import fault_messages
from planner.verify.imported import imported_faults
from planner.whatif.job import hardware_name, whole_number
from planner.whatif.saved import RESERVED, SavedJob
from planner.whatif.today import Today, reserve_with

# These move only the estimates. A change of any other field makes it another table.
_STATISTICS = ("pooling_factors",)
_MOST_SHOWN = 30
_NOTABLE_GROWTH = 1.2


class Verdict(NamedTuple):
    """The result of checking a saved plan: what changed, and why it no longer holds, if so."""

    hardware: str
    added: list[str]
    removed: list[str]
    # Each with `table`, `field`, `old` and `new`.
    changed: list[dict[str, Any]]
    # Every reason why the plan does not hold.
    faults: list[str]
    # Both steps are estimated under it, so that a change of objective is not taken for growth.
    objective: Objective
    planned_step_ms: float
    step_ms: float | None
    warnings: list[str]
    # The tables whose state would not load from the checkpoint. None if there is no checkpoint.
    loses_state: list[str] | None = None
    # The step of a new plan that `replan` would write, if one was looked for and found.
    faster_step_ms: float | None = None
    # The tables whose pooling factors the plan did not know.
    guessed: frozenset[str] = frozenset()

    @property
    def has_drifted(self) -> bool:
        """Whether the plan holds, but for other traffic or times than it was made for."""
        if self.faults or self.step_ms is None:
            return False
        return (
            bool(self.changed) or abs(self.step_ms - self.planned_step_ms) > ROUNDING * self.step_ms
        )

    def to_dict(self) -> dict[str, Any]:
        fields = self._asdict()
        del fields["guessed"]
        if self.loses_state is None:
            del fields["loses_state"]
        return {"holds": not self.faults, **fields}

    def view(self) -> View:
        facts = []
        if self.step_ms is not None:
            now, then = format_ms(self.step_ms), format_ms(self.planned_step_ms)
            objective = objective_in_words(self.objective)
            times = f"{now} ms, and {then} ms as planned, on {objective}"
            facts = [("Estimated embedding time", times)]
        if self.step_ms and self.faster_step_ms is not None:
            saved = 1 - self.faster_step_ms / self.step_ms
            said = (
                f"estimated at {format_ms(self.faster_step_ms)} ms, or {saved:.0%} less. "
                "`shardplan replan` with the same arguments says whether to switch, and writes it."
            )
            facts.append(("A faster plan exists", said))
        if self.loses_state is not None:
            lost = counted(len(self.loses_state), "table")
            said = f"the state of {lost} would not load" if self.loses_state else "all of it loads"
            facts.append(("Checkpoint", said))
        harmless = [
            _in_words(one, one["table"] in self.guessed)
            for one in self.changed
            if one["field"] in _STATISTICS
        ]
        title = f"The plan {'does not hold' if self.faults else 'holds'} on {self.hardware!r}."
        # Each table that loses its state is one fault.
        if self.loses_state and len(self.loses_state) == len(self.faults):
            title = "The plan does not hold for this checkpoint."
        return View(
            title,
            facts,
            [
                Bullets("Plan again, because:", first_few(self.faults, _MOST_SHOWN), alarming=True),
                Bullets(
                    "Changed, which moves only the estimates:", first_few(harmless, _MOST_SHOWN)
                ),
                Bullets("Warnings", self.warnings),
            ],
        )


def verdict_of(today: Today, slowdown: Any = None) -> Verdict:
    """Checks a saved plan against today's job.

    With a `slowdown`, the plan also fails if its step has grown by more than that share.
    """
    allowed = math.inf if slowdown is None else policy_of(None, slowdown).slowdown
    result, saved, warnings = today.plan, today.plan.problem, list(today.warnings)
    tables = today.tables()
    matched = {index: table for index, table in tables if index is not None}
    added = [table for index, table in tables if index is None]
    labels, removed, changed = _differences(saved.entries, tables)
    # shard() refuses an imported plan with faults, whatever it would be worth elsewhere.
    faults = [fault.text for fault in imported_faults(result)]
    faults += _table_faults(labels, removed, changed)
    # Removed tables stay for now, so that the plan's own rules still match.
    entries = [
        entry.model_copy(update={"table": matched.get(index, entry.table)})
        for index, entry in enumerate(saved.entries)
    ]
    job = replace(SavedJob.of(result), local_world_size=saved.cluster.host_ranks)
    if today.inventory and today.inventory.from_model:
        job, entries = _with_model(job, entries, today.inventory)
    job = replace(job, tables=[*entries, *(Entry(table=one) for one in added)], **today.settings)
    job, step_ms = job.with_profiles(), None
    problem = saved.with_objective(job.objective_name())
    if resized := _rank_faults(saved.cluster, job):
        faults += resized
    elif regrouped := _grouping_faults(saved.cluster, cluster := job.cluster(warnings), job):
        faults += regrouped
    else:
        problem, kept = _todays_problem(job, cluster, warnings), sorted(matched)
        if replication := saved.cluster.replication:
            problem = of_one_group(
                problem, replication.model_copy(update={"sync_every": job.sync_every})
            )
        # Again, because statistics replace the pooling factors that the tables state.
        changed = _changes(saved.entries, {i: problem.entries[i].table for i in matched})
        faults += _optimizer_faults(saved, problem)
        problem = problem.model_copy(update={"entries": tuple(problem.entries[i] for i in kept)})
        faults += fault_messages(problem, [result.placements[i] for i in kept]) if kept else []
        if not faults:
            step_ms = usage_of(result.placements, traits_of(problem), problem.cluster).step_ms
    faults = list(dict.fromkeys(faults))
    planned_ms = planned_step_ms(result, problem)
    if step_ms is not None and step_ms > planned_ms * (1 + allowed) * (1 + ROUNDING):
        faults.append(
            f"Its embedding time has grown by {step_ms / planned_ms - 1:.0%}, and the slowdown "
            f"allows {allowed:.0%}."
        )
    elif slowdown is None and step_ms is not None and step_ms > planned_ms * _NOTABLE_GROWTH:
        warnings.append(
            "The embedding time has grown. To fail on that, give --slowdown, such as 20%."
        )
    return Verdict(
        hardware_name(job),
        labels,
        removed,
        changed,
        faults,
        problem.objective,
        planned_ms,
        step_ms,
        warnings,
        guessed=frozenset(e.label for e in saved.entries if not e.has_pooling_factors),
    )


def mismatches(today: Today, new: Result) -> list[str]:
    """How the tables, ranks and optimizers of a new plan for today's job differ from the old's."""
    was, now = today.plan.problem, new.problem.cluster
    layout = now.replication.layout if now.replication else None
    job = replace(SavedJob.of(new), local_world_size=now.host_ranks, replica_layout=layout)
    return [
        *_table_faults(*_differences(was.entries, today.tables())),
        *(_rank_faults(was.cluster, job) or _grouping_faults(was.cluster, now, job)),
        *_optimizer_faults(was, new.problem),
    ]


def planned_step_ms(result: Result, today: Problem) -> float:
    """The plan's step for the job that it was made for, by today's objective and cost model."""
    planned = comparable(result.problem, today)[0].with_objective(today.objective)
    return usage_of(result.placements, traits_of(planned), planned.cluster).step_ms


def check_hardware(result: Result, hardware: Any) -> None:
    """Raises `InputError` with all reasons why the plan does not hold on `hardware`, if any."""
    # Only this hardware is asked about, so what the plan overflowed elsewhere does not count.
    result = result.model_copy(update={"imported": False, "outdated": False})
    verdict = verdict_of(Today.of(result, {"hardware": as_profiles(hardware)}))
    if verdict.faults:
        heading = f"The plan cannot run on {verdict.hardware!r}. Plan again:"
        raise InputError(bulleted(heading, verdict.faults))


def with_checkpoint(verdict: Verdict, result: Result, checkpoint: PreviousSharding) -> Verdict:
    """Adds a fault for each table whose weights or optimizer state would not load from it."""
    problem, warnings = result.problem, list(verdict.warnings)
    previous, lacking = previous_result(checkpoint, problem, warnings)
    resumed = Resumption(problem, traits_of(problem), previous)
    lost = {label: f"{label!r}: {why}" for why, labels in lacking.items() for label in labels}
    for label, _, change in resumed.losses(result.placements):
        lost[label] = f"{label!r} {change}, so its state would not load."
    return verdict._replace(
        faults=[*verdict.faults, *lost.values()],
        warnings=[*warnings, *resumed.order_warnings(result.placements)],
        loses_state=list(lost),
    )


def _with_model(
    job: SavedJob, entries: Sequence[Entry], today: Inventory
) -> tuple[SavedJob, list[Entry]]:
    """Updates the job and its entries from a model: how tables train, and its dense bytes."""
    entries, reserve = list(entries), reserve_with(job.saved, today)
    matches = matches_among([e.table for e in entries], [e.table for e in today.entries])
    for position, index in matches.items():
        now, was = today.entries[position], entries[index]
        kept = {"table": was.table, "skew": was.skew, "optimizer": now.optimizer or was.optimizer}
        entries[index] = now.model_copy(update=kept)
    return replace(job, saved=job.saved.model_copy(update={"reserve": reserve})), entries


def _todays_problem(job: SavedJob, cluster: Cluster, warnings: list[str]) -> Problem:
    was = job.saved.cluster
    # torchrec's margin is never allocated, so it cannot fail a plan that was made without it.
    margin = cluster.torchrec_margin and was.torchrec_margin
    cluster = cluster.model_copy(update={"torchrec_margin": margin})
    # What the hardware lacks is a finding for the verifier, and no mistake in the job.
    lenient = cluster.model_copy(update={"supported": (), "default_use": was.default_use})
    inventory = job.inventory(cluster.device)
    problem = job.problem_on(lenient, inventory)
    cluster = cluster.model_copy(update={"calibration": problem.cluster.calibration})
    if job.reserve is not None or compute_memory(cluster) != compute_memory(was):
        problem = job.reserved(problem.model_copy(update={"cluster": cluster}), inventory)
    else:
        # The rest of the model needs no fewer bytes on a smaller device.
        held = job.reserved(problem.model_copy(update={"cluster": was}), inventory).cluster
        kept = {name: getattr(held, name) for name in RESERVED}
        problem = problem.model_copy(update={"cluster": cluster.model_copy(update=kept)})
    warnings += inventory.warnings
    return problem


def _differences(
    entries: Sequence[Entry], tables: Sequence[tuple[int | None, Table]]
) -> tuple[list[str], list[str], list[dict[str, Any]]]:
    """The labels of the added tables and of the removed ones, and the changes to the others."""
    matched = {index: table for index, table in tables if index is not None}
    added = [qualified(table.module, table.name) for index, table in tables if index is None]
    removed = [entry.label for index, entry in enumerate(entries) if index not in matched]
    return added, removed, _changes(entries, matched)


def _table_faults(added: list[str], removed: list[str], changed: list[dict[str, Any]]) -> list[str]:
    return [
        *(f"{label!r} is new, and has no place in the plan." for label in added),
        *(f"{label!r} is in the plan, and no longer among the tables." for label in removed),
        *(_in_words(one) for one in changed if one["field"] not in _STATISTICS),
    ]


def _changes(entries: Sequence[Entry], matched: Mapping[int, Table]) -> list[dict[str, Any]]:
    return [
        {"table": entries[index].label, "field": name, "old": old, "new": new}
        for index, table in matched.items()
        for (name, old), (_, new) in zip(entries[index].table, table, strict=True)
        # Features that the plan had no names for are not thereby other ones.
        if old != new and not (name == "feature_names" and _names_them(entries[index], new))
    ]


def _names_them(was: Entry, features: Sequence[str]) -> bool:
    return not was.table.feature_names and len(was.pooling_factors) == len(features)


def _rank_faults(was: Cluster, job: SavedJob) -> list[str]:
    world = whole_number("world_size", job.world_size, MOST_RANKS)
    local = min(world, whole_number("local_world_size", job.local_world_size, MOST_RANKS))
    hosts = len(job.hardware) if isinstance(job.hardware, list) else was.job_hosts
    if world != was.job_world_size:
        return [f"The plan is for {counted(was.job_world_size, 'rank')}, and the job has {world}."]
    if local != was.host_ranks:
        return [f"The plan's hosts have {was.host_ranks} rank(s), and the job's {local}."]
    if hosts != was.job_hosts:
        return [f"The plan is for {counted(was.job_hosts, 'host')}, and the job has {hosts}."]
    return []


def _grouping_faults(was: Cluster, now: Cluster, job: SavedJob) -> list[str]:
    """How the job's pods or replicas differ from the plan's, on the same ranks and hosts."""
    if now.pod_size != was.pod_size:
        return [f"The plan has pods of {was.pod_size} host(s), and the job of {now.pod_size}."]
    request, layout = job.replica_request(), was.replication and was.replication.layout
    count = (request.replicas or was.replicas) if request else 1
    if count != was.replicas:
        return [f"The plan has {counted(was.replicas, 'replica')}, and the job {count}."]
    if request and layout and request.layout not in (None, layout):
        return [f"The plan's replica_layout is {layout}, and the job's {request.layout}."]
    if was.replication and now.device != "cuda":
        return [
            f"The plan has replicas, and torchrec's DMPCollection does not run on {now.device}."
        ]
    return []


def _optimizer_faults(saved: Problem, problem: Problem) -> list[str]:
    pairs = {
        (saved.entries[old].optimizer or "sgd", problem.entries[new].optimizer or "sgd")
        for new, old in matching_tables(saved, problem).items()
    }
    return [f"The plan is for {a}, and the job has {b}." for a, b in sorted(pairs) if a != b]


def _in_words(change: Mapping[str, Any], was_unknown: bool = False) -> str:
    old, new = (list(v) if isinstance(v, tuple) else v for v in (change["old"], change["new"]))
    was = "unknown" if was_unknown else repr(old)
    return f"{change['table']!r}: {change['field']} was {was}, and is {new!r}."
