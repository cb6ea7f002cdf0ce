"""Two plans are compared by one cost model, whichever each was made with."""

import json
from pathlib import Path

import pytest

from hardware_profiles.fitted import with_defaults
from planner import Plan, Rule, Table, load_profile
from planner.report.wording import format_ms
from support.command import shardplan
from support.jobs import quick_plan
from support.text import words

SAMPLES = Path(__file__).parents[1] / "samples"
TABLES = [Table("hot", 10**6, 16, pooling_factors=100), Table("untold", 10**6, 512)]
RULES = {
    table.name: Rule(sharding_types=["table_wise"], ranks=[rank])
    for rank, table in enumerate(TABLES)
}


def pinned(hardware="a100-80gb", **changes):
    job = {"cost_model": "auto", "objective": "critical_path", "optimizer": "adagrad"}
    return quick_plan(TABLES, hardware, constraints=RULES, **job | changes)


def a100_with(**prices):
    default = with_defaults(None, "cuda", 1)
    steps = default.steps.model_copy(update={"ns": default.steps.ns.model_copy(update=prices)})
    return load_profile("a100-80gb").replace(
        calibration=default.model_copy(update={"steps": steps})
    )


def released(name="a100-80gb"):
    """The profile with the default prices of plan format 3."""
    cluster = Plan.from_json(SAMPLES / "plan-v3-replicas.json")._result.problem.cluster
    return load_profile(name).replace(calibration=cluster.calibration)


OTHER_WAYS = [{"hardware": released()}, {"cost_model": "torchrec"}]


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_the_same_placements_differ_by_nothing(way):
    usual, other = pinned(), pinned(**way)
    assert other.step_ms != pytest.approx(usual.step_ms, rel=0.01)
    assert other.diff(usual).step_change_ms == usual.diff(other).step_change_ms == 0
    assert other.diff(usual).to_dict()["old"]["step_ms"] == usual.step_ms
    stated = format_ms(other.step_ms)
    assert f"old plan was made with another cost model, by which it states {stated}" in words(
        other.diff(usual)
    )


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_devices_compare_alike_whichever_release_planned_for_them(way):
    gain = pinned().step_ms - pinned("h100").step_ms
    assert pinned(**way).diff(pinned("h100")).step_change_ms == pytest.approx(-gain)
    assert pinned("h100").diff(pinned(released())).step_change_ms == pytest.approx(gain)


def test_two_plans_of_an_earlier_release_keep_their_estimates():
    old, new = pinned(released()), pinned(released("h100"))
    assert old.diff(new).step_change_ms == new.step_ms - old.step_ms
    assert pinned(cost_model="torchrec").diff(new).to_dict()["old"]["step_ms"] == pinned().step_ms


def test_the_corrected_link_of_a_b200_is_no_change():
    today = pinned("b200", use="table_wise:fused_uvm", measured_step_ms=500)
    saved = json.loads(today.to_json())
    saved["problem"]["cluster"]["host_speeds"][0]["host_link"] *= 2
    old = Plan.from_json(json.dumps(saved))
    assert old.step_ms < 0.9 * today.step_ms
    assert old.diff(today).step_change_ms == 0
    again = old.replan(hardware="b200", measured_step_ms=500)
    assert again.replanning.planned_step_ms == today.step_ms
    assert again.whole_step_ms == pytest.approx(500)
    as_saved = load_profile("b200").replace(host_link_bandwidth="128GB/s", peak_tflops=None)
    assert old.replan(hardware=as_saved, measured_step_ms=500).whole_step_ms == pytest.approx(500)


@pytest.mark.parametrize("way", OTHER_WAYS)
def test_todays_defaults_are_not_taken_for_growth(way, tmp_path):
    old, today = pinned(**way), pinned()
    assert today.step_ms > 1.01 * old.step_ms
    old.to_json(tmp_path / "plan.json")
    line = f"check {tmp_path}/plan.json --hardware a100-80gb --cost-model auto --slowdown 1% --json"
    verdict = shardplan(line).json
    assert verdict["holds"]
    assert verdict["planned_step_ms"] == verdict["step_ms"] == today.step_ms
    again = old.replan(hardware="a100-80gb", cost_model="auto").replanning
    assert again.planned_step_ms == again.old_step_ms == today.step_ms


def test_a_slower_calibration_is_growth():
    old, slower = pinned(), pinned(a100_with(id=5.0))
    assert old.diff(slower).step_change_ms == slower.step_ms - old.step_ms > 0
    again = old.replan(hardware=a100_with(id=5.0)).replanning
    assert again.planned_step_ms == old.step_ms < again.old_step_ms


@pytest.mark.parametrize("hardware", ["h100", "cpu"])
def test_another_device_still_shows_as_a_change(hardware):
    old, new = pinned(hardware), pinned()
    assert old.diff(new).step_change_ms == pytest.approx(new.step_ms - old.step_ms)
    assert "was made" not in words(old.diff(new))


def test_a_measured_step_survives_a_cost_model_that_guesses_other_pooling_factors():
    first = pinned(cost_model="torchrec", measured_step_ms=500)
    assert first.replan(cost_model="auto").whole_step_ms == pytest.approx(500, abs=1e-9)


@pytest.mark.parametrize("file", sorted(SAMPLES.glob("plan-*.json")), ids=lambda file: file.stem)
def test_a_released_plan_compares_with_itself_and_with_a_new_one(file):
    saved, new = Plan.from_json(file), pinned()
    assert saved.diff(saved).step_change_ms == 0
    assert "was made" not in words(saved.diff(saved))
    assert saved.diff(new).to_dict()["new"]["step_ms"] == new.step_ms
    assert new.diff(saved).to_dict()["new"]["step_ms"] >= saved.step_ms
