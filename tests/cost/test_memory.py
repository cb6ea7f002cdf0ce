"""Our memory equals the buffers that FBGEMM allocates, built in CUDA mode on the meta device."""

import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import SparseType

from constraints.vocabulary import OPTIMIZERS
from planner import InfeasibleError, InputError, Rule, Table, load_profile, sweep
from planner.cost.usage import usage_of
from planner.problem.problem import Sharder
from planner.problem.traits import traits_of
from planner.runtime.reading.fused_params import fused_optimizer, to_plain
from support.jobs import GIB, gpu, placed, problem_for, quick_plan, sized
from support.models import Model
from support.ranks import run_on_ranks

LOCATIONS = {
    "fused": fbgemm.EmbeddingLocation.DEVICE,
    "fused_uvm": fbgemm.EmbeddingLocation.MANAGED,
    "fused_uvm_caching": fbgemm.EmbeddingLocation.MANAGED_CACHING,
}
# Offsets and counters, a few words for each table.
BOOKKEEPING = 1024


@pytest.fixture(autouse=True)
def _large_gpu(monkeypatch):
    """FBGEMM asks CUDA only how much memory is free for its cache."""
    properties = SimpleNamespace(total_memory=2**50)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)


def allocated(shapes, kernel, dtype, **params):
    """Bytes on the device and on the host."""
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, LOCATIONS[kernel], fbgemm.ComputeDevice.CUDA) for rows, dim in shapes],
        weights_precision=SparseType(dtype),
        device=torch.device("meta"),
        **params,
    )
    sizes = {name: b.numel() * b.element_size() for name, b in module.named_buffers()}
    host = sum(sizes[name] for name in module._uvm_tensors_log)
    return sum(sizes.values()) - host, host


def assert_counts_what_is_allocated(tables, kernel, optimizer, blocks=1, **params):
    problem = problem_for(tables, gpu(), 1, optimizer=optimizer)
    problem = problem.model_copy(update={"pooled_sharder": Sharder(fused_params=to_plain(params))})
    placements = [placed(table, f"column_wise:{kernel}", [0] * blocks) for table in tables]
    usage = usage_of(placements, traits_of(problem), problem.cluster)
    shapes = [(rows, columns) for _, _, rows, _, columns in usage.shards.tolist()]
    device, host = allocated(
        shapes, kernel, tables[0].dtype, optimizer=fused_optimizer(optimizer), **params
    )
    memory = usage.memory
    start_up = 24 * sum(rows for rows, _ in shapes) * (kernel == "fused_uvm_caching")
    ours = (memory.device - memory.buffers).sum() + start_up
    assert ours == pytest.approx(device, abs=BOOKKEEPING)
    assert memory.host.sum() - start_up == host


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("kernel", LOCATIONS)
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_every_optimizer_kernel_and_dtype(optimizer, kernel, dtype):
    tables = [Table("t", 32_000, 64, dtype=dtype)]
    assert_counts_what_is_allocated(tables, kernel, optimizer, blocks=2)


@pytest.mark.parametrize(
    ("optimizer", "params"),
    [
        ("sgd", {"cache_load_factor": 0.013}),
        ("sgd", {"cache_algorithm": fbgemm.CacheAlgorithm.LFU}),
        ("sgd", {"cache_precision": SparseType.FP16}),
        ("sgd", {"prefetch_pipeline": True}),
        ("adam", {"enforce_hbm": True}),
        ("adam", {"uvm_non_rowwise_momentum": True}),
        ("adam", {"uvm_non_rowwise_momentum": True, "enforce_hbm": True}),
        ("adam", {"extra_optimizer_config": fbgemm.UserEnabledConfigDefinition(True)}),
        (
            "rowwise_adagrad",
            {
                "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
                "counter_based_regularization": fbgemm.CounterBasedRegularizationDefinition(),
            },
        ),
        (
            "rowwise_adagrad",
            {
                "weight_decay_mode": fbgemm.WeightDecayMode.DECOUPLE_GLOBAL,
                "global_weight_decay": fbgemm.GlobalWeightDecayDefinition(),
            },
        ),
    ],
)
@pytest.mark.parametrize("kernel", LOCATIONS)
def test_settings_that_move_or_add_memory(kernel, optimizer, params):
    assert_counts_what_is_allocated([Table("t", 30_011, 64)], kernel, optimizer, **params)


def test_a_cache_pads_its_rows_to_the_widest_table():
    tables = [Table("narrow", 64_000, 16), Table("wide", 3_200, 256)]
    assert_counts_what_is_allocated(tables, "fused_uvm_caching", "adagrad")


def test_building_a_cache_takes_the_host_memory_that_is_counted():
    table = Table("t", 10**6, 8)
    tracemalloc.start()
    _, weights = allocated([(10**6, 8)], "fused_uvm_caching", "fp32")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    counted = quick_plan([table], use="tw:cached").ranks.host_bytes.sum() - weights
    assert counted == pytest.approx(peak, rel=0.05)


# The shard serves 2 ranks' batches of 512, with 10 ids a sample.
IDS, OUTPUT_BYTES = 2 * 512 * 10, 2 * 512 * 64 * 4
TABLE = Table("t", 1000, 64, pooling_factors=10)


@pytest.mark.parametrize(
    ("choice", "pipeline", "passes", "id_copies"),
    [
        ("tw:fused", None, None, 1),
        ("tw:fused", "sparse_dist", None, 2),
        ("tw:fused", "prefetch", None, 3),
        ("tw:cached", "prefetch", None, 10),
        ("tw:cached", None, 3, 6),
    ],
)
def test_a_pipeline_holds_its_batches_in_flight(choice, pipeline, passes, id_copies):
    cache = passes and {"prefetch_pipeline": True, "multipass_prefetch_config": (passes, 1024)}
    rules = {"t": Rule(choice, cache_params=cache)}
    result = quick_plan([TABLE], constraints=rules, pipeline=pipeline)
    start_up = 24 * 1000 * ("cached" in choice)
    expected = IDS * (8 * id_copies + 44) + 4 * OUTPUT_BYTES + start_up
    assert result.ranks.buffer_bytes.sum() == expected
    (saved,) = sweep(result.to_json(), over={"batch_size": [512]}).plans
    assert saved.ranks.buffer_bytes.sum() == expected


def test_the_prefetch_pipeline_tells_the_caches_or_warns():
    job = {"use": "tw:cached", "pipeline": "prefetch", "optimizer": "sgd"}
    told = quick_plan(Model([TABLE]), **job).to_torchrec()
    assert told.plan["ebc"]["t"].cache_params.prefetch_pipeline
    rules = {"t": Rule(cache_params={"prefetch_pipeline": False})}
    assert "corrupt" in quick_plan([TABLE], **job, constraints=rules).warnings[0]


def test_a_replica_is_held_three_times():
    table = Table("t", 10**6, 64)
    held = quick_plan([table], use="dp").ranks.device_bytes[0]
    assert held == pytest.approx(3 * 10**6 * 64 * 4, rel=0.001)


@pytest.mark.parametrize(
    ("reserve", "share"), [(None, 0.15), ("2GiB", 0.15), (0.5, 0.15), (0.05, 0.05), (0, 0)]
)
def test_hosts_of_gpus_keep_a_reserve(reserve, share):
    job = {"hardware": gpu(host_memory="100GiB"), "use": "tw:uvm", "reserve": reserve}
    room = 100 * (1 - share)
    assert quick_plan([sized("t", room - 0.1)], **job).ranks.host_bytes.sum() > 0
    with pytest.raises(InfeasibleError, match="host memory"):
        quick_plan([sized("t", room + 0.1)], **job)


@pytest.mark.parametrize(("hardware", "short"), [(gpu(16), 4), (load_profile("cpu"), 32)])
def test_a_reserve_that_alone_overflows_is_named(hardware, short):
    reserve = "80GiB" if hardware.device == "cpu" else "20GiB"
    with pytest.raises(InfeasibleError, match="The reserve alone") as raised:
        quick_plan([TABLE], hardware, reserve=reserve)
    assert [one.missing_bytes for one in raised.value.conflicts] == [short * GIB]


def test_a_frozen_table_is_charged_no_optimizer_state():
    model = Model([Table("frozen", 10**6, 64), Table("trained", 10**6, 64)])
    model.ebc.embedding_bags["frozen"].weight.requires_grad_(False)
    result = quick_plan(model, optimizer="adam", use="tw:fused")
    assert sorted(result.ranks.optimizer_bytes) == [0, 2 * 10**6 * 64 * 4]


def test_bf16_tables_are_refused_because_fbgemm_refuses_them():
    with pytest.raises(AssertionError, match="bf16 not supported"):
        allocated([(10, 8)], "fused", "bf16")
    with pytest.raises(InputError, match="cannot train a bf16 table"):
        quick_plan([Table("t", 10, 8, dtype="bf16")])


def bytes_after_a_step(result, tables):
    model = Model(tables, optimizer="adagrad")
    sharded = result.shard(model)
    # Before make_optimizer(), after which a replica's gradient no longer outlasts the pass.
    sum(value.sum() for value in sharded(model.batch(0, 0)).values()).backward()
    optimizer = result.make_optimizer(sharded, lambda params: torch.optim.SGD(params, lr=0.1))
    held = [state["momentum1"] for state in optimizer.optimizers[1][1].state.values()]
    for lookup in sharded.module.ebc._lookups:
        for kernel in getattr(lookup, "module", lookup)._emb_modules:
            parameters = list(kernel.emb_module.parameters())
            held += [*kernel.emb_module.buffers(), *parameters]
            held += [parameter.grad for parameter in parameters if parameter.grad is not None]
    return sum(tensor.numel() * tensor.element_size() for tensor in held)


@pytest.mark.slow
def test_running_ranks_hold_what_the_plan_says_with_a_replicas_gradient():
    tables = [Table(name, 9001, 32, dtype="fp16") for name in ("rows", "replica", "whole")]
    rules = {"rows": "row_wise", "replica": "data_parallel", "whole": "table_wise"}
    result = quick_plan(tables, "cpu", optimizer="adagrad", constraints=rules)
    planned = result.ranks.host_bytes - result.ranks.buffer_bytes
    assert run_on_ranks(bytes_after_a_step, result, tables) == pytest.approx(
        list(planned), abs=BOOKKEEPING
    )
