"""A checkpoint's folder as `previous`: its layouts, and folders that are damaged or foreign."""

import os
import pickle
import random
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from planner import InputError, Table
from support.command import shardplan
from support.jobs import quick_plan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Under a fresh plan both are replicated. One bears the name of the optimizer's own key.
TABLES = [Table("state", 50, 16, module="ebc"), Table("city", 60, 16, module="ebc")]
WEIGHTS = {f"ebc.embedding_bags.{t.name}.weight": torch.zeros(t.num_embeddings, 16) for t in TABLES}
STATE, CITY = WEIGHTS
OPTIMIZER = {"state": {STATE: {"state.momentum1": WEIGHTS[STATE]}, CITY: {"sum": WEIGHTS[CITY]}}}
KEPT = ["fused", "dense"]


def saved(folder, state=None):
    dcp.save(state or {"model": WEIGHTS, "optimizer": OPTIMIZER}, checkpoint_id=folder)
    for data in folder.glob("*.distcp"):
        data.unlink()
    return folder


def replanned(previous, tables=TABLES, **arguments):
    job = {"world_size": 8, "batch_size": 8192, "optimizer": "adagrad", **arguments}
    return quick_plan(tables, previous=previous, **job)


def kernels(result):
    return list(result.tables.compute_kernel)


def said(result, words):
    return [text for text in result.warnings if words in text]


def test_the_metadata_alone_tells_fused_tables_from_replicas(tmp_path):
    assert kernels(replanned(None)) == ["dense", "dense"]
    for path in (saved(tmp_path), str(tmp_path), tmp_path / ".metadata"):
        found = replanned(path)
        assert kernels(found) == KEPT
        assert not said(found, "will not load")
    assert said(found, "make_optimizer() cannot load it")[0].endswith(": 'ebc.city'.")


def test_model_and_optimizer_may_lie_in_subfolders_beside_a_moving_average(tmp_path):
    saved(tmp_path / "model", WEIGHTS)
    saved(tmp_path / "optimizer", OPTIMIZER)
    saved(tmp_path / "dense_ema", {STATE: torch.zeros(7, 16)})
    assert kernels(replanned(tmp_path)) == KEPT

    weights_only = replanned(tmp_path / "model")
    assert kernels(weights_only) == kernels(replanned(None))
    assert said(weights_only, "holds no optimizer state")
    assert not said(weights_only, "will not load")
    with pytest.raises(InputError, match=r"holds no weights.*the folder above"):
        replanned(tmp_path / "optimizer")


def test_a_checkpoint_whose_optimizer_was_not_saved_to_its_end_is_refused(tmp_path):
    saved(tmp_path / "model", WEIGHTS)
    dcp.save(OPTIMIZER, checkpoint_id=tmp_path / "optimizer")
    (tmp_path / "optimizer" / ".metadata").unlink()
    with pytest.raises(InputError, match=r"data but no file \.metadata in 'optimizer'"):
        replanned(tmp_path)


def test_namesakes_are_told_apart_by_their_paths_whatever_stands_before_them(tmp_path):
    keys = {module: f"{module}.ebc.embedding_bags.id.weight" for module in ("user", "item")}
    weight = torch.zeros(50, 16)
    state = {keys["item"]: {"exp_avg": weight}, keys["user"]: {"id.momentum1": weight}}
    model = dict.fromkeys(keys.values(), weight)
    saved(tmp_path, {"app": {"model": model, "optim": {"state": state}}})
    found = replanned(tmp_path, [Table("id", 50, 16, module=f"{one}.ebc") for one in keys])
    assert kernels(found) == KEPT


def test_a_table_without_state_beside_fused_ones_was_a_replica_under_a_dense_sgd(tmp_path):
    saved(tmp_path, {"model": WEIGHTS, "state": {STATE: OPTIMIZER["state"][STATE]}})
    assert kernels(replanned(tmp_path, batch_size=1)) == KEPT


def test_another_optimizer_or_shape_and_a_new_table_are_named(tmp_path):
    tables = [TABLES[0], Table("city", 61, 16, module="ebc"), Table("new", 9, 16, module="ebc")]
    found = replanned(saved(tmp_path), tables, optimizer="rowwise_adagrad")
    assert said(found, "another optimizer")[0].endswith(": 'ebc.state'.")
    assert said(found, "changed shape")[0].endswith(": 'ebc.city'.")
    assert said(found, f"'ebc.new': not in {tmp_path}")


def test_the_form_of_the_state_is_kept_although_no_optimizer_is_named(tmp_path):
    assert kernels(replanned(saved(tmp_path), optimizer=None)) == KEPT


def test_every_table_that_loses_its_state_is_named(tmp_path):
    keys = {f"t{i}": f"embedding_bags.t{i}.weight" for i in range(12)}
    weight = torch.zeros(50, 16)
    state = {key: {"exp_avg": weight} for key in keys.values()}
    saved(tmp_path, {"model": dict.fromkeys(keys.values(), weight), "state": state})
    found = replanned(tmp_path, [Table(name, 50, 16) for name in keys], use="tw")
    (warning,) = said(found, "will not load")
    assert all(repr(name) in warning for name in keys)


def test_the_command_plans_from_a_folder_and_checks_a_plan_against_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "step")
    (tmp_path / "t.csv").write_text("name,num_embeddings,embedding_dim\nstate,50,16\ncity,60,16\n")
    job = "plan t.csv --hardware h100 --world-size 8 --batch-size 8192 --optimizer adagrad"
    assert shardplan(f"{job} --previous step -o kept.json").code == 0
    assert shardplan(f"{job} -o fresh.json").code == 0

    kept, fresh = shardplan("check kept.json step"), shardplan("check fresh.json step --json")
    assert (kept.code, fresh.code) == (0, 5)
    assert "all of it loads" in kept.out
    assert fresh.json["loses_state"] == ["state"]
    assert shardplan("check fresh.json step").out.startswith("The plan does not hold for this che")
    assert "hold on 'h100'" in shardplan("check fresh.json step --optimizer adam").out
    assert "was table_wise, and is data_parallel" in fresh.json["faults"][0]
    assert shardplan("check kept.json .").code == 0
    (tmp_path / "step" / ".metadata").write_text("lost")
    assert shardplan("check kept.json step").code == 2


def test_reading_it_imports_no_torch(tmp_path):
    code = (
        "import sys; from planner.io.checkpoint import read_checkpoint; "
        "assert len(read_checkpoint(sys.argv[1]).tables) == 2 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, saved(tmp_path)], check=True)


def test_folders_that_are_no_checkpoint_of_this_job_are_refused_with_a_remedy(tmp_path):
    with pytest.raises(InputError, match=r"is no checkpoint.*save\(\) has finished"):
        replanned(tmp_path)
    for step in ("step-1", "step-2"):
        saved(tmp_path / "run" / step)
    with pytest.raises(InputError, match="several checkpoints: 'step-1', 'step-2'"):
        replanned(tmp_path / "run")
    with pytest.raises(InputError, match=r"is no checkpoint.*Give one of '.*run'"):
        replanned(tmp_path)
    with pytest.raises(InputError, match=r"holds no weights.*'linear.weight'"):
        replanned(saved(tmp_path / "dense", {"linear.weight": torch.zeros(3, 3)}))
    with pytest.raises(InputError, match=r"step-1 has no table of this job.*'other'"):
        replanned(tmp_path / "run" / "step-1", [Table("other", 9, 16)])


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_metadata_that_names_other_code_is_refused_and_not_run(tmp_path, protocol):
    metadata = dcp.Metadata({}, planner_data=MakesFolder(tmp_path / "ran"))
    for content in (metadata, metadata.planner_data):
        (tmp_path / ".metadata").write_bytes(pickle.dumps(content, protocol))
        with pytest.raises(InputError, match="none of torch's metadata classes"):
            replanned(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_damaged_metadata_is_read_or_refused_and_never_crashes(tmp_path):
    path = saved(tmp_path) / ".metadata"
    whole, draw = path.read_bytes(), random.Random(0)
    for content in (b"", whole[: len(whole) // 2], pickle.dumps({"step": 3}), b"{}"):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"\.metadata is damaged.*Restore it"):
            replanned(tmp_path)

    (tmp_path / "plan.json").write_text(replanned(None).to_json())
    codes = set()
    for _ in range(60):
        changed = bytearray(whole)
        changed[draw.randrange(len(whole))] = draw.randrange(256)
        path.write_bytes(changed)
        codes.add(shardplan(f"check {tmp_path / 'plan.json'} {tmp_path}").code)
    assert {2, 5} <= codes <= {0, 2, 5}
