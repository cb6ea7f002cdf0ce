"""Runs a task on real ranks: the running group's, torchrun's, or local ones of its own."""

import importlib
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from constraints.errors import InputError, PlanningError
from constraints.vocabulary import Device
from planner.report.progress import Say

if TYPE_CHECKING:
    from planner.runtime.timing.group import TimedGroup

_Value = TypeVar("_Value")
# Every rank runs a task and returns the same value. Only the first rank's progress is shown.
Task = Callable[["TimedGroup", Say], _Value]

_POLL_SECONDS = 0.2
_LOG_LINES = 15
_SIGKILL = 9


def has_group() -> bool:
    """Whether a process group is running. It imports no torch: whoever started one has already."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def launched() -> tuple[int, int] | None:
    """This process's rank and world size, if it already is a rank."""
    if has_group():
        dist = sys.modules["torch.distributed"]
        return dist.get_rank(), dist.get_world_size()
    rank, world = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    by_torchrun = rank.isdecimal() and world.isdecimal() and "MASTER_ADDR" in os.environ
    return (int(rank), int(world)) if by_torchrun else None


def is_main_process() -> bool:
    """Whether this process should print and write files: it is rank 0, or no rank at all."""
    running = launched()
    return running is None or running[0] == 0


def on_launched_ranks(
    task: Task[_Value], device: Device | None, say: Say, process_group: Any
) -> _Value:
    """Run `task` on the running process group, or on a new one of torchrun's ranks.

    If `device` is None, a running group uses its own device, and a new one the CPU.
    """
    from planner.runtime.timing.group import TimedGroup, joined

    def run(ranks: TimedGroup) -> _Value:
        return task(ranks, say if ranks.rank == 0 else lambda _: None)

    if process_group is not None or has_group():
        return run(TimedGroup(process_group, device))
    with joined(device or "cpu", "env://") as ranks:
        return run(ranks)


def on_local_ranks(
    task: Task[_Value],
    device: Device,
    say: Say,
    world_size: int,
    local_world_size: int,
    patience: float = math.inf,
) -> _Value:
    """Run `task` on new processes on this machine, and return the first rank's value.

    They are fresh interpreters, so that a calling script needs no `__main__` guard. They are ended
    if the first rank reports no progress for `patience` seconds.
    """
    with tempfile.TemporaryDirectory(prefix="shardplan-") as name:
        folder = Path(name)
        (folder / "task").write_bytes(_pickled((task, device)))
        (folder / "progress").touch()
        say(f"starting {world_size} {device} rank(s)")
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for rank in range(world_size):
                processes.append(_started(folder, rank, world_size, local_world_size))
            _wait(processes, folder, say, patience)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.communicate()
        value: _Value = pickle.loads((folder / "result").read_bytes())
        return value


def _pickled(value: Any) -> bytes:
    try:
        # cloudpickle comes with torchrec, and also pickles classes from a script or a notebook.
        dumps = importlib.import_module("cloudpickle").dumps
    except ImportError:
        dumps = pickle.dumps
    try:
        return bytes(dumps(value))
    except Exception as error:
        raise InputError(
            f"The model, sharders or batches cannot be sent to local ranks ({error}). "
            "Start the ranks with torchrun, and make the call on each."
        ) from None


def _started(folder: Path, rank: int, world: int, local: int) -> "subprocess.Popen[bytes]":
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        # torchrun's default.
        "OMP_NUM_THREADS": "1",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(local),
    }
    with (folder / f"{rank}.log").open("wb") as log:
        # In a session of its own, so that Ctrl-C reaches only this process, which then ends it.
        return subprocess.Popen(
            [sys.executable, "-m", "planner.measuring.launching.local_rank"],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _wait(
    processes: "list[subprocess.Popen[bytes]]", folder: Path, say: Say, patience: float
) -> None:
    silence = 0.0
    with (folder / "progress").open(encoding="utf-8") as progress:
        while True:
            codes = [process.poll() for process in processes]
            for line in progress.read().splitlines():
                say(line)
                silence = 0
            if any(codes):
                raise _failure(folder, codes)
            if None not in codes:
                return
            if silence > patience:
                raise PlanningError(f"The ranks hung, and were ended after {patience:.0f} s.")
            time.sleep(_POLL_SECONDS)
            silence += _POLL_SECONDS


def _failure(folder: Path, codes: list[int | None]) -> PlanningError:
    """Return the error of the rank that failed first. The others only lost their peer."""
    killed = [rank for rank, code in enumerate(codes) if code and code < 0]
    reports = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
    if reports and not killed:
        error: PlanningError = pickle.loads(reports[0].read_bytes())
        return error
    rank = (killed or [rank for rank, code in enumerate(codes) if code])[0]
    log = (folder / f"{rank}.log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
    hint = " A rank that is killed has often run out of memory." if killed else ""
    if killed and codes[rank] != -_SIGKILL:
        hint = f" That is the signal {signal.strsignal(-(codes[rank] or 0))!r}."
    return PlanningError("\n".join([f"Rank {rank} ended with code {codes[rank]}.{hint}", *log]))
