"""One optimizer for a sharded model: fused tables, data-parallel tables and dense layers."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.optim.optimizers import in_backward_optimizer_filter

from constraints.errors import InputError, some_of
from planner.runtime.optimizers.data_parallel import DataParallelOptimizer, group_settings
from planner.runtime.optimizers.dense_state import DenseOptimizer
from planner.runtime.optimizers.in_backward import InBackwardOptimizer, replicated_kernels
from planner.runtime.optimizers.training_loop import LoopWatcher


class ModelOptimizer(CombinedOptimizer):
    """Steps all of a model's optimizers. With `sync=(call, n)`, it runs `call` every n steps."""

    def __init__(
        self,
        optimizers: list[Any],
        watcher: LoopWatcher,
        sync: tuple[Callable[[], None], int] | None,
    ) -> None:
        super().__init__(optimizers)
        self._watcher, self._sync, self._steps = watcher, sync, 0

    def step(self, closure: Any = None) -> None:
        self._watcher.before_step()
        super().step(closure)
        self._steps += 1
        if self._sync and self._steps % self._sync[1] == 0:
            self._sync[0]()

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._watcher.after_zero_grad()
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Return the state without the tables that have none, such as frozen or SGD ones.

        torch.distributed.checkpoint saves nothing for them. But on a rank that has no shard of some
        table, it takes the checkpoint for one of torch 2.3, and then misses their keys.
        """
        saved: dict[str, Any] = super().state_dict()
        return {**saved, "state": {key: one for key, one in saved["state"].items() if one}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        stateless = {key: one for key, one in super().state_dict()["state"].items() if not one}
        state = {key: one for key, one in state_dict["state"].items() if one}
        super().load_state_dict({**state_dict, "state": stateless | state})


def make_optimizer(
    sharded: Any, dense: Callable[[list[nn.Parameter]], Any] | None, sync_every: int | None = None
) -> Any:
    """Build the optimizer. From then on, data-parallel tables step in the backward pass."""
    if not isinstance(sharded, DistributedModelParallel):
        raise InputError(
            f"Expected the model that shard() returned, not a {type(sharded).__name__}."
        )
    if sync_every is not None and not hasattr(sharded, "sync"):
        raise InputError("The plan has replicas, and this is no DMPCollection. Use Plan.shard().")
    kernels = list(replicated_kernels(sharded.module))
    settings = {
        id(weight): group_settings(kernel.params)
        for kernel in kernels
        if kernel.has_update_rule
        for weight in kernel.weights.values()
    }
    named = in_backward_optimizer_filter(sharded.named_parameters())
    unfused = {name: weight for name, weight in named if weight.requires_grad}
    data_parallel = {name: weight for name, weight in unfused.items() if id(weight) in settings}
    others = {name: weight for name, weight in unfused.items() if name not in data_parallel}

    optimizers = [sharded.fused_optimizer]
    if others and not callable(dense):
        raise InputError(
            f"Nothing would train {some_of(list(others))}. Pass a function that builds their "
            "optimizer, such as lambda params: torch.optim.Adam(params, lr=1e-3)."
        )
    if others and dense:
        optimizers.append(DenseOptimizer(others, dense, sharded.sparse_grad_parameter_names()))
    # Last, since it changes the model, which a refused call must leave as it was.
    if data_parallel:
        groups = [{**settings[id(weight)], "params": [weight]} for weight in data_parallel.values()]
        optimizers.insert(
            1, InBackwardOptimizer(kernels, data_parallel, DataParallelOptimizer(groups))
        )
    watcher = LoopWatcher(sharded.module, list(others.values()))
    return ModelOptimizer(optimizers, watcher, (sharded.sync, sync_every) if sync_every else None)
