"""Applies an inference plan to a quantised model, in the one process that drives every device."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed import fused_params as keys
from torchrec.distributed.global_settings import set_propogate_device
from torchrec.distributed.quant_embedding import QuantEmbeddingCollectionSharder
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv

from constraints.errors import InputError
from constraints.vocabulary import INTEGER_TYPES, WEIGHT_BITS, Device
from planner.problem.result import Result
from planner.runtime.applying.binding import bind, matched
from planner.runtime.applying.sharding_plan import build
from planner.runtime.ranks.devices import card_bytes, device_type
from planner.runtime.reading import kinds, quantised
from planner.runtime.release import require_1_5
from planner.verify.real_memory import check_capacity, check_host


def shard_quantised(
    result: Result,
    model: nn.Module,
    sharders: Sequence[Any] | None,
    device: Any,
    *,
    verify: bool = True,
) -> nn.Module:
    """Shard a quantised model in place, and return it (or the sharded form of a bare collection).

    With `verify=False`, the plan is not checked for faults or against the free memory.
    """
    require_1_5("Sharding", "give Plan.to_torchrec(model) to shard_quant_model")
    cluster = result.problem.cluster
    kind = _device_kind(cluster.device, cluster.world_size, device)
    bound = bind(result, model, [], kind) if verify else matched(result, model, [])
    if verify and kind == "cpu":
        check_host(bound, range(cluster.world_size), kind)
    for rank in range(cluster.world_size) if verify and kind == "cuda" else ():
        check_capacity(bound, rank, *card_bytes(torch.device(kind, rank)))

    plan, env = build(bound, kind), ShardingEnv.from_local(cluster.world_size, 0)
    first = torch.device("cpu" if kind == "cpu" else "cuda:0")
    # Without it torchrec takes every device for a GPU. The first forward pass reads it again.
    set_propogate_device(kind == "cpu")
    sharded = {}
    for path, collection in quantised.quantised_collections(model).items():
        sharder = _sharder(collection, sharders)
        sharded[collection] = sharder.shard(collection, plan.plan[path], env, first, path)
        _copy_weights(collection, sharded[collection])
    # Only now, so that a failure leaves the model as it was.
    for module in quantised.dense_modules(model):
        module._apply(lambda held: held if held.is_meta else held.to(first), recurse=False)
    for collection, replacement in sharded.items():
        for place in quantised.places_of(model, collection):
            parent, _, name = place.rpartition(".")
            setattr(model.get_submodule(parent), name, replacement)
    served: nn.Module = sharded.get(model, model)
    return served


def _device_kind(planned: Device, world_size: int, given: Any) -> Device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    usual = "cpu" if planned == "cuda" and not gpus else planned
    kind = device_type(given or usual, planned, None, bool(gpus))
    if kind == "cuda" and planned == "cpu":
        raise InputError(f"The plan was made for CPUs, and not {given!r}. Leave device out.")
    if kind == "cuda" and gpus < world_size:
        raise InputError(
            f"The plan is for {world_size} GPU(s), and this process sees {gpus}. "
            "Plan again for those, or pass device='cpu' to try it out."
        )
    return kind


def _sharder(collection: Any, given: Sequence[Any] | None) -> Any:
    """Return a copy of the collection's given sharder, or a stock one, set up for the plan.

    Split tables need their scales and biases listed apart in the state dict. Float tables crash on
    that, so it is on only if every table has an integer type.
    """
    stock = (
        QuantEmbeddingCollectionSharder
        if quantised.is_sequence(collection)
        else QuantEmbeddingBagCollectionSharder
    )
    own = [one for one in kinds.checked(given or []) if isinstance(one, stock)]
    types = {config.data_type.name.lower() for config in quantised.configs_of(collection)}
    params = {
        keys.FUSED_PARAM_REGISTER_TBE_BOOL: True,
        **((own and own[-1].fused_params) or {}),
        keys.FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS: types <= set(INTEGER_TYPES),
    }
    sharder = copy.copy(own[-1]) if own else stock()
    sharder._fused_params = params
    return sharder


@torch.no_grad()
def _copy_weights(collection: Any, sharded: Any) -> None:
    """Copy the unsharded weights into the shards, which torchrec leaves empty.

    Each column shard gets its rows' scales and biases.
    """
    whole = {
        spec[0]: parts
        for kernel in collection._emb_modules
        for spec, parts in zip(kernel.embedding_specs, _parts(kernel), strict=True)
    }
    for kernel, config in sharded.tbes_configs().items():
        for table, (weights, *scales) in zip(config.embedding_tables, _parts(kernel), strict=True):
            source, *source_scales = whole[table.name]
            if source.is_meta or not table.local_rows:
                continue
            top, left = table.local_metadata.shard_offsets
            rows = slice(top, top + table.local_rows)
            start = left * WEIGHT_BITS[table.data_type.name.lower()] // 8
            weights.copy_(source[rows, start : start + weights.shape[1]])
            for own, theirs in zip(scales, source_scales, strict=True):
                if own is not None:
                    own.copy_(theirs[rows])


def _parts(kernel: Any) -> Any:
    """For each table: its weights as bytes, its scales and its biases."""
    return kernel.split_embedding_weights_with_scale_bias(split_scale_bias_mode=2)
