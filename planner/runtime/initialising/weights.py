"""Gives a sharded model the weights that the unsharded one has, or would have been given.

Where ranks differ, the first that holds a weight wins. torchrec drops a pooled collection's CPU
weights, and keeps each rank's own of the others. Ranks that were not seeded alike would then train
copies that differ for good.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.utils import init_parameters

from constraints.matching import qualified
from planner.runtime.initialising.init_shards import LocalShard
from planner.runtime.initialising.table_start import ShardedTable, start_tables
from planner.runtime.ranks.collective import gathered
from planner.runtime.reading import kinds
from planner.runtime.reading.discovery import FoundCollection

_State = dict[str, torch.Tensor]


class Unwrapped(DataParallelWrapper):
    """Skips DistributedDataParallel, which refuses a model whose dense layers are all frozen."""

    def wrap(self, dmp: Any, env: Any, device: torch.device) -> None:
        dmp.module.to(device)


class Weights:
    """Carries a model's weights through sharding, or initialises those on the meta device.

    Create it before sharding changes the model. Every rank must call each method.
    """

    def __init__(
        self,
        model: nn.Module,
        collections: Sequence[FoundCollection],
        group: Any,
        device: torch.device,
    ) -> None:
        self._collections, self._group, self._device = collections, group, device
        inside = {id(module) for found in collections for module in _sharded_parts(found)}
        self._dense = {path: one for path, one in model.named_modules() if id(one) not in inside}
        self._processors: dict[str, _State] = {}

    @property
    def dense_is_frozen(self) -> bool:
        trains = [p.requires_grad for one in self._dense.values() for p in one.parameters(False)]
        return bool(trains) and not any(trains)

    def before_sharding(self) -> None:
        """Initialise and save feature processors, and initialise and share tower interactions.

        torchrec would initialise these dense layers only after it has drawn for the shards.
        """
        for found in self._collections:
            if found.tower:
                # It will exist on one host alone.
                self._share(self._initialised(found.tower.interaction).state_dict())
            if found.kind is kinds.PROCESSED:
                # torchrec resets feature processors on moving them to a device.
                state = self._initialised(found.module._feature_processors).state_dict()
                self._processors[found.path] = _held(state)

    def after_sharding(self, model: nn.Module) -> None:
        """Give the feature processors and the tables their first weights."""
        for path, state in self._processors.items():
            processors = model.get_submodule(path).get_submodule("_feature_processors")
            processors.load_state_dict(state, strict=False)
        tables = [table for found in self._collections for table in _tables(found, model)]
        start_tables(tables, self._group, self._device)

    def share_untrained(self) -> None:
        """Broadcast the first rank's frozen dense parameters and persistent buffers.

        torchrec's DistributedDataParallel may leave them as each rank made them.
        """
        self._share(
            {
                f"{path}.{name}": tensor
                for path, module in self._dense.items()
                for name, tensor in (*module._parameters.items(), *module._buffers.items())
                if tensor is not None
                and not tensor.requires_grad
                and name not in module._non_persistent_buffers_set
            }
        )

    def _initialised(self, module: nn.Module) -> nn.Module:
        if any(weight.is_meta for weight in module.parameters()):
            init_parameters(module, self._device)
        return module

    @torch.no_grad()
    def _share(self, state: Mapping[str, Any]) -> None:
        """Overwrite each tensor with the first rank's.

        One whose shape or dtype differs between ranks is taken to differ on purpose, and is left.
        """
        forms = {
            name: (tuple(tensor.shape), tensor.dtype)
            for name, tensor in state.items()
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        }
        by_rank = gathered(self._group, forms)
        for name, form in by_rank[0].items():
            if all(other.get(name) == form for other in by_rank) and state[name].numel():
                sent = state[name].to(self._device).flatten().clone()
                # As bytes, since backends lack some types.
                first = dist.get_global_rank(self._group, 0)
                dist.broadcast(sent.view(torch.uint8), src=first, group=self._group)
                if not torch.equal(sent := sent.view(form[0]).to(state[name].device), state[name]):
                    state[name].copy_(sent)


def sharded_collection(found: FoundCollection, model: nn.Module) -> Any:
    """The collection's sharded form in `model`, or None on hosts that do not hold its tower."""
    module: Any = model.get_submodule(found.path)
    if found.kind is kinds.TOWERS:
        return dict(module.embeddings).get(str(found.tower_index))
    if found.kind is kinds.TOWER:
        return module.embedding
    if found.kind is kinds.PROCESSED:
        return module._embedding_bag_collection
    return module._embedding_module if found.kind in kinds.MANAGED_KINDS else module


def _tables(found: FoundCollection, model: nn.Module) -> Iterable[ShardedTable]:
    sharded = sharded_collection(found, model)
    state = {} if sharded is None else sharded.state_dict()
    prefix = "embeddings" if found.sequence else "embedding_bags"
    for config in found.configs:
        name = config.name
        shards = local_shards(state.get(f"{prefix}.{name}.weight"))
        kind = shards and sharded.module_sharding_plan[name].sharding_type
        label = qualified(found.path, name)
        yield ShardedTable(
            label, config, found.tables[name].weight, shards, kind == "data_parallel"
        )


def _sharded_parts(found: FoundCollection) -> Iterable[nn.Module]:
    """The modules that sharding replaces. Feature processors stay dense layers."""
    return list((found.collection if found.kind is kinds.PROCESSED else found.module).modules())


def _held(state: _State) -> _State:
    return {name: tensor.clone() for name, tensor in state.items() if not tensor.is_meta}


def local_shards(weight: Any) -> list[LocalShard]:
    """This rank's shards of a state dict's weight, each with its first row and column."""
    if weight is None:
        return []
    if hasattr(weight, "to_local"):
        # A DTensor, as under 2D parallelism.
        held = weight.to_local()
        if not hasattr(held, "local_offsets"):
            return [(held, 0, 0)]
        pairs = zip(held.local_shards(), held.local_offsets(), strict=False)
        return [(shard, top, left) for shard, (top, left) in pairs if shard.numel()]
    if not hasattr(weight, "local_shards"):
        return [(weight, 0, 0)]
    return [(shard.tensor, *shard.metadata.shard_offsets) for shard in weight.local_shards()]
