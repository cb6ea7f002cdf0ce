"""Settings and modules that crash under torchrec on a CPU, and how `shard()` runs them there."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding import get_ec_index_dedup

from constraints.errors import some_of
from constraints.vocabulary import Device
from planner.problem.problem import Entry
from planner.runtime.reading import kinds

_ONLY_SHARD = "Plan.shard() handles that, but DistributedModelParallel alone would crash"


def cpu_warnings(
    entries: Sequence[Entry], sharders: Sequence[Any] | None, device: Device
) -> Iterator[str]:
    """Yield warnings of what would crash on a CPU if the model were sharded without `shard()`."""
    if device != "cpu":
        return
    given = kinds.by_kind(sharders if sharders is not None else [])
    deduplicating = {
        kind
        for kind, sharder in given.items()
        if getattr(kind.table_sharder(sharder), "_use_index_dedup", False)
    }
    if deduplicated := [
        entry.label
        for entry in entries
        if entry.table.sequence and (get_ec_index_dedup() or kinds.kind_of(entry) in deduplicating)
    ]:
        yield (
            f"FBGEMM has no CPU kernel for use_index_dedup. {_ONLY_SHARD}, so leave it off there: "
            f"{some_of(deduplicated)}."
        )
    if evicting := [
        entry.label
        for entry in entries
        if entry.optimizer == "rowwise_adagrad" and kinds.kind_of(entry) in kinds.MANAGED_KINDS
    ]:
        yield (
            "FBGEMM has no CPU kernel that resets rowwise_adagrad's state when a managed-collision "
            f"module evicts a row. {_ONLY_SHARD}, so use adagrad there: {some_of(evicting)}."
        )


def for_cpu(sharder: Any) -> Any:
    """Return the sharder, or for a tower sharder a copy that shards with `device=None`.

    Tower sharders hand their device to DistributedDataParallel, which refuses a CPU device.
    """
    if not any(isinstance(sharder, kind.sharder) for kind in kinds.TOWER_KINDS):
        return sharder
    adapted = copy.copy(sharder)
    adapted.shard = lambda module, plan, env, _, path: sharder.shard(module, plan, env, None, path)
    return adapted


def adapt_to_cpu(sharded: nn.Module) -> None:
    """Patch a sharded model in place, to avoid the operators that fail on a CPU."""
    module: Any
    for module in sharded.modules():
        # Deduplicating ids only saves traffic: the numbers are the same without it.
        if getattr(module, "_use_index_dedup", False):
            module._use_index_dedup = False
        if hasattr(module, "_compute_sequence_vbe_context"):
            for name in ("output_dist", "compute_and_output_dist"):
                setattr(module, name, partial(_reindexing, getattr(module, name)))
        for lookup in getattr(module, "_lookups", ()):
            if hasattr(lookup, "_forward_with_vbe_merging"):
                lookup._forward_with_vbe_merging = partial(_concatenated, lookup)
        for kernel, _ in getattr(module, "_table_to_tbe_and_index", {}).values():
            if kernel.optimizer == EmbOptimType.EXACT_ROWWISE_ADAGRAD:
                kernel.reset_embedding_weight_momentum = partial(_reset_rows, kernel)


def _concatenated(lookup: Any, features: list[Any], device: torch.device) -> Any:
    """Look up a variable batch in each kernel separately, and merge the outputs.

    CPU kernels cannot share one output tensor.
    """
    outputs, splits = lookup._forward(features), lookup._vbe_splits(features)
    return lookup._merge_variable_batch_embeddings(outputs, splits)


def _reindexing(output_dist: Any, context: Any, *arguments: Any, **named: Any) -> Any:
    """Repeat the sequences that samples of a variable batch share, with a gradient.

    torchrec's operator for that has none on a CPU, so the tables would never train. It also picks
    rows by `reverse_indices`, which only index deduplication uses, and that is off here.
    """
    awaitable = output_dist(context, *arguments, **named)
    for index, variable in enumerate(context.seq_vbe_ctx):
        lengths, picks = variable.unpadded_lengths.long(), variable.recat.long()
        picked = lengths[picks]
        shifts = (lengths.cumsum(0) - lengths)[picks] - (picked.cumsum(0) - picked)
        rows = torch.arange(int(picked.sum())) + shifts.repeat_interleave(picked)
        features = awaitable._features_per_sharding[index]
        context.reverse_indices.append(rows)
        context.input_features.append(
            KeyedJaggedTensor(
                features.keys(),
                rows if variable.reindexed_values is None else variable.reindexed_values,
                lengths=variable.reindexed_lengths.flatten(),
            )
        )
    context.seq_vbe_ctx.clear()
    return awaitable


def _reset_rows(
    kernel: Any, pruned_indices: torch.Tensor, logical_table_ids: torch.Tensor, **_: Any
) -> None:
    """Zero the row-wise Adagrad state of evicted rows, in place of FBGEMM's GPU-only kernel.

    torchrec evicts from one table at a time, and then writes the rows' weights itself.
    """
    kernel.split_optimizer_states()[int(logical_table_ids)][0][pruned_indices] = 0
