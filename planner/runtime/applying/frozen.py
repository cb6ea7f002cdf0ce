"""Keeps tables with requires_grad=False frozen. torchrec would train them like any other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import nn

from constraints.errors import InputError, some_of
from constraints.matching import qualified
from planner.runtime.initialising.weights import sharded_collection
from planner.runtime.reading import kinds
from planner.runtime.reading.discovery import FoundCollection, find_collections

# torchrec gives tables that differ in this setting separate kernels, and FBGEMM never sees it.
_OWN_KERNEL = {"_batch_key": "frozen"}
# A sharder's settings for another optimizer, which FBGEMM refuses beside SGD, and their defaults.
_NOT_FOR_SGD = {
    "counter_based_regularization": None,
    "cowclip_regularization": None,
    "extra_optimizer_config": None,
    "global_weight_decay": None,
    "max_norm": 0.0,
    "optimizer_state_dtypes": None,
    "weight_decay": 0.0,
    "weight_decay_mode": WeightDecayMode.NONE,
}
_IN_BACKWARD = ("_optimizer_classes", "_optimizer_kwargs")


def refuse_frozen(model: nn.Module, sharders: Sequence[Any] | None) -> None:
    """Raise if DistributedModelParallel would train a frozen table of the model.

    This guards an exported `ShardingPlan`, which has no field that could freeze a table.
    """
    collections = find_collections(model, sharders)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return
    exposed = [
        qualified(found.path, name)
        for found in collections
        for name, weight in _frozen(found).items()
        if not _has_zero_rate(weight)
    ]
    if exposed:
        raise InputError(
            f"{some_of(exposed)}: DistributedModelParallel trains a frozen table like any other. "
            "Use Plan.shard(), which keeps it frozen, or call "
            "apply_optimizer_in_backward(torch.optim.SGD, [weight], {'lr': 0}) before freezing it."
        )


@contextmanager
def at_zero_rate(collections: Sequence[FoundCollection], sharders: Sequence[Any]) -> Iterator[None]:
    """Temporarily give each frozen table SGD with a learning rate of 0, for torchrec to find.

    The backward pass still runs: feature processors and prefetched caches depend on it.
    """
    given = {
        name
        for kind, sharder in kinds.by_kind(sharders).items()
        for name in kind.table_sharder(sharder).fused_params or {}
    }
    defaults = {name: value for name, value in _NOT_FOR_SGD.items() if name in given}
    weights: list[Any] = [weight for found in collections for weight in _frozen(found).values()]
    before = [{name: vars(w)[name] for name in _IN_BACKWARD if name in vars(w)} for w in weights]
    for weight in weights:
        weight._optimizer_classes = [torch.optim.SGD]
        weight._optimizer_kwargs = [{"lr": 0.0, **defaults, **_OWN_KERNEL}]
    try:
        yield
    finally:
        for weight, own in zip(weights, before, strict=True):
            del weight._optimizer_classes, weight._optimizer_kwargs
            vars(weight).update(own)


def keep_frozen(model: nn.Module, collections: Sequence[FoundCollection]) -> None:
    """Puts the frozen tables of a sharded model out of reach of optimizers and schedulers."""
    for found in collections:
        names, sharded = set(_frozen(found)), sharded_collection(found, model)
        if not names or sharded is None:
            continue
        tables = sharded.embeddings if found.sequence else sharded.embedding_bags
        for lookup in sharded._lookups:
            # DistributedDataParallel wraps the lookup of data-parallel tables.
            for kernel in getattr(lookup, "module", lookup)._emb_modules:
                if names.issuperset(kernel.config.table_names()):
                    _freeze(kernel, tables)
        if found.kind in kinds.MANAGED_KINDS:
            wrapper: Any = model.get_submodule(found.path)
            wrapper._evict = partial(_evict_others, wrapper._evict, names)


def _freeze(kernel: Any, tables: Any) -> None:
    if hasattr(kernel, "fused_optimizer"):
        # Some schedulers, such as torchrec's WarmupOptimizer, set one rate for every group.
        kernel.emb_module._set_learning_rate = _keep_rate
        return
    kernel.emb_module.weights.requires_grad_(False)
    for name in kernel.config.table_names():
        tables[name].weight = nn.Parameter(tables[name].weight.data, requires_grad=False)


def _keep_rate(_: float) -> float:
    return 0.0


def _evict_others(evict: Any, frozen: set[str], rows_by_table: dict[str, Any]) -> None:
    """Evict rows only from tables that are not frozen, since torchrec redraws their weights."""
    evict({name: rows for name, rows in rows_by_table.items() if name not in frozen})


def _frozen(found: FoundCollection) -> dict[str, nn.Parameter]:
    return {name: one.weight for name, one in found.tables.items() if not one.weight.requires_grad}


def _has_zero_rate(weight: Any) -> bool:
    classes = getattr(weight, "_optimizer_classes", [])
    if len(classes) != 1 or classes[0].__name__ != torch.optim.SGD.__name__:
        return False
    # torchrec renames the argument in place when it shards.
    settings = weight._optimizer_kwargs[0]
    return bool(settings.get("lr", settings.get("learning_rate")) == 0)
