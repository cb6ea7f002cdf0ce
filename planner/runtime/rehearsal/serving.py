"""Shards a small quantised model, and compares its outputs with the unsharded one's."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.global_settings import get_propogate_device, set_propogate_device
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.quant import embedding_modules as quant

from planner.problem.result import Result
from planner.runtime.applying.serving import shard_quantised
from planner.runtime.meta_model import bare_model
from planner.runtime.reading.quantised import configs_of, is_sequence

_CPU = torch.device("cpu")
_MOST_IDS = 8


def output_differences(result: Result, device: str, batches: int) -> list[float]:
    """Each table's largest difference from the unsharded output, as a share of its largest."""
    with torch.random.fork_rng([]), torch.no_grad(), ExitStack() as stack:
        stack.callback(set_propogate_device, get_propogate_device())
        torch.default_generator.manual_seed(0)
        result, model = bare_model(result)
        whole, alone = {}, {}
        for path, collection in model.named_children():
            whole[path], *alone[path] = _quantised(collection)
        sharded = shard_quantised(result, nn.ModuleDict(whole), None, device, verify=False)
        gaps = {entry.table.name: 0.0 for entry in result.problem.entries}
        for path, collection in list(whole.items()) * batches:
            batch, configs = _batch(collection, result.problem.batch_size), configs_of(collection)
            found = sharded.get_submodule(path)(batch.to(torch.device(device)))
            names = get_embedding_names_by_table(configs)
            for config, keys, table in zip(configs, names, alone[path], strict=True):
                expected = table(batch)
                for key, feature in zip(keys, config.feature_names, strict=True):
                    gap = _gap(_values(found[key]), _values(expected[feature]))
                    gaps[config.name] = max(gaps[config.name], gap)
    return list(gaps.values())


def _quantised(collection: Any) -> list[Any]:
    """Quantise random weights. Returns the whole collection, then one for each table alone.

    Tables are compared alone because, unsharded, sequence tables of two data types overwrite each
    other's output for a shared feature.
    """
    collection.to_empty(device=_CPU)
    for weight in collection.parameters():
        weight.uniform_(-1, 1)
    sequence = hasattr(collection, "embeddings")
    configs = collection.embedding_configs() if sequence else collection.embedding_bag_configs()
    weights: dict[str, Any] = {}
    quant.quantize_state_dict(collection, weights, {one.name: one.data_type for one in configs})
    fields = {"device": _CPU, "table_name_to_quantized_weights": weights}
    return [
        quant.EmbeddingCollection(own, **fields)
        if sequence
        else quant.EmbeddingBagCollection(own, collection.is_weighted(), **fields)
        for own in (configs, *([config] for config in configs))
    ]


def _batch(collection: Any, samples: int) -> Any:
    rows: dict[str, int] = {}
    for config in configs_of(collection):
        for name in config.feature_names:
            rows[name] = min(config.num_embeddings, rows.get(name, config.num_embeddings))
    lengths = torch.randint(_MOST_IDS + 1, (len(rows), samples), dtype=torch.int32)
    counts = lengths.sum(dim=1).tolist()
    ids = torch.cat([torch.randint(n, (k,)) for n, k in zip(rows.values(), counts, strict=True)])
    weighted = not is_sequence(collection) and collection.is_weighted()
    weights = torch.rand(len(ids)) + 0.5 if weighted else None
    return KeyedJaggedTensor(list(rows), ids.int(), weights, lengths.flatten())


def _values(output: Any) -> torch.Tensor:
    return (output if isinstance(output, torch.Tensor) else output.values()).cpu().float()


def _gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    if found.shape != expected.shape or not found.isfinite().all():
        return math.inf
    return float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-9))
