"""What this machine can hold, read before anything is allocated."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from constraints.errors import InputError
from constraints.vocabulary import Device
from hardware_profiles.detect import this_machine
from hardware_profiles.units import format_size
from planner.cost.usage import Usage

# About what importing torchrec takes.
_PROCESS_BYTES = 2**29
# A step holds its ids and outputs several times over: sent, received, and as gradients.
_BUFFER_COPIES = 4
_RANKS_PER_CORE, _RANKS_ANYWHERE = 2, 8
_ELSEWHERE = "Measure under torchrun on the job's own machines, or plan a smaller job."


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

    def check_memory(self, usage: Usage, ranks: Sequence[int], device: Device) -> None:
        """For those of a plan's ranks that run here."""
        memory = usage.memory
        working = memory.buffers * (_BUFFER_COPIES - 1)
        on_device = usage.by_rank(memory.device + working)[list(ranks)]
        on_host = usage.by_rank(memory.host)[list(ranks)].sum() + _PROCESS_BYTES * len(ranks)
        needs = [("host", on_host + (device == "cpu") * on_device.sum(), self.free_host_bytes)]
        if device == "cuda" and self.gpu_bytes:
            needs.append(("GPU", on_device.max(), self.gpu_bytes))
        for name, need, has in needs:
            if has is not None and need > has:
                raise InputError(
                    f"The plan needs an estimated {format_size(need)} of {name} memory to run "
                    f"here, and this machine has {format_size(has)} for it. {_ELSEWHERE}"
                )

    def crowding(self, count: int, device: Device) -> list[str]:
        if device != "cpu" or count <= self.cores:
            return []
        return [f"{count} ranks shared {self.cores} core(s), so they waited for each other."]


def read_machine() -> Machine:
    fields: dict[str, Any] = {}
    with suppress(InputError):
        fields = this_machine()[1]
    limits = [fields["host_memory"]] if fields else []
    with suppress(OSError):
        free = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [int(kib) * 1024 for kib in free]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Machine(
        cores=cores or 1,
        free_host_bytes=min(limits, default=None),
        gpus=fields.get("devices_per_host", 0),
        gpu_bytes=fields.get("device_memory", 0),
    )
