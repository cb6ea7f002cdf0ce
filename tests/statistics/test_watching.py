"""`Statistics.watch` against `Statistics.collect` on the same batches, and on failing disks."""

import copy
import errno
import os
import pickle
import subprocess
import sys
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.inference.modules import quantize_inference_model

from examples import watch_and_replan as example
from planner import InputError, PlanningWarning, Statistics, Table
from planner.statistics import sampler
from support.jobs import quick_plan
from support.models import BATCH, Model
from support.modules import WrappedModel, all_sharders, table_in
from support.ranks import run_on_ranks

TABLES = [
    Table("a", 40, 8, module="pooled", feature_names=["x", "y"]),
    Table("b", 30, 8, module="sequences", sequence=True),
]
WRAPPED = [table_in(module) for module in ("plain", "positions", "sorted", "tower")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "statistics.json"


@pytest.fixture
def model():
    return Model(TABLES, "cpu")


def run(model, steps, **form):
    batches = [model.batch(step, 0, **form) for step in range(steps)]
    for batch in batches:
        model(batch)
    return batches


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("every", [1, 3])
def test_it_writes_what_collecting_the_same_batches_gives(every, model, path):
    with Statistics.watch(model, path, every=every):
        batches = run(model, 7)
    assert Statistics.from_json(path) == Statistics.collect(batches[::every], model)
    assert "_call_impl" not in vars(model.pooled)
    assert "shardplan-watch" not in [thread.name for thread in threading.enumerate()]


def test_without_a_with_it_watches_until_it_is_closed(model, path):
    watching = Statistics.watch(model, path, every=1)
    batches = run(model, 3)
    watching.close()
    run(model, 2)
    assert Statistics.from_json(path) == Statistics.collect(batches, model)


def test_watches_that_overlap_may_end_in_any_order(model, path):
    first, second = (Statistics.watch(model, x, every=1) for x in (path.with_stem("first"), path))
    batches = run(model, 1)
    first.close()
    batches += run(model, 3)
    second.close()
    assert Statistics.from_json(path) == Statistics.collect(batches, model)
    assert "_call_impl" not in vars(model.pooled)


@pytest.mark.slow
def test_a_job_that_ends_while_it_is_watched_writes_its_file(path, request):
    script = (
        "import sys; from planner import Statistics, Table; from support.models import Model\n"
        "model = Model([Table('a', 40, 8, module='pooled')], 'cpu')\n"
        "Statistics.watch(model, sys.argv[1], every=1)\n"
        "model(model.batch(0, 0))"
    )
    tests = request.config.rootpath / "tests"
    subprocess.run([sys.executable, "-c", script, path], cwd=tests, check=True, timeout=300)
    assert Statistics.from_json(path).features.samples.tolist() == [BATCH]


def test_collections_that_share_a_batch_count_it_once(path):
    tables = [*WRAPPED, table_in("plain2", feature_names=["plain_a"])]
    model = WrappedModel(tables, "cpu")
    with Statistics.watch(model, path, every=1):
        batches = run(model, 3)
    assert Statistics.from_json(path) == Statistics.collect(batches, model)


def test_the_default_rate_rests_until_the_job_has_run_on_and_keeps_the_file_current(model, path):
    def samples():
        return Statistics.from_json(path).features.samples.tolist() if path.exists() else []

    with (
        mock.patch.object(sampler.Sampler, "_clock", return_value=0.0) as clock,
        mock.patch.multiple(
            sampler, _LEAST_SECONDS_BETWEEN_WRITES=0, _WRITING_SHARE=1, _SECONDS_BETWEEN_LOOKS=0.01
        ),
        Statistics.watch(model, path),
    ):
        until(lambda: run(model, 5) and samples() == [BATCH] * 3)
        clock.return_value = 1e9
        until(lambda: run(model, 5) and samples() == [2 * BATCH] * 3)
        run(model, 5)
    assert samples() == [2 * BATCH] * 3


def test_a_job_that_fails_keeps_its_error_and_its_statistics(model, path):
    def fail():
        with Statistics.watch(model, path):
            run(model, 1)
            raise KeyError("the job's")

    with pytest.raises(KeyError, match="the job's"):
        fail()
    assert len(Statistics.from_json(path).features) == 3


def test_a_full_disk_is_one_warning_and_leaves_the_old_file_until_there_is_room(
    model, path, recwarn
):
    path.write_text("old")
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        mock.patch.object(sampler, "_LEAST_SECONDS_BETWEEN_WRITES", 0),
        mock.patch.object(sampler, "_WRITING_SHARE", 1),
        Statistics.watch(model, path, every=1),
        mock.patch("os.fsync", side_effect=full) as fsync,
    ):
        until(lambda: run(model, 1) and fsync.call_count > 2)
        assert path.read_text() == "old"
        fsync.side_effect = None
    assert ["No space left" in str(one.message) for one in recwarn] == [True]
    assert len(Statistics.from_json(path).features) == 3
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_raises_nothing_where_warnings_are_errors(model):
    with warnings.catch_warnings(), mock.patch("threading.excepthook") as died:
        warnings.simplefilter("error")
        with Statistics.watch(model, "/dev/full"):
            run(model, 2)
    assert not died.called


def test_a_disk_that_hangs_stalls_nothing_and_batches_do_not_pile_up(model, path):
    hanging, freed = threading.Event(), threading.Event()

    def job():
        with Statistics.watch(model, path, every=1):
            run(model, 1)
            assert hanging.wait(60)
            run(model, 50)

    with (
        mock.patch.multiple(
            sampler,
            _LEAST_SECONDS_BETWEEN_WRITES=0,
            _MOST_SECONDS_TO_FINISH=0.01,
            _MOST_WAITING_BYTES=5000,
        ),
        mock.patch("os.fsync", side_effect=lambda _: hanging.set() or freed.wait(60)),
        pytest.warns(PlanningWarning, match="stopped waiting"),
    ):
        job()
    (thread,) = [one for one in threading.enumerate() if one.name == "shardplan-watch"]
    freed.set()
    thread.join()
    assert BATCH < Statistics.from_json(path).features.samples.max() < 10 * BATCH


def test_ids_outside_a_table_and_unreadable_batches_stop_nothing(model, path):
    model.pooled.forward = lambda batch: "trained"
    batches = [
        KeyedJaggedTensor(["x"], torch.tensor(ids), lengths=torch.tensor([2]))
        for ids in ([0.5, 1.5], [1, 10**9])
    ]
    with (
        pytest.warns(PlanningWarning, match="skipped a batch"),
        Statistics.watch(model, path, every=1),
    ):
        assert list(map(model.pooled, batches)) == ["trained"] * 2
    assert Statistics.from_json(path).features.ids.tolist() == [2]
    assert "raw ids" in repr(Statistics.from_json(path))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_a_watched_model_runs_unwatched(copied, model, path):
    with pytest.warns(PlanningWarning, match="saw nothing"), Statistics.watch(model, path):
        run(copied(model), 1)
    assert not path.exists()


@pytest.mark.parametrize(
    "exported",
    [torch.jit.script, lambda one: quantize_inference_model(copy.deepcopy(one))],
    ids=["scripted", "quantised"],
)
def test_a_job_may_export_its_model_while_it_is_watched(exported, path):
    model = torch.nn.Module()
    model.bags = EmbeddingBagCollection([EmbeddingBagConfig(40, 16, "x", feature_names=["x"])])
    batch = KeyedJaggedTensor(["x"], torch.arange(3), lengths=torch.tensor([1, 2]))
    with Statistics.watch(model, path, every=1):
        expected = model.bags(features=batch).values()
        assert torch.allclose(exported(model).bags(batch).values(), expected, atol=0.02)
        assert b"taps" not in pickle.dumps(model)
    assert Statistics.from_json(path).features.samples.tolist() == [2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": TABLES}, "must be an nn.Module"),
        ({"model": torch.nn.Linear(1, 1)}, "has no EmbeddingBagCollection"),
        ({"path": None}, "must name a file"),
        ({"every": 0}, "every must be a whole number"),
    ],
)
def test_bad_arguments_are_refused_before_training(arguments, message, model, path):
    with pytest.raises(InputError, match=message):
        Statistics.watch(**{"model": model, "path": path} | arguments)


def _watch_wrapped(folder):
    model, rank = WrappedModel(WRAPPED, optimizer="sgd"), dist.get_rank()
    batches = [model.batch(step, rank) for step in range(3)]
    expected = Statistics.collect(batches, model)
    sharded = quick_plan(model, "cpu", sharders=all_sharders()).shard(
        model, sharders=all_sharders()
    )
    with Statistics.watch(sharded, folder / f"{rank}.json", every=1):
        for batch in batches:
            sum(one.sum() for one in sharded(batch)[0].values()).backward()
    assert "input_dist" not in vars(sharded.module.plain)
    return expected


@pytest.mark.slow
def test_rank_0_alone_writes_for_sharded_modules_of_every_kind(tmp_path):
    expected = run_on_ranks(_watch_wrapped, tmp_path)[0]
    assert os.listdir(tmp_path) == ["0.json"]
    found = Statistics.from_json(tmp_path / "0.json")
    assert found.features.equals(expected.features)
    assert found.tables.drop(columns="module").equals(expected.tables.drop(columns="module"))
    # A tower's tables have another path where it is not sharded as a tower.
    planned = quick_plan(WrappedModel(WRAPPED), "cpu", statistics=found)
    assert not [warning for warning in planned.warnings if "statistics" in warning]


def _train(kind, path):
    torch.manual_seed(0)
    result = quick_plan(model := example.Model(), "cpu", optimizer="sgd", use="table_wise")
    sharded = result.shard(model)
    optimizer = result.make_optimizer(sharded, lambda dense: torch.optim.SGD(dense, lr=0.1))
    pipeline = getattr(train_pipelines, kind)(sharded, optimizer, torch.device("cpu"))
    batches = example.loader(0)
    if path is None:
        return [float(pipeline.progress(batches)) for _ in range(example.STEPS)]
    with Statistics.watch(sharded, path, every=2):
        return [float(pipeline.progress(batches)) for _ in range(example.STEPS)]


@mock.patch.multiple(example, STEPS=6, BATCH_SIZE=8, ROWS=100)
def _watch_pipelines(kinds, folder):
    for kind in kinds:
        assert _train(kind, None) == _train(kind, folder / kind)
    return Statistics.collect(list(example.loader(0))[::2], example.Model())


@pytest.mark.slow
def test_train_pipelines_are_watched_and_train_as_they_do_unwatched(tmp_path):
    kinds = ["TrainPipelineBase", "TrainPipelineSparseDist", "TrainPipelineSparseDistLite"]
    expected = run_on_ranks(_watch_pipelines, kinds, tmp_path)[0]
    assert [Statistics.from_json(tmp_path / kind) for kind in kinds] == [expected] * len(kinds)


def _launch_twice(folder):
    with mock.patch.object(example, "STEPS", 8):
        _, unbroken = example.launch(folder / "unbroken")
    with mock.patch.object(example, "STEPS", 4):
        (first, before), (second, after) = (example.launch(folder / "twice") for _ in range(2))
    assert before + after == pytest.approx(unbroken, abs=1e-5)
    return first, second


@pytest.mark.slow
def test_the_example_replans_from_what_it_saw_and_trains_on_as_if_unbroken(tmp_path):
    first, second = run_on_ranks(_launch_twice, tmp_path)[0]
    assert any("unknown" in warning for warning in first.warnings)
    assert not any("unknown" in warning for warning in second.warnings)
    tables = [entry.table for entry in second._result.problem.entries]
    assert {table.name: sum(table.pooling_factors) for table in tables} == example.IDS
    ranks = second.shards.groupby("table")["rank"].agg(set)
    assert ranks["bought"] | ranks["clicked"] == {0, 1}
