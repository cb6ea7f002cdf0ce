import json
from unittest import mock

import pandas as pd
import pytest

from planner import Table
from planner.report.frames import Frame
from planner.report.wording import shortened_apart
from support.jobs import quick_plan
from support.plans import PLANS

every_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)


@every_plan
def test_the_frames_agree_with_each_other(plan):
    tables, shards, ranks = plan.tables, plan.shards, plan.ranks
    assert list(ranks.step_ms + ranks.waiting_ms) == pytest.approx([plan.step_ms] * len(ranks))
    assert plan.phases.ms.sum() == pytest.approx(plan.step_ms)
    if plan.objective == "slowest_rank":
        assert ranks.step_ms.max() == plan.step_ms
    for column in shards.filter(regex="_(ms|bytes)$"):
        on_ranks = ranks[column.replace("total_ms", "step_ms")]
        assert [tables[column].sum(), on_ranks.sum()] == pytest.approx([shards[column].sum()] * 2)
    split = shards[shards.sharding_type != "data_parallel"]
    covered = (split.rows * split["columns"]).groupby(split.table).sum()
    sizes = (tables.num_embeddings * tables.embedding_dim).set_axis(tables.table)
    assert covered.to_dict() == sizes[covered.index].to_dict()


@every_plan
def test_the_parts_sum_to_the_totals(plan):
    for frame in (plan.tables, plan.shards, plan.ranks.rename(columns={"step_ms": "total_ms"})):
        for total, parts in {
            "total_ms": "lookup_ms + comms_ms",
            "lookup_ms": "forward_lookup_ms + backward_lookup_ms + prefetch_ms",
            "comms_ms": "forward_comms_ms + backward_comms_ms",
        }.items():
            assert list(frame.eval(parts)) == pytest.approx(list(frame[total]))
        parts = "weight_bytes + optimizer_bytes + cache_bytes + buffer_bytes + margin_bytes"
        assert list(frame.eval(parts)) == list(frame.device_bytes + frame.host_bytes)
        assert frame.margin_bytes.any() == (plan is PLANS["margin"])


@every_plan
def test_use_reserve_and_free_memory_sum_to_the_capacity(plan):
    ranks = plan.ranks
    on_device = ranks.device_bytes + ranks.reserved_device_bytes + ranks.free_device_bytes
    assert list(on_device) == list(ranks.device_capacity_bytes)
    used = ranks.groupby("host").host_bytes.transform("sum")
    on_host = used + ranks.reserved_host_bytes + ranks.free_host_bytes
    assert list(on_host) == list(ranks.host_capacity_bytes)


def test_prefetch_the_cpu_reserve_and_overflow_have_their_columns():
    assert list(PLANS["offloaded"].tables.query("prefetch_ms > 0").table) == ["cached"]
    assert list(PLANS["cpu"].ranks.reserved_host_bytes) == pytest.approx([0.15 * 2**37] * 4)
    assert list(PLANS["overflowing"].ranks.query("free_device_bytes < 0")["rank"]) == [1]


@every_plan
def test_the_summary_survives_json(plan):
    summary = plan._summary()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert summary["ranks"][summary["slowest_rank"]]["step_ms"] == plan.ranks.step_ms.max()
    assert sum(phase["ms"] for phase in summary["phases"]) == pytest.approx(summary["step_ms"])
    assert summary["fits"] == (plan is not PLANS["overflowing"])


@pytest.mark.parametrize("name", ["tables", "shards", "ranks"])
def test_a_displayed_frame_shows_every_column_and_no_mathematics(name):
    with pd.option_context("display.max_columns", 20):
        frame = getattr(PLANS["hostile"], name).sort_values("device_bytes").head()
        for shown in (frame._repr_html_(), repr(frame)):
            assert all(column in shown for column in frame.columns)
        assert "mathjax_ignore" in frame._repr_html_()
        assert pd.get_option("display.html.use_mathjax")
    with pd.option_context("display.max_columns", 4):
        assert "lookup_ms" not in repr(frame)


def test_a_frame_shows_control_characters_as_text_and_long_names_apart():
    stem = "user_history_" * 6
    names = ["a\x1b[2J", f"{stem}clicks_{stem}", f"{stem}orders_{stem}"]
    tables = quick_plan([Table(name, 1000, 64) for name in names]).tables
    for frame in (tables, tables.set_index("table")):
        for shown in (repr(frame), frame._repr_html_()):
            assert "\x1b" not in shown
            assert all(part in shown for part in (r"a\x1b[2J", "clicks", "orders"))
    assert tables.table.tolist() == names


def test_a_long_frame_escapes_the_rows_that_it_shows_and_reads_no_others():
    frame = Frame({"table": [f"t{index}\x1b" for index in range(1000)]})
    with mock.patch("planner.report.frames.shortened_apart", wraps=shortened_apart) as cut:
        shown = repr(frame)
    assert len(cut.call_args.args[0]) <= 2 * pd.get_option("display.max_rows")
    assert all(text in shown for text in (r"t0\x1b", r"t999\x1b", "1000 rows"))
    with pd.option_context("display.max_rows", None):
        assert r"t500\x1b" in repr(frame)


@pytest.mark.parametrize("name", ["phases", "rules", "replica_options"])
def test_every_frame_of_a_plan_is_displayed_alike(name):
    assert isinstance(getattr(PLANS["hostile"], name), Frame)
