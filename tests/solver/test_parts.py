"""Each part of the search on its own: the LP, the master model, the local search and the log.

The model with named ranks settles every job that is small enough for brute force, and so would
hide their faults. Here it is kept from doing so.
"""

import logging
import math
import re
from dataclasses import replace

import numpy as np
import pytest

from planner import InfeasibleError, Plan, SolveOptions, Table
from planner.candidates.menus import MenuCache
from planner.pipeline import solve_problem
from planner.problem.traits import traits_of
from planner.solver.engine import Engine
from planner.solver.goal import Goal
from planner.solver.local_search import LocalSearch
from planner.solver.parameters import Parameters
from planner.solver.policies.stable import renumbered
from planner.solver.pooled import prices_of
from planner.solver.search import Search
from planner.solver.selection import selection_of
from planner.solver.variant import Variant
from support.brute_force import EXACT, SLACK, THEMES, cases
from support.jobs import GIB, gpu, problem_for, sized

UNAIDED = Parameters(small_model=0)
BRIEF = SolveOptions(gap=0, effort=0.25)
WHOLE = {"*": "table_wise:fused"}


def search_of(problem, parameters=UNAIDED):
    variant = Variant(problem, traits_of(problem), MenuCache(), narrow=True, twins=True)
    engine = Engine(EXACT, lambda *_: None, parameters)
    return Search(variant.fully_opened().space, engine)


def bounds_of(problem, parameters=UNAIDED):
    """That of the LP, and that of the master model."""
    search = search_of(problem, parameters)
    pooled_ms = prices_of(search.space, Engine(EXACT, lambda *_: None, parameters)).bound_ms
    search.prove()
    return pooled_ms, search.incumbent.bound_ms


def solved(problem, parameters=UNAIDED, options=BRIEF):
    return Plan(solve_problem(problem, options, [], parameters=parameters))


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.slow
def test_no_plan_beats_the_bound_of_the_lp_or_of_the_master_model(theme):
    closer = tight = 0
    for label, oracle in cases(theme, 0):
        if oracle.fastest:
            pooled_ms, master_ms = bounds_of(oracle.problem)
            assert pooled_ms <= master_ms * SLACK <= oracle.least_ms * SLACK**2, label
            closer += master_ms > 1.001 * pooled_ms
            tight += master_ms > 0.99 * oracle.least_ms
    assert closer >= 3
    assert tight >= 8


@pytest.mark.slow
def test_the_rounds_alone_give_the_right_verdict_and_nearly_always_the_best_plan():
    excess = []
    for label, oracle in (one for theme in THEMES for one in cases(theme, 0, size=6)):
        if not oracle.fastest:
            with pytest.raises(InfeasibleError):
                solved(oracle.problem)
            continue
        result = solved(oracle.problem)
        assert result.lower_bound_ms <= oracle.least_ms * SLACK, label
        found_ms = oracle.ms_with_margins[oracle.index_of(result._result.placements)]
        excess.append(found_ms / oracle.least_ms_with_margins - 1)
    assert len(excess) >= 24
    assert sum(one > 0.001 for one in excess) <= 2
    assert max(excess) < 0.05


def busy_tables(*ids):
    return [Table(f"t{i}", 10**4, 64, pooling_factors=count) for i, count in enumerate(ids)]


def test_the_local_search_finds_the_even_split_that_largest_first_misses():
    problem = problem_for(busy_tables(3000, 3000, 2000, 2000, 2000), gpu(), rules=WHOLE)
    assert sorted(solved(problem).ranks.num_shards) == [2, 3]
    assert solved(problem).gap < 0.001


def test_the_master_model_knows_that_a_rank_takes_whole_pieces():
    problem = problem_for(busy_tables(*[1000] * 5), gpu(), 4, rules=WHOLE, cost_model="torchrec")
    pooled_ms, master_ms = bounds_of(problem)
    assert master_ms == pytest.approx(solved(problem).step_ms, rel=1e-3)
    assert master_ms / pooled_ms == pytest.approx(2 / (5 / 4), rel=1e-3)


def test_the_master_model_knows_that_a_busy_rank_cannot_send_its_share_of_the_outputs():
    tables = [Table(f"t{i}", 10**4, 256, pooling_factors=1) for i in range(14)]
    tables.append(Table("busy", 10**4, 16, pooling_factors=100))
    problem = problem_for(tables, gpu(), rules=WHOLE, batch=8192, objective="critical_path")
    step_ms = solved(problem, Parameters(), EXACT).step_ms
    assert 0.99 * step_ms < bounds_of(problem)[1] <= step_ms * SLACK
    assert bounds_of(problem, replace(UNAIDED, largest_tables=0))[1] < 0.9 * step_ms


def test_renumbering_hosts_and_ranks_brings_a_plan_back_to_its_old_weights():
    tables = [sized(f"t{i}", 1 + i / 8) for i in range(16)]
    search = search_of(problem_for(tables, gpu(), 16, 4, rules=WHOLE))
    search.run()
    plan, space = search.incumbent.best, replace(search.space, move_cost=np.ones(16))
    old = [(3 - start // 4) * 4 + (start + 1) % 4 for (start,) in plan.starts]
    held = np.eye(16, dtype=bool)[old]
    assert renumbered(space, plan, held) == [(rank,) for rank in old] != plan.starts


def test_a_fast_host_cannot_borrow_the_memory_of_a_slow_one():
    tables = [sized(f"t{i}", 1, pooling_factors=100) for i in range(12)]
    hosts = [gpu(2.5, memory_bandwidth="3000GB/s"), gpu(40, memory_bandwidth="300GB/s")]
    problem = problem_for(tables, hosts, 4, 2, rules=WHOLE)
    result = solved(problem)
    assert result.ranks.num_shards.tolist() == [2, 2, 4, 4]
    assert bounds_of(problem)[1] == pytest.approx(result.step_ms, rel=1e-3)


def test_naming_the_hosts_proves_that_pieces_do_not_fit_where_all_memory_together_would_do():
    tables = [sized(f"t{i}", 20) for i in range(3)]
    rules = {"*": "table_wise:fused_uvm"}
    problem = problem_for(tables, gpu(1, host_memory=35 * GIB), 4, 2, rules=rules)
    assert bounds_of(problem)[1] == math.inf
    assert bounds_of(problem, replace(UNAIDED, named_hosts=0))[1] < math.inf


@pytest.mark.parametrize(("ids", "repairs"), [((5, 3, 2), False), ((6, 2, 2), True)])
def test_the_local_search_changes_a_type_only_where_it_falls_short_of_the_master(ids, repairs):
    use = "table_wise|row_wise:fused"
    problem = problem_for(
        busy_tables(*np.multiply(ids, 1e4)), gpu(), use=use, cost_model="torchrec"
    )
    search, engine = search_of(problem), Engine(EXACT, lambda *_: None, UNAIDED)
    space, prices = search.space, prices_of(search.space, engine)
    whole = np.flatnonzero([one.sharding_type == "table_wise" for one in space.candidates])
    # What the whole tables would take if they spread evenly.
    expected_ms = 1.01 * prices.cost[whole].sum()
    selection = selection_of(space, whole[space.menu_of], expected_ms)
    selection = selection._replace(expected_ms=expected_ms)
    local = LocalSearch(space, prices, selection, Goal(), engine, np.random.default_rng(0))
    for _ in range(3):
        local.run(UNAIDED.turn, search.incumbent)
    assert local.best.step_ms < 1.1 * expected_ms
    assert (local.best.repaired > 0) == repairs


def test_the_log_has_a_line_for_each_round_and_is_silent_unless_asked(caplog):
    problem = problem_for(busy_tables(*range(10, 200, 17)), gpu(), 8)
    with caplog.at_level(logging.INFO):
        solved(problem, options=SolveOptions(effort=0.05))
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "planner.solver"):
        result = solved(problem, options=SolveOptions(gap=0))
    rounds = re.findall(r"round (\d+), .* best (\S+) ms, bound (\S+) ms", caplog.text)
    assert [int(number) for number, _, _ in rounds[:2]] == [1, 2]
    assert float(rounds[-1][1]) == pytest.approx(result.step_ms, rel=1e-3)
    assert float(rounds[-1][2]) <= result.lower_bound_ms * 1.001
    assert re.search(r"changed the type or kernel of \d+ of 12 tables", caplog.text)
