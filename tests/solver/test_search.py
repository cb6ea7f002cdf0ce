"""What the search promises: quality on hard shapes, anytime results, and simple plans."""

import itertools
import math
from dataclasses import replace
from random import Random

import pytest

from benchmarks.jobs import generated_job, our_plan
from planner import InfeasibleError, InputError, SolveOptions, Table, TimeLimitError
from planner.api import solve
from planner.solver import engine, fastest
from support.jobs import GIB, choices, gpu, quick_plan, sized

THOROUGH = SolveOptions(gap=0, effort=0.4)


def test_the_bound_counts_shards_that_cannot_share_a_rank():
    tables = [Table(f"t{i}", 10**6, 64, pooling_factors=50) for i in range(33)]
    rules = {"*": "table_wise:fused"}
    result = quick_plan(tables, world_size=32, constraints=rules, options=THOROUGH)
    assert result.step_ms == pytest.approx(2 * result.shards.total_ms.max())
    assert result.gap < 0.001


@pytest.mark.parametrize("seed", [3, 9, 13])
@pytest.mark.slow
def test_more_effort_gives_no_worse_plan_and_no_plan_beats_any_bound(seed):
    job = generated_job(seed)
    plans = [our_plan(job, SolveOptions(effort=effort)) for effort in (0.02, 0.15, 0.5)]
    for less, more in itertools.pairwise(plans):
        assert more.step_ms <= less.step_ms * (1 + 1e-8)
    assert max(result.lower_bound_ms for result in plans) <= plans[-1].step_ms * (1 + 1e-8)


@pytest.mark.slow
def test_the_time_limit_gives_the_best_plan_so_far_or_says_that_there_was_none(monkeypatch):
    class Clock:
        """Each reading takes a second, so that the test does not depend on the machine."""

        monotonic = itertools.count().__next__

    for module in (solve, engine):
        monkeypatch.setattr(module, "time", Clock)
    job = generated_job(19)
    with pytest.raises(TimeLimitError, match="may still exist"):
        our_plan(job, SolveOptions(time_limit=5))
    plans = [our_plan(job, SolveOptions(time_limit=limit)) for limit in (250, 320, 400)]
    costs = [result.step_ms for result in plans]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] < costs[0]
    assert plans[-1].gap < 0.5
    assert all(any("cut the search short" in w for w in result.warnings) for result in plans)


@pytest.mark.parametrize(("world", "fill"), [(6, 0.99), (12, 0.98), (24, 0.97)])
@pytest.mark.parametrize("rule", ["table_wise", "table_wise|column_wise|row_wise"])
@pytest.mark.slow
def test_a_nearly_full_cluster_gets_a_plan_that_offloads_nothing(world, fill, rule):
    random, tables = Random(world), []
    for rank in range(world):
        cuts = sorted([0, fill, *(random.uniform(0.02, 0.95) for _ in range(3))])
        for part, (low, high) in enumerate(itertools.pairwise(cuts)):
            factor = random.randint(1, 20)
            tables.append(sized(f"t{rank}_{part}", 16 * (high - low), pooling_factors=factor))
    random.shuffle(tables)
    result = quick_plan(tables, gpu(16), world, constraints={"*": rule}, options=THOROUGH)
    assert result.ranks.device_bytes.sum() >= fill * world * 16 * GIB * 0.999
    assert set(result.tables.compute_kernel) == {"fused"}


def test_faster_and_larger_hosts_take_more():
    tables = [sized(f"t{i}", 1, pooling_factors=100) for i in range(24)]
    rules = {"*": "table_wise:fused"}
    speeds = [gpu(40, memory_bandwidth="3000GB/s"), gpu(40, memory_bandwidth="1000GB/s")]
    by_speed = quick_plan(tables, speeds, 4, constraints=rules, options=THOROUGH)
    fast, slow = sorted(set(by_speed.shards.total_ms))
    best = min(max(fast * count, slow * (12 - count)) for count in range(13))
    assert by_speed.step_ms == pytest.approx(best)
    assert by_speed.status == "optimal"
    by_size = quick_plan(tables, [gpu(3.5), gpu(9.5)], 4, constraints=rules, options=THOROUGH)
    assert by_size.ranks.num_shards.tolist() == [3, 3, 9, 9]


@pytest.mark.parametrize("small_tables", [3, 200])
def test_tables_that_do_not_set_the_pace_stay_whole_and_on_their_devices(small_tables):
    tables = [Table("hot", 10**6, 128, pooling_factors=5000)]
    tables += [Table(f"t{i}", 10**5 + i, 128) for i in range(small_tables)]
    result = quick_plan(tables, world_size=8, constraints={"hot": "table_wise"})
    assert result.status == "optimal"
    assert set(choices(result).values()) == {"table_wise:fused"}


def test_at_equal_cost_and_shards_fewer_types_win():
    tables = [Table("hot", 10**6, 64, pooling_factors=5000), Table("a", 10**5, 64)]
    tables.append(Table("b", 10**5, 64))
    rules = {"hot": "table_row_wise", "a": "table_row_wise", "b": "table_row_wise|table_wise"}
    result = quick_plan(tables, world_size=3, local_world_size=1, constraints=rules)
    assert set(result.tables.sharding_type) == {"table_row_wise"}


def test_many_ranks_with_uneven_row_blocks_are_planned_to_the_byte():
    tables = [Table(f"t{i}", 2000 + 37 * i, 64, pooling_factors=1 + i) for i in range(6)]
    tables.append(Table("large", 64 * 10**4, 64))
    arguments = {"world_size": 64, "batch_size": 1, "constraints": {"*": "row_wise|table_wise"}}
    roomy = quick_plan(tables, gpu(1), **arguments, options=THOROUGH)
    needed = int(roomy.ranks.device_bytes.max()) - 1
    tight = quick_plan(tables, gpu(needed / GIB), **arguments, options=THOROUGH)
    assert tight.ranks.device_bytes.max() <= needed
    assert roomy.lower_bound_ms <= tight.step_ms < math.inf


@pytest.mark.parametrize(("tables", "world"), [(50_001, 2), (2000, 16384)])
@pytest.mark.slow
def test_a_job_past_the_limits_is_refused(tables, world):
    with pytest.raises(InputError, match="at most 50,000 tables"):
        quick_plan([Table(f"t{i}", 100, 8) for i in range(tables)], world_size=world)


@pytest.mark.slow
def test_the_bound_prices_device_and_host_memory_together():
    job = generated_job(7, tables=60, world=4, fill=1.5)
    job = replace(job, sharding_types=("table_wise", "column_wise"))
    needed = job.device_gib * 0.85
    plans = [
        our_plan(
            replace(job, host_gib_per_rank=needed * spare),
            SolveOptions(effort=0.2),
            cost_model="torchrec",
        )
        for spare in (1.6, 1.5, 1.4)
    ]
    bounds = [result.lower_bound_ms for result in plans]
    assert bounds[0] < bounds[1] < bounds[2]
    assert max(result.gap for result in plans) < 0.5


def test_offloading_is_never_slower_than_a_rule_against_it():
    job = generated_job(120, fill=0.975)
    options = SolveOptions(effort=0.05)
    resident = our_plan(replace(job, kernels=("fused", "dense")), options)
    assert our_plan(job, options).step_ms <= resident.step_ms


def test_too_many_shards_to_share_the_devices_is_infeasible_without_a_search():
    tables = [sized(f"t{i}", 2.7 + i / 600) for i in range(121)]
    with pytest.raises(InfeasibleError, match="cannot be arranged"):
        quick_plan(tables, gpu(16), 24, constraints={"*": "table_wise:fused"})


def test_a_sequence_table_is_replicated_when_its_other_choices_cannot_run():
    table = Table("t", 3, 16, sequence=True)
    result = quick_plan([table], world_size=8, constraints={"t": "row_wise|data_parallel"})
    assert choices(result) == {"t": "data_parallel:dense"}


def test_a_parameter_that_would_fake_a_proof_is_refused():
    options = SolveOptions(solver={"fix_variables_to_their_hinted_value": True})
    with pytest.raises(InputError, match="proofs false"):
        quick_plan([Table("t", 100, 8)], options=options)


def test_a_type_that_stays_undecided_does_not_keep_the_others_from_their_turn(monkeypatch):
    search = fastest._by_stages

    def hard_for_whole_tables(variant, engine, until_proven, cutoff_ms):
        if variant.menus[0].candidates[0].sharding_type == "table_wise":
            raise engine.time_limit_error() if until_proven else fastest.GaveUpError
        return search(variant, engine, until_proven, cutoff_ms)

    monkeypatch.setattr(fastest, "_by_stages", hard_for_whole_tables)
    result = quick_plan([Table("t", 1000, 64)], use={"pairs": ["tw", "rw"], "mix_types": False})
    assert (choices(result), result.lower_bound_ms) == ({"t": "row_wise:fused"}, 0)


def test_any_effort_is_within_the_range_of_cp_sat():
    options = SolveOptions(search="cp-sat", effort=1e15)
    assert quick_plan([Table("t", 100, 8)], options=options).gap < 0.01
