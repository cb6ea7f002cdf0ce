import sys

import pytest

from planner import Plan, Table, plan
from support.command import shardplan

JOB = "--hardware a100-40gb --world-size 2 --effort 0.05"
MODELS = """
import torch
from planner import Table
from support.models import Model
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

def build(rows=1000, dense=1):
    print("building")
    config = EmbeddingBagConfig(rows, 64, "user", feature_names=["user"])
    tables = EmbeddingBagCollection([config], device=torch.device("meta"))
    return torch.nn.Sequential(tables, torch.nn.Linear(dense, dense, device="meta"))

def grown(): return build(rows=2000)
def denser(): return build(dense=50_000)
def job(): return {"tables": build(), "constraints": {"user": "row_wise"}, "batch_size": 64}
def sgd(): return Model([Table("user", 1000, 64)], optimizer="sgd")
def adagrad(): return Model([Table("user", 1000, 64)], optimizer="adagrad")
def misspelt(): return {"tables": build(), "constrants": {}}
def nothing(): pass
def number(): return 3
def needs(argument): pass
def broken(): return 1 / 0
model = build()
"""


@pytest.fixture(autouse=True)
def package(folder, monkeypatch):
    (folder / "shop").mkdir()
    (folder / "shop" / "models.py").write_text(MODELS)
    (folder / "shop" / "script.py").write_text("raise SystemExit('usage: script.py DATA')")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("shop", "shop.models"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["build", "model"])
def test_a_model_is_planned_and_what_it_prints_stays_out_of_the_json(name):
    done = shardplan(f"plan shop.models:{name} {JOB} --json")
    assert [(one["module"], one["table"]) for one in done.json["tables"]] == [("0", "user")]
    assert "building" in done.err


def test_a_factory_may_give_arguments_which_flags_override():
    line = f"plan shop.models:job {JOB} --json -o a.json"
    done = shardplan(line).json
    assert (done["batch_size"], done["sharding_types"]) == (64, {"row_wise": 1})
    assert shardplan("check a.json shop.models:job").code == 0
    done = shardplan(f"{line} --batch-size 8 --rule user=table_wise").json
    assert (done["batch_size"], done["sharding_types"]) == (8, {"table_wise": 1})
    assert len(Plan.from_json("a.json").rules)


@pytest.mark.parametrize(
    ("was", "now", "fault"),
    [
        ("build", "grown", "num_embeddings was 1000, and is 2000"),
        ("build", "denser", "memory"),
        ("sgd", "adagrad", "The plan is for sgd, and the job has adagrad"),
    ],
)
def test_check_holds_a_plan_to_todays_model(was, now, fault):
    shardplan(f"plan shop.models:{was} {JOB} -o a.json")
    assert shardplan(f"check a.json shop.models:{was}").code == 0
    done = shardplan(f"check a.json shop.models:{now} --json")
    assert done.code == 5
    assert fault in " ".join(done.json["faults"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("shap.models:build", "no module 'shap'"),
        ("shop.models:biuld", "Did you mean 'build'"),
        ("shop/models.py:build", "shop.models:build"),
        ("shop.script:build", "script.py, line 1: usage"),
        ("shop.models:misspelt", "Did you mean 'constraints'"),
        ("shop.models:nothing", "returned no tables"),
        ("shop.models:number", "tables cannot be a int"),
        ("shop.models:needs", "must take no arguments"),
        ("shop.models:broken", "ZeroDivisionError at"),
        ("shop.models:build -o shop/models.py", "is an input file"),
    ],
)
def test_a_mistake_gets_place_and_remedy(name, message):
    done = shardplan(f"plan {name} {JOB}")
    assert done.code == 2
    assert message in done.err


def test_sweep_takes_a_factory():
    job = "sweep shop.models:job --hardware a100-40gb --effort 0.05"
    assert shardplan(f"{job} --over world_size=2,4").code == 0
    assert shardplan(f"{job} --fewest --output fewest.json").code == 0
    assert Plan.from_json("fewest.json").tables.sharding_type.tolist() == ["row_wise"]


def test_check_keeps_the_pooling_factors_that_a_model_cannot_state():
    table = Table("user", 1000, 64, module="0", feature_names=["user"], pooling_factors=200)
    plan([table], "a100-40gb", world_size=2, optimizer="sgd").to_json("plan.json")
    verdict = shardplan("check plan.json shop.models:build --json").json
    assert verdict["changed"] == []
    assert verdict["step_ms"] == pytest.approx(verdict["planned_step_ms"])
