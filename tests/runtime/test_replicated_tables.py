"""Under `make_optimizer()`, data-parallel tables step in the backward pass, as fused ones do."""

import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from planner import PlanningWarning, Rule, Table
from planner.runtime.optimizers.data_parallel import DataParallelOptimizer
from support.jobs import quick_plan
from support.models import Model, loss_of, whole_state
from support.ranks import run_on_ranks
from support.released_checkpoint import RULES, SAVED_STEPS, SmallJob

SAMPLES = Path(__file__).parents[1] / "samples"


def assert_resumes_from_the_release(optimizer):
    resumed, unbroken = SmallJob(optimizer), SmallJob(optimizer)
    resumed.load(SAMPLES / f"checkpoint-1b914c0-{optimizer}")
    resumed.train(range(SAVED_STEPS, 4))
    unbroken.train(range(4))
    torch.testing.assert_close(whole_state(resumed.model), whole_state(unbroken.model))


def assert_state_outlives_an_optimizer():
    renewed, unbroken = SmallJob("rowwise_adagrad"), SmallJob("rowwise_adagrad")
    for job in (renewed, unbroken):
        job.optimizer = job.plan.make_optimizer(job.model, torch.optim.SGD)
        job.train(range(2))
    renewed.optimizer = renewed.plan.make_optimizer(renewed.model, torch.optim.SGD)
    for job in (renewed, unbroken):
        job.train(range(2, 4))
    torch.testing.assert_close(whole_state(renewed.model), whole_state(unbroken.model))


def assert_adam_moves_only_the_rows_in_use():
    """FBGEMM has no Adam for CPUs. Its CUDA source differs from SparseAdam only in where eps is."""
    tables = [Table("a", 40, 8, feature_names=["x", "y"]), Table("b", 90, 4)]
    model, reference = Model(tables, "cpu", "adam"), Model(tables, "cpu")
    weights = list(reference.ebc.parameters())
    adam = torch.optim.SparseAdam(weights, lr=0.1, eps=1e-12)
    result = quick_plan(model, "cpu", constraints={"*": "data_parallel"})
    sharded = result.shard(model)
    result.make_optimizer(sharded, torch.optim.SGD)
    for step in range(4):
        loss_of(sharded(model.batch(step, dist.get_rank()))).backward()
        sum(loss_of(reference(model.batch(step, rank))) / 2 for rank in range(2)).backward()
        for weight in weights:
            weight.grad = weight.grad.to_sparse(1)
        adam.step()
        adam.zero_grad()
    torch.testing.assert_close(whole_state(sharded), reference.state_dict(), atol=1e-3, rtol=0)


def check_the_optimizers_state():
    # Every table is then updated in several blocks.
    mock.patch("planner.runtime.optimizers.data_parallel._BLOCK_ELEMENTS", 20).start()
    for optimizer in RULES:
        assert_resumes_from_the_release(optimizer)
    assert_state_outlives_an_optimizer()
    assert_adam_moves_only_the_rows_in_use()


@pytest.mark.slow
def test_their_state_loads_from_the_release_outlives_an_optimizer_and_follows_adam():
    run_on_ranks(check_the_optimizers_state)


def warnings_of_loop(recipe, table):
    """The first rank, which does the warning, holds no table."""
    model = Model([table])
    result = quick_plan(model, "cpu", constraints={"*": Rule("table_wise", ranks=[1])})
    sharded = result.shard(model)
    optimizer = result.make_optimizer(sharded, torch.optim.SGD)
    scaler = torch.amp.GradScaler("cpu", enabled=recipe == "scaling")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            batch = model.batch(step, dist.get_rank())
            for _ in range(2 if recipe == "accumulation" else 1):
                calls = range(2 if recipe == "called twice" else 1)
                scaler.scale(sum(loss_of(sharded(batch)) for _ in calls)).backward()
            if recipe == "clipping":
                nn.utils.clip_grad_norm_(sharded.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return [str(one.message) for one in caught if one.category is PlanningWarning]


def warnings_of_loops():
    return [
        {
            recipe: warnings_of_loop(recipe, Table("a", 40, 8, sequence=sequence))
            for recipe in ("plain", "called twice", "scaling", "accumulation", "clipping")
        }
        for sequence in (False, True)
    ]


@pytest.mark.slow
def test_a_recipe_that_cannot_reach_tables_gets_one_warning():
    for heard in run_on_ranks(warnings_of_loops)[0]:
        assert [len(texts) for texts in heard.values()] == [0, 0, 1, 1, 1]
        assert "GradScaler" in heard["scaling"][0]
        assert "do not accumulate" in heard["accumulation"][0]
        assert "gradient_clipping=True" in heard["clipping"][0]


def test_small_updates_of_an_fp16_table_add_up_and_round_alike_on_all_ranks():
    first = torch.linspace(-0.25, 0.25, 20 * 128).view(20, 128).half()
    copies = [first.clone(), first.clone()]
    for seed, weight in enumerate(copies):
        torch.manual_seed(seed)
        optimizer = DataParallelOptimizer([{"params": [weight], "lr": 0.01}])
        weight.grad = torch.full_like(weight, 1e-3)
        weight.grad[0] = 0
        for _ in range(1000):
            optimizer.step()
    moves = first.float() - copies[0].float()
    assert torch.equal(*copies)
    assert not moves[0].any()
    assert moves[1:].min() > 0.005
    assert moves[1:].mean() == pytest.approx(0.01, rel=0.02)
