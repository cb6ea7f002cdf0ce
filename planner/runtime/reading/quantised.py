"""Finds the quantised collections of a model, which are planned for inference."""

from typing import Any

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.types import ShardedModule
from torchrec.quant import embedding_modules as quant

from constraints.errors import InputError
from constraints.matching import qualified

_PLAIN = (quant.EmbeddingBagCollection, quant.EmbeddingCollection)


def is_quantised(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(_is_quantised, model.modules()))


def quantised_collections(model: nn.Module) -> dict[str, Any]:
    """The model's quantised collections, each by its first path. Refuses any other kind."""
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        what = f"The module {path!r}, a {type(module).__name__},"
        if type(module) in _PLAIN:
            found[path] = module
        elif isinstance(module, ShardedModule):
            raise InputError(f"{what} is already sharded. Pass the model as it was quantised.")
        elif _is_quantised(module):
            raise InputError(
                f"{what} cannot be planned for inference: only a plain quantised "
                "EmbeddingBagCollection or EmbeddingCollection can. Keep torchrec's planner for it."
            )
        elif isinstance(module, EmbeddingBagCollection | EmbeddingCollection):
            raise InputError(f"{what} is not quantised, and others are. Quantise them all.")
    return found


def is_sequence(collection: Any) -> bool:
    return isinstance(collection, quant.EmbeddingCollection)


def configs_of(collection: Any) -> Any:
    sequence = is_sequence(collection)
    return collection.embedding_configs() if sequence else collection.embedding_bag_configs()


def dense_modules(model: nn.Module) -> list[nn.Module]:
    collections = quantised_collections(model).values()
    inside = {id(module) for collection in collections for module in collection.modules()}
    return [module for module in model.modules() if id(module) not in inside]


def places_of(model: nn.Module, collection: nn.Module) -> list[str]:
    """Every module path in the model that leads to `collection`."""
    return [
        qualified(path, name)
        for path, parent in model.named_modules()
        for name, child in parent._modules.items()
        if child is collection
    ]


def _is_quantised(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("torchrec.quant.") for kind in type(module).__mro__)
