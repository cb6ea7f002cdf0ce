"""Which device a plan is applied on. Stock torchrec knows only cuda and the CPU."""

import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from constraints.errors import InputError
from constraints.vocabulary import Device
from planner.runtime.ranks.gpus import on_nccl, use_own_gpu

STOCK_DEVICES: tuple[Device, ...] = ("cuda", "cpu")
# A generous guess at what CUDA and NCCL hold for a process, beside torch's allocator.
_UNTRACKED_BYTES = 3 * 2**30

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def device_type(given: Any, planned: Device, group: Any, has_gpu: bool) -> Device:
    """The device type to run on: that of `given`, or else the planned one.

    Without `given`, a running job that lacks the planned device uses the CPU. Raises `InputError`
    unless the type is cuda or cpu.
    """
    if given:
        kind = str(given).partition(":")[0]
    elif not dist.is_initialized():
        kind = planned
    elif planned in STOCK_DEVICES:
        kind = planned if has_gpu else "cpu"
    else:
        backends = dist.get_backend_config(group).split(",")
        kind = "cpu" if all(backend.endswith("gloo") for backend in backends) else planned
    for stock in STOCK_DEVICES:
        if kind == stock:
            return stock
    if kind == planned:
        raise InputError(
            f"Stock torchrec rejects the device {planned!r}. Give Plan.to_parameter_constraints() "
            "to that device's own planner, or pass device='cpu' to try the plan out."
        )
    raise InputError(f"device must be a cuda or cpu device, not {given!r}.")


def rank_device(given: Any, planned: Device, group: Any) -> torch.device:
    """Return the device on which this rank computes. If it is a GPU, make it the current one."""
    if device_type(given, planned, group, on_nccl(group)) == "cpu":
        check_reaches_cpus(group)
        return torch.device("cpu")
    if planned == "cpu" or not torch.cuda.is_available():
        lack = "The plan was made for CPUs" if planned == "cpu" else "There is no GPU here"
        raise InputError(f"{lack}, so it cannot run on {given!r}. Leave device out.")
    own = use_own_gpu(group, given)
    if given and str(given) not in ("cuda", str(own)):
        raise InputError(
            f"Rank {dist.get_rank()} cannot use {given!r}: it sees {torch.cuda.device_count()} "
            f"GPU(s), and its process group uses {own}. Leave device out."
        )
    return own


def check_reaches_cpus(group: Any) -> None:
    if "cpu:" not in (backends := dist.get_backend_config(group)):
        raise InputError(
            f"This would run on CPUs, and the process group ({backends}) cannot send their "
            "tensors. Plan for the GPUs, or start the group with 'cpu:gloo,cuda:nccl'."
        )


def card_bytes(device: torch.device) -> tuple[int, int]:
    """The GPU bytes that other processes leave to this one, and how many of those are free."""
    unused, total = torch.cuda.mem_get_info(device)
    own = torch.cuda.memory_reserved(device)
    cached = own - torch.cuda.memory_allocated(device)
    return min(total, unused + own + _UNTRACKED_BYTES), unused + cached


def machine_id() -> str:
    """An identifier of this machine: its name and boot id, since machines can share a name."""
    with suppress(OSError):
        return socket.gethostname() + _BOOT_ID.read_text()
    return socket.gethostname()
