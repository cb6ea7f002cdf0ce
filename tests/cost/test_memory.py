"""Our memory equals the buffers that FBGEMM allocates, built in CUDA mode on the meta device."""

from types import SimpleNamespace

import pytest
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import SparseType

from constraints.vocabulary import OPTIMIZERS
from planner import InputError, Table
from planner.cost.usage import usage_of
from planner.problem import Sharder
from planner.runtime.fused_params import fused_optimizer, to_plain
from planner.traits import traits_of
from support.jobs import gpu, placed, problem_for, quick_plan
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
    ours = (usage.memory.device - usage.memory.buffers).sum()
    assert ours == pytest.approx(device, abs=BOOKKEEPING)
    assert usage.memory.host.sum() == host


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


def test_bf16_tables_are_refused_because_fbgemm_refuses_them():
    with pytest.raises(AssertionError, match="bf16 not supported"):
        allocated([(10, 8)], "fused", "bf16")
    with pytest.raises(InputError, match="cannot train a bf16 table"):
        quick_plan([Table("t", 10, 8, dtype="bf16")])


def bytes_after_a_step(result, tables):
    model = Model(tables, optimizer="adagrad")
    sharded = result.shard(model)
    optimizer = result.make_optimizer(sharded, lambda params: torch.optim.SGD(params, lr=0.1))
    sum(value.sum() for value in sharded(model.batch(0, 0)).values()).backward()
    held = [state["momentum1"] for state in optimizer.optimizers[1][1].state.values()]
    for lookup in sharded.module.ebc._lookups:
        for kernel in getattr(lookup, "module", lookup)._emb_modules:
            parameters = list(kernel.emb_module.parameters())
            held += [*kernel.emb_module.buffers(), *parameters]
            held += [parameter.grad for parameter in parameters if parameter.grad is not None]
    return sum(tensor.numel() * tensor.element_size() for tensor in held)


def test_running_ranks_hold_what_the_plan_says_with_a_replicas_gradient():
    tables = [Table(name, 9001, 32, dtype="fp16") for name in ("rows", "replica", "whole")]
    rules = {"rows": "row_wise", "replica": "data_parallel", "whole": "table_wise"}
    result = quick_plan(tables, "cpu", optimizer="adagrad", constraints=rules)
    planned = result.ranks.host_bytes - result.ranks.buffer_bytes
    assert run_on_ranks(bytes_after_a_step, result, tables) == pytest.approx(
        list(planned), abs=BOOKKEEPING
    )
