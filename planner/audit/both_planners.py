"""Runs our planner and torchrec's on one job, and times each."""

import time
from collections.abc import Sequence
from numbers import Real
from typing import Any

from constraints.errors import InputError, TimeLimitError, some_of
from planner.audit.comparison import PlannerRuns
from planner.audit.imported import imported_result
from planner.pipeline import solve_problem
from planner.problem.problem import Problem
from planner.problem.result import Result, policy_in
from planner.problem.traits import traits_of
from planner.runtime.applying.binding import matched
from planner.runtime.meta_model import stand_in_for
from planner.runtime.reading.sharders import sharders_for
from planner.runtime.stock.planner_base import Proposer
from planner.runtime.stock.stock_planner import run_stock_planner


def run_both_planners(
    result: Result, model: Any, sharders: Sequence[Any] | None, timeout: Any, proposer: Any
) -> PlannerRuns:
    timeout = result.options.time_limit if timeout is None else timeout
    if not isinstance(timeout, Real) or isinstance(timeout, bool) or not float(timeout) > 0:
        raise InputError(f"timeout_seconds must be a number above 0, not {timeout!r:.60}.")
    proposers = proposer if isinstance(proposer, list) else [proposer]
    if proposer is not None and not all(isinstance(one, Proposer) for one in proposers):
        raise InputError("proposer must be a torchrec Proposer, or a list of them.")
    problem, notes = result.problem, []
    used = sharders_for(problem, sharders)
    if model is None:
        model, keys = stand_in_for(problem)
    else:
        problem = matched(result, model, used).problem
        keys = [(entry.table.module, entry.table.name) for entry in problem.entries]
        notes = _unseen_optimizers(problem)
    ours, our_seconds = _ours(result)
    attempt = run_stock_planner(problem, model, keys, used, float(timeout), proposer)
    theirs = None
    if attempt.failure is None:
        theirs = imported_result(attempt.plan, problem, keys, result.options)
    notes += attempt.notes
    if any(table.skew for table in traits_of(problem)):
        notes.append(
            "torchrec searched without the skew of the ids. Both plans are priced with it."
        )
    return PlannerRuns(ours, our_seconds, theirs, attempt.seconds, attempt.failure, notes)


def _ours(result: Result) -> tuple[Result, float | None]:
    """Return our result, and the seconds that planning takes on the machine that times torchrec.

    A plan does not store its planning time, so the job is planned again. The new plan is returned
    only if `result` was imported. Otherwise `result` is, with None for the seconds if time ran out.
    """
    start = time.perf_counter()
    try:
        again = solve_problem(result.problem, result.options, (), policy=policy_in(result))
    except TimeLimitError:
        if result.imported:
            raise
        return result, None
    return again if result.imported else result, time.perf_counter() - start


def _unseen_optimizers(problem: Problem) -> list[str]:
    """A note that names the tables whose optimizer state torchrec does not count, if any."""
    unseen = [
        entry.label
        for entry, table in zip(problem.entries, traits_of(problem), strict=True)
        if (table.element_states or table.row_states) and "optimizer" not in entry.backward_params
    ]
    note = "torchrec counts an optimizer's state only if it is applied in the backward pass, so not"
    return [f"{note} for {some_of(unseen)}."] if unseen else []
