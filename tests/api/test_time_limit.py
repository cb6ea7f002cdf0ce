"""One `time_limit` for all the searches of a call, on a clock that only those searches move."""

import time

import pytest

from planner import InfeasibleError, PlanningWarning, SolveOptions, Table, TimeLimitError, plan
from planner.api import grouping
from planner.inputs.arguments import Arguments

TABLES = [Table("a", 10**6, 64, pooling_factors=10), Table("b", 10**5, 32, pooling_factors=1)]
SECONDS_OF_A_SEARCH = 100


class Clock:
    def __init__(self):
        self.now, self.searches = 0.0, []


@pytest.fixture
def clock(monkeypatch):
    """Each search takes the same time, or fails at its deadline if that comes first."""
    clock, solve = Clock(), grouping.solve_problem

    def slow(problem, options, *others, deadline, **named):
        clock.searches.append((problem.cluster.replication, options.gap))
        end = clock.now + SECONDS_OF_A_SEARCH
        if end > deadline:
            clock.now = max(clock.now, deadline)
        try:
            return solve(problem, options, *others, deadline=deadline, **named)
        finally:
            clock.now = max(clock.now, min(end, deadline))

    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(grouping, "solve_problem", slow)
    return clock


def planned(limit, tables=TABLES, **arguments):
    job = {"world_size": 16, "optimizer": "sgd", "use": "tw:fused", "replicas": "auto"}
    return plan(tables, "h100", options=options_of(limit), **job | arguments)


def options_of(limit):
    return SolveOptions(time_limit=limit, effort=0.05)


def test_with_time_to_spare_no_search_is_repeated(clock):
    made = planned(10**6)
    assert len(set(clock.searches)) == len(clock.searches) > len(made.replica_options) > 3
    assert made._result.options == options_of(10**6)
    assert not any("time limit" in warning for warning in made.warnings)


@pytest.mark.parametrize(("limit", "tried"), [(150, 1), (450, 2), (650, 3)])
def test_the_groupings_share_the_limit(clock, limit, tried):
    with pytest.warns(PlanningWarning, match=f"{limit} s cut the choice .* with {tried} of"):
        made = planned(limit)
    assert clock.now <= limit
    assert made.replica_options.step_ms.count() == len(made.replica_options) == tried
    assert made._result.options == options_of(limit)
    assert sum("cut the choice" in warning for warning in made.warnings) == 1


def test_time_is_kept_for_another_policy(clock):
    made = planned(450, policy="headroom")
    assert (made.policy, clock.now <= 450) == ("headroom", True)
    assert any("cut the choice" in warning for warning in made.warnings)


def test_a_plan_is_returned_even_if_no_time_is_left_for_its_policy(clock):
    with pytest.warns(PlanningWarning, match="left no time for the policy headroom"):
        made = planned(150, policy="headroom")
    assert (made.policy, clock.now) == ("fastest", 150)


def test_a_replan_judges_the_old_groups_within_the_same_limit(clock):
    old = planned(10**6, replicas=4, sync_every=1)
    start = clock.now
    new = old.replan(replicas="auto", options=options_of(150), measured_step_ms=10**6)
    found = new.replanning
    assert clock.now - start <= 150
    assert (found.replicas, found.faults, found.advice) == ((4, 1), [], "keep")
    assert found.old_step_ms == new.step_ms == old.step_ms
    assert new.whole_step_ms == pytest.approx(10**6)
    assert any("cut the search short" in warning for warning in new.warnings)


def test_only_the_returned_plan_warns_and_only_once(clock):
    with pytest.warns(PlanningWarning) as heard:
        made = planned(10**6, optimizer=None, slowdown="5%")
    assert [str(one.message) for one in heard] == made.warnings
    assert len(set(made.warnings)) == len(made.warnings) >= 2


def test_without_any_plan_the_error_gives_the_cause(clock):
    with pytest.raises(TimeLimitError, match="time limit of 50 s"):
        planned(50)
    assert clock.now == 50
    with pytest.raises(InfeasibleError):
        planned(10**6, [Table("huge", 10**9, 128)])


def test_reading_the_inputs_counts(clock, monkeypatch):
    prepared = Arguments.prepared

    def slowly(job):
        clock.now += 500
        return prepared(job)

    monkeypatch.setattr(Arguments, "prepared", slowly)
    with pytest.raises(TimeLimitError, match="time limit of 400 s"):
        planned(400, replicas=None)
