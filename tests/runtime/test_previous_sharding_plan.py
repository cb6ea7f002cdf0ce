"""A torchrec `ShardingPlan` as `previous`, and a checkpoint that is kept through the swap."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingPlan

from planner import CpSatPlanner, InputError, Plan, Table, plan, sweep
from support.jobs import QUICK, choices
from support.models import Model
from support.ranks import run_on_ranks
from support.stock_job import StockJob

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SHARDERS = [EmbeddingBagCollectionSharder()]
TABLES = [Table("wide", 400, 256), Table("tall", 3000, 32), Table("small", 2000, 16)]
# What torchrec's planner is made to choose. The new planner is not told.
OLD = {"wide": "column_wise", "tall": "table_wise", "small": "data_parallel"}


def model_of(tables=TABLES):
    return Model(tables, optimizer="rowwise_adagrad")


def old_plan(topology, types=OLD, tables=TABLES):
    rules = {name: ParameterConstraints([kind], None) for name, kind in types.items()}
    return EmbeddingShardingPlanner(topology, 6, constraints=rules).plan(model_of(tables), SHARDERS)


def replanned(previous, world=4, tables=TABLES, **arguments):
    planner = CpSatPlanner(
        Topology(world, "cuda"), 6, previous=previous, options=QUICK, **arguments
    )
    planner.plan(model_of(tables), SHARDERS)
    return planner.result


def state_forms(result):
    shards = result.shards.groupby("table")
    kinds = choices(result)
    return {name: ("dense" in kinds[name], own["columns"].max()) for name, own in shards}


KEPT = {"wide": (False, 128), "tall": (False, 32), "small": (True, 16)}


def test_it_is_the_same_as_importing_it_first():
    topology = Topology(4, "cuda")
    old = old_plan(topology)
    imported = Plan.from_torchrec(old, model_of(), topology, batch_size=6)
    job = {"batch_size": 6, "options": QUICK}
    direct = plan(model_of(), topology, previous=old, **job)
    assert direct == plan(model_of(), topology, previous=imported, **job)
    assert state_forms(direct) == KEPT != state_forms(plan(model_of(), topology, **job))


@pytest.mark.parametrize("tall", ["table_wise", "row_wise", "table_row_wise"])
@pytest.mark.parametrize(("world", "local"), [(2, 2), (6, 3), (16, 8)])
def test_it_may_be_for_another_number_of_ranks(world, local, tall):
    old = old_plan(Topology(world, "cuda", local_world_size=local), OLD | {"tall": tall})
    found = replanned(old)
    assert state_forms(found) == KEPT
    assert not [text for text in found.warnings if "not load" in text]


def test_it_serves_tables_without_a_model_and_a_sweep():
    old = old_plan(Topology(2, "cuda"))
    job = {"optimizer": "rowwise_adagrad", "previous": old, "options": QUICK}
    assert state_forms(plan(TABLES, "h100", world_size=4, **job)) == KEPT
    assert len(sweep(TABLES, "h100", over={"world_size": [2, 4]}, **job).points) == 2


def test_other_paths_and_tables_are_matched_or_named():
    before = [*TABLES[:1], Table("tall", 2500, 32), Table("gone", 90, 8)]
    old = old_plan(Topology(4, "cuda"), {"wide": "column_wise", "tall": "row_wise"}, before)
    found = replanned(ShardingPlan({"model.ebc": old.plan["ebc"]}))
    assert state_forms(found)["wide"] == KEPT["wide"]
    said = " ".join(found.warnings)
    assert "'ebc.small': not in previous" in said
    assert "changed shape" in said


def test_a_table_that_cannot_be_read_is_planned_afresh_and_named():
    old = old_plan(Topology(4, "cuda"))
    for change in ({"compute_kernel": "key_value"}, {"sharding_spec": None}, {"ranks": [9]}):
        broken = copy.deepcopy(old)
        vars(broken.plan["ebc"]["tall"]).update(change)
        found = replanned(broken)
        assert state_forms(found) == KEPT
        assert any("afresh" in text and "'ebc.tall'" in text for text in found.warnings)


def test_a_plan_that_computes_wrong_numbers_is_mended():
    tables = [Table("wide", 400, 256, pooling="mean"), *TABLES[1:]]
    old = old_plan(Topology(4, "cuda"), OLD | {"wide": "row_wise"}, tables)
    assert Plan.from_torchrec(old, model_of(tables), Topology(4, "cuda"), batch_size=6).faults
    assert choices(replanned(old, tables=tables))["wide"] == "table_wise:fused"


def test_another_models_plan_is_refused():
    other = old_plan(Topology(2, "cuda"), {}, [Table("other", 90, 8)])
    with pytest.raises(InputError, match=r"no table of this job. It has 'ebc\.other'"):
        replanned(other)


def test_an_optimizer_that_is_set_after_planning_is_asked_for():
    found = plan(Model(TABLES), "h100", world_size=2, previous=old_plan(Topology(2, "cuda")))
    assert any("set it before planning" in text for text in found.warnings)


def swap_and_resume(folder):
    topology, batches = Topology(2, "cpu"), [0, 1, 0, 1]
    rules = {name: ParameterConstraints([kind]) for name, kind in OLD.items()}
    old = StockJob(model_of(), EmbeddingShardingPlanner(topology, 6, constraints=rules))
    old.train(batches)
    dcp.save(old.state(), checkpoint_id=folder / "checkpoint")
    if dist.get_rank() == 0:
        torch.save(old.model.plan, folder / "sharding_plan.pt")
    dist.barrier()
    expected = old.train(batches)

    previous = torch.load(folder / "sharding_plan.pt", weights_only=False)
    moved = 1 - previous.plan["ebc"]["tall"].ranks[0]
    job = {"constraints": {"tall": {"ranks": moved}}, "options": QUICK}
    new = StockJob(model_of(), CpSatPlanner(topology, 6, previous=previous, **job))
    new.load(folder / "checkpoint")
    torch.testing.assert_close(new.train(batches), expected, atol=1e-6, rtol=1e-5)
    with pytest.raises(dcp.CheckpointException):
        StockJob(model_of(), CpSatPlanner(topology, 6, **job)).load(folder / "checkpoint")


@pytest.mark.slow
def test_a_checkpoint_of_torchrecs_plan_goes_on_alike_after_the_swap(tmp_path):
    run_on_ranks(swap_and_resume, tmp_path)
