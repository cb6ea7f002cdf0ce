"""`Plan.shard`, `Plan.make_optimizer` and collective planning, on real ranks."""

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardedModule

from planner import CpSatPlanner, InputError, Plan, PlanningError, Table, plan
from planner.runtime.optimizers.optimizer import DataParallelOptimizer
from planner.verify.real_memory import check_capacity
from support.jobs import GIB, QUICK, gpu, quick_plan, sized
from support.models import Model, assert_trains_like_unsharded, collection_of
from support.ranks import run_on_ranks

pytestmark = pytest.mark.slow

TABLES = [Table("a", 50, 16), Table("b", 9, 8)]
RULES = {"a": "row_wise", "b": "data_parallel"}


def error_of(call):
    try:
        call()
    except PlanningError as error:
        return type(error).__name__, str(error), isinstance(error, PlannerError)
    return None


def same_on_every_rank(function, *arguments, **cluster):
    first, *others = run_on_ranks(function, *arguments, **cluster)
    assert others == [first] * len(others)
    return first


def shard_error(results, tables, optimizer=None):
    rank = dist.get_rank()
    result, model = (
        results[rank % len(results)],
        Model(tables[rank % len(tables)], optimizer=optimizer),
    )
    return error_of(lambda: result.shard(model))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([Table("a", 51, 16), TABLES[1]], "num_embeddings 51, and was planned with 50"),
        ([Table("a", 50, 16, pooling="mean"), TABLES[1]], "pooling mean"),
        (TABLES[:1], "'b' is not in the model"),
        ([*TABLES, Table("c", 5, 8)], "'ebc.c' is not in the plan"),
        ([*TABLES, Table("a", 50, 16, module="again")], "'a' is ambiguous"),
    ],
)
def test_every_rank_refuses_a_model_that_differs_on_one(tables, message):
    result = quick_plan(TABLES, constraints=RULES)
    assert message in same_on_every_rank(shard_error, [result], [TABLES, tables])[1]


def test_ranks_with_different_plans_all_raise():
    results = [quick_plan(TABLES, constraints=rules) for rules in (RULES, {"*": "table_wise"})]
    assert "hold different plans" in same_on_every_rank(shard_error, results, [TABLES])[1]


@pytest.mark.parametrize(
    ("arguments", "optimizer", "message"),
    [
        ({"world_size": 4}, None, "is for 4 ranks"),
        ({"local_world_size": 1, "constraints": {"*": "table_row_wise"}}, None, "LOCAL_WORLD_SIZE"),
        ({"optimizer": "sgd"}, "adagrad", "optimizer adagrad, and was planned with sgd"),
        ({"optimizer": "adam", "constraints": RULES}, "adam", "no fused adam for CPUs"),
    ],
)
def test_a_job_that_differs_from_the_planned_one_is_refused(arguments, optimizer, message):
    result = quick_plan(TABLES, **arguments)
    assert message in same_on_every_rank(shard_error, [result], [TABLES], optimizer)[1]


def test_a_device_too_small_for_its_shards_is_refused():
    result = quick_plan([sized("t", 20)], world_size=1, reserve=0.15)._result
    check_capacity(result, 0, 79 * GIB)
    with pytest.raises(InputError, match="smaller than the planned one"):
        check_capacity(result, 0, 16 * GIB)


def test_a_plan_made_without_torch_finds_its_tables_in_the_model():
    result = quick_plan(TABLES[::-1], constraints=RULES)
    run_on_ranks(assert_trains_like_unsharded, result, TABLES)
    assert list(result.to_torchrec(Model(TABLES)).plan) == ["ebc"]
    with pytest.warns(UserWarning, match="no module path"):
        assert list(result.to_torchrec().plan) == [""]


def try_a_foreign_plan(result):
    assert_trains_like_unsharded(result, TABLES)
    shards = result.to_torchrec(Model(TABLES)).plan["ebc"]["a"].sharding_spec.shards
    return str(shards[1].placement), error_of(lambda: result.shard(Model(TABLES), device="xpu:0"))


def test_a_plan_for_another_accelerator_runs_on_the_cpu_alone():
    sharders = [EmbeddingBagCollectionSharder()]
    result = quick_plan(Model(TABLES), gpu(device="xpu"), constraints=RULES, sharders=sharders)
    assert "fused_uvm" in result._result.problem.pooled_sharder.offered["row_wise"]
    placement, error = same_on_every_rank(try_a_foreign_plan, result)
    assert placement == "rank:1/cpu"
    assert "rejects the device 'xpu'" in error[1]
    with pytest.raises(InputError, match="to_parameter_constraints"):
        result.to_torchrec(Model(TABLES))
    assert list(result.to_torchrec(Model(TABLES), device="cpu").plan) == ["ebc"]


def fused_settings(text):
    sharded = Plan.from_json(text).shard(collection_of(TABLES))
    kernel = sharded.module._lookups[0]._emb_modules[0].emb_module
    return kernel.optimizer, round(kernel.get_learning_rate(), 6)


def test_a_loaded_plan_applies_its_optimizer_and_its_sharders_settings():
    sharders = [EmbeddingBagCollectionSharder({"learning_rate": 0.25})]
    result = quick_plan(TABLES, constraints=RULES, optimizer="adagrad", sharders=sharders)
    assert same_on_every_rank(fused_settings, result.to_json()) == (
        EmbOptimType.EXACT_ADAGRAD,
        0.25,
    )


def shard_quantised():
    config = QCommsConfig(CommType.FP16, CommType.FP16)
    sharders = [EmbeddingBagCollectionSharder(None, get_qcomm_codecs_registry(config))]
    tables = [Table("a", 50, 16, dtype="fp16")]
    rules = {"a": {"sharding_types": "table_wise", "output_dtype": "fp16"}}
    result = quick_plan(Model(tables), sharders=sharders, constraints=rules)
    assert_trains_like_unsharded(result, tables)
    return error_of(lambda: Plan.from_json(result.to_json()).shard(Model(tables)))


def test_quantised_communication_trains_and_a_loaded_plan_asks_for_its_sharder():
    assert "Pass it again" in same_on_every_rank(shard_quantised)[1]


def shard_repeated():
    shared = collection_of(TABLES)
    model = nn.ModuleDict({"one": shared, "two": shared, "deep": nn.ModuleDict({"three": shared})})
    sharded = quick_plan(model).shard(model).module
    return isinstance(sharded.one, ShardedModule), sharded.one is sharded.two is sharded.deep.three


def test_a_repeated_module_is_sharded_once_under_all_its_names():
    assert same_on_every_rank(shard_repeated) == (True, True)


def swap_the_planner_in():
    planner, model = CpSatPlanner(constraints=RULES, options=QUICK), Model(TABLES)
    sharding_plan = planner.collective_plan(model, [EmbeddingBagCollectionSharder()])

    def shard(model):
        weights = model.state_dict()
        sharded = DistributedModelParallel(model, plan=sharding_plan)
        sharded.load_state_dict(weights)
        return sharded

    assert_trains_like_unsharded(planner.result, TABLES, shard=shard)
    return planner.result.fingerprint


def test_collective_plan_gives_every_rank_one_plan_that_trains():
    assert same_on_every_rank(swap_the_planner_in)


class Broken(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type):
        raise KeyError("a user's bug")


def fail_on_rank_zero():
    first, group = dist.get_rank() == 0, dist.group.WORLD
    rules = {"missing": "row_wise"} if first else None
    sharders = [Broken() if first else EmbeddingBagCollectionSharder()]
    return [
        error_of(lambda: CpSatPlanner(constraints=rules).collective_plan(Model(TABLES))),
        error_of(lambda: CpSatPlanner().collective_plan(Model(TABLES), sharders, group)),
        error_of(lambda: plan([sized("t", 999 if first else 1)], "cpu", process_group=group)),
    ]


def test_every_rank_raises_the_first_ranks_error():
    misspelt, bug, too_large = same_on_every_rank(fail_on_rank_zero)
    assert (misspelt[0], misspelt[2]) == ("InputError", True)
    assert bug == ("PlanningError", 'Rank 0 failed with KeyError: "a user\'s bug"', True)
    assert too_large[0] == "InfeasibleError"


def plan_in_halves():
    halves = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    tables = [Table("a", 100 + dist.get_rank(), 8)]
    result = plan(tables, "cpu", process_group=halves[dist.get_rank() // 2])
    return result.tables.num_embeddings.item(), len(result.ranks)


def test_a_subgroup_gets_the_plan_of_its_own_first_rank():
    assert run_on_ranks(plan_in_halves, world=4) == [(100, 2), (100, 2), (102, 2), (102, 2)]


def checkpoint_and_forget_the_dense_layers():
    model = Model(TABLES, optimizer="adagrad")
    result = quick_plan(model, constraints=RULES)
    sharded = result.shard(model)
    optimizer = result.make_optimizer(sharded, lambda params: torch.optim.SGD(params, lr=0.1))
    optimizer.load_state_dict(optimizer.state_dict())
    return sorted(optimizer.state_dict()["state"]), error_of(lambda: result.make_optimizer(sharded))


def test_the_optimizer_checkpoints_every_table_and_leaves_nothing_untrained():
    keys, error = same_on_every_rank(checkpoint_and_forget_the_dense_layers)
    assert keys == ["ebc.embedding_bags.a.weight", "ebc.embedding_bags.b.weight"]
    assert "Nothing would train 'scale'" in error[1]


def test_a_replicas_adam_equals_torchs_on_used_rows_and_spares_the_others():
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(3, 4))
    theirs, spared = nn.Parameter(ours.detach().clone()), ours[2].detach().clone()
    optimizers = [
        DataParallelOptimizer(
            [{"params": [ours], "optimizer": "adam", "lr": 0.1, "weight_decay": 0.2}]
        ),
        torch.optim.AdamW([theirs], lr=0.1, weight_decay=0.2),
    ]
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(3, 4) * torch.tensor([[1], [1], [0]])
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[:2], theirs[:2])
    assert torch.equal(ours[2], spared)
