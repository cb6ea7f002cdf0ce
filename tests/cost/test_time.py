"""Our times equal those of torchrec's own estimator."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.types import CacheParams

from constraints.vocabulary import KERNELS, SEQUENCE_TYPES, SHARDING_TYPES
from planner import Table
from planner.cost.usage import usage_of
from planner.problem.build import problem_of
from planner.problem.traits import traits_of
from planner.runtime.reading.model import read_model
from planner.runtime.stock.topology import read_topology
from support.jobs import placed
from support.models import Model

pytestmark = pytest.mark.slow

CHOICES = [
    (kind, kernel, sequence)
    for sequence, kinds in ((False, SHARDING_TYPES), (True, SEQUENCE_TYPES))
    for kind in kinds
    for kernel in KERNELS
    if (kind == "data_parallel") == (kernel == "dense")
]
SPEEDS = st.floats(1e6, 1e10)
PRECISIONS = st.sampled_from([CommType.FP32, CommType.FP16, CommType.FP8])
STATS = EmbeddingOffloadStats(0.5, 3000, torch.tensor([50, 20, 10, 5, 1]), 1000)


@st.composite
def topologies(draw, cpu_allowed):
    local = draw(st.sampled_from([1, 2, 3, 8]))
    return Topology(
        world_size=local * draw(st.sampled_from([1, 2, 3, 5])),
        local_world_size=local,
        compute_device=draw(st.sampled_from(["cuda", "cpu"] if cpu_allowed else ["cuda"])),
        hbm_mem_bw=draw(SPEEDS),
        ddr_mem_bw=draw(SPEEDS),
        hbm_to_ddr_mem_bw=draw(SPEEDS),
        intra_host_bw=draw(SPEEDS),
        inter_host_bw=draw(SPEEDS),
        bwd_compute_multiplier=draw(st.sampled_from([2, 3.5])),
        weighted_feature_bwd_compute_multiplier=draw(st.sampled_from([1, 2.25])),
    )


@st.composite
def jobs(draw, kind, kernel, sequence):
    features = draw(st.integers(1, 3))

    def each(values):
        return st.lists(values, min_size=features, max_size=features)

    table = Table(
        "t",
        draw(st.integers(1, 10**8)),
        draw(st.sampled_from([8, 24, 64, 96, 128, 512])),
        dtype=draw(st.sampled_from(["fp32", "fp16"])),
        sequence=sequence,
        is_weighted=not sequence and draw(st.booleans()),
        feature_names=[f"f{index}" for index in range(features)],
        module="m",
    )
    caches = [
        None,
        CacheParams(load_factor=0.07),
        CacheParams(load_factor=0.3, stats=STATS),
        CacheParams(load_factor=0.3, stats=STATS, prefetch_pipeline=True),
    ]
    rule = ParameterConstraints(
        sharding_types=[kind],
        compute_kernels=[kernel],
        min_partition=draw(st.sampled_from([4, 32, 64])),
        pooling_factors=draw(each(st.floats(0.01, 200))),
        num_poolings=draw(st.none() | each(st.floats(0.5, 4))),
        batch_sizes=draw(st.none() | each(st.integers(1, 5000))),
        is_weighted=table.is_weighted or (sequence and draw(st.booleans())),
        cache_params=draw(st.sampled_from(caches)),
    )
    sharder = (EmbeddingCollectionSharder if sequence else EmbeddingBagCollectionSharder)(
        draw(st.sampled_from([None, {"cache_load_factor": 0.6}, {"prefetch_pipeline": True}])),
        get_qcomm_codecs_registry(QCommsConfig(draw(PRECISIONS), draw(PRECISIONS))),
    )
    cpu_allowed = kernel in ("fused", "dense") and kind in sharder.sharding_types("cpu")
    return table, rule, sharder, draw(topologies(cpu_allowed)), draw(st.integers(1, 9000))


@pytest.mark.parametrize(("kind", "kernel", "sequence"), CHOICES)
@settings(max_examples=25)
@given(data=st.data())
def test_time_equals_torchrecs_and_memory_covers_its_own(kind, kernel, sequence, data):
    table, rule, sharder, topology, batch = data.draw(jobs(kind, kernel, sequence))
    model = Model([table], optimizer=data.draw(st.sampled_from(["sgd", "adam", "rowwise_adagrad"])))
    (option,) = EmbeddingEnumerator(topology, batch, {"t": rule}).enumerate(model, [sharder])

    cluster = read_topology(topology)
    inventory = read_model(model, [sharder], cluster.device)
    problem = problem_of(inventory, cluster, batch, None, {"t": rule})
    ranks = [index % cluster.span(kind) for index in range(len(option.shards))]
    usage = usage_of([placed(table, f"{kind}:{kernel}", ranks)], traits_of(problem), cluster)

    assert usage.shards[:, [2, 4]].tolist() == [list(s.size) for s in option.shards]
    for ours, theirs in {
        "forward_lookup": "fwd_compute",
        "backward_lookup": "bwd_compute",
        "forward_comms": "fwd_comms",
        "backward_comms": "bwd_comms",
        "prefetch": "prefetch_compute",
        "total": "total",
    }.items():
        expected = [getattr(shard.perf, theirs) for shard in option.shards]
        assert getattr(usage.times, ours) == pytest.approx(expected, rel=1e-6), ours
    rounding = 8
    for index, shard in enumerate(option.shards):
        assert usage.memory.device[index] >= shard.storage.hbm - rounding
        assert usage.memory.host[index] >= shard.storage.ddr - rounding
