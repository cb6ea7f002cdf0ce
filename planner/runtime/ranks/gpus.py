"""Which GPU is a rank's own. Nothing here runs a collective."""

import os
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

_LOCAL_RANKS = (
    "LOCAL_RANK",
    "MPI_LOCALRANKID",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)


def on_nccl(group: Any) -> bool:
    """Whether CUDA is available and the group has an NCCL backend.

    It reads the backend configuration: a group started with no backend calls its own "undefined".
    """
    return bool(torch.cuda.is_available() and "nccl" in dist.get_backend_config(group))


def use_own_gpu(group: Any, given: Any = None) -> torch.device:
    """Make this rank's GPU the current device, and return it.

    NCCL's object collectives and FBGEMM's dense kernel use the current one. A `given` device that
    this rank cannot use is ignored, so that the rank can still report that to the others.
    """
    index = _bound_index(group)
    if index is None:
        index = _given_index(given)
    if index is None:
        index = _current_or_launched_index()
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def local_rank(rank: int, world_size: int) -> int | None:
    """The rank's index on its host, from the launcher's environment variables, or None."""
    # One SLURM task may start many ranks, which all inherit its id.
    one_rank_a_task = os.environ.get("SLURM_NTASKS", str(world_size)) == str(world_size)
    one_rank_a_task &= os.environ.get("SLURM_PROCID", str(rank)) == str(rank)
    for name in _LOCAL_RANKS:
        value = os.environ.get(name, "")
        if value.isdecimal() and (one_rank_a_task or name != "SLURM_LOCALID"):
            return int(value)
    return None


def gpu_indices(world_size: int, local_world_size: int, group: Any, given: Any) -> list[int]:
    """Return the GPU index of each rank of a plan.

    In a running job of that size, this rank's is its real GPU, and the others are shifted to match.
    That is enough, because torch compares only a rank's own placements with its tensors.
    """
    usual = [rank % local_world_size for rank in range(world_size)]
    if not (dist.is_initialized() and torch.cuda.is_available()):
        return usual
    count = torch.cuda.device_count()
    if dist.get_world_size(group) != world_size:
        return [index % count for index in usual]
    shift = use_own_gpu(group, given).index - usual[dist.get_rank(group)]
    return [(index + shift) % count for index in usual]


def _bound_index(group: Any) -> int | None:
    """The GPU index that `init_process_group(device_id=)` bound, or None."""
    for one in (group, dist.group.WORLD):
        bound = getattr(one, "bound_device_id", None)
        if bound is not None and bound.type == "cuda":
            return int(bound.index)
    return None


def _given_index(given: Any) -> int | None:
    with suppress(RuntimeError, TypeError):
        if str(given).startswith("cuda:") and torch.device(given).index < torch.cuda.device_count():
            return torch.device(given).index
    return None


def _current_or_launched_index() -> int:
    """The current GPU's index unless that is 0, and else the one that the local rank implies.

    GPU 0 is the default, so its being current says nothing. Nor does a CUDA context there: one
    batch from a DataLoader that pins memory makes one on every rank.
    """
    if current := torch.cuda.current_device():
        return int(current)
    rank = dist.get_rank()
    local = local_rank(rank, dist.get_world_size())
    # SLURM can show each rank one GPU, which is then its number 0.
    return int((rank if local is None else local) % torch.cuda.device_count())
