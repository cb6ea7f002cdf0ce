"""The search with hot row blocks and cache sizes, against brute force."""

import pytest

from planner import Table
from support.brute_force import (
    THEMES,
    assert_headroom_agrees,
    assert_simple_agrees,
    assert_solver_agrees,
    batches,
    cases,
    slowdown_for,
)
from support.jobs import choices, quick_plan
from support.skewed import SORTED, statistics_of


@pytest.mark.parametrize("batch", batches(THEMES["skewed"]))
@pytest.mark.slow
def test_the_optimum_the_bound_and_infeasibility_agree(batch):
    for label, oracle in cases("skewed", batch):
        assert_solver_agrees(label, oracle)


@pytest.mark.parametrize("batch", batches(1))
@pytest.mark.parametrize("assert_agrees", [assert_headroom_agrees, assert_simple_agrees])
@pytest.mark.slow
def test_a_policy_finds_its_best_within_the_slowdown(assert_agrees, batch):
    gains = [
        assert_agrees(label, oracle, slowdown_for(number))
        for number, (label, oracle) in enumerate(cases("skewed", batch))
        if oracle.fastest
    ]
    assert batch or sum(gains) >= 3


def test_ids_sorted_by_frequency_overload_the_first_rank_and_steer_the_plan():
    tables = [Table("t", 10**6, 128, pooling_factors=100)]
    job = {"world_size": 4, "statistics": statistics_of(tables, SORTED)}
    even = quick_plan(tables, world_size=4, use="row_wise:fused").ranks
    skewed = quick_plan(tables, use="row_wise:fused", **job).ranks
    assert skewed.lookup_ms[0] > 10 * skewed.lookup_ms[1]
    assert skewed.lookup_ms.sum() == pytest.approx(even.lookup_ms.sum(), rel=1e-4)
    assert skewed.buffer_bytes[0] > even.buffer_bytes[0]
    assert choices(quick_plan(tables, world_size=4)) == {"t": "row_wise:fused"}
    assert choices(quick_plan(tables, **job)) == {"t": "column_wise:fused"}
