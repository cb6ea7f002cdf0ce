import numpy as np
import pytest

from planner import InputError, Plan, SolveOptions, Table, load_profile
from support.brute_force import (
    assert_headroom_agrees,
    assert_simple_agrees,
    batches,
    cases,
    slowdown_for,
)
from support.jobs import GIB, choices, gpu, quick_plan


@pytest.mark.parametrize("batch", batches(1))
@pytest.mark.parametrize("theme", ["mixed", "awkward", "bonded", "offloaded"])
@pytest.mark.parametrize("assert_agrees", [assert_headroom_agrees, assert_simple_agrees])
@pytest.mark.slow
def test_each_policy_finds_what_brute_force_finds(assert_agrees, theme, batch):
    gains = [
        assert_agrees(label, oracle, slowdown_for(number))
        for number, (label, oracle) in enumerate(cases(theme, batch))
        if oracle.fastest
    ]
    # The usual batch must put the policy to work. A further one may not.
    assert batch or sum(gains) >= 3


def test_headroom_spreads_a_table_that_would_fill_one_host_and_leave_the_other_empty():
    job = {"tables": [Table("t", 1_600_000_000, 16)], "world_size": 16, "use": "*:fused"}
    assert (quick_plan(**job).ranks.device_bytes == 0).sum() == 8
    roomy = quick_plan(**job, policy="headroom", slowdown=20)
    assert choices(roomy) == {"t": "row_wise:fused"}


def many_tables():
    random = np.random.default_rng(0)
    return [
        Table(
            f"t{index}",
            int(10 ** random.uniform(3, 7.3)),
            int(random.choice([64, 128])),
            pooling_factors=float(random.choice([1, 1, 5, 60])),
        )
        for index in range(40)
    ]


@pytest.mark.slow
def test_on_a_larger_job_each_policy_gains_and_keeps_to_the_slowdown():
    job = {"tables": many_tables(), "world_size": 16, "options": SolveOptions(effort=0.2)}
    fastest = quick_plan(**job)
    roomy, plain = (quick_plan(**job, policy=p, slowdown="30%") for p in ("headroom", "simple"))
    assert max(roomy.step_ms, plain.step_ms) <= 1.3 * fastest.step_ms * (1 + 1e-6)
    assert roomy.ranks.device_bytes.max() < 0.8 * fastest.ranks.device_bytes.max()
    assert len(plain.shards) == len(plain.tables) < len(fastest.shards)
    assert roomy.lower_bound_ms == fastest.lower_bound_ms
    assert Plan.from_json(roomy.to_json()) == roomy


def test_on_cpus_headroom_evens_out_the_hosts():
    tables = [Table("big", 10**8, 16), Table("hot", 1000, 16, pooling_factors=500)]
    job = {"tables": tables, "hardware": load_profile("cpu"), "local_world_size": 1, "use": "tw|rw"}
    rules = {"hot": "tw"}
    assert quick_plan(**job, constraints=rules).ranks.host_bytes.max() > 5.9 * GIB
    roomy = quick_plan(**job, constraints=rules, policy="headroom", slowdown=1)
    assert roomy.ranks.host_bytes.max() < 3.1 * GIB


def test_among_unlike_devices_headroom_is_the_free_memory_of_the_fullest():
    tables = [Table(f"t{index}", GIB // 256, 64) for index in range(12)]
    result = quick_plan(tables, [gpu(8), gpu(16)], use="tw:fused", policy="headroom", slowdown=1)
    assert result.ranks.num_shards.tolist() == [2, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "headrom"}, "Did you mean 'headroom'"),
        ({"policy": ["simple"]}, "is unknown"),
        ({"policy": "simple", "slowdown": -1}, "slowdown must be"),
        ({"policy": "simple", "slowdown": float("nan")}, "slowdown must be"),
        ({"policy": "simple", "slowdown": "a bit"}, "slowdown must be"),
    ],
)
def test_a_bad_policy_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        quick_plan([Table("t", 9, 8)], **arguments)


@pytest.mark.parametrize("policy", ["headroom", "simple", "stable"])
def test_a_policy_starts_from_the_fastest_type_where_the_margins_prefer_another(policy):
    use = {"pairs": ["table_wise:fused", "column_wise:fused"], "mix_types": False}
    job = {"tables": [Table("a", 10**7, 32, pooling_factors=1)], "use": use, "cost_model": "auto"}
    plain = quick_plan(**job, hardware="h100")
    previous = plain if policy == "stable" else None
    result = quick_plan(**job, hardware="h100", policy=policy, previous=previous, slowdown=0)
    assert choices(plain) == {"a": "table_wise:fused"}
    assert result.step_ms < plain.step_ms
