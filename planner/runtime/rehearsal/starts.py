"""Gives a rehearsal's tables an `init_fn` that shows any mistake in initialising their shards."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from planner.runtime.rehearsal.unsharded import Floats, Shard

# Drawn weights lie between this share of a bound and the bound, which follows from the shape.
_LEAST_SHARE = 0.75
_ROUNDING = 1.002
# Two shards that begin with as many equal numbers were drawn from one seed.
_TELLING_COLUMNS = 4


def set_init_fns(configs: Sequence[Any], firsts: Sequence[torch.Tensor]) -> None:
    """Give alternate tables an `init_fn` that draws weights, and one that copies `firsts`.

    `shard()` handles the two kinds differently, so both are tried.
    """
    for index, (config, first) in enumerate(zip(configs, firsts, strict=True)):
        config.init_fn = partial(_copy, first) if _copies(index) else _draw


def start_fault(index: int, first: torch.Tensor, shards: Sequence[Shard]) -> str:
    """Say what is wrong with the initial weights of a table's shards, or return "" if nothing."""
    by_place: dict[tuple[int, int], Floats] = {}
    for top, left, held in shards:
        if held.size and not np.array_equal(by_place.setdefault((top, left), held), held):
            return "Its copies started with different weights"
    for (top, left), held in by_place.items():
        wanted = first.numpy()[top : top + held.shape[0], left : left + held.shape[1]]
        if _copies(index) and not np.array_equal(held, wanted):
            return "It did not start with the vectors that its init_fn copied in"
        if not _copies(index) and not _in_range(held / _bound(first)):
            return "It did not start as its init_fn draws a table of its shape"
    beginnings = {held[0, :_TELLING_COLUMNS].tobytes() for held in by_place.values()}
    return "Its shards started as copies of each other" if len(beginnings) < len(by_place) else ""


def _copies(index: int) -> bool:
    return index % 2 == 1


def _copy(first: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return weight.data.copy_(first)


def _draw(weight: torch.Tensor) -> torch.Tensor:
    return nn.init.uniform_(weight, _LEAST_SHARE * _bound(weight), _bound(weight))


def _bound(weight: torch.Tensor) -> float:
    return float(weight.numel() ** 0.5)


def _in_range(shares: Floats) -> bool:
    return bool(shares.min() >= _LEAST_SHARE / _ROUNDING and shares.max() <= _ROUNDING)
