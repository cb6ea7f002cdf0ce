"""A job under torchrec's planner saves a checkpoint, and the swap resumes from its folder."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from planner import CpSatPlanner, Table, plan
from planner.inputs.previous import previous_result, read_previous
from support.command import shardplan
from support.jobs import QUICK
from support.models import Model
from support.modules import WrappedModel, all_sharders, table_in
from support.ranks import run_on_ranks
from support.stock_job import StockJob

TABLES = [
    Table("wide", 400, 256),
    Table("tall", 3000, 32),
    Table("small", 2000, 16),
    Table("tiny", 9, 16),
]
OLD = {
    "wide": "column_wise",
    "tall": "table_wise",
    "small": "data_parallel",
    "tiny": "table_wise",
}
# Under SGD only the dense optimizer has state.
OPTIMIZERS = ("rowwise_adagrad", "sgd")


def job_of(optimizer, planner=CpSatPlanner, **arguments):
    topology = Topology(dist.get_world_size(), "cpu")
    if planner is CpSatPlanner:
        arguments["options"] = QUICK
    return StockJob(Model(TABLES, optimizer=optimizer), planner(topology, 512, **arguments))


def go_on(job):
    """All ranks take the same batches, so the averaged gradient is that of any number of ranks."""
    return job.train([0, 1, 0], rank=0)


def save(folder):
    rules = {name: ParameterConstraints([kind]) for name, kind in OLD.items()}
    outputs = {}
    for optimizer in OPTIMIZERS:
        job = job_of(optimizer, EmbeddingShardingPlanner, constraints=rules)
        go_on(job)
        for name, state in job.state().items():
            dcp.save(state, checkpoint_id=folder / optimizer / name)
        outputs[optimizer] = go_on(job)
    return outputs, save_wrapped(folder / "wrapped")


def save_wrapped(folder):
    """Every kind of collection, under `shard()`, with namesakes that are sharded differently."""
    modules = ("plain1", "plain2", "plain3", "positions", "sorted", "tower", "towers")
    tables = [table_in(module, feature_names=module) for module in modules]
    tables.append(table_in("plain4", sequence=True))
    rules = {"plain1.a": "dp", "plain2.a": {"sharding_types": "cw", "min_partition": 8}}
    rules |= {"plain3.a": "tw", "positions.a": "tw", "plain4.a": "rw"}
    model = WrappedModel(tables, "cpu", "rowwise_adagrad")
    made = plan(model, "cpu", constraints=rules, sharders=all_sharders(), options=QUICK)
    sharded = made.shard(model)
    optimizer = made.make_optimizer(sharded, torch.optim.Adam)
    state = {"model": sharded.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder)
    return made


def resume(folder):
    outputs = {}
    for optimizer in OPTIMIZERS:
        job = job_of(optimizer, previous=folder / optimizer)
        assert not [text for text in job.planner.result.warnings if "not load" in text]
        job.load(folder / optimizer)
        outputs[optimizer] = go_on(job)

        fresh = job_of(optimizer)
        fresh.train([0])
        with pytest.raises(dcp.CheckpointException):
            fresh.load(folder / optimizer)
        if dist.get_rank() == 0:
            job.planner.result.to_json(folder / f"{optimizer}-kept.json")
            fresh.planner.result.to_json(folder / f"{optimizer}-fresh.json")
    return outputs


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, *run_on_ranks(save, folder)[0]


@pytest.mark.slow
def test_training_goes_on_alike_on_more_ranks_and_check_foretells_what_loads(saved):
    folder, expected, _ = saved
    outputs = run_on_ranks(resume, folder, world=3)[0]
    torch.testing.assert_close(outputs, expected, atol=1e-5, rtol=1e-4)
    for optimizer in OPTIMIZERS:
        path = folder / optimizer
        assert shardplan(f"check {path}-kept.json {path}").code == 0
        assert "ebc.tiny" in shardplan(f"check {path}-fresh.json {path} --json").json["loses_state"]


@pytest.mark.slow
def test_a_plan_holds_for_its_own_checkpoint_whose_shards_are_read_as_planned(saved):
    folder, _, made = saved
    made.to_json(folder / "wrapped.json")
    verdict = shardplan(f"check {folder}/wrapped.json {folder}/wrapped --json").json
    assert (verdict["faults"], verdict["warnings"]) == ([], [])

    previous, lacking = previous_result(read_previous(folder / "wrapped"), made._result.problem, [])
    assert not lacking
    assert [(one.module, one.ranks) for one in previous.placements] == [
        (one.module, one.ranks) for one in made._result.placements
    ]
