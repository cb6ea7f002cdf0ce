"""Replicas together with mixed hosts, replanning, diffs and what-ifs."""

import pytest

from planner import Table, fewest_devices, plan, sweep
from support.jobs import QUICK

TABLES = [Table(f"t{i}", 10**6 * (i + 1), 64, pooling_factors=10) for i in range(8)]
WEIGHT_BYTES = 36 * 10**6 * 64 * 4
JOB = {"optimizer": "sgd", "options": QUICK, "use": "tw:fused"}


def test_a_larger_host_takes_no_memory_from_the_smaller():
    plain, mixed = (
        plan(TABLES, ["a100-40gb", other], world_size=16, replicas=2, **JOB).ranks
        for other in ("a100-40gb", "h200")
    )
    for column in ("device_capacity_bytes", "reserved_device_bytes"):
        assert mixed[column].tolist() == plain[column].tolist()


def test_a_replan_keeps_the_layout_and_a_diff_shows_another():
    job = JOB | {"world_size": 8, "replicas": 2}
    old = plan(TABLES, "h100", replica_layout="blocks", **job)
    again = plan(TABLES, "h100", previous=old, **job)
    assert again.replica_arguments == old.replica_arguments
    assert old.diff(again).moved_bytes == 0
    change = old.diff(plan(TABLES, "h100", previous=old, replica_layout="interleaved", **job))
    assert change.moved_bytes > WEIGHT_BYTES
    assert "blocks) to 8 x h100 (batch 512, 2 replicas, interleaved)" in str(change)


def test_a_diff_counts_the_ranks_and_the_memory_of_all_replicas():
    single = plan(TABLES, "h100", world_size=4, **JOB)
    grown = plan(
        TABLES, "h100", world_size=8, replicas=2, replica_layout="blocks", previous=single, **JOB
    )
    change = single.diff(grown)
    assert change.to_dict()["new"]["world_size"] == 8
    assert change.device_change_bytes == pytest.approx(single.ranks.device_bytes.sum(), rel=0.01)
    assert change.moved_bytes == WEIGHT_BYTES


def test_what_ifs_pass_over_sizes_that_the_replicas_do_not_divide():
    found = sweep(TABLES, "h100", over={"world_size": [1, 3, 4]}, replicas=2, **JOB)
    assert found.points.status.tolist()[:2] == ["unsupported"] * 2
    assert found.points.step_ms.notna().tolist() == [False, False, True]
    assert fewest_devices(TABLES, "h100", replicas=2, **JOB).world_size == 2
