import json
import os
import pickle
from importlib.resources import files
from pathlib import Path
from unittest.mock import ANY

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner import InputError, Plan, PlanningWarning, Table, plan
from planner.io.plan_json import json_schema

SAMPLE = Path(__file__).parents[1] / "samples" / "plan-v1.json"
TEXT = SAMPLE.read_text()


def edited(path, value):
    document = holder = json.loads(TEXT)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return json.dumps(document)


def paths_in(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from paths_in(value[key], (*path, key))


def test_a_version_1_file_opens_whole():
    loaded = Plan.from_json(SAMPLE)
    assert loaded.step_ms == pytest.approx(json.loads(TEXT)["step_ms"])
    assert (loaded.status, loaded.fingerprint) == ("optimal", "fe516a3c3e7f898fdf27aedef5da55cb")
    assert len(set(loaded.tables.sharding_type)) == 7
    upgraded = {"format_version": 4, "checksum": ANY}
    assert json.loads(loaded.to_json()) == {**json.loads(TEXT), **upgraded}


def test_a_version_2_file_opens_whole():
    path = SAMPLE.with_name("plan-v2.json")
    loaded, stored = Plan.from_json(path), json.loads(path.read_text())
    assert (loaded.status, loaded.fingerprint) == ("optimal", "18962d1719fcf93c5762d70ce5186f3c")
    assert loaded.step_ms == pytest.approx(stored["step_ms"])
    assert (loaded.policy, loaded.tables.load_factor[0]) == ("simple", 1.0)
    assert {"user*", "query"} <= set(loaded.rules.set_by)
    recomputed = {"format_version": 4, "step_ms": ANY, "checksum": ANY}
    assert json.loads(loaded.to_json()) == {**stored, **recomputed}


def test_a_version_3_file_opens_whole():
    path = SAMPLE.with_name("plan-v3.json")
    loaded, stored = Plan.from_json(path), json.loads(path.read_text())
    assert (loaded.faults, loaded.fingerprint) == ([], "3f3fc88a206ede797343b485adfea1af")
    recomputed = {"format_version": 4, "step_ms": ANY, "checksum": ANY}
    assert json.loads(loaded.to_json()) == {**stored, **recomputed}
    jsonschema.validate(stored, json_schema())


def test_a_version_4_file_opens_whole():
    path = SAMPLE.with_name("plan-v4.json")
    loaded, stored = Plan.from_json(path), json.loads(path.read_text())
    assert (loaded.objective, loaded.fingerprint) == (
        "critical_path",
        "890a4e6835154047874e72e81ac30ff1",
    )
    assert loaded.step_ms == pytest.approx(stored["step_ms"], rel=1e-12)
    assert json.loads(loaded.to_json()) == {**stored, "step_ms": ANY, "checksum": ANY}
    jsonschema.validate(stored, json_schema())


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        ("v1", "fe516a3c3e7f898fdf27aedef5da55cb"),
        ("v2", "18962d1719fcf93c5762d70ce5186f3c"),
        ("v2-tight", "8bb47846127de1dde5915a2de445f583"),
        ("v2-unsafe", "a5aed128ed6b0c4ff21f3bc747697a25"),
        ("v3", "3f3fc88a206ede797343b485adfea1af"),
        ("v3-inference", "59c3ffabfcc01fc250e00a59c9923e6b"),
        ("v3-replicas", "da7d4d8653917f5efc93ce7a0d928e4f"),
    ],
)
def test_an_earlier_plan_keeps_its_step_on_the_slowest_rank(name, fingerprint):
    path = SAMPLE.with_name(f"plan-{name}.json")
    stored, opened = json.loads(path.read_text()), Plan.from_json(path)
    for loaded in (opened, Plan.from_json(opened.to_json())):
        assert (loaded.objective, loaded.fingerprint) == ("slowest_rank", fingerprint)
        assert loaded.step_ms == pytest.approx(stored["step_ms"], rel=1e-12)
        assert json.loads(loaded.to_json())["placements"] == stored["placements"]


@pytest.mark.parametrize(
    ("name", "fingerprint", "faults"),
    [
        ("unsafe", "a5aed128ed6b0c4ff21f3bc747697a25", ["multiple of 4", "variable", "short"]),
        ("tight", "8bb47846127de1dde5915a2de445f583", ["short"]),
    ],
)
def test_a_plan_that_later_checks_condemn_opens_whole_with_its_faults(name, fingerprint, faults):
    path = SAMPLE.with_name(f"plan-v2-{name}.json")
    loaded, stored = Plan.from_json(path), json.loads(path.read_text())
    assert loaded.fingerprint == fingerprint
    assert all(word in fault for word, fault in zip(faults, loaded.faults, strict=True))
    assert "Outdated: FAULTY" in str(loaded)
    assert json.loads(loaded.to_json())["placements"] == stored["placements"]
    assert Plan.from_json(loaded.to_json()) == loaded
    assert Plan.from_json(json.dumps({**stored, "warnings": ["edited"]})).faults == loaded.faults


def test_an_outdated_plan_is_refused_if_unsafe_and_warned_of_if_only_tight():
    with pytest.raises(InputError, match="outdated plan computes wrong numbers"):
        Plan.from_json(SAMPLE.with_name("plan-v2-unsafe.json")).to_parameter_constraints()
    tight = Plan.from_json(SAMPLE.with_name("plan-v2-tight.json"))
    with pytest.warns(PlanningWarning, match="outdated plan overflows memory"):
        assert tight.to_torchrec().plan[""]["large"].sharding_type == "table_wise"
    tables = [Table("large", 4_100_000, 64, pooling_factors=20)]
    assert plan(tables, "a100-80gb", world_size=2, previous=tight).faults == []


def test_a_plan_survives_a_file_a_pickle_and_reformatting(tmp_path):
    loaded, path = Plan.from_json(TEXT), tmp_path / "plan.json"
    assert loaded.to_json(path) == path.read_text()
    reformatted = json.dumps(json.loads(TEXT), indent=4, sort_keys=True).replace(".0,", ",")
    path.write_text(reformatted, encoding="utf-16")
    assert Plan.from_json(str(path)) == pickle.loads(pickle.dumps(loaded)) == loaded


def test_the_published_schema_is_current_and_accepts_plans():
    schema = json.loads((files("planner") / "plan.schema.json").read_text())
    assert schema == json_schema(), "run make schema"
    jsonschema.validate(json.loads(TEXT), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(json.loads(edited(("placements", 0, "ranks"), "all")), schema)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:500], "damaged.*line"),
        ("[" * 100_000, "damaged"),
        ("", "damaged"),
        ('{"a": 1}', "no format_version"),
        (TEXT.replace('"step_ms"', '"step_ms": 1, "step_ms"'), "'step_ms' appears twice"),
        (edited(("format_version",), 99), "newer.*Upgrade"),
        (edited(("placements", 0, "ranks"), [99]), "from 0 to 3"),
        (edited(("placements", 0, "sharding_type"), "tablewise"), "Did you mean 'table_wise'"),
        (edited(("placements",), []), "0 placements for"),
        (edited(("problem", "cluster", "device_memory"), [2**20]), "short"),
        ("missing.json", "Cannot read"),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_a_clear_error(text, message):
    with pytest.raises(InputError, match=message):
        Plan.from_json(text)


def test_a_valid_edit_is_priced_again_and_loses_its_proof():
    loaded = Plan.from_json(edited(("problem", "batch_size"), 1024))
    assert loaded.step_ms > Plan.from_json(TEXT).step_ms
    assert (loaded.lower_bound_ms, loaded.status) == (0, "feasible")
    assert "edited" in " ".join(loaded.warnings)
    assert Plan.from_json(loaded.to_json()) == loaded


@given(
    st.sampled_from(list(paths_in(json.loads(TEXT)))),
    st.sampled_from([None, -1, 0, 10**400, 1e308, float("nan"), "", "x", True, [], {}, [[]]]),
)
def test_any_edit_gives_a_usable_plan_or_an_input_error(path, value):
    try:
        loaded = Plan.from_json(edited(path, value))
    except InputError:
        return
    assert 0 <= loaded.gap <= 1
    assert len(loaded.tables) == len(json.loads(TEXT)["placements"])


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        Plan.from_json(TEXT).to_json(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("plan.json", "old")]
