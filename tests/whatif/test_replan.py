"""`Plan.replan()`."""

import pytest

from planner import Dense, InputError, Plan, Rule, Table, plan, read_trace
from planner.problem.settings import SETTINGS
from support.jobs import QUICK, choices, gpu, sized
from support.traces import written
from support.traffic import JOB, TABLES, traffic


@pytest.fixture(scope="module")
def old():
    return Plan.from_json(plan(TABLES, **JOB).to_json())


def test_drift_gives_the_plan_that_restating_the_job_would(old):
    new = old.replan(statistics=traffic(old, 200))
    restated = plan(TABLES, **JOB, statistics=traffic(old, 200), previous=old)
    found = new.replanning
    assert (new, found.advice) == (restated, "switch")
    assert (found.planned_step_ms, found.new_step_ms) == (old.step_ms, new.step_ms)
    assert found.gain_ms == found.old_step_ms - new.step_ms > 0
    assert found.moved_bytes == old.diff(new).moved_bytes > 0
    assert not found.loses_state
    assert repr(new).startswith("Switch: ")
    assert "Switch: " in new._repr_html_()
    assert new.replan().replanning.advice == "keep"


def test_a_gain_too_small_leaves_the_placements_and_prices_them_for_today(old):
    new = old.replan(statistics=traffic(old, 11), slowdown=0)
    found = new.replanning
    assert (found.advice, old.diff(new).moved_bytes) == ("keep", 0)
    assert found.moved_bytes > 0
    assert new.step_ms == found.old_step_ms > found.new_step_ms > old.step_ms
    assert Plan.from_json(new.to_json()) == new


def test_a_gain_that_is_lost_in_the_whole_step_is_not_worth_a_switch(old):
    for measured_ms, advice in ((10, "switch"), (10_000, "keep")):
        found = old.replan(statistics=traffic(old, 200), measured_step_ms=measured_ms).replanning
        assert found.advice == advice
        assert f"{found.gain_ms / measured_ms:.1%} of the whole step" in repr(found)


# A value that is not the default, for each setting that a plan holds.
HELD = {
    "hardware": gpu(40, name="mine"),
    "world_size": 4,
    "local_world_size": 2,
    "batch_size": 300,
    "optimizer": "adagrad",
    "reserve": "3GiB",
    "pipeline": "sparse_dist",
    "variable_batch": False,
    "cost_model": "torchrec",
    "objective": "critical_path",
    "mode": "training",
    "replicas": 2,
    "sync_every": 7,
    "replica_layout": "blocks",
    "policy": "simple",
    "slowdown": 0.3,
    "pooling_factor": 3,
    "dense": Dense(1e7, 2e4, 10**6),
    "measured_step_ms": 40,
    "use": "table_wise|row_wise",
    "constraints": {"a": Rule(ranks=[1])},
    "options": QUICK,
}
# Statistics, sharders and a trace are held as what was read from them, and have tests of their own.
NOT_HELD = {"previous", "keep_optimizer_state", "statistics", "sharders", "trace"}


def test_every_setting_is_carried_over():
    assert set(HELD) | NOT_HELD == set(SETTINGS)
    tables = [sized("a", 1), sized("b", 2)]
    first = Plan.from_json(plan(tables, **HELD).to_json())
    again = first.replan()
    assert (again.replanning.advice, again.policy) == ("keep", "simple")
    assert again._result.policy.slowdown == 0.3
    tables.append(sized("c", 1))
    restated = plan(tables, **HELD | {"policy": None}, previous=first)
    assert first.replan(tables).fingerprint == restated.fingerprint


def test_a_trace_is_carried_over_and_scales_the_gain(old, tmp_path):
    trace = read_trace(written(tmp_path))
    first = Plan.from_json(plan(TABLES, **JOB, trace=trace).to_json())
    assert first.replan().whole_step_ms == pytest.approx(trace.step_ms)
    new = first.replan(statistics=traffic(old, 200))
    found, scale = new.replanning, first._result.problem.anchor.embeddings_ms / first.step_ms
    assert found.gain_ms == pytest.approx(scale * (found.old_step_ms - new.step_ms))
    assert "scaled to the measurement" in " ".join(repr(found).split())


@pytest.mark.parametrize("change", ["hardware", "cost_model", "objective"])
def test_another_way_to_estimate_the_measured_job_leaves_its_step(change, tmp_path):
    # Each rank is the slowest in another phase, so that the objectives differ.
    tables = [
        Table("hot", 10**6, 16, pooling_factors=100),
        Table("wide", 10**6, 512, pooling_factors=1),
    ]
    rules = {"hot": Rule(ranks=[0]), "wide": Rule(ranks=[1])}
    first = plan(tables, **JOB, constraints=rules, measured_step_ms=500)
    scaled = read_trace(written(tmp_path), first).scaled_profile()
    value = {"hardware": scaled, "cost_model": "torchrec", "objective": "slowest_rank"}[change]
    new = Plan.from_json(first.to_json()).replan(**{change: value})
    assert new.step_ms != pytest.approx(first.step_ms, rel=0.001)
    assert new.whole_step_ms == pytest.approx(500, abs=1e-9)
    measured_again = first.replan(**{change: value}, measured_step_ms=400)
    assert measured_again.whole_step_ms == pytest.approx(400, abs=1e-9)


def test_a_gain_that_hangs_on_unknown_pooling_factors_is_to_be_measured():
    tables = [Table(name, 10**6, 64) for name in "ab"]
    piled = plan(tables, **JOB, constraints={"*": Rule(ranks=[0])})
    told, untold = (piled.replan(constraints={}, pooling_factor=x) for x in (16, None))
    assert (told.replanning.advice, untold.replanning.advice) == ("switch", "measure")
    assert "unknown pooling factors could undo" in " ".join(repr(untold.replanning).split())
    found = untold.replan().replanning
    assert (found.advice, repr(found).split(":")[0]) == ("keep", "Keep your plan for now")


@pytest.mark.parametrize(("before", "after"), [(1, 1000), (2, 1)], ids=["more", "fewer"])
def test_auto_weighs_other_replicas_against_the_old_plan_which_still_runs(before, after):
    job = JOB | {"world_size": 4, "local_world_size": 2}
    old = plan(TABLES, **job, replicas=before, sync_every=1000)
    new = old.replan(replicas="auto", sync_every=after)
    found = new.replanning
    assert (new.replicas != before, found.faults) == (True, [])
    assert found.gain_ms == found.old_step_ms - new.step_ms > 0
    assert f"Replicas: {before} before, and {new.replicas} in" in repr(found)
    kept = old.replan(replicas="auto", sync_every=after, measured_step_ms=10**6)
    assert (kept.replanning.advice, kept.replicas) == ("keep", before)
    assert Plan.from_json(kept.to_json()).step_ms == found.old_step_ms


def test_tables_come_and_go_and_the_others_keep_their_rules_and_traffic():
    tables = [Table(name, 10**6, 64, module="ebc") for name in "abc"]
    rules = {"a": "row_wise", "b": "table_wise"}
    seen = [table.model_copy(update={"pooling_factors": (9.0,)}) for table in tables]
    first = plan(seen, **JOB | {"use": None}, constraints=rules)
    new = first.replan([Table("new", 500, 64), Table("c", 10**6, 64), Table("a", 10**6, 64)])
    entries = new._result.problem.entries
    assert [e.label for e in entries] == ["ebc.new", "ebc.c", "ebc.a"]
    assert [e.pooling_factors for e in entries if e.has_pooling_factors] == [(9,), (9,)]
    assert {e.optimizer for e in entries} == {JOB["optimizer"]}
    assert choices(new)["a"] == "row_wise:fused"
    found = new.replanning
    assert (found.advice, found.old_step_ms, len(found.faults)) == ("switch", None, 2)
    with pytest.raises(InputError, match="matches no table"):
        first.replan(tables, constraints={"typo": "row_wise"})


@pytest.mark.parametrize(
    ("changes", "fault", "lost"),
    [
        ({"world_size": 4}, "for 2 ranks, and the job has 4", 0),
        ({"local_world_size": 1}, "hosts have 2", 0),
        ({"optimizer": "adam"}, "and the job has adam", len(TABLES)),
        ({"use": "row_wise"}, "t0", 0),
        ({"tables": [Table("t0", 5, 64), *TABLES[1:]]}, "num_embeddings was", 1),
    ],
    ids=["ranks", "hosts", "optimizer", "use", "shape"],
)
def test_a_plan_that_cannot_run_is_replaced_and_lost_state_is_named(old, changes, fault, lost):
    found = old.replan(**changes).replanning
    assert (found.advice, found.gain_ms, len(found.loses_state)) == ("switch", None, lost)
    assert fault in found.faults[0]
    assert ("State that would not load" in repr(found)) == bool(lost)


def test_another_policy_plans_afresh(old):
    new = old.replan(statistics=traffic(old, 200), policy="fastest")
    assert new == plan(TABLES, **JOB, statistics=traffic(old, 200))


@pytest.mark.slow
def test_a_model_keeps_the_plans_sharders_and_gives_its_own_paths():
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    from support.models import Model

    model, sharder = Model(TABLES), EmbeddingBagCollectionSharder({"cache_load_factor": 0.3})
    loaded = Plan.from_json(plan(model, **JOB, sharders=[sharder]).to_json())
    assert loaded.replan(model).fingerprint == loaded.fingerprint
    from_tables = plan(TABLES, **JOB).replan(model)
    assert from_tables.replanning.advice == "keep"
    assert from_tables.to_torchrec(model).plan.keys() == {"ebc"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"worldsize": 4}, "world_size"),
        ({"previous": "plan.json"}, "takes no previous"),
        ({"sharders": []}, "give the model too"),
        ({"policy": 5}, "is unknown"),
        ({"tables": [*TABLES, TABLES[0]]}, "twice"),
    ],
)
def test_a_mistake_gets_the_remedy(old, changes, message):
    with pytest.raises(InputError, match=message):
        old.replan(**changes)


def replans_on_a_group(text):
    import torch.distributed as dist

    # Only the first rank's arguments count, as when a watched file changes between two reads.
    new = Plan.from_json(text).replan(
        world_size=3 + dist.get_rank(), process_group=dist.group.WORLD
    )
    return new.fingerprint, new.world_size, new.replanning.advice


@pytest.mark.slow
def test_a_process_group_shares_the_first_ranks_replan(old):
    from support.ranks import run_on_ranks

    first, second = run_on_ranks(replans_on_a_group, old.to_json())
    assert first == second
    assert first[1:] == (3, "switch")
