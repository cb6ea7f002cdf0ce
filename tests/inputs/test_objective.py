"""`objective` reaches the problem by every way in, and two plans are compared by one sum."""

import json

import pytest

from planner import InputError, Table, fewest_devices, plan, sweep
from support.command import shardplan
from support.jobs import QUICK, quick_plan
from support.plans import CROSSED, under
from support.text import words

TABLES = [Table("a", 10**6, 64, pooling_factors=20), Table("b", 10**5, 32, pooling_factors=1)]
JOB = (
    "tables: [{name: a, num_embeddings: 1000, embedding_dim: 64}]\nhardware: h100\nworld_size: 2\n"
)
OLD, NEW = CROSSED, under(CROSSED, "critical_path")


@pytest.mark.parametrize(
    ("given", "objective"),
    [
        ({"cost_model": None}, "critical_path"),
        ({"cost_model": "torchrec"}, "slowest_rank"),
        ({"cost_model": "torchrec", "objective": "CRITICAL_PATH"}, "critical_path"),
        ({"cost_model": "auto", "objective": "slowest_rank"}, "slowest_rank"),
    ],
)
def test_the_default_follows_the_cost_model(given, objective):
    assert quick_plan(TABLES, **given).objective == objective


@pytest.mark.parametrize(
    ("value", "message"),
    [("critical", "Did you mean 'critical_path'"), (3, "Choose from"), ([], "Choose from")],
)
def test_a_mistyped_objective_is_refused(value, message):
    with pytest.raises(InputError, match=f"objective .* is unknown. {message}"):
        quick_plan(TABLES, objective=value)


def test_a_job_file_sets_it_and_a_flag_overrides_that(tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(f"{JOB}objective: slowest_rank\n")
    assert plan(job, options=QUICK).objective == "slowest_rank"
    shardplan(f"plan {job} --objective critical_path -o {tmp_path}/plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert saved["problem"]["objective"] == "critical_path"
    swept = shardplan(f"sweep {job} --over world_size=1 --objective critical_path --json")
    assert swept.json["objective"] == "critical_path"
    job.write_text(f"{JOB}objective: slowest\n")
    with pytest.raises(InputError, match="Did you mean 'slowest_rank'"):
        plan(job)


@pytest.mark.parametrize(
    ("made", "given", "objective"),
    [
        ({"cost_model": "auto", "objective": "slowest_rank"}, {}, "slowest_rank"),
        ({"objective": "critical_path"}, {"cost_model": "torchrec"}, "critical_path"),
        ({}, {"objective": "critical_path"}, "critical_path"),
        ({}, {"cost_model": "auto"}, "critical_path"),
        ({"cost_model": "auto"}, {"cost_model": "torchrec"}, "slowest_rank"),
    ],
)
def test_a_saved_job_keeps_it_unless_the_cost_model_changes(made, given, objective):
    saved = quick_plan(TABLES, **made)
    assert sweep(saved, over={"world_size": [4]}, **given).plans[0].objective == objective
    assert fewest_devices(saved, **given).objective == objective


def test_check_does_not_take_another_objective_for_growth(tmp_path):
    OLD.to_json(tmp_path / "plan.json")
    assert NEW.step_ms > 1.1 * OLD.step_ms
    line = f"check {tmp_path}/plan.json --slowdown 1% --json"
    for flag, priced in (("", OLD), ("--objective critical_path", NEW)):
        verdict = shardplan(f"{line} {flag}").json
        assert (verdict["holds"], verdict["objective"]) == (True, priced.objective)
        assert verdict["step_ms"] == verdict["planned_step_ms"] == priced.step_ms


def test_plans_for_different_objectives_are_compared_by_the_critical_path():
    for diff, side in ((OLD.diff(NEW), "old"), (NEW.diff(OLD), "new")):
        assert (diff.objective, diff.step_change_ms) == ("critical_path", 0)
        assert diff.to_dict()[side]["step_ms"] == NEW.step_ms
        assert f"critical path. The {side} plan was made for the slowest rank" in words(diff)
    assert "both are estimated on the slowest rank" in words(OLD.diff(OLD))


@pytest.mark.parametrize("objective", ["critical_path", "slowest_rank"])
def test_an_audit_prices_both_plans_by_it(objective, request, tmp_path):
    log = request.config.rootpath / "examples" / "train.log"
    both = shardplan(
        f"audit {log} --hardware a100-80gb --optimizer sgd --objective {objective} --effort 0.01 "
        f"--theirs {tmp_path}/theirs.json --json"
    ).json
    theirs = json.loads((tmp_path / "theirs.json").read_text())
    assert both["objective"] == theirs["problem"].get("objective", "slowest_rank") == objective
    assert both["diff"]["old"]["step_ms"] == both["theirs"]["step_ms"] == theirs["step_ms"]


@pytest.mark.parametrize("objective", ["critical_path", "slowest_rank"])
def test_the_drop_in_planner_and_an_import_take_it(objective):
    from torchrec.distributed.planner import Topology

    from planner import CpSatPlanner, Plan
    from support.models import Model

    model = Model([Table("a", 1000, 64, module="ebc")])
    planner = CpSatPlanner(Topology(2, "cuda"), objective=objective, options=QUICK)
    theirs = planner.plan(model)
    imported = Plan.from_torchrec(
        theirs, model, "h100", batch_size=8, world_size=2, objective=objective
    )
    assert planner.result.objective == imported.objective == objective
    assert imported.compare_with_torchrec(model).theirs.objective == objective
