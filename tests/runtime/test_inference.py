"""Quantised inference, against FBGEMM's buffers and the unsharded quantised model."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from typer.testing import CliRunner

from planner import CpSatPlanner, InfeasibleError, InputError, Plan, Table, fewest_devices, plan
from planner.cli import app
from support.models import Model

ROOT = Path(__file__).parents[2]
DTYPES = {
    "int8": torch.int8,
    "int4": torch.quint4x2,
    "int2": torch.quint2x4,
    "fp16": torch.float16,
}
SPLIT = {"sharding_types": "cw", "min_partition": 16}
TABLES = [
    Table("whole", 50, 64, module="ebc", feature_names=["a", "b"]),
    Table("rows", 101, 32, module="ebc"),
    Table("few_rows", 2, 32, module="ebc"),
    Table("columns", 70, 64, module="ebc"),
    Table("mean", 30, 64, module="ebc", pooling="mean"),
    Table("weighted", 40, 32, module="scored", is_weighted=True),
    Table("history", 60, 32, module="ec", sequence=True),
    Table("recent", 60, 32, module="ec", sequence=True),
]
RULES = {
    **dict.fromkeys(("whole", "recent"), "tw"),
    **dict.fromkeys(("rows", "few_rows", "weighted", "history"), "rw:quant"),
    **dict.fromkeys(("columns", "mean"), SPLIT),
}


@pytest.fixture(autouse=True)
def torchrecs_default_devices():
    yield
    set_propogate_device(False)


def quantised(dtype="int8", tables=TABLES, device="cpu"):
    return quantize_inference_model(Model(tables, device), quantization_dtype=DTYPES[dtype])


def split_finely(model, device="cuda"):
    """The drop-in planner takes min_partition for the exact width."""
    planner = CpSatPlanner(Topology(3, device), constraints=RULES)
    planner.plan(model)
    return planner.result


def planned(model, dtype, device="cuda"):
    if dtype == "fp16":
        return plan(model, "l4" if device == "cuda" else "cpu", world_size=3)
    return split_finely(model, device)


def buffer_bytes(sharded):
    kernels = [
        kernel for module in sharded.modules() for kernel in getattr(module, "tbes_configs", dict)()
    ]
    return sum(kernel.weights_dev.numel() + kernel.weights_host.numel() for kernel in kernels)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sharded_model_answers_like_the_unsharded_in_the_planned_memory(dtype):
    model = quantised(dtype)
    result = Plan.from_json(planned(model, dtype, "cpu").to_json())
    assert result.mode == "inference"
    assert set(result.tables.compute_kernel) == {"quant"}
    assert result.tables.num_shards.max() == (1 if dtype == "fp16" else 4)
    batches = [model.batch(step, 0) for step in range(2)]
    expected = list(map(model, batches))
    sharded = result.shard(model)
    torch.testing.assert_close(list(map(sharded, batches)), expected)
    assert buffer_bytes(sharded) == result.shards.weight_bytes.sum()
    assert not result.shards[["optimizer_bytes", "backward_lookup_ms"]].any(axis=None)


@pytest.mark.parametrize("dtype", ["int8", "int4", "int2"])
def test_shard_quant_model_takes_the_plan_and_allocates_the_planned_cuda_bytes(dtype):
    model = quantised(dtype, device="meta")
    result = split_finely(model)
    sharded, _ = shard_quant_model(model, 3, sharding_plan=result.to_torchrec(model))
    assert buffer_bytes(sharded) == result.shards.weight_bytes.sum()


@pytest.mark.parametrize(
    ("fields", "rule", "message"),
    [
        ({"pooling": "mean"}, "rw", "compute a mean wrongly"),
        ({"dtype": "fp16"}, "cw", "has a float one"),
        ({}, "dp", "inference has only"),
        ({}, "*:uvm", "inference has only"),
        ({"dtype": "int2", "embedding_dim": 24}, "tw", "multiple of 16"),
    ],
)
def test_what_torchrec_gets_wrong_is_never_offered(fields, rule, message):
    table = Table("t", 1000, **{"embedding_dim": 64, "dtype": "int8", **fields})
    with pytest.raises(InfeasibleError, match=message):
        plan(table, "l4", world_size=2, mode="inference", constraints={"t": rule})


def stock_plan(tables, kind):
    rules = {"t": ParameterConstraints(sharding_types=[kind], compute_kernels=["quant"])}
    return shard_quant_model(quantised(tables=tables), 2, constraints=rules)[1]


def test_an_audit_and_a_rehearsal_find_the_stock_planners_wrong_plans():
    def audit(kind, **fields):
        tables = [Table("t", 100, 256, module="ebc", **fields)]
        theirs, model = stock_plan(tables, kind), quantised(tables=tables)
        return Plan.from_torchrec(theirs, model, "l4", batch_size=8, world_size=2)

    assert not audit("table_wise").faults
    with pytest.raises(InputError, match="272 columns of 256"):
        audit("column_wise")
    wrong = audit("row_wise", pooling="mean")
    assert "compute a mean wrongly" in wrong.faults[0]
    assert list(wrong.rehearse(check=False).tables.verdict) == ["differs"]


def test_a_rehearsal_on_gpus_allows_for_their_rounding_of_integer_tables(monkeypatch):
    """FBGEMM's CUDA kernels round each value to FP16. The differences are given: no GPU runs."""
    tables = [Table(name, 100, 64, dtype=name, module=name) for name in ("int8", "int4", "fp16")]
    result = plan(tables, "l4", world_size=2, mode="inference", use="table_wise")
    gaps = [2**-11, 0.05, 2**-11]
    monkeypatch.setattr("planner.runtime.rehearsal.serving.output_differences", lambda *_: gaps)
    on_gpus, on_cpus = (result.rehearse(check=False, device=one) for one in ("cuda", "cpu"))
    assert list(on_gpus.tables.verdict) == ["matches", "differs", "differs"]
    assert set(on_cpus.tables.verdict) == {"differs"}


def test_a_rehearsal_needs_no_model_and_says_what_a_cpu_changed():
    tables = [table.model_copy(update={"dtype": "int4"}) for table in TABLES]
    rules = {**RULES, "recent": SPLIT}
    rehearsal = plan(tables, "l4", world_size=3, mode="inference", constraints=rules).rehearse()
    assert set(rehearsal.tables.verdict) == {"matches"}
    assert "table_wise" in rehearsal.notes[0]


@pytest.mark.parametrize(("dtype", "cards"), [("int8", 4), ("int4", 2), ("int2", 2)])
def test_the_fewest_l4s_follow_from_the_padded_rows(dtype, cards):
    # 500 million rows of 144, 80 and 48 bytes, on cards with 20.4 GiB after the reserve.
    table = Table("t", 5 * 10**8, 128, dtype=dtype, pooling_factors=4)
    result = fewest_devices([table], "l4", mode="inference")
    assert (result.world_size, result.status) == (cards, "optimal")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "serving"}, "mode 'serving' is unknown"),
        ({"mode": None}, "int8 table cannot train"),
        ({"optimizer": "adam"}, "optimizer is for training"),
        ({"replicas": 2}, "replicas is for training"),
        ({"world_size": 16}, "one process drives every device"),
        ({"tables": Model(TABLES)}, "needs a quantised model"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    job = {"tables": Table("t", 100, 64, dtype="int8"), "world_size": 2, "mode": "inference"}
    with pytest.raises(InputError, match=message):
        plan(hardware="l4", **{**job, **arguments})


def test_a_plan_and_a_model_must_agree_on_the_mode():
    with pytest.raises(InputError, match="for inference, and the model is not quantised"):
        split_finely(quantised()).shard(Model(TABLES))
    with pytest.raises(InputError, match="for training, and the model is quantised"):
        plan(Model(TABLES), "l4", world_size=2).to_torchrec(quantised())


@pytest.mark.slow
def test_inference_passes_through_files_the_command_and_the_views(tmp_path):
    tables, saved = tmp_path / "tables.csv", tmp_path / "plan.json"
    tables.write_text(
        "name,num_embeddings,embedding_dim,dtype\nuser,200000000,128,int8\nitem,9000000,64,int4\n"
    )
    flags = ["--hardware", "l4", "--world-size", "2", "--mode", "inference", "--json"]
    run = CliRunner().invoke(app, ["plan", str(tables), *flags, "-o", str(saved)])
    assert json.loads(run.stdout)["mode"] == "inference"
    result = Plan.from_json(saved)
    assert "Inference plan for 2 tables" in result.to_html()
    explained = repr(result.explain("user"))
    assert "table_wise:quant" in explained
    assert "fused" not in explained
    whole = result.explain("item", force="tw").forced
    moved = whole.diff(whole.explain("item", force="rw").forced).tables.set_index("table")
    assert moved.moved_bytes["item"] == 9 * 10**6 * 32 // 2
    assert fewest_devices(saved).world_size == 2
    for command in ("check", "rehearse"):
        assert CliRunner().invoke(app, [command, str(saved)]).exit_code == 0


def test_the_sample_file_opens():
    result = Plan.from_json(ROOT / "tests" / "samples" / "plan-v3-inference.json")
    assert (result.mode, result.faults) == ("inference", [])
    assert result.lower_bound_ms > 0


@pytest.mark.slow
def test_the_example_serves_its_checkpoint(capsys):
    runpy.run_path(str(ROOT / "examples" / "serve_quantised.py"), run_name="__main__")
    assert "3 devices serve" in capsys.readouterr().out
