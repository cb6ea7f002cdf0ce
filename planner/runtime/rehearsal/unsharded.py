"""One whole table, trained on what all ranks looked up, with nothing of torchrec's sharding.

Plain torch gives outputs and gradients. An FBGEMM kernel of its own, in FP32, only applies each
row's gradient, since torch lacks most of FBGEMM's optimizers and their options.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from numpy.typing import NDArray
from torchrec.distributed.comm_ops import get_gradient_division

from planner.problem.table import Table
from planner.runtime.optimizers.data_parallel import DataParallelOptimizer, group_settings
from planner.runtime.reading.fused_params import fused_optimizer, to_plain

Ints = NDArray[np.int64]
Floats = NDArray[np.float32]
# A row offset, a column offset and the weights there.
Shard = tuple[int, int, Floats]

_Kernel = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
_NOT_OF_THE_UPDATE = ("cache_", "prefetch", "multipass", "output_dtype", "gradient_clipping")


class Bags(NamedTuple):
    """One feature of one rank's batch."""

    lengths: Ints
    ids: Ints
    weights: Floats
    # For each sample, its bag. In a variable batch, samples share bags.
    of_samples: Ints


class Lookup(NamedTuple):
    bags: Bags
    output: Floats
    gradient: Floats


class Trace(NamedTuple):
    """What one rank saw of one table."""

    # For each step, a lookup for each feature.
    steps: list[list[Lookup]]
    # This rank's shards as `shard()` left them, and after the last step.
    first_shards: list[Shard]
    shards: list[Shard]


class Differences(NamedTuple):
    """The largest differences between a sharded table and the unsharded one.

    They are shares of the largest output, and of the largest change of a weight.
    """

    outputs: float
    weights: float


def first_weights(table: Table, seed: int) -> torch.Tensor:
    """Random initial weights from -1 to 1, which FP16 holds exactly."""
    shape = (table.num_embeddings, table.embedding_dim)
    whole = np.random.default_rng(seed).integers(-1024, 1025, shape, dtype=np.int16)
    return torch.from_numpy(whole) / 1024


class UnshardedTable:
    """The reference that a sharded table is compared with. It is frozen if `params` is None.

    The optimizer treats each strip of `widths` columns as a row of its own. With `clips_last`, a
    mean's gradient is clipped after its division, as row shards do it.
    """

    def __init__(
        self,
        table: Table,
        first: torch.Tensor,
        params: dict[str, Any] | None,
        widths: Sequence[int],
        device: torch.device,
        clips_last: bool = False,
    ) -> None:
        self._table, self._first, self._device = table, first, device
        self._clips_last = clips_last
        self._weights, self._strips = first, len(widths)
        # FBGEMM takes only multiples of 4.
        self._padding = -widths[-1] % 4
        clips = params and params.get("gradient_clipping")
        self._most_gradient = params.get("max_gradient", 1.0) if params and clips else math.inf
        self._kernel = params and self._built(params, [*widths[:-1], widths[-1] + self._padding])

    def step(self, traces: Sequence[Trace], step: int, group_size: int) -> float:
        """Replay a step that the ranks took, and return the outputs' relative difference.

        The gradients of several sharding groups are averaged.
        """
        lookups = [lookup for trace in traces for lookup in trace.steps[step]]
        share = 1 / group_size if get_gradient_division() else 1
        return self._step(lookups, share, len(traces) // group_size)

    def state(self) -> list[torch.Tensor]:
        """The weights and the optimizer's state, to be changed in place."""
        if not self._kernel:
            return []
        states = [one for strip in self._kernel.split_optimizer_states() for one in strip]
        return [*self._kernel.split_embedding_weights(), *states]

    def read_weights(self) -> None:
        if self._kernel:
            whole = torch.cat(self._kernel.split_embedding_weights(), dim=1).detach().cpu()
            self._weights = whole[:, : self._table.embedding_dim].contiguous()

    def weight_difference(self, traces: Sequence[Trace]) -> float:
        weights = self._weights.numpy()
        change = float((self._weights - self._first).abs().max()) or 1.0
        seen, gap = np.zeros(weights.shape, dtype=bool), 0.0
        for top, left, held in (shard for trace in traces for shard in trace.shards):
            block = np.s_[top : top + held.shape[0], left : left + held.shape[1]]
            gap, seen[block] = max(gap, _gap(held, weights[block])), True
        return gap / change if seen.all() else math.inf

    def _step(self, lookups: Sequence[Lookup], share: float, groups: int) -> float:
        lengths, ids, factors, picks = self._joined([lookup.bags for lookup in lookups])
        weights = self._weights.detach().requires_grad_()
        pooled = torch.nn.functional.embedding_bag(
            ids, weights, lengths.cumsum(0) - lengths, mode="sum", per_sample_weights=factors
        )
        expected = pooled.detach()[picks].numpy()
        found = np.concatenate([lookup.output.ravel() for lookup in lookups])
        gap = _gap(found, expected.ravel())
        if math.isinf(gap) or not len(ids):
            return gap
        if self._kernel:
            given = torch.from_numpy(np.concatenate([lookup.gradient for lookup in lookups]))
            of_bags = torch.zeros_like(pooled).index_add(0, picks, given * share)
            most = self._most_gradient * (lengths[:, None] if self._clips_last else torch.ones(()))
            pooled.backward(of_bags.clamp(-most, most) / groups)
            assert weights.grad is not None
            rows = ids.unique()
            self._update(self._kernel, rows, weights.grad[rows])
        return gap / (float(np.abs(expected).max()) or 1.0)

    def _joined(self, parts: Sequence[Bags]) -> list[torch.Tensor]:
        """The bags' lengths, their ids, a factor for each id, and the bag of each output."""
        lengths, ids, factors, _ = map(np.concatenate, zip(*parts, strict=True))
        starts = np.cumsum([0, *(len(bags.lengths) for bags in parts[:-1])])
        picks = np.concatenate([b.of_samples + s for b, s in zip(parts, starts, strict=True)])
        if self._table.pooling == "mean":
            factors = (factors / np.repeat(lengths, lengths)).astype(np.float32)
        if self._table.sequence:
            # Each id is a bag of its own.
            ends = lengths.cumsum()
            picks = np.concatenate([np.arange(ends[i] - lengths[i], ends[i]) for i in picks])
            lengths = np.ones_like(ids)
        return [torch.from_numpy(array) for array in (lengths, ids, factors, picks)]

    def _built(self, params: dict[str, Any], widths: list[int]) -> Any:
        rows = self._table.num_embeddings
        if self._device.type == "cpu" and params.get("optimizer") == fused_optimizer("adam"):
            kernel = _AdamOnCpu(rows, sum(widths), params)
        else:
            kernel = fused_kernel(rows, widths, params, self._device)
        strips = torch.nn.functional.pad(self._first, (0, self._padding)).split(widths, dim=1)
        with torch.no_grad():
            for held, strip in zip(kernel.split_embedding_weights(), strips, strict=True):
                held.copy_(strip)
        return kernel

    def _update(self, kernel: Any, rows: torch.Tensor, gradient: torch.Tensor) -> None:
        # Padding with a row's root mean square leaves the mean that row-wise Adagrad takes.
        padding = gradient.square().mean(dim=1, keepdim=True).sqrt().expand(-1, self._padding)
        gradient = torch.cat([gradient, padding], dim=1)
        if isinstance(kernel, _AdamOnCpu):
            kernel.update(rows, gradient)
            return
        ids = rows.repeat(self._strips).to(self._device)
        output = kernel(ids, torch.arange(len(ids) + 1, device=self._device))
        output.backward(gradient.to(self._device))


class _AdamOnCpu:
    """Stands in for the kernel that FBGEMM lacks, with the rule that data-parallel tables use."""

    def __init__(self, rows: int, columns: int, params: dict[str, Any]) -> None:
        self._weight = torch.empty(rows, columns)
        self._rule = DataParallelOptimizer(
            [{**group_settings(to_plain(params)), "params": [self._weight]}]
        )

    def split_embedding_weights(self) -> list[torch.Tensor]:
        return [self._weight]

    def split_optimizer_states(self) -> list[list[torch.Tensor]]:
        return [list(self._rule.state[self._weight].values())]

    def update(self, rows: torch.Tensor, gradient: torch.Tensor) -> None:
        self._weight.grad = torch.zeros_like(self._weight).index_copy_(0, rows, gradient)
        self._rule.step()


def fused_kernel(
    rows: int, widths: Sequence[int], params: dict[str, Any], device: torch.device
) -> Any:
    """An FP32 kernel with a table of each width. On the meta device, it is built as for a GPU."""
    place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    if device.type == "cpu":
        place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    known = inspect.signature(_Kernel.__init__).parameters
    own = {k: v for k, v in params.items() if k in known and not k.startswith(_NOT_OF_THE_UPDATE)}
    return _Kernel([(rows, width, *place) for width in widths], **{**own, "device": device})


def differences_of(
    copies: Sequence[UnshardedTable], groups: Sequence[Sequence[Trace]], group_size: int
) -> Differences:
    """Train each copy on one sharding group's traces, and return the largest differences.

    The copies are averaged after each step.
    """
    pairs, outputs = list(zip(copies, groups, strict=True)), 0.0
    for step in range(len(groups[0][0].steps)):
        outputs = max(outputs, *(copy.step(traces, step, group_size) for copy, traces in pairs))
        for replicas in zip(*(copy.state() for copy in copies), strict=True):
            mean = torch.stack(replicas).detach().mean(dim=0)
            for replica in replicas:
                replica.data.copy_(mean)
        for copy in copies:
            copy.read_weights()
    return Differences(outputs, max(copy.weight_difference(traces) for copy, traces in pairs))


def _gap(found: Floats, expected: Floats) -> float:
    """The largest absolute difference. Infinite if shapes differ or `found` is not finite."""
    if found.shape != expected.shape or not np.isfinite(found).all():
        return math.inf
    return float(np.abs(found.astype(np.float64) - expected).max(initial=0))
