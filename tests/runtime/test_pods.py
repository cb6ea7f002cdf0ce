"""Hosts that share an NVLink domain."""

import os

import pytest
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import Topology, types

from planner import (
    CpSatPlanner,
    InputError,
    Plan,
    PlanningWarning,
    Table,
    load_profile,
    plan,
    sweep,
)
from planner.runtime.ranks.pods import pod_variable
from support.models import Model, assert_trains_like_unsharded
from support.ranks import run_on_ranks

RACK = load_profile("gb200-nvl72")
LARGE = [Table(f"t{index}", 10**7, 128, pooling_factors=10) for index in range(3)]
SMALL = [Table(name, 40, 16, module="ebc") for name in "abc"]
RULES = {"a": "twrw", "b": {"sharding_types": "grid_shard", "min_partition": 8}, "c": "tw"}


def priced(hardware, **arguments):
    return plan(LARGE, hardware, **{"world_size": 16, "use": "row_wise:fused", **arguments})


@pytest.mark.parametrize("cost_model", ["auto", "torchrec"])
def test_a_pod_is_as_fast_as_one_large_host(cost_model):
    pod, hosts, large = (
        priced(one, cost_model=cost_model).step_ms
        for one in (RACK, RACK.replace(pod_size=1), RACK.replace(pod_size=1, devices_per_host=16))
    )
    assert pod == large < hosts


def test_views_and_files_keep_the_real_hosts():
    result = Plan.from_json(priced(RACK.replace(pod_size=2)).to_json())
    assert "2 pods of 2 hosts" in repr(result)
    assert list(result.ranks.host) == [rank // 4 for rank in range(16)]
    assert list(result.ranks["pod"]) == [rank // 8 for rank in range(16)]
    result.check(RACK.replace(pod_size=2))
    with pytest.raises(InputError, match="pods of 2"):
        result.check(RACK)


def test_a_saved_plan_grows_within_its_pod():
    grown = sweep(priced(RACK, world_size=8), over={"world_size": [16]}).plans[0]
    assert grown.step_ms == priced(RACK).step_ms


def test_hosts_that_do_not_fill_their_pods_get_equal_ones():
    with pytest.warns(PlanningWarning, match="Assumed pods of 16"):
        assert "2 pods of 16 hosts" in repr(priced(RACK, world_size=128))


def test_no_host_of_a_pod_takes_more_than_its_own_memory():
    hardware = RACK.replace(device_memory="1GiB", host_memory="4GiB", devices_per_host=1)
    tables = [Table("t", 10**7, 128, module="ebc")]
    result = plan(tables, hardware, world_size=2)
    assert result.ranks.groupby("host").host_bytes.sum().max() < 4 * 2**30
    whole = plan(tables, "h100", world_size=2, use="tw:fused_uvm").to_torchrec()
    audit = Plan.from_torchrec(whole, Model(tables), hardware, batch_size=512, world_size=2)
    assert "cannot use the rest of its pod's" in audit.faults[0]


def test_a_topology_with_pods_keeps_device_indices_within_a_host():
    planner = CpSatPlanner(Topology(16, "cuda", local_world_size=4, pod_size=2), use="twrw")
    with pytest.warns(PlanningWarning, match=f"{pod_variable()}=2"):
        shards = planner.plan(Model(SMALL)).plan["ebc"]["a"].sharding_spec.shards
    assert [shard.placement.device().index for shard in shards] == [0, 1, 2, 3] * 2


def test_generalized_bandwidths_are_asked_for_each_reach():
    class Measured(types.BasicCommsBandwidths):
        def get_bw(self, local_world_size, world_size, collective_type):
            return {4: 2e8, 16: 3e6}[world_size]

    def topology(world, **links):
        return Topology(world, "cuda", local_world_size=4, **links)

    stated = priced(topology(16, intra_host_bw=2e8, inter_host_bw=3e6))
    assert priced(topology(16, generalized_comms_bandwidths=Measured())) == stated
    with pytest.raises(InputError, match="no speed for an all-to-all of 8 ranks"):
        priced(topology(8, generalized_comms_bandwidths=Measured()), world_size=8)


def train_in_pods():
    hardware = RACK.replace(devices_per_host=1, pod_size=2)
    result = plan(SMALL, hardware, optimizer="sgd", constraints=RULES)
    plain = plan(SMALL, hardware.replace(pod_size=1), optimizer="sgd", constraints=RULES)
    os.environ[pod_variable()] = "4"
    for one in (result, plain):
        with pytest.raises(InputError, match=f"{pod_variable()} is 4"):
            one.shard(Model(SMALL))
    del os.environ[pod_variable()]
    assert_trains_like_unsharded(result, SMALL)
    assert result.rehearse().local_world_size == 2

    del os.environ[pod_variable()]
    with pytest.raises(InputError, match="formed for an earlier model"):
        plain.shard(Model(SMALL))
    model = Model(SMALL)
    DistributedModelParallel(model, plan=result.to_torchrec(model))
    assert os.environ[pod_variable()] == "2"


@pytest.mark.slow
def test_two_pods_of_two_hosts_train_and_a_mismatch_is_refused():
    run_on_ranks(train_in_pods, world=4, local=1)
