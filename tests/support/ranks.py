"""Runs a function on real gloo ranks over loopback."""

import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
# Importing torchrec takes seconds, so it is done once and every rank forks from there.
_CONTEXT.set_forkserver_preload(
    ["torchrec", "planner.api.dropin", "planner.runtime.applying.shard"]
)
_HANG_SECONDS = 240


class RankError(Exception):
    pass


def run_on_ranks(function, *arguments, world=2, local=None):
    """Each rank's return value. Raises `RankError` as soon as one fails."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            _CONTEXT.Process(
                target=_rank, args=(function, arguments, rank, world, local or world, folder)
            )
            for rank in range(world)
        ]
        for process in processes:
            process.start()
        try:
            running = {process.sentinel: process for process in processes}
            while running:
                ended = wait(running, _HANG_SECONDS)
                if not ended:
                    raise RankError("the ranks hang")
                for sentinel in ended:
                    process = running.pop(sentinel)
                    process.join()
                    if process.exitcode:
                        reports = [path.read_text() for path in sorted(folder.glob("*.error"))]
                        raise RankError("\n".join(reports) or f"exit code {process.exitcode}")
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(world)]


def _rank(function, arguments, rank, world, local, folder):
    import torch
    import torch.distributed as dist

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(LOCAL_WORLD_SIZE=str(local), GLOO_SOCKET_IFNAME=loopback)
    logging.disable(logging.ERROR)
    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*arguments)))
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
