"""What this machine can hold, read before anything is allocated."""

import os
from contextlib import suppress
from typing import Any, NamedTuple

from constraints.errors import InputError
from constraints.vocabulary import Device
from hardware_profiles.detect import this_machine
from planner.problem.result import Result
from planner.verify.real_memory import check_capacity, check_host, host_bytes

# About what importing torchrec takes.
_PROCESS_BYTES = 2**29
_RANKS_PER_CORE, _RANKS_ANYWHERE = 2, 8


class Machine(NamedTuple):
    cores: int
    # None where the system does not say.
    free_host_bytes: int | None
    gpus: int
    gpu_bytes: int

    def check_ranks(self, count: int, device: Device) -> None:
        most = max(_RANKS_ANYWHERE, _RANKS_PER_CORE * self.cores)
        if count > (self.gpus if device == "cuda" else most):
            has = f"{self.gpus} GPU(s)" if device == "cuda" else f"{self.cores} core(s)"
            raise InputError(
                f"This machine has {has}, too few for {count} ranks. "
                "Start the ranks with torchrun on more machines, or use fewer."
            )

    def check_memory(self, result: Result, device: Device) -> None:
        """Raise if the plan cannot fit in this machine's memory, before local ranks start.

        The ranks check again, with what is free on their GPUs.
        """
        ranks = range(result.problem.cluster.world_size)
        check_host(result, ranks, device, _PROCESS_BYTES * len(ranks))
        for rank in ranks if device == "cuda" and self.gpu_bytes else ():
            check_capacity(result, rank, self.gpu_bytes)

    def core_warnings(self, count: int, device: Device) -> list[str]:
        """A warning if `count` CPU ranks outnumber the cores, or else an empty list."""
        if device != "cpu" or count <= self.cores:
            return []
        return [f"{count} ranks shared {self.cores} core(s), so they waited for each other."]


def read_machine() -> Machine:
    fields: dict[str, Any] = {}
    with suppress(InputError):
        fields = this_machine()[1]
    limits = [size for size in host_bytes() if size is not None]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(
        cores=cores or 1,
        free_host_bytes=min(limits, default=None),
        gpus=fields.get("devices_per_host", 0),
        gpu_bytes=fields.get("device_memory", 0),
    )
