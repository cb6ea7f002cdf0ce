"""Carries a model's weights through sharding, where torchrec would lose them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed.utils import init_parameters

from planner.runtime import kinds
from planner.runtime.discovery import Found

_State = dict[str, torch.Tensor]


def before_sharding(collections: Sequence[Found], device: torch.device) -> dict[str, _State]:
    """The feature processors' state by path: torchrec resets it on moving them to a device."""
    processors = {}
    for found in collections:
        if found.tower and any(p.is_meta for p in found.tower.interaction.parameters()):
            init_parameters(found.tower.interaction, device)
        if found.kind is kinds.PROCESSED:
            state = found.module._feature_processors.state_dict()
            processors[found.path] = {k: v.clone() for k, v in state.items() if not v.is_meta}
    return processors


def after_sharding(
    model: nn.Module, collections: Sequence[Found], processors: dict[str, _State]
) -> None:
    for path, state in processors.items():
        model.get_submodule(path).get_submodule("_feature_processors").load_state_dict(state, False)
    for found in collections:
        # torchrec keeps the weights of every collection but a pooled one on the CPU.
        state = {} if found.sequence else found.collection.state_dict()
        weights = {name: weight for name, weight in state.items() if weight.device.type == "cpu"}
        sharded = _sharded_collection(found, model.get_submodule(found.path))
        if weights and sharded is not None:
            sharded.load_state_dict(weights, strict=False)


def _sharded_collection(found: Found, module: Any) -> Any:
    """None on the hosts that do not hold its tower."""
    if found.kind is kinds.TOWERS:
        return dict(module.embeddings).get(str(found.tower_index))
    if found.kind is kinds.TOWER:
        return module.embedding
    if found.kind is kinds.PROCESSED:
        return module._embedding_bag_collection
    return module._embedding_module if found.kind in kinds.MANAGED_KINDS else module
