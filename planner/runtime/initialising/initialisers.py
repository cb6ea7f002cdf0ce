"""Recognises an `init_fn` that fills a shard just as it would fill the whole table."""

from functools import partial
from typing import Any

import torch
from torch.nn import init

_ELEMENTWISE = (
    init.uniform_,
    init.normal_,
    init.trunc_normal_,
    init.constant_,
    init.zeros_,
    init.ones_,
    torch.Tensor.uniform_,
    torch.Tensor.normal_,
    torch.Tensor.zero_,
)


def is_elementwise(init_fn: Any) -> bool:
    """Whether `init_fn` is known to draw each weight alike, whatever the tensor's shape.

    The function is not called, since it may load a file or draw from the job's generator.
    """
    while isinstance(init_fn, partial):
        init_fn = init_fn.func
    return init_fn is None or any(init_fn is known for known in _ELEMENTWISE)
