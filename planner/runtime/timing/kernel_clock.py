"""Times FBGEMM's kernels while they run inside real training steps."""

import time
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

_KERNELS = (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen)


class KernelClock:
    """Times a sharded model's FBGEMM kernels, through hooks that are never removed."""

    def __init__(self, sharded: nn.Module, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        # One thread's own time leaves out its waits for a core.
        self._now = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
        # Start and end times, alternating. Kernels never overlap.
        self._marks: list[Any] = []
        lookups = [one for module in sharded.modules() for one in getattr(module, "_lookups", ())]
        for kernel in {m for lookup in lookups for m in _below(lookup) if isinstance(m, _KERNELS)}:
            kernel.register_forward_pre_hook(self._mark)
            kernel.register_forward_hook(self._after_forward)

    def taken_ms(self) -> float:
        """The kernels' forward and backward time since the last call.

        The device must have finished its work.
        """
        marks, self._marks = self._marks, []
        pairs = zip(marks[::2], marks[1::2], strict=True)
        if self._on_gpu:
            return float(sum(start.elapsed_time(end) for start, end in pairs))
        return float(sum(end - start for start, end in pairs) * 1000)

    def _mark(self, *_: Any) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(self._now())

    def _after_forward(self, _: nn.Module, __: Any, output: torch.Tensor) -> None:
        self._mark()
        node: Any = output.grad_fn
        # Views and casts may lie between the output and the kernel's own backward pass.
        while node is not None and "Lookup" not in node.name():
            node = node.next_functions[0][0] if node.next_functions else None
        if node is not None:
            node.register_prehook(self._mark)
            node.register_hook(self._mark)


def _below(lookup: nn.Module) -> list[nn.Module]:
    """The lookup and all modules inside it, including the kernels that `modules()` hides."""
    found = [lookup]
    for child in lookup._modules.values():
        found += _below(child) if child is not None else []
    return found
