"""Warns if a training loop scales, accumulates or clips gradients, which cannot reach tables.

Tables step in the backward pass, so they never see what happens between that and `step()`.
"""

import sys
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import nn

from constraints.warning import warn

# A loop shows its habits at once, and later steps should not pay for being watched.
_WATCHED_STEPS = 10
_SCALING = (
    "A GradScaler cannot unscale the gradients of embedding tables, or skip their step after an "
    "overflow, because they step in the backward pass. They train on the scaled loss. Use "
    "bfloat16 autocast, which needs no loss scaling."
)
_ACCUMULATION = (
    "Embedding tables do not accumulate gradients, because they step in every backward pass. Only "
    "the dense layers wait for step(). Choose the tables' learning rate for one micro-batch."
)
_CLIPPING = (
    "Clipping or rescaling gradients after backward() does not reach embedding tables, because "
    "they step in the backward pass. To clip theirs, set gradient_clipping=True and max_gradient "
    "in the sharder's fused_params."
)


class LoopWatcher:
    """Watches an optimizer's first steps, and gives each of its warnings at most once."""

    def __init__(self, model: nn.Module, dense: Sequence[nn.Parameter]) -> None:
        self._dense, self._steps = dense, 0
        self._warned: set[str] = set()
        # Since the last step, the backward passes that reached each lookup.
        self._passes: dict[int, set[int]] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        # Every rank runs every lookup, even one that holds none of its tables.
        lookups = {
            id(lookup): getattr(lookup, "module", lookup)
            for module in model.modules()
            for lookup in getattr(module, "_lookups", ())
        }
        self._hooks = [one.register_forward_hook(self._after_lookup) for one in lookups.values()]

    def before_step(self) -> None:
        if not self._hooks:
            return
        scaled = _called_by_scaler()
        changed = any(gradient._version != version for gradient, version in self._versions)
        found = {
            _SCALING: scaled,
            _ACCUMULATION: any(len(passes) > 1 for passes in self._passes.values()),
            _CLIPPING: changed and not scaled,
        }
        for text, holds in found.items():
            if holds and text not in self._warned:
                self._warned.add(text)
                warn(text)
        self._passes, self._versions, self._steps = {}, [], self._steps + 1
        while self._steps >= _WATCHED_STEPS and self._hooks:
            self._hooks.pop().remove()

    def after_zero_grad(self) -> None:
        self._passes, self._versions = {}, []

    def _after_lookup(self, lookup: nn.Module, _: Any, output: torch.Tensor) -> torch.Tensor:
        if output.requires_grad and torch.is_grad_enabled():
            # A lookup with no tables here returns one tensor every time, where hooks would pile up.
            output = output.view_as(output) if output.is_leaf else output
            output.register_hook(partial(self._in_backward, id(lookup)))
        return output

    def _in_backward(self, lookup: int, _: torch.Tensor) -> None:
        self._passes.setdefault(lookup, set()).add(torch._C._current_graph_task_id())
        # Queued twice, so that it runs after DistributedDataParallel has written the gradients.
        queue = torch.autograd.Variable._execution_engine.queue_callback
        queue(partial(queue, self._after_backward))

    def _after_backward(self) -> None:
        gradients = (weight.grad for weight in self._dense if weight.grad is not None)
        self._versions = [(gradient, gradient._version) for gradient in gradients]


def _called_by_scaler() -> bool:
    """Whether an enabled GradScaler is on the call stack, perhaps behind wrapping optimizers."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == torch.amp.GradScaler.__module__:
            return bool(frame.f_locals["self"].is_enabled())
        frame = frame.f_back
    return False
