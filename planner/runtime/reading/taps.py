"""Finds the collections of a running model, sharded or not, and shows the batches that they get."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from constraints.errors import InputError
from constraints.matching import qualified
from planner.problem.problem import Entry
from planner.problem.table import Table
from planner.problem.wrapper import Wrapper
from planner.runtime.reading import kinds
from planner.runtime.reading.batches import lookups_in
from planner.statistics.collector import Lookup

# Takes the index of a collection, and a function that reads the batch that it is called with.
Offer = Callable[[int, Callable[[], Iterable[Lookup]]], None]

_PARALLEL = (DistributedModelParallel, DistributedDataParallel, FullyShardedDataParallel)
_HOLDERS = (ShardedModule, *(kind.module for kind in kinds.DEFAULT_KINDS))


class Watched(NamedTuple):
    module: Any
    entries: list[Entry]


def watched_collections(model: Any) -> list[Watched]:
    """The outermost modules that hold tables, with the paths that they had before sharding."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"model must be an nn.Module, not a {type(model).__name__}. "
            "With a train pipeline, give the model that the pipeline runs."
        )
    found: dict[int, Watched] = {}

    def visit(path: str, module: Any) -> None:
        if isinstance(module, _PARALLEL):
            visit(path, module.module)
        elif isinstance(module, _HOLDERS) or _configs(module):
            found.setdefault(id(module), Watched(module, list(_entries(path, module).values())))
        else:
            for name, child in module.named_children():
                visit(qualified(path, name), child)

    visit("", model)
    if not found:
        raise InputError(
            f"The {type(model).__name__} has no EmbeddingBagCollection or EmbeddingCollection to "
            "watch. Give the model that holds them."
        )
    # A sharded tower has its tables only on the ranks of its own host.
    return [one for one in found.values() if one.entries]


def _configs(module: nn.Module) -> Sequence[Any]:
    """The configs of a collection's tables. Its sharded form has no public way to them."""
    own = vars(module)
    return own.get("_embedding_bag_configs") or own.get("_embedding_configs") or ()


def _entries(path: str, module: nn.Module, managed: bool = False) -> dict[str, Entry]:
    managed = managed or hasattr(module, "_managed_collision_collection")
    entries = {
        config.name: Entry(
            table=Table(
                config.name,
                config.num_embeddings,
                config.embedding_dim,
                feature_names=config.feature_names or [config.name],
                module=path,
            ),
            wrapper=Wrapper(kind="managed_collision") if managed else None,
        )
        for config in _configs(module)
    }
    for child in () if entries else module.children():
        entries |= _entries(path, child, managed)
    return entries


@contextmanager
def tapped(collections: Sequence[Watched], offer: Offer) -> Iterator[None]:
    """Offers every batch that one of the collections gets inside the `with`."""
    with ExitStack() as undo:
        for index, (module, _) in enumerate(collections):
            # A train pipeline replaces `forward`, and calls `input_dist` by itself, batches ahead.
            # A forward hook would break `torch.jit.script`, and follow a module that is quantised.
            name = "input_dist" if isinstance(module, ShardedModule) else "_call_impl"
            tap = _Tap(getattr(module, name), name in vars(module), partial(offer, index))
            setattr(module, name, tap)
            undo.callback(_remove, tap, module, name)
        yield


class _Tap:
    """Stands for a method, and first offers the `KeyedJaggedTensor`s among a call's arguments."""

    def __init__(
        self,
        method: Callable[..., Any],
        is_own: bool,
        offer: Callable[[Callable[[], Iterable[Lookup]]], None],
    ) -> None:
        """`is_own` says that the method is the module's own attribute, and not its class's."""
        self.method, self.is_own, self._offer, self.is_on = method, is_own, offer, True

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling() and self.is_on:
            self._show((*arguments, *named.values()))
        return self.method(*arguments, **named)

    def _show(self, arguments: Sequence[Any]) -> None:
        # While a pipeline traces the model, the batch or its values are proxies.
        batch = [
            one
            for one in arguments
            if isinstance(one, KeyedJaggedTensor) and isinstance(one.values(), torch.Tensor)
        ]
        if batch:
            # A shallow copy, because a KeyedJaggedTensor keeps the offsets that it is asked for.
            self._offer(lambda: (x for one in batch for x in lookups_in(copy.copy(one), "A batch")))

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is copied or saved while it is watched gets only the method."""
        return partial, (self.method,)


def _remove(tap: _Tap, module: nn.Module, name: str) -> None:
    """Turns a tap off. While a later watch's tap wraps it, it stays in place."""
    tap.is_on = False
    while isinstance(top := vars(module).get(name), _Tap) and not top.is_on:
        delattr(module, name)
        if top.is_own:
            setattr(module, name, top.method)
