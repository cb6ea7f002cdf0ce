from pathlib import Path

import pytest

from planner import Plan, Table
from support.jobs import quick_plan

SAMPLE = Plan.from_json(Path(__file__).parent / "samples" / "plan-v1.json")


def test_the_frames_agree_with_each_other():
    tables, shards, ranks = SAMPLE.tables, SAMPLE.shards, SAMPLE.ranks
    assert ranks.step_ms.max() == SAMPLE.step_ms
    assert list(ranks.lookup_ms + ranks.comms_ms) == pytest.approx(list(ranks.step_ms))
    for column in ("device_bytes", "host_bytes"):
        assert tables[column].sum() == shards[column].sum() == ranks[column].sum() > 0
    split = shards[shards.sharding_type != "data_parallel"]
    covered = (split.rows * split["columns"]).groupby(split.table).sum()
    sizes = (tables.num_embeddings * tables.embedding_dim).set_axis(tables.table)
    assert covered.to_dict() == sizes[covered.index].to_dict()


def test_printing_stays_narrow_short_and_inert():
    tables = [Table(f"\x1b[31m\n{'long' * 40}{index}", 10**6, 64) for index in range(99)]
    text = str(quick_plan(tables, world_size=8))
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 100
    assert "69 cheaper tables" in text
