"""Plans keep to what the codecs of quantised communication can run."""

import pytest
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import Topology

from planner import CpSatPlanner, InfeasibleError, InputError, Table, plan
from support.jobs import QUICK, choices
from support.models import Model, loss_of
from support.ranks import run_on_ranks

CODECS = {
    "bf16": QCommsConfig(CommType.BF16, CommType.BF16),
    "int8": QCommsConfig(CommType.INT8, CommType.INT8),
    "int8 backward": QCommsConfig(CommType.FP16, CommType.INT8),
    "fp8": QCommsConfig(CommType.FP8, CommType.FP8),
    "fp8 by rows": QCommsConfig(CommType.FP8, CommType.FP8, fp8_quantize_dim=64),
    "mx4": QCommsConfig(CommType.MX4, CommType.MX4),
    "mx4 forward": QCommsConfig(CommType.MX4, CommType.FP16),
}


def sharders_with(codec):
    registry = get_qcomm_codecs_registry(CODECS[codec])
    kinds = (EmbeddingBagCollectionSharder, EmbeddingCollectionSharder)
    return [kind(qcomm_codecs_registry=registry) for kind in kinds]


def planned(codec, tables, hardware="h100", **arguments):
    job = {"world_size": 8, "batch_size": 16384, "options": QUICK, **arguments}
    return plan(Model(tables), hardware, sharders=sharders_with(codec), **job)


@pytest.mark.parametrize(
    ("codec", "variable_batch", "width"),
    [
        ("bf16", False, 16),
        ("fp8", False, 16),
        ("int8", False, 32),
        ("int8 backward", False, 32),
        ("fp8 by rows", False, 64),
        ("mx4", False, 32),
        ("mx4 forward", False, 16),
        ("mx4 forward", True, 32),
    ],
)
def test_column_shards_hold_whole_blocks_of_the_codec(codec, variable_batch, width):
    job = {"constraints": {"t": {"sharding_types": "cw", "min_partition": 16}}}
    planner = CpSatPlanner(Topology(8, "cuda"), variable_batch=variable_batch, options=QUICK, **job)
    planner.plan(Model([Table("t", 10**5, 128)]), sharders_with(codec))
    assert set(planner.result.shards["columns"]) == {width}


def test_a_table_narrower_than_a_block_is_exchanged_only_on_request_and_with_a_warning():
    tables = [Table("t", 10**6, 8)]
    assert choices(planned("int8", tables)) == {"t": "data_parallel:dense"}
    asked = planned("int8", tables, use="table_wise")
    assert any("samples are a multiple of 4" in text for text in asked.warnings)


def test_int8_cannot_sum_row_shards_and_fp8_runs_only_on_gpus():
    tables = [Table("t", 1000, 64)]
    with pytest.raises(InfeasibleError, match="codecs cannot run its reduce_scatter on cuda"):
        planned("int8", tables, use="row_wise")
    with pytest.raises(InfeasibleError, match="codecs cannot run its all_to_all on cpu"):
        planned("fp8", tables, "cpu", use="table_wise")
    assert choices(planned("fp8", tables, use="table_wise")) == {"t": "table_wise:fused"}
    assert choices(planned("int8", tables, world_size=1, use="row_wise")) == {"t": "row_wise:fused"}


def test_a_plan_that_was_made_without_the_codecs_is_refused_with_them():
    model = Model([Table("t", 1000, 64)])
    made = plan(model, "h100", world_size=2, use="row_wise", options=QUICK)
    with pytest.raises(InputError, match="codecs cannot run its reduce_scatter"):
        made.to_torchrec(model, sharders=sharders_with("int8"))


def train_on_batches_of_6_and_7_samples():
    for codec in CODECS:
        tables = [Table("wide", 40_000, 64), Table("narrow", 40_000, 12)]
        if "fp8" not in codec:
            tables.append(Table("history", 40_000, 32, sequence=True, module="ec"))
        model, sharders = Model(tables), sharders_with(codec)
        rules = {table.name: {"min_partition": 4} for table in tables}
        planner = CpSatPlanner(Topology(2, "cpu"), 16384, constraints=rules, options=QUICK)
        found = planner.collective_plan(model, sharders)
        sharded = DistributedModelParallel(model, plan=found, sharders=sharders)
        loss = loss_of(sharded(model.batch(0, dist.get_rank(), uneven=True)))
        loss.backward()
        assert loss.isfinite()


@pytest.mark.slow
def test_under_every_codec_the_plan_trains_on_a_short_batch():
    run_on_ranks(train_on_batches_of_6_and_7_samples)
