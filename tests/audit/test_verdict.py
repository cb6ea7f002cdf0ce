"""The verdict at the top of an audit."""

import re
import shlex
from pathlib import Path

import pytest

from benchmarks.built_trace import Job
from planner import Dense, Plan, Table, read_trace
from planner.audit.comparison import Comparison, PlannerRuns
from planner.problem.problem import Anchor
from support.command import shardplan
from support.jobs import gpu, placed, sized
from support.plans import by_hand, changed
from support.text import words
from support.traces import written

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.log"
AUDIT = f"audit {EXAMPLE} --hardware a100-80gb --optimizer adagrad --effort 0.02"
HEADLINES = {
    "switch": "Switch: ",
    "keep": "Keep your plan: ",
    "faulty": "Your plan is faulty: ",
    "measure": "Measure first: ",
}


def compared(theirs, ours, tables=None, **job):
    """Each plan is a rank for each of the tables, which lie whole on 2 devices."""
    tables = tables or [Table(f"t{i}", 10**6, 128, pooling_factors=20) for i in range(len(ours))]
    job = {"world": 2, "batch": 8192, "cost_model": "auto", "objective": "critical_path"} | job
    new = by_hand([(t, "table_wise", [r]) for t, r in zip(tables, ours, strict=True)], **job)
    old = [placed(t, "table_wise", [rank]) for t, rank in zip(tables, theirs, strict=True)]
    old = changed(new, placements=tuple(old), imported=True)
    return Comparison(PlannerRuns(new._result, 1.0, old._result, 1.0, None, []), Plan)


def halves(count, first=None):
    first = count // 2 if first is None else first
    return [0] * first + [1] * (count - first)


@pytest.mark.parametrize(
    ("on_first_rank", "advice"), [(60, "switch"), (38, "measure"), (31, "keep"), (30, "keep")]
)
def test_the_first_line_follows_the_gain(on_first_rank, advice):
    both = compared(halves(60, on_first_rank), halves(60))
    found = both.to_dict()["verdict"]
    assert both.verdict == found["advice"] == advice
    assert found["gain_ms"] == pytest.approx(both.theirs.step_ms - both.ours.step_ms)
    assert (found["range_ms"][0] > 0) == (advice == "switch")
    assert str(both).startswith(HEADLINES[advice])
    assert re.search("<h3>(.*?)</h3>", both.to_html())[1].startswith(HEADLINES[advice])
    next_call = {"switch": ".rehearse()", "measure": ".measure()", "keep": "shardplan trace"}
    assert next_call[advice] in found["next"][-1]


def test_a_slower_plan_is_no_gain():
    said = words(compared(halves(2), [0, 0]))
    assert said.startswith("Keep your plan: shardplan found none that is faster.")
    assert "longer with shardplan" in said


def test_a_fault_outweighs_any_gain():
    tables = [sized(name, 10, pooling_factors=2) for name in "ab"]
    both = compared([0, 0], [0, 1], tables, hardware=gpu(16), anchor=Anchor(step_ms=10**6))
    assert str(both).startswith("Your plan is faulty: it overflows memory.")
    assert str(both).index("short") < str(both).index("Side by side")


def test_the_gain_is_set_against_the_whole_step():
    plans = [0] * 4, halves(4)
    gain_ms = compared(*plans).to_dict()["verdict"]["gain_ms"]
    assert "Share of the whole step: unknown" in str(compared(*plans))
    for times, advice in ((10, "switch"), (200, "keep")):
        both = compared(*plans, anchor=Anchor(step_ms=times * gain_ms))
        assert both.verdict == advice
        assert f"Share of the whole step: {1 / times:.1%} of" in str(both)
        assert both.ours.whole_step_ms == pytest.approx((times - 1) * gain_ms)
    floor = compared(*plans, dense=Dense(10**8, 1000, 10**6))
    share = gain_ms / floor.theirs.whole_step_ms
    assert f"at most {share:.1%}, as the step takes at least" in str(floor)


def unknown(count):
    return [Table(f"t{index}", 10**6, 128) for index in range(count)]


def test_a_gain_whose_sign_depends_on_the_guess_must_be_measured():
    tables = [*unknown(2), Table("known", 10**6, 128, pooling_factors=35)]
    both = compared([0, 1, 1], [0, 0, 1], tables)
    found = both.to_dict()["verdict"]
    assert (found["advice"], found["cause"]) == ("measure", "pooling_factors")
    least, most = found["pooling_range_ms"]
    assert found["range_ms"][0] < least < 0 < found["gain_ms"] <= most < found["range_ms"][1]
    assert "pooling_factor=1" in found["next"][0]
    assert str(both).splitlines()[1].startswith("Gain on a guess: ")
    ones = [Table(f"t{index}", 10**6, 128, pooling_factors=1) for index in range(2)]
    one_hot = compared([0, 1, 1], [0, 0, 1], [*ones, tables[-1]])
    assert found["one_hot_gain_ms"] == pytest.approx(one_hot.to_dict()["verdict"]["gain_ms"])
    change = re.search(r"\(.*? with shardplan\)", words(one_hot))[0]
    assert re.search(rf"are one-hot: \S+ ms of \S+ ms {re.escape(change)}", words(both))


def test_no_gain_on_a_guess_is_no_reason_to_keep_a_plan():
    assert compared(halves(4), halves(4), unknown(4)).verdict == "measure"
    long_step = compared(halves(4), halves(4), unknown(4), anchor=Anchor(step_ms=10**5))
    assert long_step.verdict == "keep"


def test_a_gain_that_holds_under_every_guess_is_taken():
    known = [Table(f"k{index}", 10**6, 128, pooling_factors=500) for index in range(8)]
    both = compared([0] * 9, halves(9), [*known, *unknown(1)])
    assert both.verdict == "switch"
    assert "over likely pooling factors of 1 table" in words(both)


@pytest.mark.slow
def test_a_guess_that_flips_the_sign_never_says_switch():
    audit = AUDIT.replace("train.log", "no_factors.log")
    guessed = shardplan(f"{audit} --json").json["verdict"]
    assert (guessed["advice"], guessed["cause"]) == ("measure", "pooling_factors")
    assert guessed["one_hot_gain_ms"] < 0 < guessed["gain_ms"]
    known = shardplan(f"{audit} --pooling-factor 1 --json").json["verdict"]
    assert (known["advice"], known["one_hot_gain_ms"]) == ("keep", None)


@pytest.mark.slow
def test_the_next_commands_save_plans_that_move_nothing_in_vain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keep, _, save, *timings = (
        re.search("`(.*?)`", step)[1]
        for step in shardplan(f"{AUDIT} --json").json["verdict"]["next"]
    )
    fresh = shardplan(f"{AUDIT} {save} --json").json
    today, ours = (Plan.from_json(shlex.split(command)[-1]) for command in timings)
    afresh = shardplan(f"{AUDIT.replace('audit', 'plan', 1)} --output afresh.json")
    assert afresh.code == 0
    afresh = Plan.from_json("afresh.json")
    assert ours.step_ms <= afresh.step_ms * (1 + 1e-6)
    assert today.diff(ours).moved_bytes < today.diff(afresh).moved_bytes / 2
    assert ours.policy == "fastest"

    kept = shardplan(f"{AUDIT} {keep} --json").json["verdict"]
    assert fresh["verdict"]["loses_state"]
    assert kept["loses_state"] == []
    assert kept["gain_ms"] < fresh["verdict"]["gain_ms"]


@pytest.mark.slow
def test_a_trace_gives_the_step_and_scales_the_gain(tmp_path):
    folder = written(tmp_path / "traces", Job())
    said = words(shardplan(f"{AUDIT} --trace {folder}").out)
    gain_ms, today_ms, percent = map(
        float, re.search(r"estimated (\S+) ms of (\S+) ms .*?\((\S+)% shorter", said).groups()
    )
    trace = read_trace(folder)
    assert today_ms == pytest.approx(trace.most_saved_ms, abs=0.01)
    assert gain_ms == pytest.approx(percent / 100 * today_ms, abs=0.01)
    assert f"of {trace.step_ms:.2f} ms Caution: the trace is of 2 ranks" in said
