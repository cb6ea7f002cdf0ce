"""The exported model, and CP-SAT alone on it, beside the usual search and brute force."""

import pickle

import pytest
from ortools.sat.python import cp_model

from planner import InputError, Plan, SolveOptions, Table
from support.brute_force import SLACK, THEMES, batches, cases, solved_or_none
from support.jobs import gpu, placed, problem_for, quick_plan, sized, unverified

TABLES = [Table(f"t{i}", 10 ** (2 + i), 64, pooling_factors=1 + 9 * i) for i in range(5)]
ALONE = SolveOptions(search="cp-sat", gap=0)
# The model rounds each shard's times down to nanoseconds.
ROUNDING_MS = 5e-5


def solved(model, **parameters):
    """The least step in ms, or None."""
    solver = cp_model.CpSolver()
    for name, value in {"num_workers": 1, **parameters}.items():
        setattr(solver.parameters, name, value)
    return solver.objective_value / 1e6 if solver.solve(model) == cp_model.OPTIMAL else None


def named(model):
    variables = enumerate(model.proto.variables)
    return {one.name: model.get_int_var_from_proto_index(index) for index, one in variables}


@pytest.mark.parametrize("hardware", ["h100", "h100-nccl", "ascend-910b", "cpu"])
def test_a_stock_solver_checks_the_hint_and_finds_the_plans_step(hardware):
    result = quick_plan(TABLES, hardware, 4)
    model = result.to_cp_model()
    assert len(model.proto.solution_hint.vars) == len(named(model)) == len(model.proto.variables)
    checked = solved(model, fix_variables_to_their_hinted_value=True)
    assert checked == pytest.approx(result.step_ms, abs=2e-5)


def test_a_users_constraint_costs_what_the_same_rule_does():
    job = {"use": "tw:fused|dense", "options": SolveOptions(gap=0)}
    model = quick_plan(TABLES, **job).to_cp_model()
    for table in ("t3", "t4"):
        model.add(named(model)[f"place[{table},table_wise:fused,width=64,rank=1]"] == 1)
    pinned = quick_plan(TABLES, constraints={"t[34]": {"ranks": [1]}}, **job)
    assert solved(model) == pytest.approx(pinned.step_ms, abs=2e-5)
    assert pinned.step_ms > 1.1 * quick_plan(TABLES, **job).step_ms
    assert {"device_memory", "no_rank_is_slower"} < {one.name for one in model.proto.constraints}


def test_the_check_fails_for_a_plan_that_overflows():
    tables = [sized("a", 10), sized("b", 10)]
    placements = tuple(placed(table, "table_wise", [0]) for table in tables)
    model = Plan(unverified(problem_for(tables, gpu(16)), placements)).to_cp_model()
    assert solved(model, fix_variables_to_their_hinted_value=True) is None
    assert solved(model) is not None


def with_stated_widths(theme, batch):
    """Without a `min_partition`, this model has narrow columns only as a last resort."""
    for label, oracle in cases(theme, batch, 12):
        if all(entry.rule.min_partition for entry in oracle.problem.entries):
            yield label, oracle


@pytest.mark.parametrize("batch", batches(1))
@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.slow
def test_cp_sat_alone_agrees_with_brute_force(theme, batch):
    for label, oracle in with_stated_widths(theme, batch):
        result = solved_or_none(oracle.problem, ALONE)
        assert (result is None) == (oracle.fastest is None), label
        if result:
            # The model knows no margins, but they may decide among the plans of several models.
            steps = (oracle.least_ms, oracle.preferred.usage.step_ms)
            assert min(abs(Plan(result).step_ms - ms) for ms in steps) <= ROUNDING_MS, label
            assert result.lower_bound_ms <= oracle.least_ms * SLACK, label
            assert result.lower_bound_ms >= oracle.least_ms * (1 - 1e-5) - ROUNDING_MS, label


@pytest.mark.parametrize("batch", batches(1))
@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.slow
def test_the_exported_model_prices_its_hint_and_has_the_least_step(theme, batch):
    for label, oracle in with_stated_widths(theme, batch):
        if oracle.fastest:
            slowest = next(oracle.plans(-oracle.step_ms))
            for _, placements, usage in (slowest, oracle.fastest):
                model = Plan(unverified(oracle.problem, placements)).to_cp_model()
                hinted_ms = solved(model, fix_variables_to_their_hinted_value=True)
                assert hinted_ms == pytest.approx(usage.step_ms, abs=ROUNDING_MS), label
            assert solved(model) == pytest.approx(oracle.least_ms, abs=ROUNDING_MS), label


def test_both_refuse_a_model_that_is_too_large():
    tables = [Table(f"t{i}", 10**6 + i, 128, pooling_factors=1) for i in range(100)]
    with pytest.raises(InputError, match=r"search='cp-sat' takes models of up to 200,000"):
        quick_plan(tables, world_size=256, options=ALONE)
    with pytest.raises(InputError, match=r"to_cp_model\(\) takes .* Narrow its choices"):
        quick_plan(tables, world_size=256).to_cp_model()


def test_a_plan_is_pickled_as_its_json():
    result = quick_plan(TABLES, options=ALONE)
    assert b"planner.problem" not in pickle.dumps(result)
    assert pickle.loads(pickle.dumps(result)) == result
