"""Ranks that a call starts itself, and what is refused before any start."""

import os
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest

from planner import InputError, PlanningError, Table, calibrate
from planner.measuring.launching import ranks
from support.calibrations import calibrated
from support.command import shardplan
from support.jobs import quick_plan, sized

TABLES = [Table("a.b c", 50_000, 32, pooling_factors=2.5), Table("s", 900, 16, sequence=True)]


@pytest.fixture
def started(monkeypatch):
    """Every rank that is started. All must be gone afterwards, with their folder."""
    found, start = [], ranks._started

    def recorded(folder, *others):
        found.append((start(folder, *others), folder))
        return found[-1][0]

    monkeypatch.setattr(ranks, "_started", recorded)
    yield found
    assert all(process.returncode is not None and not folder.exists() for process, folder in found)


class Unpickled:
    """Makes a call in each rank, before that has spent seconds on importing torch."""

    def __init__(self, function, *arguments):
        self.call = (function, arguments)

    def __reduce__(self):
        return self.call


@pytest.mark.slow
def test_the_command_measures_a_saved_plan(started, tmp_path):
    result = quick_plan(TABLES, calibrated(), batch_size=16, optimizer="adagrad")
    result.to_json(tmp_path / "plan.json")
    measured = shardplan(f"measure {tmp_path / 'plan.json'} --steps 3 --json").json
    assert len(started) == 2
    assert measured["estimated_step_ms"] == result.step_ms
    assert measured["measured_step_ms"] == sorted(measured["steps_ms"])[1] > 0
    estimated, held = (
        sum(rank[f"{kind}_table_bytes"] for rank in measured["ranks"])
        for kind in ("estimated", "measured")
    )
    assert held == pytest.approx(estimated, rel=0.01)


def test_ctrl_c_ends_every_rank(started, monkeypatch):
    interrupt = SimpleNamespace(sleep=lambda _: os.kill(os.getpid(), signal.SIGINT))
    monkeypatch.setattr(ranks, "time", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ranks.on_local_ranks(Unpickled(time.sleep, 60), "cpu", print, 2, 2)
    assert [process.returncode for process, _ in started] == [-signal.SIGKILL] * 2


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Unpickled(int, "x"), r"(?s)Rank \d failed.*ValueError"),
        (Unpickled(signal.raise_signal, signal.SIGKILL), "code -9.*out of memory"),
    ],
)
def test_a_rank_that_fails_is_reported(started, task, message):
    with pytest.raises(PlanningError, match=message):
        ranks.on_local_ranks(task, "cpu", print, 2, 2)
    assert len(started) == 2


def test_a_rank_ends_when_its_parent_is_gone(tmp_path):
    (tmp_path / "task").write_bytes(ranks._pickled(Unpickled(time.sleep, 60)))
    with ranks._started(tmp_path, 0, 1, 1) as process:
        process.stdin.close()
        try:
            assert process.wait(30) == 1
        except subprocess.TimeoutExpired:
            process.kill()
            raise


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps must be"),
        ({"device": "gpu"}, "'cpu' or 'cuda'"),
        ({"model": "model.pt"}, "nn.Module"),
        ({"batches": "batches.pt"}, "iterable of batches"),
        ({"batches": iter(())}, "batches is empty"),
    ],
)
def test_bad_arguments_of_measure_start_no_rank(started, arguments, message):
    with pytest.raises(InputError, match=message):
        quick_plan(TABLES[:1], "cpu").measure(**arguments)
    assert not started


def test_a_job_that_this_machine_cannot_hold_starts_no_rank(started):
    vast = calibrated().replace(host_memory="200TiB")
    with pytest.raises(InputError, match="host memory to run here"):
        quick_plan([sized("t", 20_000, 2048)], vast, use="row_wise").measure()
    with pytest.raises(InputError, match="too few for 4096 ranks"):
        calibrate("cpu", world_size=4096)
    assert not started


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hardware cpu --output nowhere/here.yaml", "no folder"),
        ("--hardware cpu --output here.yaml --seconds nan", "seconds must be"),
        ("--hardware cpu --output here.yaml --world-size 0", "world_size must be"),
        ("--hardware ascend-910b --output here.yaml", "only cpu and cuda"),
    ],
)
def test_bad_flags_of_calibrate_start_no_rank(started, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = shardplan(f"calibrate {flags}")
    assert (done.code, started, os.listdir()) == (2, [], [])
    assert message in done.err
