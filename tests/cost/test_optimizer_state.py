"""The time that the default for GPUs charges for a fused optimizer's state."""

import pytest

from hardware_profiles.fitted import with_defaults
from planner import Plan, Table, load_profile
from support.jobs import placed, problem_for, unverified


def lookup_ms(table, optimizer):
    gpu = load_profile("h100").replace(calibration=with_defaults(None, "cuda", 1))
    problem = problem_for([table], gpu, world=1, optimizer=optimizer, batch=2**16)
    return Plan(unverified(problem, [placed(table, "table_wise", [0])])).shards.lookup_ms.sum()


def test_adam_is_about_as_much_slower_than_sgd_as_was_published():
    # A million ids, of which about 367,000 are distinct.
    table = Table("t", 395_000, 128, pooling_factors=16, sequence=True)
    assert lookup_ms(table, "adam") / lookup_ms(table, "sgd") == pytest.approx(1.35, abs=0.05)


def test_each_value_of_state_is_read_and_written_once():
    table = Table("t", 1000, 64, pooling_factors=16)
    sgd, by_row, adagrad, adam = (
        lookup_ms(table, name) for name in ("sgd", "rowwise_adagrad", "adagrad", "adam")
    )
    one_state_ms = 1000 * 64 * 2 * 4 / load_profile("h100").memory_bandwidth * 1000
    assert [adagrad - sgd, adam - sgd] == pytest.approx([one_state_ms, 2 * one_state_ms], rel=1e-3)
    assert by_row == sgd
