"""Steps data-parallel tables in the backward pass, when and as FBGEMM steps fused ones.

A fused table takes one step for each lookup, on the gradient of all ranks, and never has a `grad`.
A data-parallel table that does the same trains alike under every training loop, whether that
accumulates, clips or scales gradients, or calls a collection twice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.optim.keyed import KeyedOptimizerWrapper

from constraints.errors import some_of
from constraints.vocabulary import DATA_PARALLEL_OPTIMIZERS
from constraints.warning import warn
from planner.problem.problem import FusedParams
from planner.problem.traits import params_lost_to_data_parallel
from planner.runtime.optimizers.data_parallel import DataParallelOptimizer, Gradient
from planner.runtime.reading.fused_params import to_plain


class ReplicatedKernel(NamedTuple):
    """One of FBGEMM's dense kernels, with its data-parallel tables."""

    collection: Any
    # The index of its lookup in the collection's `_lookups`.
    lookup: int
    module: Any
    weights: dict[str, torch.Tensor]
    # The arguments that FBGEMM would get if the tables were fused.
    params: FusedParams
    # For each table, how many features read it.
    features: list[int]

    @property
    def has_update_rule(self) -> bool:
        """Whether `DataParallelOptimizer` can train it. If not, the dense optimizer does."""
        return self.params.get("optimizer", "sgd") in DATA_PARALLEL_OPTIMIZERS

    def decay_modes(self) -> list[str | None]:
        """For each table, the `weight_decay_mode` that FBGEMM would apply if it were fused.

        Its CPU kernel has a fast path, for FP32 tables with one feature, that ignores the mode.
        """
        weights, mode = self.module.weights, str(self.params.get("weight_decay_mode"))
        in_fp32 = (
            weights.dtype == torch.float32 and self.params.get("output_dtype", "fp32") == "fp32"
        )
        fast = in_fp32 and not weights.is_cuda
        return [None if fast and count == 1 else mode for count in self.features]


def replicated_kernels(model: torch.nn.Module) -> Iterator[ReplicatedKernel]:
    """Find the kernels of a sharded model's trainable data-parallel tables."""
    module: Any
    for module in model.modules():
        tables = getattr(module, "embedding_bags", None) or getattr(module, "embeddings", None)
        # A wrapper lists its collection's lookups again, and has no tables itself.
        if tables is None:
            continue
        for index, lookup in enumerate(getattr(module, "_lookups", ())):
            for kernel in getattr(lookup, "module", lookup)._emb_modules:
                names = kernel.config.table_names()
                replicated = module.module_sharding_plan[names[0]].sharding_type == "data_parallel"
                if replicated and kernel.emb_module.weights.requires_grad:
                    weights = {name: tables[name].weight for name in names}
                    params = to_plain(kernel.config.fused_params or {})
                    features = [len(one.feature_names) for one in kernel.config.embedding_tables]
                    yield ReplicatedKernel(
                        module, index, kernel.emb_module, weights, params, features
                    )


class InBackwardOptimizer(KeyedOptimizerWrapper):
    """Takes over the all-reduce and the updates of these kernels, and holds their state.

    As with torchrec's fused optimizer, `step()` and `zero_grad()` only pass on the learning rates.
    """

    def __init__(
        self,
        kernels: Sequence[ReplicatedKernel],
        params: Mapping[str, torch.Tensor],
        rule: DataParallelOptimizer,
    ) -> None:
        """`params` has the weights that `rule` updates, by their keys in a checkpoint."""
        super().__init__(params, lambda _: rule)
        self._in_effect: dict[int, dict[str, Any]] = {}
        self._pass_on_rates()
        self._lookups: list[_SteppingLookup] = []
        for kernel in kernels:
            if kernel.has_update_rule and (lost := params_lost_to_data_parallel(kernel.params)):
                warn(
                    f"data_parallel tables train without {some_of(lost)}: "
                    f"{some_of(list(kernel.weights))}. Give them another sharding type."
                )
            lookups = kernel.collection._lookups
            if isinstance(lookups[kernel.lookup], DistributedDataParallel):
                lookups[kernel.lookup] = lookups[kernel.lookup].module
            if isinstance(earlier := kernel.module.forward, _SteppingLookup):
                # A fused table's state also outlives the optimizer that was made for it.
                rule.state.update(earlier.states())
            self._lookups.append(_SteppingLookup(kernel, rule, self._in_effect))
            kernel.module.forward = self._lookups[-1]

    @property
    def gradient_bytes(self) -> int:
        """Of the gradients that the last backward pass made, applied and freed."""
        return sum(lookup.gradient_bytes for lookup in self._lookups)

    def step(self, closure: Any = None) -> None:
        self._pass_on_rates()

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._pass_on_rates()

    def set_optimizer_step(self, step: int) -> None:
        for state in self.state.values():
            if "step" in state:
                state["step"].fill_(step)

    def update_hyper_parameters(self, params_dict: dict[str, Any]) -> None:
        for key, settings in self._in_effect.items():
            self._in_effect[key] = {**settings, **params_dict}

    def _pass_on_rates(self) -> None:
        # Replaced and not changed, since a lookup keeps the settings of its forward pass.
        for group in self.param_groups:
            key = id(group["params"][0])
            self._in_effect[key] = {**self._in_effect.get(key, group), "lr": group["lr"]}


class _Call(NamedTuple):
    """What the backward pass of one lookup needs from its forward pass."""

    settings: list[dict[str, Any]]
    # 1 for each row of the kernel that was looked up, and then the number of lookups so far.
    usage: torch.Tensor | None


class _SteppingLookup:
    """A dense kernel's `forward`, whose backward pass all-reduces the gradient and applies it.

    The all-reduce overlaps the rest of the backward pass. The update comes at the end of that, or
    before the kernel next runs.
    """

    def __init__(
        self,
        kernel: ReplicatedKernel,
        rule: DataParallelOptimizer,
        settings: dict[int, dict[str, Any]],
    ) -> None:
        self._module, self._params, self._rule = kernel.module, kernel.params, rule
        self._weights = list(kernel.weights.values()) if kernel.has_update_rule else []
        self._settings = settings
        env = kernel.collection._env
        # With 2D parallelism, the group spans all replicas, and `world_size` is that of one.
        self._group, self._sharding_ranks = env.process_group, env.world_size
        self._decay_modes = kernel.decay_modes()
        decays = any(mode in ("l2", "decouple") for mode in self._decay_modes)
        self._tracks_rows = decays or self._params.get("optimizer") == "adam"
        self._pending: tuple[list[Any], torch.Tensor, _Call] | None = None
        self.gradient_bytes = 0

    def __call__(self, indices: torch.Tensor, offsets: torch.Tensor, **more: Any) -> Any:
        self._finish()
        module, forward = self._module, partial(type(self._module).forward, self._module)
        # FBGEMM counts every lookup as a step, even in evaluation.
        counts = [state["step"].add_(1) for state in self.states().values() if "step" in state]
        if not torch.is_grad_enabled():
            return forward(indices, offsets, **more)
        usage = None
        if self._weights and self._tracks_rows:
            usage = self._used_rows(indices, offsets, more.get("batch_size_per_feature_per_rank"))
            usage[-1] = float(counts[0]) if counts else 0
        call = _Call([self._settings[id(weight)] for weight in self._weights], usage)
        anchor = torch.empty(0, device=module.weights.device, requires_grad=True)
        # Shadows the parameter for this call.
        vars(module)["weights"] = _OwnGradient.apply(  # type: ignore[no-untyped-call]
            anchor, module.weights.data, partial(self._start, call)
        )
        try:
            output = forward(indices, offsets, **more)
        finally:
            del vars(module)["weights"]
        output.register_hook(self._before_backward)
        return output

    def states(self) -> dict[torch.Tensor, dict[str, torch.Tensor]]:
        """The optimizer's state, by weight."""
        return {weight: self._rule.state[weight] for weight in self._weights}

    def _used_rows(
        self, indices: torch.Tensor, offsets: torch.Tensor, variable: list[list[int]] | None
    ) -> torch.Tensor:
        """Return 1 for each row that was looked up and 0 for the others, plus a spare element.

        A row counts even if its gradient is zero.
        """
        first_rows = self._module.hash_size_cumsum
        features, rows = len(first_rows) - 1, sum(len(weight) for weight in self._weights)
        bags = [sum(one) for one in variable or ()] or [(len(offsets) - 1) // features] * features
        ends = offsets[list(accumulate(bags))].long()
        positions = torch.arange(len(indices), device=indices.device)
        used = first_rows[torch.bucketize(positions, ends, right=True)] + indices
        return torch.zeros(rows + 1, device=indices.device).index_fill_(0, used.clamp_(0, rows), 1)

    def _divisor(self) -> int:
        """The divisor of the summed gradient: the sharding group's size, or 1.

        It is 1 only if torchrec's gradient division is off and these tables step like fused ones.
        The dense optimizer always gets the mean.
        """
        return int(self._sharding_ranks) if get_gradient_division() or not self._weights else 1

    def _before_backward(self, gradient: torch.Tensor) -> torch.Tensor:
        self._finish()
        if not (self._weights and self._params.get("gradient_clipping")):
            return gradient
        # FBGEMM clips after the division, which here is still to come.
        most = float(self._params.get("max_gradient", 1.0) or 0) * self._divisor()
        return gradient.clamp(-most, most)

    def _start(self, call: _Call, gradient: torch.Tensor) -> None:
        self._finish()
        replicas = self._group.size() // self._sharding_ranks
        gradient = gradient.div_(self._divisor() * replicas)
        reduce = partial(dist.all_reduce, group=self._group, async_op=True)
        works = [reduce(gradient)]
        if call.usage is not None:
            works.append(reduce(call.usage, dist.ReduceOp.MAX))
        self._pending = works, gradient, call
        torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _finish(self) -> None:
        if self._pending is None:
            return
        (works, gradient, call), self._pending = self._pending, None
        for work in works:
            work.wait()
        if not self._weights:
            flat = self._module.weights
            flat.grad = gradient.to(flat.dtype) if flat.grad is None else flat.grad.add_(gradient)
            return
        self.gradient_bytes = gradient.nbytes
        # FBGEMM's CPU kernels round to nearest, whatever they are told.
        stochastic = bool(self._params.get("stochastic_rounding", True)) and gradient.is_cuda
        parts, top = gradient.split([weight.numel() for weight in self._weights]), 0
        for weight, part, settings, decay_mode in zip(
            self._weights, parts, call.settings, self._decay_modes, strict=True
        ):
            used = step = None
            if call.usage is not None:
                used, step = call.usage[top : top + len(weight), None], call.usage[-1]
            values = part.view(weight.shape)
            self._rule.update(
                weight, Gradient(values, settings, used, step, decay_mode, stochastic)
            )
            top += len(weight)


class _OwnGradient(torch.autograd.Function):
    """Gives one lookup the weights in FP32, and hands that lookup's gradient to `receive`.

    The dense kernel returns a gradient of its weights' type, and in FP16 small ones are zero.
    """

    @staticmethod
    def forward(
        context: Any, _: torch.Tensor, weights: torch.Tensor, receive: Callable[..., None]
    ) -> torch.Tensor:
        context.receive = receive
        return weights.detach().float()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        context.receive(gradient.detach())
        return None, None, None
