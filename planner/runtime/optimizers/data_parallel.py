"""FBGEMM's update rules in plain torch, for data-parallel tables, which have no fused optimizer.

torch's optimizers will not do: on FP16 tables their state underflows and small updates are rounded
away, and their Adam moves rows that no sample used.
"""

from collections.abc import Mapping
from random import Random
from typing import Any, NamedTuple

import torch

from planner.problem.problem import FusedParams

# FBGEMM's defaults. Checkpoints can hold each group's keys, so further settings go in `Gradient`.
_DEFAULTS = {"optimizer": "sgd", "eps": 1e-8, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}
_DEFAULT_LEARNING_RATE = 0.01
# A large table is updated in blocks of rows, so that the temporary tensors stay small.
_BLOCK_ELEMENTS = 2**22
# FP16 has 11 significant bits where FP32 has 24, and its smallest step is 2**-24.
_FP16_BITS, _LEAST_FP16_EXPONENT, _ROUNDING_LEVELS = 11, -24, 2**13
# Odd, so that it visits every level, and near the golden section, so that neighbours lie far apart.
_LEVEL_STRIDE = 5063


class Gradient(NamedTuple):
    """One table's FP32 gradient, with all else that its update depends on."""

    values: torch.Tensor
    # The settings of the table's parameter group, such as `lr` and `eps`.
    settings: Mapping[str, Any]
    # A column with 1 for each row that was looked up and 0 for the others, if the rule needs it.
    used: torch.Tensor | None
    # The number of lookups so far, for Adam's bias correction.
    step: torch.Tensor | None
    weight_decay_mode: str | None = None
    stochastic_rounding: bool = True


def group_settings(params: FusedParams) -> dict[str, Any]:
    """Convert a table's FBGEMM arguments to the settings of a torch parameter group."""
    settings = {name: params.get(name, default) for name, default in _DEFAULTS.items()}
    return {**settings, "lr": params.get("learning_rate", _DEFAULT_LEARNING_RATE)}


class DataParallelOptimizer(torch.optim.Optimizer):
    """Updates tables by FBGEMM's SGD, Adagrad, row-wise Adagrad or Adam, with FP32 state."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, group_settings({}))
        # Seeded alike on all ranks, whose copies of a table must round alike.
        self._random = Random(0)
        for group in self.param_groups:
            kind = group["optimizer"]
            for weight in group["params"]:
                shape = (len(weight), 1) if kind == "rowwise_adagrad" else weight.shape
                names = {"sgd": (), "adam": ("momentum1", "momentum2")}.get(kind, ("momentum1",))
                self.state[weight] = {n: torch.zeros(shape, device=weight.device) for n in names}
                if kind == "adam":
                    self.state[weight]["step"] = torch.zeros(())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The base class wants leaves, and torchrec's tables are views of one flat parameter.
        self.param_groups.append({**self.defaults, **param_group})

    def step(self, closure: Any = None) -> Any:
        """Update each table by its `grad`, whose rows of zeros count as not looked up."""
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    used = weight.grad.ne(0).any(dim=1, keepdim=True).float()
                    step = self.state[weight].get("step", torch.zeros(())).add_(1)
                    self.update(weight, Gradient(weight.grad.float(), group, used, step))

    @torch.no_grad()
    def update(self, weight: torch.Tensor, gradient: Gradient) -> None:
        """Update one table, unseen by autograd, which may still hold it for another lookup."""
        height = max(1, _BLOCK_ELEMENTS // weight.shape[1])
        for rows in (slice(top, top + height) for top in range(0, len(weight), height)):
            held, used = weight.data[rows], None if gradient.used is None else gradient.used[rows]
            state = {name: one[rows] for name, one in self.state[weight].items() if one.dim()}
            exact = held.float()
            _apply(gradient._replace(values=gradient.values[rows], used=used), state, exact)
            if held.dtype == torch.float16 and gradient.stochastic_rounding:
                exact = _rounded_stochastically(exact, self._random.randrange(_ROUNDING_LEVELS))
            if exact is not held:
                held.copy_(exact)


def _apply(gradient: Gradient, state: dict[str, torch.Tensor], weight: torch.Tensor) -> None:
    values, settings, used, step, decay_mode, _ = gradient
    kind, rate, eps, decay = (settings[key] for key in ("optimizer", "lr", "eps", "weight_decay"))
    if kind == "sgd":
        weight.sub_(values, alpha=rate)
    elif kind == "adagrad":
        spread = state["momentum1"].addcmul_(values, values).sqrt().add_(eps)
        weight.addcdiv_(values, spread, value=-rate)
    elif kind == "rowwise_adagrad":
        if decay_mode == "l2":
            assert used is not None
            values = values.addcmul(used, weight, value=decay)
        elif decay_mode == "decouple":
            assert used is not None
            weight.mul_(1 - used * rate * decay)
        spread = state["momentum1"].add_(values.square().mean(dim=1, keepdim=True)).sqrt().add_(eps)
        weight.addcdiv_(values, spread, value=-rate)
    else:
        assert used is not None
        assert step is not None
        beta1, beta2 = settings["beta1"], settings["beta2"]
        mean = state["momentum1"].lerp_(values, used * (1 - beta1))
        variance = state["momentum2"].lerp_(values.square(), used * (1 - beta2))
        step = step.double()
        spread = (variance / (1 - beta2**step)).sqrt_().add_(eps).mul_(1 - beta1**step)
        change = torch.div(mean, spread, out=spread).add_(weight, alpha=decay)
        weight.addcmul_(used, change, value=-rate)


def _rounded_stochastically(exact: torch.Tensor, shift: int) -> torch.Tensor:
    """Round each value to one of its two FP16 neighbours, so that it is right on average.

    The noise is computed from `shift`, because different GPU models draw different numbers from one
    seed.
    """
    spacing = torch.frexp(exact).exponent.sub_(_FP16_BITS).clamp_(min=_LEAST_FP16_EXPONENT).exp2()
    row_levels, column_levels = (
        torch.arange(size, device=exact.device).mul_(stride).remainder_(_ROUNDING_LEVELS).float()
        for size, stride in zip(
            exact.shape, (_LEVEL_STRIDE * exact.shape[1], _LEVEL_STRIDE), strict=True
        )
    )
    noise = (row_levels[:, None] + column_levels + shift).div_(_ROUNDING_LEVELS).frac_()
    return noise.addcdiv_(exact, spacing).floor_().mul_(spacing)
