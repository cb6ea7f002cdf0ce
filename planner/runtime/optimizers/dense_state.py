"""Gives a fresh dense optimizer room for a checkpoint's state, without changing its first step.

Most optimizers make their state in their first step, and a checkpoint loads only into tensors
that exist. torchrec's `init_state()` takes a real step, which counts and which decays weights.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torchrec.optim.keyed import KeyedOptimizerWrapper

from constraints.errors import InputError
from constraints.warning import warn


class DenseOptimizer(KeyedOptimizerWrapper):
    """The dense layers' optimizer, with zeroed placeholder state for a checkpoint to load into.

    State that is still all zeros at its parameter's first step is dropped, to be made anew.
    """

    def __init__(
        self,
        params: Mapping[str, nn.Parameter],
        build: Callable[[list[nn.Parameter]], Any],
        sparse: Collection[str],
    ) -> None:
        optimizer = build(list(params.values()))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"dense must return an optimizer, not a {type(optimizer).__name__}.")
        super().__init__(params, lambda _: optimizer)
        self._blank: list[nn.Parameter] = []
        if all(optimizer.state.get(weight) for weight in params.values()):
            return
        try:
            states = _first_states(optimizer, params, sparse)
        except Exception as error:
            warn(
                f"The state of {type(optimizer).__name__} cannot be made ahead of its first step "
                f"({type(error).__name__}: {error}), so a checkpoint's would not load. Take one "
                "step before loading."
            )
            return
        for weight, state in zip(params.values(), states, strict=True):
            if state and not optimizer.state.get(weight):
                optimizer.state[weight] = tree_map(_zeroed, state)
                self._blank.append(weight)

    def step(self, closure: Any = None) -> None:
        # An unused parameter keeps its placeholder, so that every checkpoint has the same keys.
        waiting = []
        for weight in self._blank:
            if weight.grad is None and closure is None:
                waiting.append(weight)
            elif all(map(_is_zero, tree_leaves(self.state[weight]))):
                self.state[weight].clear()
        self._blank = waiting
        super().step(closure)


def _first_states(
    optimizer: Any, params: Mapping[str, nn.Parameter], sparse: Collection[str]
) -> list[Any]:
    """Return each parameter's optimizer state after one step with zero gradients.

    A copy takes the step, so that the model and the optimizer's hooks notice nothing.
    """
    dummies: dict[int, Any] = {}
    for name, weight in params.items():
        dummy = dummies[id(weight)] = nn.Parameter(torch.zeros_like(weight))
        dummy.grad = dummy.detach().to_sparse(1) if name in sparse else dummy.detach().clone()
    copied = copy.deepcopy(optimizer, dict(dummies))
    # torch's optimizers leave the attributes of subclasses out of a copy.
    for name in vars(optimizer).keys() - vars(copied).keys() - {"step"}:
        setattr(copied, name, copy.deepcopy(getattr(optimizer, name), dict(dummies)))
    copied.step()
    return [copied.state.get(dummies[id(weight)]) for weight in params.values()]


def _zeroed(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().zero_()
    return type(value)() if isinstance(value, int | float) else value


def _is_zero(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return not value.to_dense().any()
    return not (isinstance(value, int | float) and value)
