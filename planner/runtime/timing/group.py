"""A process group whose ranks start work together, and time it."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torchrec

from constraints.errors import InputError
from constraints.vocabulary import Device
from hardware_profiles.calibration import Collective
from planner.runtime.ranks.collective import from_first_rank, gathered, group_or_world
from planner.runtime.ranks.devices import card_bytes, check_reaches_cpus, machine_id
from planner.runtime.ranks.gpus import local_rank, on_nccl, use_own_gpu
from planner.runtime.ranks.pods import ranks_per_host

_FLOAT_BYTES = 4
_Value = TypeVar("_Value")


class TimedGroup:
    """A process group that times work. Every rank must call each method, in the same order."""

    def __init__(self, process_group: Any, device: Device | None) -> None:
        self.group = group_or_world(process_group)
        self.rank: int = dist.get_rank(self.group)
        self.world_size: int = dist.get_world_size(self.group)
        has_gpu = on_nccl(self.group)
        if device == "cuda" and not has_gpu:
            raise InputError("Timing on cuda needs a GPU and an nccl process group. Name the cpu.")
        self.device = torch.device("cpu")
        if has_gpu and device != "cpu":
            self.device = use_own_gpu(self.group)
        else:
            check_reaches_cpus(self.group)
        hosts = self.gathered(machine_id())
        # The ranks that share this one's memory and cores.
        self.ranks_on_machine = [
            rank for rank, host in enumerate(hosts) if host == hosts[self.rank]
        ]

    @property
    def local_world_size(self) -> int:
        """The number of ranks that torchrec takes for one host, or one pod."""
        return min(ranks_per_host(self.world_size), self.world_size)

    @property
    def description(self) -> str:
        on_gpu, threads = self.device.type == "cuda", torch.get_num_threads()
        name = (
            torch.cuda.get_device_name(self.device) if on_gpu else f"cpu, {threads} thread(s) each"
        )
        versions = f"torch {torch.__version__}, torchrec {getattr(torchrec, '__version__', '')}"
        return f"{self.world_size} x {name}, {versions}".rstrip()

    def free_gpu_bytes(self) -> int:
        return card_bytes(self.device)[1]

    def gathered(self, value: Any) -> list[Any]:
        return gathered(self.group, value)

    def from_first(self, compute: Callable[[], _Value]) -> _Value:
        return from_first_rank(self.group, compute)

    def barrier(self) -> None:
        self._finish()
        # Left to itself, NCCL guesses the GPU from the rank.
        own = [self.device.index] if self.device.type == "cuda" else None
        dist.barrier(self.group, device_ids=own)

    def laps_ms(self, works: Sequence[Callable[[], Any]]) -> list[float]:
        """Run the works back to back, as training does, and return the milliseconds of each.

        Each ends when its last rank is done.
        """
        self.barrier()
        start, own_ends = time.perf_counter(), [0.0]
        for work in works:
            work()
            self._finish()
            own_ends.append((time.perf_counter() - start) * 1000)
        ends = map(max, zip(*self.gathered(own_ends), strict=True))
        return [end - before for before, end in pairwise(ends)]

    def collective_ms(self, name: Collective, size: int, repeats: int) -> list[float]:
        """Time `repeats` runs of a collective, on a whole buffer of `size` bytes on each rank."""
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
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device == "cuda":
        gpus = torch.cuda.device_count()
        shown_its_own = gpus == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
        if (local_rank(rank, world_size) or 0) >= gpus and not shown_its_own:
            raise InputError(
                f"Each rank needs a GPU of its own, and torch sees {gpus} here. "
                "Use fewer ranks, or the cpu."
            )
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, address, rank=rank, world_size=world_size)
    yield (ranks := TimedGroup(None, device))
    # Not in a `finally`: after a failure, the other ranks may never reach the barrier.
    ranks.barrier()
    # gloo's threads live as long as any sharded model, and can abort an interpreter that exits.
    gc.collect()
    dist.destroy_process_group()
