"""What `shard()` and `make_optimizer()` keep: equal replicas, frozen tables and checkpoints."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.keyed import KeyedOptimizer
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from planner import InputError, PlanningError, PlanningWarning, Rule, Table
from planner.runtime.optimizers.dense_state import DenseOptimizer
from support.jobs import quick_plan
from support.models import Model, assert_trains_like_unsharded, loss_of, whole_state
from support.ranks import run_on_ranks

TABLES = [Table(name, 40, 8, pooling_factors=2) for name in ("a", "b", "c")]
RULES = {"a": "row_wise", "b": "data_parallel", "c": "table_wise"}


def outputs_for_one_batch(result, device):
    model = Model(TABLES, device, seed=dist.get_rank())
    model.register_buffer("noise", torch.rand(3))
    sharded = result.shard(model)
    return torch.cat([*sharded(model.batch(0, 0)).values()]).tolist(), model.noise.tolist()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.slow
def test_ranks_that_were_not_seeded_alike_return_the_same_rows(device):
    result = quick_plan(TABLES, "cpu", constraints=RULES)
    first, second = run_on_ranks(outputs_for_one_batch, result, device)
    assert first == second


def moved_under_a_scheduler(frozen):
    model = Model(TABLES, "cpu", "adagrad", frozen=[f"ebc.{frozen}"])
    result = quick_plan(model, "cpu", constraints=RULES)
    sharded, batch = result.shard(model), model.batch(0, dist.get_rank())
    optimizer = WarmupOptimizer(
        result.make_optimizer(sharded, lambda params: torch.optim.SGD(params, lr=0)),
        [WarmupStage(WarmupPolicy.CONSTANT, max_iters=9, value=1.0)],
        lr=0.5,
    )
    before = {name: value.detach() / model.scale.item() for name, value in sharded(batch).items()}
    for _ in range(2):
        loss_of(sharded(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    after = {name: value / model.scale.item() for name, value in sharded(batch).items()}
    return [name[-1] for name in before if not torch.allclose(before[name], after[name], atol=1e-6)]


def moved_for_each_frozen_table():
    return {name: moved_under_a_scheduler(name) for name in RULES}


@pytest.mark.slow
def test_a_frozen_table_stays_as_it_is_even_if_a_scheduler_sets_every_rate():
    moved = run_on_ranks(moved_for_each_frozen_table)[0]
    assert moved == {"a": ["b", "c"], "b": ["a", "c"], "c": ["a", "b"]}


def test_a_frozen_table_is_charged_no_optimizer_state():
    result = quick_plan(Model(TABLES, optimizer="adam", frozen=["ebc.a"]), constraints={"*": "tw"})
    state = result.tables.set_index("table").optimizer_bytes
    assert (state["a"], state["b"]) == (0, 2 * 40 * 8 * 4)


def test_a_sharding_plan_that_would_train_a_frozen_table_is_refused():
    model = Model(TABLES, frozen=["ebc.a"])
    with pytest.raises(InputError, match=r"'ebc.a'.*Use Plan.shard\(\)"):
        quick_plan(model).to_torchrec(model)


def resume(dense):
    """The outputs after two steps, a restart and two more, and after four steps in one go."""
    result = quick_plan(Model(TABLES, optimizer="adagrad"), "cpu", constraints=RULES)

    def started():
        sharded = result.shard(Model(TABLES, "cpu", "adagrad"))
        return sharded, result.make_optimizer(sharded, lambda params: dense(params, lr=0.05))

    def train(sharded, optimizer, steps):
        for step in steps:
            loss_of(sharded(sharded.module.batch(step, dist.get_rank()))).backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cat([*sharded(sharded.module.batch(9, 0)).values()]).detach()

    first, second = started(), started()
    train(*first, range(2))
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(old.state_dict())
    torch.testing.assert_close(train(*second, range(2, 4)), train(*first, range(2, 4)))
    return sorted(second[1].state_dict()["state"])


@pytest.mark.parametrize("dense", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.NAdam])
@pytest.mark.slow
def test_a_fresh_optimizer_resumes_from_all_of_a_checkpoint(dense):
    assert "scale" in run_on_ranks(resume, dense)[0]


def resume_with_stateless_tables(folder):
    """Each rank lacks one of the tables."""
    rules = {"a": Rule("tw", ranks=[0]), "b": "dp", "c": Rule("tw", ranks=[1])}
    for kind, frozen in (("sgd", []), ("adagrad", ["ebc.a"])):
        ends = []
        for resumes in (False, True):
            model = Model(TABLES, optimizer=kind, seed=resumes, frozen=frozen)
            result = quick_plan(model, "cpu", constraints=rules)
            sharded = result.shard(model)
            optimizer = result.make_optimizer(sharded, torch.optim.Adam)
            for step in range(resumes, 2):
                if step == 1:
                    state = {"model": sharded.state_dict(), "optimizer": optimizer.state_dict()}
                    (dcp.load if resumes else dcp.save)(state, checkpoint_id=folder / kind)
                    optimizer.load_state_dict(state["optimizer"])
                loss_of(sharded(model.batch(step, dist.get_rank()))).backward()
                optimizer.step()
                optimizer.zero_grad()
            ends.append(whole_state(sharded))
        torch.testing.assert_close(*ends, atol=0, rtol=0)
        # torchrec's own form, which earlier releases saved, lists the stateless tables too.
        optimizer.load_state_dict(KeyedOptimizer.state_dict(optimizer))


@pytest.mark.slow
def test_one_checkpoint_of_model_and_optimizer_loads_although_some_tables_have_no_state(tmp_path):
    run_on_ranks(resume_with_stateless_tables, tmp_path)


@pytest.mark.parametrize("dense", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Rprop])
def test_making_room_for_dense_state_leaves_the_first_steps_alone(dense):
    ours = nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    optimizers = [
        DenseOptimizer(dict(ours.named_parameters()), dense, ()),
        dense(theirs.parameters()),
    ]
    for _ in range(3):
        for layer, optimizer in zip((ours, theirs), optimizers, strict=True):
            layer(torch.ones(3)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert torch.equal(ours.weight, theirs.weight)


class RunsOutOfMemory(EmbeddingBagCollectionSharder):
    def shard(self, *arguments, **options):
        if dist.get_rank() == 1:
            raise MemoryError("no room")
        return super().shard(*arguments, **options)


def shard_and_fail_on_one_rank(result):
    with pytest.raises(PlanningError) as raised:
        result.shard(Model(TABLES), sharders=[RunsOutOfMemory()])
    # The group is still in step.
    assert isinstance(result.shard(Model(TABLES)), DistributedModelParallel)
    return str(raised.value)


@pytest.mark.slow
def test_a_failure_on_one_rank_in_the_midst_of_sharding_raises_on_all():
    errors = run_on_ranks(shard_and_fail_on_one_rank, quick_plan(TABLES, "cpu", constraints=RULES))
    assert errors == ["Rank 1 failed with MemoryError: no room"] * 2


def shard_by_hosts_in_a_subgroup(result):
    group = dist.new_group([0, 2])
    if dist.get_rank() == 1:
        return None
    with pytest.raises(InputError) as raised:
        result.shard(Model(TABLES), process_group=group)
    return str(raised.value)


@pytest.mark.slow
def test_types_that_form_groups_of_their_own_are_refused_in_a_subgroup():
    result = quick_plan(TABLES, "cpu", constraints={"*": "table_row_wise"})
    first, _, last = run_on_ranks(shard_by_hosts_in_a_subgroup, result, world=3)
    assert first == last
    assert "need the default process group" in first


def warnings_of_training(result, tables):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_trains_like_unsharded(result, tables)
    return [str(one.message) for one in caught if one.category is PlanningWarning]


@pytest.mark.slow
def test_what_only_a_gpu_can_run_is_tried_table_wise_on_cpus_with_one_warning():
    tables = [Table("tiny", 1, 8, pooling_factors=1)]
    result = quick_plan(tables, constraints={"*": "row_wise:fused"})
    first, second = run_on_ranks(warnings_of_training, result, tables)
    assert (len(first), second) == (1, [])
    assert "here they are table_wise" in first[0]
