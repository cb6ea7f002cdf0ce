"""`shardplan check`."""

import shutil
from pathlib import Path

import pytest

from planner import InputError, Plan, Table, plan
from support.command import shardplan
from support.jobs import gpu, placed, problem_for, sized, unverified

HEADER = "name,num_embeddings,embedding_dim,pooling_factor\n"
USERS, COUNTRY = "users,140000000,128,1\n", "country,200,16,1\n"


@pytest.mark.parametrize("more", ["", "tables.csv", "--hardware h200 --world-size 2"])
def test_a_plan_holds_for_its_own_tables_and_on_larger_devices(more):
    done = shardplan(f"check plan.json {more}")
    assert (done.code, done.err) == (0, "")
    assert done.out.startswith("The plan holds")


@pytest.mark.parametrize(
    ("rows", "field", "fault"),
    [
        (USERS + COUNTRY + "city,9,8,1\n", "added", "'city' is new"),
        (USERS, "removed", "'country' is in the plan"),
        (USERS + "country,201,16,1\n", "changed", "num_embeddings was 200, and is 201"),
        (COUNTRY + "users,140000000,127,1\n", "changed", "embedding_dim was 128"),
    ],
)
def test_other_tables_fail(folder, rows, field, fault):
    (folder / "today.csv").write_text(HEADER + rows)
    done = shardplan("check plan.json today.csv --json")
    assert (done.code, done.json["holds"], len(done.json[field])) == (5, False, 1)
    assert fault in done.json["faults"][0]
    assert fault in shardplan("check plan.json today.csv").out


def test_other_pooling_factors_move_the_estimate_and_fail_only_by_overflowing(folder):
    (folder / "today.csv").write_text(HEADER + COUNTRY + USERS.replace(",1\n", ",50\n"))
    done = shardplan("check plan.json today.csv --json")
    assert done.code == 0
    assert (
        done.json["step_ms"] > done.json["planned_step_ms"] == Plan.from_json("plan.json").step_ms
    )
    assert shardplan("check plan.json today.csv --batch-size 4000000").code == 5


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("--hardware v100-32gb", "memory"),
        ("--hardware ascend-910b", "does not support"),
        ("--reserve 60GiB", "memory"),
        ("--world-size 3", "for 2 ranks, and the job has 3"),
        ("--local-world-size 1", "hosts have 2"),
        ("--hardware h100 --hardware h200", "for 1 host, and the job has 2"),
        ("--optimizer adam", "for sgd, and the job has adam"),
    ],
)
def test_other_hardware_or_settings_fail(flags, fault):
    done = shardplan(f"check plan.json {flags}")
    assert (done.code, done.err) == (5, "")
    assert fault in done.out


@pytest.mark.parametrize("gib", [42, 44, 46, 48])
def test_it_agrees_with_plan_check_where_memory_is_tight(folder, gib):
    (folder / "mine.yaml").write_text(f"extends: a100-80gb\ndevice_memory: {gib}GiB")
    assert shardplan("check plan.json --hardware mine.yaml").code == (0 if gib > 45 else 5)
    if gib > 45:
        Plan.from_json("plan.json").check("mine.yaml")
    else:
        with pytest.raises(InputError):
            Plan.from_json("plan.json").check("mine.yaml")


def test_it_agrees_with_plan_check_on_other_pods():
    made = plan([sized("a", 1)], "gb200-nvl72", world_size=8, use="table_wise")
    made.to_json("pods.json")
    done = shardplan("check pods.json --hardware b200 --json")
    assert done.json["faults"] == ["The plan has pods of 2 host(s), and the job of 1."]
    with pytest.raises(InputError, match="pods of 2 host"):
        made.check("b200")


def test_replicas_hold_only_on_gpus():
    made = plan([sized("a", 1)], "h100", world_size=4, replicas=2, use="table_wise")
    made.to_json("replicas.json")
    assert shardplan("check replicas.json --hardware cpu").code == 5
    with pytest.raises(InputError, match="does not run on cpu"):
        made.check("cpu")


def test_statistics_reach_check_and_sweep_and_a_plan_keeps_them(folder):
    shutil.copy(Path(__file__).parents[1] / "samples" / "statistics-v1.json", "seen.json")
    (folder / "user.csv").write_text(HEADER + "user,20000,64,30\n")
    job = "user.csv --hardware l4 --world-size 2 --use rw:fused"
    shardplan(f"plan {job} -o stated.json")
    step_ms = shardplan(f"plan {job} --statistics seen.json -o measured.json --json").json[
        "step_ms"
    ]

    stale = shardplan("check stated.json --statistics seen.json --json").json
    assert (stale["step_ms"], stale["changed"][0]["old"]) == (step_ms, [30])
    same = shardplan("check measured.json user.csv --statistics seen.json --json").json
    assert (same["step_ms"], same["changed"]) == (step_ms, [])
    for source in ("measured.json", "stated.json --statistics seen.json"):
        swept = shardplan(f"sweep {source} --over world_size=2 --json").json
        assert swept["points"][0]["step_ms"] == step_ms
    assert shardplan(f"plan {job} --statistics seen.json -o seen.json").code == 2


def test_a_jobs_new_rule_fails(folder):
    (folder / "job.yaml").write_text("tables: tables.csv\nrules: {users: '*:fused'}")
    assert shardplan("check plan.json job.yaml").code == 0
    (folder / "job.yaml").write_text("tables: tables.csv\nrules: {users: table_wise}")
    done = shardplan("check plan.json job.yaml")
    assert (done.code, "'users'" in done.out) == (5, True)


@pytest.mark.parametrize(("gib", "code"), [(10, 0), (20, 5)])
def test_an_imported_plan_fails_if_it_has_faults(gib, code):
    table = sized("a", gib)
    result = unverified(problem_for([table], gpu(16)), [placed(table, "table_wise", [0])])
    imported = Plan(result.model_copy(update={"imported": True}))
    imported.to_json("imported.json")
    for more in ("", "--hardware h200"):
        done = shardplan(f"check imported.json {more} --json")
        assert (done.code, done.json["faults"]) == (code, imported.faults)
    imported.check("h200")


def test_tables_without_a_module_match_those_of_a_model():
    tables = [Table("users", 140000000, 128, module="ebc"), Table("country", 200, 16, module="ebc")]
    plan(tables, "h200", world_size=1).to_json("model.json")
    assert shardplan("check model.json tables.csv").code == 0


@pytest.mark.parametrize(
    "line",
    [
        "tables.csv plan.json",
        "tables.csv",
        "plan.json absent.csv",
        "plan.json --hardware a1000",
        "plan.json --world-size 0",
        "plan.json --batch-size 0",
    ],
)
def test_a_mistake_is_not_a_failed_check(line):
    assert shardplan(f"check {line}").code == 2
