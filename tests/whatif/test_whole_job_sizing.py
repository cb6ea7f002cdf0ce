"""`sweep` and `fewest_devices` in samples a second of the whole job, and in money."""

import time

import pytest

from benchmarks.built_trace import Job
from planner import (
    Dense,
    InfeasibleError,
    InputError,
    Plan,
    Table,
    fewest_devices,
    load_profile,
    plan,
    read_trace,
    sweep,
)
from planner.traces import anatomy
from support.command import shardplan
from support.traces import renamed, without, written

TABLES = [Table(f"t{i}", 10**6, 128, pooling_factors=5) for i in range(2)]
A100, H100 = (
    load_profile(name).replace(price_per_hour=price)
    for name, price in (("a100-40gb", 1), ("h100", 10))
)
SHARED = {"optimizer": "sgd", "use": "table_wise:fused"}
TODAY = {"hardware": A100, "world_size": 2, "batch_size": 1000, **SHARED}
# At a third of the A100's TF32 peak, a batch of 1000 takes 30 ms.
DENSE = Dense(520e6, 0, 0)


def rests(found):
    return list(found.points.whole_step_ms - found.points.step_ms)


def test_only_the_dense_part_of_a_measured_step_follows_the_batch_and_the_device():
    fixed = 40 - 30 - plan(TABLES, **TODAY).step_ms
    over = {"hardware": [A100, H100], "batch_size": [1000, 2000]}
    found = sweep(TABLES, over=over, **TODAY, dense=DENSE, measured_step_ms=40)
    dense = [30, 60, 30 * 156 / 494.5, 60 * 156 / 494.5]
    assert rests(found) == pytest.approx([fixed + ms for ms in dense])
    first = found.points.iloc[0]
    assert (first.samples_per_s, first.price_per_hour) == pytest.approx((50_000, 2))
    assert first.price_per_billion_samples == pytest.approx(2 * 20_000 / 3600)
    assert "Most samples a second: h100, 2000" in str(found)
    assert "Lowest price of a billion samples: a100-40gb, 2000" in str(found)
    assert found.plot().get_title("left") == "Throughput of the whole job"


def test_layers_that_beat_the_assumed_efficiency_leave_no_fixed_part():
    found = sweep(
        TABLES, over={"batch_size": [1000, 2000]}, **TODAY, dense=DENSE, measured_step_ms=15
    )
    assert rests(found)[1] == pytest.approx(2 * rests(found)[0])


def test_without_dense_a_measured_step_says_nothing_of_another_batch():
    over = {"world_size": [2, 4], "batch_size": [1000, 2000]}
    found = sweep(TABLES, over=over, **TODAY, measured_step_ms=40)
    assert list(found.points.samples_per_s.notna()) == [True, False, True, False]
    assert "Give dense" in " ".join(str(found).split())


def test_a_saved_plan_is_the_job_that_was_measured():
    saved = plan(TABLES, **TODAY, dense=DENSE, measured_step_ms=40).to_json()
    over = {"batch_size": [2000]}
    (kept,), (anew,) = (rests(sweep(saved, over=over, measured_step_ms=ms)) for ms in (None, 50))
    assert kept == pytest.approx(70 - plan(TABLES, **TODAY).step_ms)
    assert anew == pytest.approx(kept + 10)


@pytest.mark.parametrize("changes", [{}, {"measured_step_ms": 40}])
def test_learning_the_pooling_factors_does_not_change_a_measured_step(changes):
    guessed = plan([Table("t", 10**6, 128)], **TODAY, measured_step_ms=40)
    (swept,) = sweep(guessed, over={"world_size": [2]}, pooling_factor=1, **changes).plans
    for known in (swept, guessed.replan(pooling_factor=1, **changes)):
        assert known.step_ms < 0.9 * guessed.step_ms
        assert known.whole_step_ms == pytest.approx(40)


def test_a_replan_under_any_policy_takes_a_new_measured_step_for_the_old_plans():
    old = plan(TABLES, **TODAY, constraints={"*": {"ranks": [0]}})
    new = old.replan(constraints={}, policy="fastest", measured_step_ms=1)
    assert new.step_ms < old.step_ms
    assert 1 - new.whole_step_ms == pytest.approx(old.step_ms - new.step_ms)


def test_more_hosts_than_were_measured_come_with_a_caution():
    job = {**TODAY, "dense": DENSE, "measured_step_ms": 40}
    assert "Caution" not in str(sweep(TABLES, over={"world_size": [4, 8]}, **job))
    assert "Caution: on more hosts" in str(sweep(TABLES, over={"world_size": [8, 16]}, **job))


def test_a_trace_says_how_much_of_the_step_follows_the_plan_and_the_batch(tmp_path):
    trace = read_trace(written(tmp_path))
    dense = trace.parts.query("part == 'dense'").exposed_ms.mean()
    found = sweep(TABLES, over={"batch_size": [1000, 2000]}, **TODAY, trace=trace)
    (today, doubled), (step, doubled_step) = found.points.step_ms, found.points.whole_step_ms
    assert step == pytest.approx(trace.step_ms)
    assert doubled_step - step == pytest.approx(dense + trace.most_saved_ms * (doubled / today - 1))
    assert dense > 1


def test_a_trace_is_a_flag_and_a_key_and_yields_to_a_measured_step(tmp_path):
    (tmp_path / "traces").mkdir()
    folder, job = written(tmp_path / "traces"), tmp_path / "job.yaml"
    job.write_text("tables: {a: {num_embeddings: 100, embedding_dim: 8}}\ntrace: traces\n")
    assert plan(job, **TODAY).whole_step_ms == pytest.approx(17)
    flags = f"--hardware h100 --world-size 4 --trace {folder} --measured-step-ms 15"
    text = " ".join(shardplan(f"plan {job} {flags}").out.split())
    assert "Whole step: an estimated 15.00 ms" in text
    assert "Embeddings are 50% of it" in text
    assert "the trace is of 2 ranks, and is taken for a job of 4" in text
    assert "the trace is of 'a100-80gb', and is taken for a job on 'h100'" in text
    assert "Caution" not in str(plan(job, **TODAY | {"hardware": "a100-80gb"}))


def test_a_profilers_step_of_three_batches_anchors_one(tmp_path):
    def edit(events):
        first = next(one for one in events if one["name"] == "ProfilerStep#11")
        return [*without("ProfilerStep")(events), first | {"dur": 51e3}]

    made = plan(TABLES, **TODAY, trace=written(tmp_path, edit=edit))
    assert made.whole_step_ms == pytest.approx(17, rel=0.01)
    assert "Embeddings are 44% of it" in " ".join(str(made).split())


def test_a_trace_whose_embeddings_are_not_recognised_gives_only_the_step(tmp_path):
    def edit(events):
        kept = [one for one in events if one["cat"] == "kernel" or "ProfilerStep" in one["name"]]
        return renamed(embedding="mine", nccl="mine")(kept)

    trace = read_trace(written(tmp_path, edit=edit))
    assert trace.most_saved_ms == 0
    traced = plan(TABLES, **TODAY, trace=trace)
    stated = plan(TABLES, **TODAY, measured_step_ms=trace.step_ms)
    over = {"world_size": [1]}
    assert rests(sweep(traced, over=over)) == rests(sweep(stated, over=over))
    caution = "Caution: the trace gives only the step's length"
    assert caution in str(Plan.from_json(traced.to_json()))
    assert caution not in str(stated) + str(plan(TABLES, **TODAY, trace=written(tmp_path)))


def test_a_profile_that_was_scaled_to_a_trace_is_no_other_hardware(tmp_path):
    trace = read_trace(written(tmp_path), plan(TABLES, **TODAY))
    over, steps = {"hardware": [scaled := trace.scaled_profile(), A100, H100]}, []
    for measured_on in (A100, scaled):
        job = TODAY | {"hardware": measured_on, "trace": trace, "dense": DENSE}
        for found in (sweep(TABLES, **job, over=over), sweep(plan(TABLES, **job), over=over)):
            assert found.points.step_ms[0] > 2 * found.points.step_ms[1]
            steps.append(found.points.whole_step_ms.tolist())
    assert steps[0][2] < trace.step_ms
    assert steps == [pytest.approx([trace.step_ms, trace.step_ms, steps[0][2]])] * 4


def test_a_winner_beside_an_unknown_step_is_only_that_of_the_known():
    over = {"hardware": [A100, A100.replace(name="mine"), H100]}
    found = sweep(TABLES, **TODAY, over=over, measured_step_ms=50)
    assert "Most samples a second, of those that are known: " in str(found)


@pytest.mark.parametrize(
    "command",
    [
        "plan {table} --hardware a100-80gb --world-size 2",
        "audit {log} --hardware a100-80gb --optimizer sgd",
        "replan {saved}",
        "sweep {saved} --over world_size=2",
        "sweep {saved} --fewest",
    ],
)
def test_reading_a_trace_shows_its_progress(tmp_path, request, command):
    saved, log = tmp_path / "plan.json", request.config.rootpath / "examples/train.log"
    plan(TABLES, **TODAY).to_json(saved)
    (table := tmp_path / "t.csv").write_text("name,num_embeddings,embedding_dim\na,1000,16\n")
    flags = f"--trace {written(tmp_path / 'traces')} --effort 0.01 --progress"
    done = shardplan(f"{command.format(saved=saved, log=log, table=table)} {flags}")
    assert done.err.count("100% done") == 1


def test_reading_a_trace_does_not_use_up_the_time_limit(tmp_path, monkeypatch):
    read, now = anatomy.read_anatomy, time.monotonic

    def read_for_an_hour(*arguments):
        monkeypatch.setattr(time, "monotonic", lambda: now() + 3600)
        return read(*arguments)

    untraced = plan(TABLES, **TODAY)
    monkeypatch.setattr(anatomy, "read_anatomy", read_for_an_hour)
    made = plan(TABLES, **TODAY, trace=written(tmp_path))
    assert time.monotonic is not now
    assert (made.step_ms, made.warnings) == (untraced.step_ms, untraced.warnings)


def test_a_plan_that_was_saved_without_peaks_takes_those_of_its_built_in_profile(request):
    saved = request.config.rootpath / "tests/samples/plan-v3.json"
    assert "peak_tflops" not in saved.read_text()
    found = sweep(saved, over={"hardware": [H100]}, dense=Dense(1e6, 0, 0), measured_step_ms=400)
    assert 0 < found.points.whole_step_ms[0] < 400


def test_a_warning_whose_figures_differ_between_plans_is_shown_once():
    over = {"batch_size": [1000, 8000]}
    found = sweep([Table("t", 10**6, 128)], A100, over=over, world_size=2, **SHARED)
    assert found.plans[0].warnings != found.plans[1].warnings
    assert str(found).count("The pooling factors") == 1


def test_a_trace_without_steps_anchors_nothing(tmp_path):
    unmarked = written(tmp_path, Job(steps=1), without("ProfilerStep"))
    with pytest.raises(InputError, match="marks no steps"):
        plan(TABLES, **TODAY, trace=unmarked)


def test_a_measured_step_needs_the_job_that_it_was_measured_on():
    with pytest.raises(InputError, match="Give its world_size and its batch_size"):
        sweep(TABLES, A100, over={"world_size": [1, 2]}, measured_step_ms=40)


def test_a_rate_of_the_embeddings_alone_is_never_shown_as_a_throughput():
    found = sweep(TABLES, A100, over={"world_size": [1, 2]}, **SHARED)
    assert "samples/s" not in str(found)
    assert "step ms" not in str(found)
    assert "without the dense model" in found.plot("samples_per_s").get_title("left")
    with pytest.raises(InputError, match="needs dense or measured_step_ms"):
        found.plot("whole_step_ms")


def test_a_floor_is_called_one():
    found = sweep(TABLES, A100, over={"world_size": [1, 2]}, **SHARED, dense=DENSE)
    assert "Whole steps: floors" in str(found)
    assert "Most samples a second, at the peak: 2" in str(found)
    assert "a ceiling" in found.plot().get_title("left")
    fewest = fewest_devices(TABLES, A100, samples_per_s=1000, **SHARED, dense=DENSE)
    assert fewest.warnings[-1].startswith("Expect to need more ranks")


@pytest.mark.parametrize("batch", [{}, {"global_batch_size": 12000}])
def test_the_fewest_devices_for_a_rate_are_those_that_a_sweep_shows(batch):
    job = {**TODAY, **batch, "dense": DENSE, "measured_step_ms": 40}
    points = sweep(TABLES, over={"world_size": [1, 2, 3, 4]}, **job).points
    rate = points.samples_per_s[2]
    found = fewest_devices(TABLES, samples_per_s=rate, **job)
    assert (found.world_size, found.whole_step_ms) == (3, points.whole_step_ms[2])
    assert "Expect to need" not in str(found)
    assert "Price: 3.00 an hour, and about" in str(found)
    assert fewest_devices(TABLES, samples_per_s=rate * 1.001, **job).world_size == 4
    with pytest.raises(InfeasibleError, match=r"samples a second(.|\n)*rest of the step alone"):
        fewest_devices(TABLES, samples_per_s=1e9, max_world_size=16, **job)


def test_a_rate_needs_the_rest_of_the_model():
    with pytest.raises(InputError, match=r"samples_per_s needs the whole step.*dense"):
        fewest_devices(TABLES, A100, samples_per_s=1000)


def test_the_command_takes_the_measured_job_beside_what_it_varies(tmp_path):
    (tmp_path / "t.csv").write_text("name,num_embeddings,embedding_dim\na,1000,16\n")
    job = f"sweep {tmp_path}/t.csv --hardware h100 --world-size 2 --batch-size 1000 --json"
    job += " --measured-step-ms 40"
    points = shardplan(f"{job} --over world_size=2,4").json["points"]
    assert [one["samples_per_s"] for one in points] == pytest.approx([50_000, 100_000], rel=0.01)
    assert shardplan(f"{job} --fewest --samples-per-s 70000").json["world_size"] == 3
