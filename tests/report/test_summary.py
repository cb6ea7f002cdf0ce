import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from IPython.lib.pretty import pretty
from rich.cells import cell_len

from planner import InputError, Plan, Table, load_profile
from planner.problem.result import PolicyOutcome
from planner.report.html import as_html
from planner.report.view import Bullets, View
from support.jobs import gpu, quick_plan, sized
from support.plans import HOSTILE, PLANS, by_hand, changed, named
from support.text import words


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_printing_stays_narrow_short_and_inert(plan):
    lines = str(changed(plan, warnings=(*HOSTILE, "☀\ufe0f" * 90) * 20)).split("\n")
    assert all(line.isprintable() for line in lines)
    assert max(map(cell_len, lines)) <= 100
    assert len(lines) < 90
    assert "! ... and 130 more: see Plan.warnings" in lines


def test_wide_names_keep_the_columns_in_line():
    rows = str(PLANS["hostile"]).split("\n")[-len(HOSTILE) :]
    assert len({cell_len(row.partition("1000x64")[0]) for row in rows}) == 1


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("offloaded", "Rank 2 is the slowest"),
        ("offloaded", "% lookup and"),
        ("offloaded", "'far', takes 100% (column_wise:fused_uvm, 2 of its 2 shards)"),
        ("offloaded", "Offloading 3 tables puts 86.88 GiB in host memory"),
        ("cpu", "% communication and"),
        ("cpu", "Estimated host memory of 2 hosts"),
        ("hostile", "Rank 0 is the only rank"),
        ("overflowing", "device memory overflows on 1 of 4 ranks. Rank 1 is 4.00 GiB short."),
        ("overflowing", "4.00 GiB over"),
        ("overflowing", "with no bound"),
        ("wide", "40 row_wise tables together take 98%"),
        ("wide", "fullest: rank 39"),
        ("wide", "50 cheaper tables"),
    ],
)
def test_text_and_html_say_what_limits_a_plan(name, phrase):
    assert phrase in words(PLANS[name])
    assert phrase in " ".join(Parsed(PLANS[name]._repr_html_()).texts)


def test_memory_is_called_nearly_full_only_when_it_is():
    choices = [(sized("a", 15.5), "table_wise", [0])]
    full, roomy = (words(by_hand(choices, gpu(gib), reserve=0)) for gib in (16, 17))
    assert "nearly full (over 95%) on 1 of 4 ranks" in full
    assert "100% of the used memory is weights" in full
    assert "nearly full" not in roomy


def test_a_full_device_among_roomy_ones_points_to_the_policy_headroom():
    def on(ranks, gib=16):
        choices = [(sized(f"t{rank}", 15.5), "table_wise", [rank]) for rank in range(ranks)]
        return by_hand(choices, gpu(gib), reserve=0)

    assert "The average rank is only 24% full. The policy headroom" in words(on(1))
    asked = changed(on(1), policy=PolicyOutcome(name="headroom", slowdown=0, fastest_ms=1))
    for plan in (on(4), on(1, gib=17), on(1, gib=15), asked, changed(on(1), imported=True)):
        assert "The average rank is only" not in words(plan)


def test_the_gap_is_stated_as_proven():
    plan = by_hand([(Table("a", 1000, 64), "table_wise", [0])])
    assert "within 25.00%" in words(changed(plan, lower_bound_ms=plan.step_ms * 0.75))
    assert "proven optimal" in words(changed(plan, lower_bound_ms=plan.step_ms))


def test_another_policy_states_its_slowdown():
    made = quick_plan([sized("a", 1), sized("b", 2)], policy="headroom", slowdown="7%")
    plan = Plan.from_json(made.to_json())
    assert (plan.policy, PLANS["saved"].policy) == ("headroom", "fastest")
    assert "headroom, within the allowed 7% slowdown of the fastest plan found" in words(plan)
    assert "Policy" not in words(PLANS["saved"])
    overtaken = plan._result.policy.model_copy(update={"fastest_ms": plan.step_ms / 2})
    assert "beyond the allowed 7%" in words(changed(plan, policy=overtaken))


def test_names_stay_text_in_html():
    plan = changed(PLANS["hostile"], warnings=tuple(HOSTILE))
    for markup in (plan._repr_html_(), plan.diff(named(["other"]))._repr_html_()):
        parsed = Parsed(markup)
        assert parsed.tags.count("script") == 2
        assert HOSTILE[0] not in markup
        assert {HOSTILE[0], HOSTILE[1], "\\x1b[31m\\n[bold]red\\u202e"} <= set(parsed.texts)


def test_quoted_commands_are_code_in_html_and_other_backticks_stay():
    said = "Run `shardplan measure <a>.json` for '`b`', or add `--trace PATH`."
    page = as_html(View("", [("Next", said)], [Bullets("Next", [said])]))
    marked = (
        "Run <code>shardplan measure &lt;a&gt;.json</code> for &#x27;`b`&#x27;, "
        "or add <code>--trace PATH</code>."
    )
    assert page.count(marked) == 2


def test_the_page_stands_alone(tmp_path):
    names = [*HOSTILE[:2], *(f"t{index}" for index in range(40))]
    page = named(names).to_html(tmp_path / "plan.html")
    assert (tmp_path / "plan.html").read_text("utf-8") == page
    parsed = Parsed(page)
    assert [link[:22] for link in parsed.links] == ["data:image/png;base64,"] * 3
    assert not re.search(r"url\(|@import", page)
    assert set(names[:30]) <= set(parsed.texts)


def test_a_saved_text_shows_as_one_line(tmp_path):
    plan = PLANS["cpu"]
    for save in (plan.diff(plan).to_html, plan.to_json):
        text = save(tmp_path / "out")
        assert text == save() == (tmp_path / "out").read_text("utf-8")
        assert pretty(text) == f"<{len(text):,} characters, written to '{tmp_path}/out'>"


@pytest.mark.parametrize(
    "names",
    [
        [f"{start}_{'x' * 120}" for start in ("user", "item")],
        [f"{'x' * 90}_{middle}_{'x' * 90}" for middle in ("user", "item")],
        ["x" * 200, "x" * 201, "x" * 202],
    ],
)
def test_long_names_that_differ_get_labels_that_do(names):
    rows = str(named(names)).split("\n")[-len(names) :]
    assert len({row.partition("1000x64")[0] for row in rows}) == len(names)


def test_altered_hardware_does_not_carry_the_bare_name():
    stock, choices = load_profile("a100-80gb"), [(sized("a", 1), "table_wise", [0])]
    for changes, name in [
        ({"devices_per_host": 4}, "a100-80gb"),
        ({"device_memory": "95GiB"}, "a100-80gb-altered"),
        ({"inter_host_bandwidth": "1GB/s"}, "a100-80gb-altered"),
        ({"device_memory": "95GiB", "name": "mine"}, "mine"),
    ]:
        assert f" x {name} (" in words(by_hand(choices, stock.replace(**changes)))


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.csv").write_text("old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(InputError, match=r"No space left on device\. Free some space"):
        PLANS["cpu"].to_spreadsheet(tmp_path / "plan.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_glance_imports_no_heavy_library():
    code = (
        "import sys; from planner import Plan\n"
        "plan = Plan.from_json(sys.argv[1]); str(plan), plan._repr_html_()\n"
        "print([name for name in ('torch', 'matplotlib', 'pandas') if name in sys.modules])"
    )
    command = [sys.executable, "-c", code, PLANS["saved"].to_json()]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "[]\n"


def test_ranks_that_hold_several_shards_are_listed_plainly():
    assert " 0,0,1,1 " in str(by_hand([(Table("a", 99, 128), "column_wise", [0, 0, 1, 1])]))
