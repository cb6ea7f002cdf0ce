"""2D parallelism: planning one sharding group, and training its replicas on real ranks."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.model_parallel import DMPCollection
from torchrec.distributed.planner import Topology
from typer.testing import CliRunner

from planner import (
    CpSatPlanner,
    InfeasibleError,
    InputError,
    Plan,
    PlanningWarning,
    SolveOptions,
    Table,
    load_profile,
    plan,
    sweep,
)
from planner.cli import app
from planner.runtime.initialising.weights import local_shards
from planner.runtime.rehearsal.cpu_replicas import replicas_on_cpus
from support.models import SETTINGS, Model, loss_of
from support.ranks import run_on_ranks

H100 = load_profile("h100")
LARGE = [Table(f"t{index}", 10**6, 128, pooling_factors=10, module="ebc") for index in range(4)]
SPLIT = {"min_partition": 8}
RULES = {
    "tw": "tw",
    "rw": "rw",
    "dp": "dp",
    "twrw": "twrw",
    "cw": {"sharding_types": "cw", **SPLIT},
    "grid": {"sharding_types": "grid_shard", **SPLIT},
}
SMALL = [*(Table(name, 40, 16, module="ebc") for name in RULES)]
SMALL.append(Table("history", 40, 16, module="ec", sequence=True))
QUICK = SolveOptions(effort=0.1)


def planned(tables=LARGE, hardware=H100, **arguments):
    fixed = {"world_size": 32, "batch_size": 8192, "optimizer": "adagrad", "options": QUICK}
    return plan(tables, hardware, **{**fixed, **arguments})


@pytest.mark.parametrize(
    ("replicas", "layout", "node_group", "hosts"),
    [(2, "interleaved", 4, 4), (2, "blocks", 8, 2), (16, "interleaved", 1, 2), (8, "blocks", 4, 1)],
)
def test_a_group_knows_its_hosts_and_its_share_of_them(replicas, layout, node_group, hosts):
    result = planned(replicas=replicas, replica_layout=layout, use="rw:fused")
    assert (result.world_size, result.replicas, len(result.ranks)) == (32, replicas, 32 // replicas)
    assert result.replica_arguments["node_group_size"] == node_group
    assert result.ranks.host.nunique() == hosts
    assert set(result.ranks.host_capacity_bytes) == {H100.host_memory * node_group // 8}


@pytest.mark.parametrize(
    ("layout", "speed"),
    [("interleaved", H100.intra_host_bandwidth), ("blocks", H100.inter_host_bandwidth)],
)
def test_a_sync_sends_all_weights_and_state_over_the_replicas_link(layout, speed):
    result = planned(
        replicas=2, replica_layout=layout, sync_every=5, use="rw:fused", cost_model="torchrec"
    )
    held = result.shards.weight_bytes + result.shards.optimizer_bytes
    assert list(result.shards.sync_ms) == pytest.approx(list(held / speed * 1000 / 5))


@pytest.mark.slow
def test_auto_takes_replicas_only_where_they_pay_and_shows_the_trade():
    with pytest.warns(PlanningWarning, match="That changes training"):
        rare = planned(replicas="auto", sync_every=1000)
    options = Plan.from_json(rare.to_json()).replica_options
    assert rare.replicas > 1
    best = options.loc[options.synced_step_ms.idxmin()]
    assert (rare.replicas, rare.step_ms) == (best.replicas, pytest.approx(best.step_ms))
    assert best.synced_step_ms == pytest.approx(rare.phases.ms.sum())
    assert best.sync_ms == pytest.approx(rare.ranks.sync_ms.max())
    assert options.device_bytes.iloc[-1] > 4 * options.device_bytes[0]
    assert "each way to group the ranks" in repr(rare)
    huge = [Table("t", 10**9, 128, pooling_factors=1)]
    assert planned(huge, replicas="auto", batch_size=64).replicas == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replicas": 3}, "Choose from 1, 2, 4, 8, 16, 32"),
        ({"replicas": 0}, "whole number from 1, or 'auto'"),
        ({"sync_every": 4}, "sync_every needs replicas"),
        ({"replicas": 2, "sync_every": 0}, "number of steps"),
        ({"replicas": 2, "replica_layout": "block"}, "blocks"),
        ({"replicas": 2, "optimizer": "adam"}, "cannot average the state of adam"),
        ({"replicas": 2, "hardware": "cpu"}, "does not run on cpu"),
        ({"replicas": 2, "constraints": {"t0": {"ranks": [20]}}}, "a rank 20 in each"),
    ],
)
def test_what_cannot_run_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        planned(**arguments)


def test_a_cache_is_never_offered_and_an_audit_finds_what_torchrec_gets_wrong():
    with pytest.raises(InfeasibleError, match="does not flush the cache"):
        planned(replicas=2, use="*:fused_uvm_caching")

    def faults(use, **arguments):
        theirs = planned(world_size=16, use=use).to_torchrec()
        job = {"batch_size": 64, "world_size": 32, "replicas": 2, **arguments}
        return " ".join(Plan.from_torchrec(theirs, Model(LARGE), H100, **job).faults)

    assert "not averaged" in faults("tw:fused_uvm_caching")
    assert "holds no shard" in faults("twcw:fused")
    assert "state of adam" in faults("tw:fused", optimizer="adam")
    # Eight row shards, where an interleaved group has four ranks on a host.
    assert "wrong numbers" in faults("twrw:fused")
    assert not faults("twrw:fused", replica_layout="blocks")


@pytest.mark.slow
def test_replicas_pass_through_files_the_command_and_the_views(tmp_path):
    job, saved = tmp_path / "job.yaml", tmp_path / "plan.json"
    job.write_text(
        "tables: [{name: t, num_embeddings: 100000, embedding_dim: 64}]\n"
        "hardware: gb200-nvl72\nworld_size: 16\nreplicas: 2\nsync_every: 8\n"
    )
    run = CliRunner().invoke(app, ["plan", str(job), "--replicas", "4", "--json", "-o", str(saved)])
    shown = json.loads(run.stdout)
    assert (shown["world_size"], shown["replicas"], shown["sync_every"]) == (16, 4, 8)
    result = Plan.from_json(saved)
    page = result.to_html()
    assert "4 groups of 4 ranks" in page
    assert page.count("replica sync") > planned(use="tw").to_html().count("replica sync")
    assert "does not flush the cache" in " ".join(repr(result.explain("t")).split())
    result.check("gb200-nvl72")
    assert CliRunner().invoke(app, ["check", str(saved)]).exit_code == 0
    grown = sweep(result, over={"world_size": [32]}).plans[0]
    assert (grown.world_size, grown.replicas) == (32, 4)


@pytest.mark.slow
def test_a_comparison_counts_the_memory_of_all_groups():
    result = planned(use="tw", replicas=2)
    ours = result.compare_with_torchrec().to_dict()["ours"]
    assert ours["device_bytes"] == 2 * result.ranks.device_bytes.sum()


def test_the_drop_in_planner_returns_the_plan_of_one_group():
    planner = CpSatPlanner(Topology(16, "cuda", local_world_size=8), use="rw:fused", replicas=4)
    with pytest.warns(PlanningWarning, match="one of 4 groups"):
        assert planner.plan(Model(LARGE)).plan["ebc"]["t0"].ranks == [0, 1, 2, 3]


def test_the_sample_file_opens():
    result = Plan.from_json(Path(__file__).parents[1] / "samples" / "plan-v3-replicas.json")
    assert (result.world_size, result.replicas, result.faults) == (144, 2, [])
    assert result.lower_bound_ms > 0


def assert_trains_like_averaged_copies(result, sync_every):
    """The oracle is an unsharded model for each group. They share data_parallel gradients."""
    rank, groups = dist.get_rank(), result._result.problem.cluster.ranks_by_group()
    kind, settings = SETTINGS["adagrad"]
    copies = [Model(SMALL, "cpu") for _ in groups]
    tables = [{n: w for n, w in one.named_parameters() if w.dim() == 2} for one in copies]
    optimizers = [kind(own.values(), **settings) for own in tables]
    own = next(index for index, group in enumerate(groups) if rank in group)
    sharded = result.shard(Model(SMALL, "cpu", "adagrad", seed=rank))
    assert isinstance(sharded, DMPCollection)
    trainer = result.make_optimizer(sharded, lambda dense: torch.optim.SGD(dense, lr=0))

    def average(tensors):
        mean = torch.stack(tensors).mean(dim=0)
        for tensor in tensors:
            tensor.copy_(mean)

    for step in range(3):
        outputs = sharded(copies[0].batch(step, rank))
        torch.testing.assert_close(outputs, copies[own](copies[0].batch(step, rank)))
        loss_of(outputs).backward()
        for copy, group in zip(copies, groups, strict=True):
            (sum(loss_of(copy(copy.batch(step, one))) for one in group) / len(group)).backward()
        average([one["ebc.embedding_bags.dp.weight"].grad for one in tables])
        for one in (trainer, *optimizers):
            one.step()
            one.zero_grad()
        for name in tables[0] if (step + 1) % sync_every == 0 else ():
            weights = [one[name] for one in tables]
            average([weight.data for weight in weights])
            average([o.state[w]["sum"] for o, w in zip(optimizers, weights, strict=True)])
    state = sharded.state_dict()
    for name, whole in tables[own].items():
        for shard, top, left in local_shards(state[name]):
            block = whole[top : top + shard.shape[0], left : left + shard.shape[1]]
            torch.testing.assert_close(shard, block)


def train(text, other_layout):
    result = Plan.from_json(text)
    with pytest.raises(InputError, match="runs only on GPUs"):
        result.shard(Model(SMALL))
    with replicas_on_cpus():
        assert_trains_like_averaged_copies(result, sync_every=2)
        with pytest.raises(InputError, match="Shard in new processes"):
            Plan.from_json(other_layout).shard(Model(SMALL))
        torch.manual_seed(dist.get_rank())
        again = result.shard(Model(SMALL, seed=dist.get_rank()))
    assert result.rehearse().world_size == 4
    ((shard, _, _),) = local_shards(again.state_dict()["ebc.embedding_bags.rw.weight"])
    return shard.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "twin"), [("interleaved", 1), ("blocks", 2)])
def test_four_ranks_train_like_the_oracle_and_a_plan_applies_twice(layout, twin):
    hardware = H100.replace(devices_per_host=2)
    job = {
        "world_size": 4,
        "replicas": 2,
        "sync_every": 2,
        "constraints": {**RULES, "history": "rw"},
    }
    texts = {
        one: planned(SMALL, hardware, **job, replica_layout=one, batch_size=8).to_json()
        for one in ("interleaved", "blocks")
    }
    drawn = run_on_ranks(train, texts.pop(layout), *texts.values(), world=4, local=2)
    assert drawn[0] == drawn[twin] != drawn[3]
