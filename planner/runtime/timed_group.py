"""A process group whose ranks start work together, and time it."""

import gc
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed.comm import get_local_size, get_topology_domain_multiple

from constraints.errors import InputError
from constraints.vocabulary import Device
from hardware_profiles.calibration import Collective
from planner.runtime.collective import from_first_rank, group_or_world

_FLOAT_BYTES = 4
_Value = TypeVar("_Value")


class TimedGroup:
    """Every rank must call each method, in the same order."""

    def __init__(self, process_group: Any, device: Device | None) -> None:
        self.group = group_or_world(process_group)
        self.rank: int = dist.get_rank(self.group)
        self.world_size: int = dist.get_world_size(self.group)
        has_gpu = torch.cuda.is_available() and "nccl" in dist.get_backend(self.group)
        if device == "cuda" and not has_gpu:
            raise InputError("Timing on cuda needs a GPU and an nccl process group. Name the cpu.")
        self.device = torch.device("cpu")
        if has_gpu and device != "cpu":
            self.device = torch.device("cuda", torch.cuda.current_device())
        hosts = self.gathered(socket.gethostname())
        # The ranks that share this one's memory and cores.
        self.neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]

    @property
    def local_world_size(self) -> int:
        """As torchrec sees it."""
        local = get_local_size(self.world_size) * (get_topology_domain_multiple() or 1)
        return int(min(local, self.world_size))

    @property
    def description(self) -> str:
        on_gpu, threads = self.device.type == "cuda", torch.get_num_threads()
        name = (
            torch.cuda.get_device_name(self.device) if on_gpu else f"cpu, {threads} thread(s) each"
        )
        versions = f"torch {torch.__version__}, torchrec {getattr(torchrec, '__version__', '')}"
        return f"{self.world_size} x {name}, {versions}".rstrip()

    def free_gpu_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.device)[0])

    def gathered(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_first(self, compute: Callable[[], _Value]) -> _Value:
        return from_first_rank(self.group, compute)

    def laps_ms(self, works: Sequence[Callable[[], Any]]) -> list[float]:
        """Runs them back to back, as training does. One ends when its last rank is done."""
        self._finish()
        dist.barrier(self.group)
        start, own_ends = time.perf_counter(), [0.0]
        for work in works:
            work()
            self._finish()
            own_ends.append((time.perf_counter() - start) * 1000)
        ends = map(max, zip(*self.gathered(own_ends), strict=True))
        return [end - before for before, end in pairwise(ends)]

    def collective_ms(self, name: Collective, size: int, repeats: int) -> list[float]:
        """`size` is the bytes of a rank's whole buffer."""
        part = torch.zeros(max(1, size // _FLOAT_BYTES // self.world_size), device=self.device)
        whole, other = part.repeat(self.world_size), part.repeat(self.world_size)
        call = {
            "all_to_all": lambda: dist.all_to_all_single(other, whole, group=self.group),
            "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, group=self.group),
            "all_gather": lambda: dist.all_gather_into_tensor(whole, part, group=self.group),
            "all_reduce": lambda: dist.all_reduce(whole, group=self.group),
        }[name]
        return self.laps_ms([call] * (1 + repeats))[1:]

    def _finish(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


@contextmanager
def joined(device: Device, address: str) -> Iterator[TimedGroup]:
    """Starts the default group, with the ranks that the environment gives, as under torchrun."""
    if device == "cuda":
        local_rank, gpus = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        if local_rank >= gpus:
            raise InputError(
                f"Each rank needs a GPU of its own, and torch sees {gpus} here. "
                "Use fewer ranks, or the cpu."
            )
        torch.cuda.set_device(local_rank)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        address,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    yield TimedGroup(None, device)
    # Not after a failure, when the others may never arrive.
    dist.barrier()
    # gloo's threads live as long as any sharded model, and can abort an interpreter that exits.
    gc.collect()
    dist.destroy_process_group()
