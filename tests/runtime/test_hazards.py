"""Each kind of plan that the verifier refuses really does go wrong on torchrec."""

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
)
from torchrec.distributed import DistributedModelParallel

from planner import Plan, Table
from planner.runtime.applying.sharding_plan import build
from planner.verify import fault_messages
from support.jobs import placed, problem_for, unverified
from support.models import assert_trains_like_unsharded
from support.ranks import RankError, run_on_ranks

BOTH = (0, 1)
WRONG = "not close"


def table(name, rows=20, dim=16, **fields):
    return Table(name, rows, dim, module="m", **fields)


# The tables with their placements, any rules, what the verifier says, and how torchrec fails.
HAZARDS = {
    "row-wise mean beside data-parallel": (
        [(table("a", pooling="mean"), "row_wise", BOTH), (table("b"), "data_parallel", BOTH)],
        None,
        "wrong outputs for 'm.b'",
        WRONG,
    ),
    "row-wise mean beside a shared summed feature": (
        [
            (table("a", pooling="mean", feature_names=["f"]), "row_wise", BOTH),
            (table("b", feature_names=["f"]), "row_wise", BOTH),
        ],
        None,
        "wrong outputs for 'm.b'",
        WRONG,
    ),
    "mean on a grid": ([(table("a", pooling="mean"), "grid_shard", BOTH)], None, "mean", WRONG),
    "only an empty shard": ([(table("a", 1), "row_wise", BOTH)], None, "empty shard", "weights"),
    "an empty shard beside another dtype": (
        [(table("a", 1), "row_wise", BOTH), (table("b", dtype="fp16"), "row_wise", BOTH)],
        None,
        "empty shard",
        "weights",
    ),
    "an empty shard before another width": (
        [(table("a", 1, 24), "row_wise", BOTH), (table("b"), "row_wise", BOTH)],
        None,
        "empty shard",
        f"{WRONG}|exit code",
    ),
    "a fused width of 10": ([(table("a", dim=10), "table_wise", [0])], None, "of 4", "4"),
    "two sequence widths": (
        [
            (table("a", sequence=True), "column_wise", [0]),
            (table("b", sequence=True), "column_wise", BOTH),
        ],
        None,
        "differing widths",
        "Mixed dimension",
    ),
    "data-parallel sequences": (
        [(table("a", sequence=True), "data_parallel", BOTH)],
        None,
        "pools a sequence",
        "split_with_sizes",
    ),
    "fp16 output beside an idle rank": (
        [(table("a", dtype="fp16"), "table_wise", [0])],
        {"a": {"output_dtype": "fp16"}},
        "same output_dtype",
        None,
    ),
}


def train_unchecked(result, tables):
    def shard(model):
        weights = model.state_dict()
        sharded = DistributedModelParallel(model, plan=build(result, "cpu"))
        sharded.load_state_dict(weights)
        return sharded

    assert_trains_like_unsharded(Plan(result), tables, shard=shard)


def by_hand(layout, rules=None):
    tables = [one for one, _, _ in layout]
    problem = problem_for(tables, "cpu", rules=rules)
    return unverified(problem, [placed(*item) for item in layout]), tables


@pytest.mark.parametrize("name", HAZARDS)
@pytest.mark.slow
def test_the_verifier_refuses_what_torchrec_gets_wrong(name):
    layout, rules, fault, failure = HAZARDS[name]
    result, tables = by_hand(layout, rules)
    assert fault in " ".join(fault_messages(result.problem, result.placements))
    with pytest.raises(RankError, match=failure):
        run_on_ranks(train_unchecked, result, tables)


@pytest.mark.parametrize(
    "layout",
    [
        [(table("a", pooling="mean"), "row_wise", BOTH), (table("b"), "table_row_wise", BOTH)],
        [(table("a"), "row_wise", BOTH), (table("b", pooling="mean"), "data_parallel", BOTH)],
        [(table("a", 1), "row_wise", BOTH), (table("b"), "row_wise", BOTH)],
        [(table("a"), "column_wise", [1, 0, 1, 1]), (table("b", dim=10), "data_parallel", BOTH)],
        [(table("a"), "grid_shard", [0, 1, 0, 1])],
    ],
)
@pytest.mark.slow
def test_the_verifier_accepts_their_safe_neighbours(layout):
    result, tables = by_hand(layout)
    assert fault_messages(result.problem, result.placements) == []
    run_on_ranks(train_unchecked, result, tables)


@pytest.mark.filterwarnings("ignore:.*autograd kernel")
def test_the_dense_cpu_kernel_pools_although_told_not_to():
    """This is why data_parallel fails for an EmbeddingCollection."""
    kernel = DenseTableBatchedEmbeddingBagsCodegen(
        [(9, 4)], pooling_mode=PoolingMode.NONE, use_cpu=True
    )
    ids = torch.tensor([1, 2, 3])
    found = kernel(ids, torch.tensor([0, 3]))
    torch.testing.assert_close(found, kernel.split_embedding_weights()[0][ids].sum(0, keepdim=True))
