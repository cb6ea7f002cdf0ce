"""Feature-processed, managed-collision and tower modules train as the unsharded model does."""

import os
from random import Random

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_tower_sharding import EmbeddingTowerSharder
from torchrec.distributed.planner import Topology

from constraints.vocabulary import SHARDING_TYPES
from planner import CpSatPlanner, InfeasibleError, Plan, Rule
from planner.runtime.reading import kinds
from support.jobs import QUICK, quick_plan
from support.models import loss_of
from support.module_training import assert_trains_like_unsharded
from support.modules import BUILDERS, PROCESSED, WrappedModel, all_sharders, table_in
from support.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct")

CLUSTERS = [(2, 2), (4, 2)]
RANDOM_JOBS = int(os.environ.get("SHARDPLAN_RANDOM_JOBS", 3))
ONE_OF_EACH = [
    table_in("plain"),
    table_in("positions"),
    table_in("sorted"),
    table_in("sorted2", sequence=True),
    table_in("tower"),
    table_in("towers"),
]


def saved_plan(tables, world, local, rules=None, optimizer="adagrad", sharders=None):
    return quick_plan(
        WrappedModel(tables, optimizer=optimizer),
        "cpu",
        world,
        local_world_size=local,
        constraints=rules,
        sharders=sharders or all_sharders(),
    ).to_json()


def train_all(jobs):
    for text, tables, optimizer in jobs:
        try:
            assert_trains_like_unsharded(Plan.from_json(text), tables, optimizer)
        except Exception as error:
            raise AssertionError(text) from error


def every_allowed_choice():
    for module, types in [("positions", SHARDING_TYPES), ("each_position", SHARDING_TYPES)]:
        yield [table_in(module, kind) for kind in types]
    whole_rows = ("table_wise", "column_wise", "table_column_wise", "data_parallel")
    yield [table_in("decay", kind) for kind in whole_rows]
    yield [
        table_in("sorted", "a", 7, feature_names=["f", "g"]),
        table_in("sorted", "b", dim=8, pooling="mean"),
        table_in("sorted2", sequence=True),
        table_in("sorted_raw", is_weighted=True),
        table_in("hashed"),
        table_in("hashed2", sequence=True),
    ]
    yield [
        table_in("tower", "table_row_wise"),
        table_in("tower", "table_column_wise"),
        table_in("tower2", sequence=True),
        table_in("towers", "a", pooling="mean"),
        table_in("towers", "b", is_weighted=True),
        table_in("towers", "c", sequence=True),
    ]


@pytest.mark.parametrize(("world", "local"), CLUSTERS)
@pytest.mark.slow
def test_every_allowed_choice_trains_after_a_round_trip(world, local):
    jobs = []
    for tables in every_allowed_choice():
        # A table that is named after a sharding type gets it.
        rules = {
            table.name: Rule(sharding_types=[table.name], min_partition=8)
            for table in tables
            if table.name in SHARDING_TYPES
        }
        jobs.append((saved_plan(tables, world, local, rules), tables, "adagrad"))
    run_on_ranks(train_all, jobs, world=world, local=local)


def random_job(random):
    tables, rules = [], {}
    for index, name in enumerate(random.choices(list(BUILDERS), k=random.choice([1, 1, 2, 3]))):
        managed = name.startswith(("sorted", "hashed"))
        flavours = ["plain", "mean", "sequence"] + ["weighted"] * (not managed or "raw" in name)
        for tower in "abc"[: random.randint(1, 3) if name == "towers" else 1]:
            flavour = "weighted" if name in PROCESSED else random.choice(flavours)
            for number in range(random.randint(1, 3)):
                features = [f"f{index}{tower}{number}"]
                if random.random() < 0.25:
                    own = managed or "tower" in name or flavour == "sequence"
                    features.append(features[0] + "b" if own else f"shared{index}")
                table = table_in(
                    f"{name}{index}",
                    f"{tower}{number}",
                    random.choice([8, 24, 100] if managed else [2, 5, 23, 64, 101]),
                    16 if flavour == "sequence" else random.choice([8, 16, 24]),
                    feature_names=features,
                    dtype=random.choice(["fp32"] * 9 + ["fp16"]),
                    pooling=random.choice(["sum", "mean"]) if flavour == "mean" else "sum",
                    is_weighted=flavour == "weighted",
                    sequence=flavour == "sequence",
                )
                tables.append(table)
                types = random.sample(SHARDING_TYPES, random.choice([3, 5, 7]))
                rules[f"{table.module}.{table.name}"] = Rule(
                    sharding_types=None if managed or "tower" in name else types,
                    pooling_factors=[random.choice([0.5, 3, 50])],
                    min_partition=random.choice([4, 8]),
                )
    return tables, rules, random.choice(["sgd", "adagrad"])


@pytest.mark.parametrize(("world", "local"), CLUSTERS)
@pytest.mark.slow
def test_random_models_train(world, local):
    jobs, random = [], Random(world)
    while len(jobs) < RANDOM_JOBS:
        tables, rules, optimizer = random_job(random)
        try:
            jobs.append((saved_plan(tables, world, local, rules, optimizer), tables, optimizer))
        except InfeasibleError:
            continue
    for start in range(0, len(jobs), 20):
        run_on_ranks(train_all, jobs[start : start + 20], world=world, local=local)


@pytest.mark.slow
def test_with_the_sharder_of_single_towers_a_collection_spreads_over_hosts():
    tables = [table_in("towers", name) for name in "ab"]
    rules = {"*": "table_row_wise"}
    text = saved_plan(tables, 4, 2, rules, sharders=[EmbeddingTowerSharder()])
    hosts = Plan.from_json(text).shards.groupby("module")["rank"].min() // 2
    assert list(hosts.index) == ["towers.towers.0", "towers.towers.1"]
    assert set(hosts) == {0, 1}
    run_on_ranks(train_all, [(text, tables, "adagrad")], world=4, local=2)


def swap_the_planner_in():
    tables = ONE_OF_EACH[:4]
    planner = CpSatPlanner(Topology(2, "cpu"), options=QUICK)
    sharding_plan = planner.collective_plan(WrappedModel(tables))

    def shard(model):
        weights = {name: p.clone() for name, p in model.named_parameters()}
        sharded = DistributedModelParallel(model, plan=sharding_plan)
        for name, module in sharded.module.named_modules():
            if hasattr(module, "embedding_bags"):
                own = {key: weights[f"{name}.{key}"] for key in module.state_dict()}
                module.load_state_dict(own)
        return sharded

    assert_trains_like_unsharded(planner.result, tables, shard=shard)
    planner.collective_plan(WrappedModel(ONE_OF_EACH), all_sharders())
    assert_trains_like_unsharded(planner.result, ONE_OF_EACH)
    # Planned without the model, so with nothing known of the wrappers.
    bare = quick_plan(tables, "cpu", constraints={"sorted*.a": "row_wise", "p*.a": "table_wise"})
    assert_trains_like_unsharded(bare, tables)


@pytest.mark.slow
def test_the_drop_in_planner_and_plans_from_bare_tables_train():
    run_on_ranks(swap_the_planner_in)


def kernels_of_a_model_on_meta(text):
    model = WrappedModel(ONE_OF_EACH)
    model.tower.interaction.to("meta")
    sharded = Plan.from_json(text).shard(model)
    loss = loss_of(sharded(model.batch(0, dist.get_rank()))[0])
    loss.backward()
    assert torch.isfinite(loss)
    model = sharded.module
    collections = [
        model.plain,
        model.positions,
        model.sorted._embedding_module,
        model.sorted2._embedding_module,
        model.tower.embedding,
        model.towers.embeddings["0"],
    ]
    kernels = [module._lookups[0]._emb_modules[0].emb_module for module in collections]
    return [(kernel.optimizer, kernel.get_learning_rate()) for kernel in kernels]


@pytest.mark.slow
def test_a_loaded_plan_gives_each_module_the_settings_of_its_own_sharder():
    used = [kind for kind in kinds.KINDS if kind not in (kinds.SEQUENCE, kinds.FUSED)]
    rates = [0.125 * (index + 1) for index in range(len(used))]
    sharders = [k.stock_sharder({"learning_rate": r}) for k, r in zip(used, rates, strict=True)]
    result = quick_plan(
        WrappedModel(ONE_OF_EACH),
        constraints={"p*.a": Rule(sharding_types=["column_wise"], min_partition=8)},
        world_size=1,
        optimizer="adagrad",
        sharders=sharders,
    )
    found = run_on_ranks(kernels_of_a_model_on_meta, result.to_json(), world=1)
    assert found == [[(EmbOptimType.EXACT_ADAGRAD, rate) for rate in rates]]
