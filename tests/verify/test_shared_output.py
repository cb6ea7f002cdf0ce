"""In a variable batch on GPUs, the kernels of one sharding type write into one tensor."""

from types import SimpleNamespace

import pytest

from planner import Rule, Table
from planner.verify import fault_messages
from support.jobs import choices, placed, problem_for, quick_plan

# Their dtypes give them a kernel each.
TABLES = [
    Table("a", 10**6, 64, pooling_factors=5, dtype="fp16", module="ebc"),
    Table("b", 10**6, 64, pooling_factors=5, dtype="fp32", module="ebc"),
]
RUNS = {
    ("fp32", "fp32"): True,
    ("fp16", "fp16"): True,
    ("bf16", "bf16"): False,
    ("fp16", "fp32"): False,
    ("bf16", "fp16"): False,
}


def rules_for(outputs):
    return {t.name: Rule(output_dtype=one) for t, one in zip(TABLES, outputs, strict=True)}


@pytest.mark.parametrize("outputs", RUNS)
def test_tables_share_a_type_only_if_they_can_share_an_output(outputs):
    job = {"world_size": 8, "optimizer": "sgd", "constraints": rules_for(outputs)}
    assert len(set(choices(quick_plan(TABLES, use="rw|dp", **job)).values())) == 1
    found = choices(quick_plan(TABLES, use="rw|twrw|dp", variable_batch=True, **job))
    assert "data_parallel:dense" not in found.values()
    assert (found["a"] == found["b"]) == RUNS[outputs]

    problem = problem_for(TABLES, "h100", 8, rules=rules_for(outputs), variable_batch=True)
    faults = fault_messages(problem, [placed(table, "row_wise", range(8)) for table in TABLES])
    assert ["same output_dtype" in fault for fault in faults] == [True] * (not RUNS[outputs])


@pytest.mark.parametrize("outputs", RUNS)
def test_that_is_what_the_checks_of_torchrec_and_fbgemm_allow(outputs):
    """Only their Python checks run here: the path that calls them needs a GPU."""
    import torch
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import check_allocated_vbe_output
    from torchrec.distributed.embedding_lookup import GroupedPooledEmbeddingsLookup

    types = [SparseType[one.upper()] for one in outputs]
    configs = [SimpleNamespace(fused_params={"output_dtype": one}) for one in types]
    lookup, offsets = SimpleNamespace(grouped_configs=configs), torch.zeros(1, 1, dtype=torch.int64)
    try:
        output = torch.empty(64, dtype=GroupedPooledEmbeddingsLookup._vbe_output_dtype(lookup))
        check_allocated_vbe_output(types[0].as_int(), [[1]], output, offsets)
    except AssertionError:
        assert not RUNS[outputs]
    else:
        assert RUNS[outputs]
