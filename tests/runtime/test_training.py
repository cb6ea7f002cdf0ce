"""Plans train on real gloo ranks exactly as the unsharded model does."""

import os
from collections import Counter
from functools import partial
from random import Random

import pytest
import torch.distributed as dist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from constraints.vocabulary import ROW_SPLIT_TYPES, SHARDING_TYPES
from planner import InfeasibleError, Plan, Rule, Table
from planner.runtime.reading.fused_params import fused_optimizer
from planner.verify import fault_messages
from support.jobs import gpu, quick_plan
from support.models import SETTINGS, Model, assert_trains_like_unsharded
from support.random_jobs import random_rules, random_tables
from support.ranks import run_on_ranks

pytestmark = pytest.mark.slow

CLUSTERS = pytest.mark.parametrize(("world", "local"), [(2, 2), (4, 2)], ids=["2 ranks", "2 hosts"])


def train(result, tables, optimizer):
    assert_trains_like_unsharded(Plan.from_json(result.to_json()), tables, optimizer)


@CLUSTERS
@pytest.mark.parametrize("kind", SHARDING_TYPES)
def test_each_type_trains_pooled_tables(kind, world, local):
    tables = [
        Table("shared", 37, 16, feature_names=["a", "b"], pooling_factors=[1, 90], module="ebc"),
        Table("odd", 101, 24, module="ebc"),
        Table("weighted", 50, 16, is_weighted=True, module="scored"),
    ]
    # Too little memory for a whole table, so that the types which can split columns must.
    splits = kind in ("column_wise", "table_column_wise") or (kind, world) == ("grid_shard", 4)
    tables += [Table("large", 20_000, 64, module="ebc")] if splits else []
    megabytes = {"grid_shard": 4, "column_wise": 7, "table_column_wise": 7}[kind] if splits else 99
    result = quick_plan(
        Model(tables, optimizer="adagrad"),
        gpu(megabytes / 1024),
        world,
        local_world_size=local,
        batch_size=6,
        constraints={
            "*": Rule(sharding_types=kind, compute_kernels=["fused", "dense"], min_partition=8)
        },
    )
    assert set(result.tables.sharding_type) == {kind}
    if splits:
        assert result.tables.set_index("table").shard_columns["large"] < 64
    run_on_ranks(train, result, tables, "adagrad", world=world, local=local)


@CLUSTERS
@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise"])
def test_each_type_trains_sequence_tables(kind, world, local):
    tables = [
        Table("goods", 20_000, 64, sequence=True, feature_names=["a", "b"], module="ec"),
        Table("shops", 21, 64, sequence=True, module="ec"),
    ]
    hardware = gpu(4 / 1024 if kind == "column_wise" else 1)
    rules = {"*": f"{kind}:fused"}
    result = quick_plan(
        Model(tables), hardware, world, local_world_size=local, batch_size=6, constraints=rules
    )
    assert set(result.tables.shard_columns) == {32 if kind == "column_wise" else 64}
    run_on_ranks(train, result, tables, "sgd", world=world, local=local)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_data_parallel_tables_train_like_fused_ones(optimizer, dtype):
    tables = [Table(name, 40, 8, dtype=dtype, module="ebc") for name in ("fused", "a", "b")]
    rules = {"*": "data_parallel", "fused": "row_wise"}
    result = quick_plan(Model(tables, optimizer=optimizer), "cpu", constraints=rules)
    run_on_ranks(train, result, tables, optimizer)


def sharders_with(optimizer, random):
    """They carry the optimizer, and settings that must not change the numbers."""
    settings = dict(SETTINGS[optimizer][1])
    settings |= {"optimizer": fused_optimizer(optimizer), "learning_rate": settings.pop("lr")}
    return [
        EmbeddingBagCollectionSharder(fused_params=dict(settings)),
        EmbeddingCollectionSharder(dict(settings), use_index_dedup=random.random() < 0.5),
    ]


def train_random_jobs(seeds, local, members=None):
    used, group = Counter(), dist.new_group(members) if members else dist.group.WORLD
    for seed in seeds if not members or dist.get_rank() in members else ():
        random = Random(seed)
        tables = random_tables(random, "abc"[: random.randint(1, 3)], 4)
        rules = random_rules(random, tables)
        optimizer = random.choice(["sgd", "adagrad", "rowwise_adagrad"])
        frozen = [key for key in rules if random.random() < 0.15]
        uneven, variable = random.random() < 0.5, random.random() < 0.3
        sharders = sharders_with(optimizer, random) if random.random() < 0.4 else None
        for table in tables:
            key = f"{table.module}.{table.name}"
            # Both change the numbers, as documented, so the unsharded model is no reference.
            changes = {"output_dtype": None} if not any(t.dtype == "fp16" for t in tables) else {}
            if optimizer == "rowwise_adagrad":
                changes["min_partition"] = table.embedding_dim
            rules[key] = Rule(
                **{**dict(rules[key]), **changes, "pooling_factors": table.pooling_factors}
            )
        try:
            result = quick_plan(
                Model(tables, optimizer=None if sharders else optimizer, frozen=frozen),
                random.choice(["cpu", gpu(1), gpu(2**-14)]),
                dist.get_world_size(group),
                local_world_size=local,
                batch_size=6,
                constraints=rules,
                use=["tw", "rw", "cw", "dp"] if members else None,
                sharders=sharders,
                variable_batch=variable,
                process_group=group,
            )
        except InfeasibleError:
            continue
        # A plan for GPUs may use what only their kernels can do.
        if fault_messages(result._result.problem, result._result.placements, "cpu"):
            continue
        kinds = set(result.tables.sharding_type)
        # gloo cannot, which is why row shards are opt-in on CPUs.
        uneven = uneven and not kinds & set(ROW_SPLIT_TYPES)
        job = {"frozen": frozen, "uneven": uneven, "variable": variable, "own": not sharders}
        loaded = Plan(Plan.from_json(result.to_json())._result, sharders)
        try:
            assert_trains_like_unsharded(loaded, tables, optimizer, group=group, **job)
        except Exception as error:
            raise AssertionError(f"seed {seed}\n{result.to_json()}") from error
        used.update(["plans", *kinds, *(name for name, value in job.items() if value)])
    return used


@CLUSTERS
def test_random_models_and_rules_train(world, local):
    count = int(os.environ.get("SHARDPLAN_RANDOM_JOBS", 35))
    seeds = range(1000 * world, 1000 * world + count)
    used = run_on_ranks(train_random_jobs, seeds, local, world=world, local=local)[0]
    assert used["plans"] >= count / 3
    assert set(used) >= {*SHARDING_TYPES, "variable", "frozen"}
    assert 0 < used["own"] < used["plans"]


@pytest.mark.parametrize("members", [[0, 2], [1, 2]])
def test_they_train_in_a_subgroup(members):
    seeds = range(100 * members[0], 100 * members[0] + 25)
    used = run_on_ranks(train_random_jobs, seeds, 2, members, world=3)[2]
    assert set(used) >= {"table_wise", "row_wise", "data_parallel"}


def test_whole_tables_and_replicas_train_on_batches_of_unequal_size():
    tables = [Table(name, 40, 16, pooling_factors=2, module="ebc") for name in "abc"]
    result = quick_plan(Model(tables), "cpu", constraints={"a": "dp", "b": "cw"})
    run_on_ranks(partial(assert_trains_like_unsharded, uneven=True), result, tables)


def test_a_variable_batch_trains_through_several_kernels_on_one_rank():
    tables = [Table(name, 40, 16, dtype=name, module="ebc") for name in ("fp32", "fp16")]
    rules = {"*": Rule(sharding_types="table_wise", ranks=[0])}
    result = quick_plan(Model(tables), "cpu", constraints=rules, variable_batch=True)
    run_on_ranks(partial(assert_trains_like_unsharded, variable=True, uneven=True), result, tables)
