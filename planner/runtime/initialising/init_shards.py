"""Runs a table's `init_fn` on this rank, from a seed and with no effect on the job's generators."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from constraints.errors import InputError
from planner.runtime.initialising.init_trace import Fill
from planner.runtime.reading.discovery import FoundCollection

# A rank's part of a table, with its first row and column.
LocalShard = tuple[torch.Tensor, int, int]

# Each block of rows has its own seed, so that a rank draws only the blocks that its shards touch.
_BLOCK_ELEMENTS = 2**20


@contextmanager
def without_init_fns(collections: Sequence[FoundCollection]) -> Iterator[None]:
    """Temporarily replace the `init_fn` in each table's config with one that does nothing."""
    own = [(config, config.init_fn) for found in collections for config in found.configs]
    for config, _ in own:
        config.init_fn = _unchanged
    try:
        yield
    finally:
        for config, init_fn in own:
            config.init_fn = init_fn


@contextmanager
def kept_generators(device: torch.device) -> Iterator[None]:
    """Restore the global random generators of torch, NumPy and Python on exit."""
    gpus = [device] if device.type == "cuda" and torch.cuda.is_initialized() else []
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def derived_seed(seed: int, label: str) -> int:
    """Derive a seed from `seed` and `label`, unrelated to that of any other label."""
    return int.from_bytes(hashlib.sha256(f"{seed} {label}".encode()).digest()[:6], "little")


def dtype_of(config: Any) -> torch.dtype:
    return torch.float32 if config.data_type.name == "FP32" else torch.float16


@torch.no_grad()
def fill_shards(
    shards: Sequence[LocalShard],
    config: Any,
    fills: Sequence[Fill],
    seed: int,
    device: torch.device,
) -> None:
    """Give each shard its part of the table that `fills` make. It reseeds torch's generator."""
    rows, columns = config.num_embeddings, config.embedding_dim
    height = max(1, _BLOCK_ELEMENTS // columns)
    touched = {
        index
        for shard, top, _ in shards
        if shard.numel()
        for index in range(top // height, -(-(top + len(shard)) // height))
    }
    for index in sorted(touched):
        start, end = index * height, min(rows, (index + 1) * height)
        block = torch.empty(end - start, columns, dtype=dtype_of(config), device=device)
        seed_torch(seed + index, device)
        for own, apply in fills:
            if (first := max(start, own.start)) < (last := min(end, own.stop)):
                apply(block[first - start : last - start])
        copy_block(block, start, shards)


def copy_block(block: torch.Tensor, start: int, shards: Sequence[LocalShard]) -> None:
    """Give each shard its part of some whole rows of the table, which begin at row `start`."""
    for shard, top, left in shards:
        first, last = max(start, top), min(start + len(block), top + len(shard))
        if first < last:
            part = block[first - start : last - start, left : left + shard.shape[1]]
            shard[first - top : last - top].copy_(part)


@torch.no_grad()
def run_init_fn(table: torch.Tensor, config: Any, label: str, seed: int) -> None:
    """Initialise a tensor in place, as an unsharded collection does. It reseeds the generators."""
    seed_torch(seed, table.device)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    weight = nn.Parameter(table.normal_())
    try:
        config.init_fn(weight)
    except Exception as error:
        raise InputError(
            f"The init_fn of {label!r} failed on a tensor of shape {tuple(table.shape)} on "
            f"{table.device}, with {type(error).__name__}: {error}"
        ) from error
    # It may have assigned to weight.data.
    if weight.data_ptr() != table.data_ptr():
        table.copy_(weight)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and of the rank's GPU, which is current, and no others."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _unchanged(weight: torch.Tensor) -> torch.Tensor:
    return weight
