"""`CpSatPlanner` in place of `EmbeddingShardingPlanner`."""

import dataclasses
import inspect

import pytest
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec.distributed import types
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import CustomTopologyData, PlannerError
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from planner import CpSatPlanner, InfeasibleError, InputError, Plan, Rule, Table, plan
from support.jobs import GIB, QUICK, choices, quick_plan, sized
from support.models import Model, collection_of

TWO_GPUS = Topology(2, "cuda", hbm_cap=16 * GIB)
TABLES = [Table("a", 10**6, 64), Table("b", 10, 64)]


def planner_for(topology=TWO_GPUS, **arguments):
    return CpSatPlanner(topology, options=QUICK, **arguments)


def result_of(model, sharders=None, **arguments):
    planner = planner_for(**arguments)
    planner.plan(model, sharders)
    return planner.result


def test_it_has_the_arguments_of_torchrecs_planner_in_their_order():
    theirs = list(inspect.signature(EmbeddingShardingPlanner).parameters)
    assert list(inspect.signature(CpSatPlanner).parameters)[: len(theirs)] == theirs
    assert isinstance(planner_for(), types.ShardingPlanner)


@pytest.mark.parametrize(
    "name",
    [
        "enumerator",
        "proposer",
        "partitioner",
        "performance_model",
        "stats",
        "callbacks",
        "plan_loader",
        "batchsize",
    ],
)
def test_arguments_that_it_cannot_honour_are_refused_by_name(name):
    with pytest.raises(PlannerError, match=f"takes no {name}"):
        planner_for(**{name: object()})


def test_errors_are_both_ours_and_torchrecs():
    with pytest.raises(PlannerError) as raised:
        planner_for(constraints={"*": "*:fused"}).plan(Model([sized("t", 99)]), None)
    assert isinstance(raised.value, InfeasibleError)
    assert "'ebc.t' cannot be placed" in raised.value.conflicts[0]
    assert raised.value.error_type.value == "strict_constraints"


def test_placements_name_each_ranks_own_device():
    planner = planner_for(Topology(4, "cuda", local_world_size=2), constraints={"a": "row_wise"})
    shards = planner.plan(Model(TABLES), None).plan["ebc"]["a"].sharding_spec.shards
    assert [str(shard.placement) for shard in shards] == [
        f"rank:{r}/cuda:{r % 2}" for r in range(4)
    ]


def test_a_model_without_tables_gets_an_empty_plan():
    assert planner_for().plan(nn.Linear(2, 2), None).plan == {}


def test_a_rule_has_every_field_of_parameter_constraints():
    theirs = [field.name for field in dataclasses.fields(ParameterConstraints)]
    assert list(Rule.model_fields) == [*theirs, "ranks", "together", "apart"]


def test_runtime_fields_reach_the_torchrec_plan_through_json():
    stats = EmbeddingOffloadStats(0.25, 3000, torch.tensor([5, 3, 2]), 10**6)
    cache = types.CacheParams(
        algorithm=types.CacheAlgorithm.LRU,
        load_factor=0.4,
        reserved_memory=1e6,
        precision=torchrec.DataType.FP16,
        prefetch_pipeline=True,
        stats=stats,
        multipass_prefetch_config=types.MultiPassPrefetchConfig(3, 1000),
    )
    carried = {
        "enforce_hbm": False,
        "stochastic_rounding": False,
        "bounds_check_mode": types.BoundsCheckMode.FATAL,
        "output_dtype": torchrec.DataType.FP16,
    }
    rule = ParameterConstraints(None, ["fused_uvm_caching"], cache_params=cache, **carried)
    result = result_of(Model(TABLES), constraints={"a": rule})
    sharding = Plan.from_json(result.to_json()).to_torchrec().plan["ebc"]["a"]
    assert {name: getattr(sharding, name) for name in carried} == carried
    assert dataclasses.replace(sharding.cache_params, stats=stats) == cache
    kept = sharding.cache_params.stats
    assert kept.expected_miss_rate(0.4) == stats.expected_miss_rate(0.4)
    assert (kept.expected_lookups, kept.cacheability) == (3000, 0.25)


@pytest.mark.parametrize(
    "field",
    [
        {"pooling_factors": [9]},
        {"num_poolings": [9]},
        {"batch_sizes": [9000]},
        {"is_weighted": True},
    ],
)
def test_traffic_fields_raise_the_cost(field):
    plain, heavy = (
        result_of(Model(TABLES[:1]), constraints={"a": ParameterConstraints(**fields)})
        for fields in ({}, field)
    )
    assert heavy.step_ms > plain.step_ms


@pytest.mark.parametrize(
    "field",
    [
        {"key_value_params": types.KeyValueParams()},
        {"use_virtual_table": True},
        {"feature_names": ["other"]},
        {"device_group": "cpu"},
        {"pooling_factors": [1, 2]},
        {"compute_kernels": ["key_value"]},
    ],
)
def test_other_fields_are_refused_by_name(field):
    with pytest.raises(InputError, match=next(iter(field))):
        result_of(Model(TABLES), constraints={"a": ParameterConstraints(**field)})


class OnlyOffloadedColumns(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type):
        return ["column_wise"]

    def compute_kernels(self, sharding_type, compute_device_type):
        return ["fused_uvm"]


def test_a_sharders_types_and_kernels_are_honoured():
    sharders = [OnlyOffloadedColumns()]
    assert set(choices(result_of(Model(TABLES), sharders)).values()) == {"column_wise:fused_uvm"}
    with pytest.raises(InfeasibleError, match="sharder does not offer row_wise"):
        result_of(Model(TABLES), sharders, constraints={"a": "row_wise"})


def test_on_a_cpu_the_stock_sharder_gives_row_shards_only_on_request():
    model, cpus = Model([Table("a", 10**6, 4, pooling_factors=99)]), Topology(2, "cpu")
    assert choices(result_of(model, topology=cpus)) == {"a": "table_wise:fused"}
    rules = {"a": "row_wise|table_wise"}
    assert choices(result_of(model, topology=cpus, constraints=rules)) == {"a": "row_wise:fused"}


def test_quantised_communication_halves_its_cost():
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.BF16))
    full, half = (
        result_of(Model(TABLES), [sharder], constraints={"*": "table_wise"}).ranks.comms_ms.sum()
        for sharder in (
            EmbeddingBagCollectionSharder(),
            EmbeddingBagCollectionSharder(None, codecs),
        )
    )
    assert half == pytest.approx(full / 2)


def test_a_tables_own_optimizer_overrides_the_sharders():
    sharders = [EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.ADAM})]
    tables = result_of(Model(TABLES[:1], optimizer="adagrad"), sharders).tables
    assert tables.optimizer_bytes.item() == tables.weight_bytes.item()


def test_devices_may_differ_in_memory():
    data = CustomTopologyData({"hbm_cap": [2 * GIB, 16 * GIB]}, 2)
    topology = Topology(2, "cuda", custom_topology_data=data)
    assert result_of(Model([sized("t", 10)]), topology=topology).tables.ranks.item()[-1] == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_default_reserve_is_torchrecs_in_both_entry_points():
    model, sharders = Model(TABLES), [EmbeddingBagCollectionSharder()]
    model.dense = nn.Linear(1000, 1000, device="meta")
    left = HeuristicalStorageReservation(0.15).reserve(TWO_GPUS, 512, model, sharders)
    for result in (result_of(model), plan(model, TWO_GPUS)):
        assert set(result.ranks.reserved_device_bytes) == {16 * GIB - left.devices[0].storage.hbm}


@pytest.mark.parametrize(
    ("topology", "named"),
    [
        (Topology(4, "cuda", local_world_size=2, pod_size=2), "pod_size"),
        (Topology(2, "mtia"), "'mtia'.*in a profile"),
        (Topology(6, "cuda", local_world_size=4), "multiple of local_world_size"),
    ],
)
def test_unsupported_topologies_are_refused(topology, named):
    with pytest.raises(InputError, match=named):
        planner_for(topology)


def test_a_shardable_module_is_never_left_out():
    model = Model([*TABLES, Table("s", 10, 8, sequence=True, module="ec")])
    with pytest.raises(InputError, match=r"'ec'.*has no sharder"):
        result_of(model, [EmbeddingBagCollectionSharder()])
    both = [EmbeddingBagCollectionSharder(), EmbeddingCollectionSharder()]
    configs = collection_of(TABLES).embedding_bag_configs()
    model.fused = FusedEmbeddingBagCollection(
        configs, torch.optim.SGD, {"lr": 0.1}, device=torch.device("meta")
    )
    with pytest.raises(InputError, match=r"'fused'.*cannot be planned"):
        result_of(model, both)


def test_a_module_under_two_parents_counts_once():
    shared = collection_of(TABLES)
    model = nn.ModuleDict({side: nn.ModuleDict({"ebc": shared}) for side in ("left", "right")})
    assert list(result_of(model).tables.module) == ["left.ebc"] * 2


def test_torchrec_configs_plan_like_tables():
    configs = [
        torchrec.EmbeddingBagConfig(10**6, 64, "a", torchrec.DataType.FP16, ["x", "y"]),
        torchrec.EmbeddingConfig(1000, 32, "s"),
    ]
    tables = [
        Table("a", 10**6, 64, dtype=torch.float16, feature_names=["x", "y"]),
        Table("s", 1000, 32, sequence=True, feature_names="s"),
    ]
    assert quick_plan(configs, optimizer=torch.optim.Adagrad) == quick_plan(
        tables, optimizer="adagrad"
    )
