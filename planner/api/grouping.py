"""Chooses among the ways to form sharding groups, by planning one group of each."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from constraints.errors import InfeasibleError, InputError, TimeLimitError
from planner.cost.usage import usage_of
from planner.inputs.anchor import anchored_on_previous
from planner.inputs.arguments import Prepared
from planner.inputs.previous import with_previous_read
from planner.pipeline import cut_short_warning, solve_problem
from planner.problem.options import ANY_GAP, Policy, SolveOptions
from planner.problem.problem import Problem
from planner.problem.replicas import groupings_of
from planner.problem.result import ReplicaOption, Result
from planner.problem.traits import traits_of
from planner.report.progress import Progress
from planner.solver.policies.previous_plan import PreviousPlan

# Replicas change training, so "auto" takes them only for a gain beyond the cost model's error.
_LEAST_GAIN = 0.1


class _Trial(NamedTuple):
    """One grouping's fastest plan so far. `result` is None if it is proven that there is none."""

    option: ReplicaOption
    result: Result | None = None
    # The warnings to issue if this plan is the one returned.
    to_warn: Sequence[str] = ()


def solve_prepared(
    job: Prepared, start: float, progress: bool = False, warn: Callable[[str], None] | None = None
) -> Result:
    """Plans the whole job with the best way to group its ranks that it allows.

    Its time limit covers all searches, and counts from `start` on the clock of `time.monotonic()`.
    """
    with Progress(progress) as line:
        result = _solve(job, line.say_figures, warn, start + job.options.time_limit)
    return anchored_on_previous(result, job.policy.previous)


def _solve(
    job: Prepared,
    progress: Callable[[float, float], None],
    warn: Callable[[str], None] | None,
    deadline: float,
) -> Result:
    problem, origins, warnings, options, policy, request = job
    # Another layout would move nearly every shard, so it is only for a job that needs it.
    previous = policy.previous
    was = previous.problem.cluster.replication if isinstance(previous, Result) else None
    if request and was and (kept := request.keeping(was)):
        with suppress(InputError, InfeasibleError):
            return _solve(job._replace(replicas=kept, origins=None), progress, warn, deadline)
    groups, warnings = groupings_of(problem, request), list(warnings)
    choice = _Choice(groups, options, warnings, progress)
    if len(groups) > 1:
        # Another policy needs a search of its own, once the grouping is chosen.
        choice.search(deadline if policy.name == "fastest" else _halfway_to(deadline), deadline)
    best = choice.best()
    fastest = best.result if best else None
    if fastest and policy.name == "fastest":
        return choice.finished([], warn)
    # Where no grouping has a plan, the first one says why.
    problem, read = fastest.problem if fastest else groups[0], list[str]()
    policy = with_previous_read(policy, problem, read)
    warnings += [*choice.warnings(), *read]
    try:
        result = solve_problem(
            problem, options, warnings, progress, policy, origins, warn=warn, deadline=deadline
        )
    except TimeLimitError:
        if fastest is None:
            raise
        return choice.finished([*read, *_without_policy_warnings(fastest, policy, options)], warn)
    return result.model_copy(update={"replica_options": choice.options()})


def _without_policy_warnings(fastest: Result, policy: Policy, options: SolveOptions) -> list[str]:
    """The warnings of a plan that is returned because no time was left for its policy."""
    problem = fastest.problem
    warnings = [
        f"The time limit of {options.time_limit:g} s left no time for the policy {policy.name}, "
        "so this plan does not follow it. Raise the limit, or give replicas."
    ]
    if policy.previous:
        previous = PreviousPlan(problem, traits_of(problem), policy.previous)
        warnings += previous.warnings(fastest.placements)
    return warnings


class _Choice:
    """Searches for each grouping's fastest plan, for as long as there is time."""

    def __init__(
        self,
        groups: Sequence[Problem],
        options: SolveOptions,
        warnings: Sequence[str],
        progress: Callable[[float, float], None],
    ) -> None:
        self._groups, self._options = groups, options
        self._warnings, self._progress = tuple(warnings), progress
        # By the index of the grouping. One is missing if time ran out before it was decided.
        self._trials: dict[int, _Trial] = {}
        self._cut_short = False

    def search(self, end: float, deadline: float) -> None:
        """Finds a first plan for each grouping, then searches in full those that could win.

        First plans get half of the time to `end`. Until there is one, they may run to `deadline`.
        """
        first_plan_only = self._options.model_copy(update={"gap": ANY_GAP})
        halfway = _halfway_to(end)
        for index in range(len(self._groups)):
            self._try(index, first_plan_only, halfway if self.best() else deadline)
        least = math.inf
        for index in sorted(self._trials, key=lambda index: _cost(self._trials[index].option)):
            one = self._trials[index].option
            bound = one.model_copy(update={"synced_step_ms": one.lower_bound_ms})
            # The unreplicated job is the baseline. Only finished searches rule others out,
            # since a first plan can have a shorter sync than the one that would be returned.
            if one.step_ms is not None and (one.replicas == 1 or _cost(bound) <= least):
                self._try(index, self._options, end)
                least = min(least, _cost(self._trials[index].option))

    def best(self) -> _Trial | None:
        planned = (trial for trial in self._trials.values() if trial.result)
        return min(planned, key=lambda trial: _cost(trial.option), default=None)

    def finished(self, more: Sequence[str], warn: Callable[[str], None] | None) -> Result:
        """The best plan, with the warnings of the choice and `more`. It issues all of them."""
        best, late = self.best(), [*self.warnings(), *more]
        assert best
        assert best.result
        if warn:
            for text in (*best.to_warn, *late):
                warn(text)
        changes = {"options": self._options, "warnings": (*best.result.warnings, *late)}
        return best.result.model_copy(update={**changes, "replica_options": self.options()})

    def options(self) -> tuple[ReplicaOption, ...]:
        return tuple(trial.option for trial in self._trials.values())

    def warnings(self) -> list[str]:
        text = (
            f"The time limit of {self._options.time_limit:g} s cut the choice of replicas short, "
            f"with {len(self._trials)} of {len(self._groups)} ways to group the ranks tried, so "
            "another may be faster. Raise it, or give replicas and replica_layout."
        )
        return [text] if self._cut_short else []

    def _try(self, index: int, options: SolveOptions, deadline: float) -> None:
        trial = self._trial(self._groups[index], options, deadline)
        if trial is None or cut_short_warning(options) in trial.to_warn:
            self._cut_short = True
            # A search that did not finish may not have got as far as the first plan.
            first = self._trials.get(index)
            if trial is None or (first and _cost(first.option) < _cost(trial.option)):
                return
        self._trials[index] = trial

    def _trial(self, group: Problem, options: SolveOptions, deadline: float) -> _Trial | None:
        """Plans one group. Returns None if time runs out before there is a plan."""
        if time.monotonic() >= deadline:
            return None
        cluster, to_warn = group.cluster, list[str]()
        layout = cluster.replication.layout if cluster.replication else None
        try:
            result = solve_problem(
                group,
                options,
                self._warnings,
                self._progress,
                warn=to_warn.append,
                deadline=deadline,
            )
        except InfeasibleError:
            return _Trial(ReplicaOption(replicas=cluster.replicas, layout=layout))
        except TimeLimitError:
            return None
        usage = usage_of(result.placements, traits_of(group), cluster)
        option = ReplicaOption(
            replicas=cluster.replicas,
            layout=layout,
            step_ms=usage.step_ms,
            lower_bound_ms=min(result.lower_bound_ms, usage.step_ms),
            sync_ms=usage.sync_ms,
            synced_step_ms=usage.synced_step_ms,
            device_bytes=int(usage.by_rank(usage.memory.device).max()),
            host_bytes=int(usage.memory.host.sum()),
        )
        return _Trial(option, result, to_warn)


def _halfway_to(deadline: float) -> float:
    return (time.monotonic() + deadline) / 2


def _cost(option: ReplicaOption) -> float:
    if option.synced_step_ms is None:
        return math.inf
    return option.synced_step_ms * (1 - _LEAST_GAIN * (option.replicas == 1))
