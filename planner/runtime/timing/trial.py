"""One plan, sharded on the running ranks, that takes timed training steps."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import Awaitable

from constraints.errors import InputError
from planner.problem.result import Result, fingerprint_of
from planner.runtime.applying.binding import matched
from planner.runtime.applying.shard import shard_model
from planner.runtime.meta_model import bare_model
from planner.runtime.optimizers.optimizer import make_optimizer
from planner.runtime.ranks.collective import on_every_rank
from planner.runtime.reading.sharders import sharders_for
from planner.runtime.timing.batches import Feeder
from planner.runtime.timing.group import TimedGroup
from planner.runtime.timing.kernel_clock import KernelClock

# Small enough that no weight overflows, and far from the denormals that slow a processor.
_GRADIENT = 1e-2
_LARGEST_KEPT_BLOCK = 31 * 2**20


class Trial:
    """Shards a model by a plan, and times its training steps.

    Given both a model and batches, a step runs the whole model, and otherwise only its collections.
    The given model is changed in place. Every rank must call each method.
    """

    def __init__(
        self,
        ranks: TimedGroup,
        result: Result,
        model: nn.Module | None = None,
        batches: Sequence[Any] = (),
        sharders: Sequence[Any] | None = None,
    ) -> None:
        self._ranks, self._whole = ranks, model is not None and bool(batches)
        _settle_allocator()
        self._before = self._peak = _bytes_in_use(ranks.device)
        if ranks.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(ranks.device)
        fingerprint, device = fingerprint_of(result), ranks.device
        if model is None:
            result, model = bare_model(result)

        def prepare() -> Iterator[Any]:
            if self._whole:
                return cycle(batches)
            bound = matched(result, model, sharders_for(result.problem, sharders))
            feeder = Feeder(bound.problem, ranks.rank)
            given = [feeder.taken_from(batch) for batch in batches]
            return cycle(given) if given else iter(feeder.generated, None)

        self._batches = on_every_rank(ranks.group, fingerprint, prepare)
        self._sharded = shard_model(result, fingerprint, model, sharders, device, ranks.group, None)
        self._optimizer = make_optimizer(self._sharded, lambda dense: torch.optim.SGD(dense, lr=0))
        self._gradients: dict[torch.dtype, torch.Tensor] = {}
        self._table_bytes = 0
        self._clock: KernelClock | None = None

    def warm_up(self, steps: int) -> None:
        """Take untimed steps, and read the memory in use here, where that slows no timed step."""
        for _ in range(steps):
            self._optimizer.zero_grad()
            outputs = self._forward(self._next_batch())
            self._peak = max(self._peak, _bytes_in_use(self._ranks.device))
            self._backward(outputs)
            self._peak = max(self._peak, _bytes_in_use(self._ranks.device))
            self._table_bytes = _table_bytes(self._sharded, self._optimizer)
        self._optimizer.zero_grad()

    def step_ms(self, steps: int) -> list[float]:
        """Take `steps` steps and return the time of each. Making the batches is not timed."""
        works = [partial(self._step, self._next_batch()) for _ in range(steps)]
        # A full garbage collection takes as long as several steps, and comes whatever the plan.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return self._ranks.laps_ms(works)
        finally:
            if collecting:
                gc.enable()

    def step_and_lookup_ms(self, steps: int) -> tuple[list[float], list[float]]:
        """Each step's time, and each rank's mean time in FBGEMM's kernels."""
        self._clock = self._clock or KernelClock(self._sharded, self._ranks.device)
        return self.step_ms(steps), self._ranks.gathered(self._clock.taken_ms() / steps)

    def memory(self) -> list[tuple[int, int | None]]:
        """For each rank, the bytes of its tables' state, and its peak growth if that is known."""
        peak, device = self._peak, self._ranks.device
        if device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(device)
        return self._ranks.gathered((self._table_bytes, peak - self._before if peak else None))

    def _next_batch(self) -> Any:
        return _moved(next(self._batches), self._ranks.device)

    def _step(self, batch: Any) -> None:
        self._backward(self._forward(batch))
        self._optimizer.zero_grad()

    def _forward(self, batch: Any) -> list[torch.Tensor]:
        if self._whole:
            return list(_trainable(self._sharded(batch)))
        # All are started before any is awaited, as in a model.
        started = [self._sharded.module.get_submodule(path)(ids) for path, ids in batch.items()]
        return list(_trainable(started))

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        if not outputs:
            raise InputError("The model returns no tensor with a gradient. Return its loss.")
        # Gradients are handed in, so that no loss of our own choosing is on the clock.
        torch.autograd.backward(outputs, [self._gradient(output) for output in outputs])
        self._optimizer.step()

    def _gradient(self, output: torch.Tensor) -> torch.Tensor:
        held, size = self._gradients.get(output.dtype), output.numel()
        if held is None or len(held) < size:
            held = self._gradients[output.dtype] = output.new_full((size,), _GRADIENT)
        return held[:size].view(output.shape)


def _settle_allocator() -> None:
    """Allocate and free one large block, so that glibc keeps freed buffers from then on.

    glibc keeps freed memory only up to twice the largest block that it has seen freed. A fresh
    process would fault its buffers in again at every step, and an older one would not.
    """
    torch.empty(_LARGEST_KEPT_BLOCK, dtype=torch.uint8)


def _trainable(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, Awaitable):
        yield from _trainable(output.wait())
    elif isinstance(output, torch.Tensor):
        yield from [output] if output.requires_grad else []
    elif isinstance(output, list | tuple):
        for item in output:
            yield from _trainable(item)
    elif isinstance(output, Mapping):
        yield from _trainable(list(output.values()))
    elif callable(getattr(output, "values", None)):
        yield from _trainable(output.values())


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, dict):
        return {key: _moved(value, device) for key, value in batch.items()}
    return batch.to(device) if hasattr(batch, "to") else batch


def _table_bytes(sharded: Any, optimizer: Any) -> int:
    """This rank's bytes of table weights, optimizer state, caches and data-parallel gradients."""
    tensors: list[Any] = []
    for collection in sharded.module.modules():
        for lookup in getattr(collection, "_lookups", ()):
            for module in lookup.modules():
                weights = [weight for weight in module._parameters.values() if weight is not None]
                tensors += [*weights, *(w.grad for w in weights), *module._buffers.values()]
    for _, one in optimizer.optimizers:
        wrapped = getattr(one, "_optimizer", None)
        for state in wrapped.state.values() if wrapped else ():
            tensors += state.values()
    storages = [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor)]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return held + sum(getattr(one, "gradient_bytes", 0) for _, one in optimizer.optimizers)


def _bytes_in_use(device: torch.device) -> int:
    """The bytes allocated on a GPU. On a CPU, the process's resident bytes, or 0 if unknown."""
    if device.type == "cuda":
        return int(torch.cuda.memory_allocated(device))
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmRSS:"))
