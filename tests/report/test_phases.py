"""The phases of a step, on hand-placed plans: their sum, and what each view says of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from planner import Plan, Table
from planner.cost.shared_caches import step_ms_at
from support.plans import CROSSED, PLANS, by_hand, under
from support.text import words

PHASED = under(CROSSED, "critical_path")
SAMPLES = Path(__file__).parents[1] / "samples"


def sample(name):
    return under(Plan.from_json(SAMPLES / f"plan-{name}.json"), "critical_path")


def test_each_phase_lasts_as_long_as_its_own_slowest_rank():
    shards, phases = PHASED.shards, PHASED.phases.set_index("phase")
    whole = shards[shards.sharding_type == "table_wise"]
    for name, slowest, ms in [
        ("lookups", 0, shards.groupby("rank").lookup_ms.sum()),
        ("table_wise outputs", 1, whole.groupby("rank").comms_ms.sum()),
    ]:
        ms, row = ms.reindex(range(4), fill_value=0), phases.loc[name]
        waits = ms.max() - ms.drop(slowest).mean()
        assert row.slowest_rank == slowest
        assert [row.ms, row.mean_ms, row.waiting_ms] == pytest.approx([ms.max(), ms.mean(), waits])
    assert (PHASED.ranks.waiting_ms > 0).all()


def test_the_slowest_rank_is_the_case_of_one_phase():
    (row,) = CROSSED.phases.itertuples()
    assert (row.activity, row.slowest_rank, row.ms) == ("all", 0, CROSSED.step_ms)


@pytest.mark.parametrize("name", ["v3", "v3-inference", "v3-replicas", "v4"])
def test_the_phases_and_the_fixed_cost_make_the_step(name):
    plan = sample(name)
    assert plan.phases.ms.sum() == pytest.approx(plan.step_ms)
    assert plan.phases.mean_ms.sum() == pytest.approx(plan.ranks.step_ms.mean())
    usage = plan._usage
    assert usage.critical_ms.sum() + usage.fixed_ms == pytest.approx(plan.step_ms)
    assert step_ms_at(usage, np.full(len(usage.ranks), np.nan)) == plan.step_ms


def test_the_sync_of_replicas_is_a_phase():
    plan = sample("v3-replicas")
    assert list(plan.phases.query("activity == 'sync'").ms) == [plan.ranks.sync_ms.max()]
    assert plan._usage.synced_step_ms == plan.step_ms
    assert "the embedding time includes that" in words(plan)
    in_total = under(plan, "slowest_rank")
    ranks = in_total.ranks
    waited = (ranks.step_ms - ranks.sync_ms).max() + ranks.sync_ms.max()
    assert in_total._usage.synced_step_ms == pytest.approx(waited)


def test_each_collection_exchanges_on_its_own():
    tables = [Table("a", 99, 8), Table("b", 99, 8, sequence=True), Table("c", 99, 8, module="ebc")]
    plan = under(by_hand([(t, "table_wise", [i]) for i, t in enumerate(tables)]), "critical_path")
    outputs = plan.phases.query("activity == 'outputs'")
    ranks = dict(zip(outputs.collection, outputs.slowest_rank, strict=True))
    assert ranks == {"pooled tables": 0, "sequences of width 8": 1, "ebc": 2}


def test_the_summary_names_the_phase_the_rank_and_the_wait():
    waits = PHASED.phases.set_index("phase").waiting_ms
    for text in (words(PHASED), PHASED._repr_html_()):
        assert "ms on the critical path" in text
        assert "The longest phase, lookups, takes 72%" in text
        assert f"Rank 0 is its slowest, and the others wait {waits['lookups']:.4f} ms" in text
    assert f"28% 1 {waits['table_wise outputs']:.4f}" in words(PHASED)
    assert "'deep' adds the most time: 72%" in words(PHASED)
    assert "and about as long on every rank" in words(PLANS["cpu, phased"])
    assert "The others wait" in words(CROSSED)


def test_an_explanation_says_where_a_table_holds_up_the_step():
    broad = words(PHASED.explain("broad"))
    assert "ms in table_wise outputs, where rank 1 is the slowest" in broad
    assert "ms in lookups" not in broad
    assert "This table's part: none" in words(CROSSED.explain("broad"))


def test_a_diff_sets_the_phases_side_by_side():
    ms = PHASED.phases.set_index("phase").ms["table_wise outputs"]
    assert f"table_wise outputs {ms:.4f} 1 {ms:.4f} 1" in words(CROSSED.diff(PHASED))


def test_a_workbook_has_the_phases(tmp_path):
    plan = sample("v4")
    plan.to_spreadsheet(tmp_path / "plan.xlsx")
    sheet = pd.read_excel(tmp_path / "plan.xlsx", "phases")
    assert sheet.ms.sum() == pytest.approx(plan.step_ms)
    assert list(sheet[sheet.slowest_rank.isna()].phase) == ["fixed cost"]
