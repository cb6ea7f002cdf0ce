"""Finds the modules that torchrec would shard, and the collections inside them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardedModule

from constraints.errors import InputError
from constraints.matching import qualified
from planner.runtime.reading import kinds

_ITEP = (
    "uses in-training embedding pruning (ITEP), which shardplan cannot plan: its state is not "
    "counted. Pass the collection without it, or keep torchrec's planner."
)


class FoundCollection(NamedTuple):
    """One collection. `module` is what gets sharded: the collection, or what wraps it."""

    path: str
    kind: kinds.Kind
    module: Any
    collection: Any
    tower: Any = None
    tower_index: int | None = None

    @property
    def sequence(self) -> bool:
        return isinstance(self.collection, kinds.INTERFACES[kinds.SEQUENCE])

    @property
    def weighted(self) -> bool:
        return not self.sequence and self.collection.is_weighted()

    @property
    def tables(self) -> Any:
        return self.collection.embeddings if self.sequence else self.collection.embedding_bags

    @property
    def configs(self) -> Any:
        inner = self.collection
        return inner.embedding_configs() if self.sequence else inner.embedding_bag_configs()

    def refusal(self, cause: str) -> InputError:
        return _refusal(self.path, self.module, cause)


class Collections(NamedTuple):
    sharded: list[FoundCollection]
    # Collections with no sharder in `sharders`, which torchrec treats like any dense module.
    unsharded: list[FoundCollection]


def find_collections(model: nn.Module, sharders: Sequence[Any] | None) -> list[FoundCollection]:
    return all_collections(model, sharders).sharded


def all_collections(model: nn.Module, sharders: Sequence[Any] | None) -> Collections:
    """Find the model's collections, and sort them into sharded and unsharded ones.

    Each is listed once, under the path at which DistributedModelParallel first meets its module.
    """
    given = kinds.by_kind(sharders_in_use(model, sharders) or [])
    plannable = {sharder.module_type: kind for kind, sharder in given.items()}
    if sharders is None:
        plannable = {kind.module: kind for kind in kinds.DEFAULT_KINDS}
    offered = {sharder.module_type for sharder in sharders or ()}
    shardable = (*(sharder.module_type for sharder in get_default_sharders()), *offered)
    found, seen = Collections([], []), set()

    def visit(path: str, module: nn.Module) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        if _is_from(module, "torchrec.modules.itep_"):
            raise _refusal(path, module, _ITEP)
        if kind := plannable.get(type(module)):
            found.sharded.extend(_checked(list(_unwrapped(path, kind, module)), given.get(kind)))
        elif isinstance(module, (ShardedModule, *shardable)):
            kind = next((k for k in kinds.DEFAULT_KINDS if isinstance(module, k.module)), None)
            # torchrec would shard a collection inside its replicated wrapper, which trains wrongly.
            reached = any(type(inner) in offered for inner in module.modules())
            # A fused one would train on each rank's own batch, and its copies would drift apart.
            if sharders is None or kind in (None, kinds.FUSED) or reached:
                raise _refusal(path, module, _objection(module))
            assert kind is not None
            found.unsharded.extend(_unwrapped(path, kind, module))
        else:
            for name, child in module.named_children():
                visit(qualified(path, name), child)

    visit("", model)
    return found


def sharders_in_use(model: nn.Module, sharders: Sequence[Any] | None) -> list[Any] | None:
    """The sharders whose module type occurs in the model, or None if `sharders` is None."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected an nn.Module, not a {type(model).__name__}.")
    if sharders is None:
        return None
    held = {type(module) for module in model.modules()}
    return [sharder for sharder in kinds.checked(sharders) if sharder.module_type in held]


def repeated_children(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, str]]:
    """Yield (parent's path, parent, name, first name) for each child that a parent holds again.

    `named_children` skips repeats, so torchrec replaces only the first with its sharded form.
    """
    for path, parent in model.named_modules():
        first_names: dict[int, str] = {}
        for name, child in parent._modules.items():
            if child is not None and first_names.setdefault(id(child), name) != name:
                yield path, parent, name, first_names[id(child)]


def _unwrapped(path: str, kind: kinds.Kind, module: Any) -> Iterator[FoundCollection]:
    if kind is kinds.TOWERS:
        for index, tower in enumerate(module.towers):
            yield FoundCollection(path, kind, module, tower.embedding, tower, index)
    elif kind is kinds.TOWER:
        yield FoundCollection(path, kind, module, module.embedding, module)
    elif kind is kinds.PROCESSED:
        yield FoundCollection(path, kind, module, module._embedding_bag_collection)
    elif kind in kinds.MANAGED_KINDS:
        yield FoundCollection(path, kind, module, module._embedding_module)
    else:
        yield FoundCollection(path, kind, module, module)


def _checked(parts: list[FoundCollection], sharder: Any) -> list[FoundCollection]:
    names: set[str] = set()
    for part in parts:
        plain = isinstance(part.collection, EmbeddingBagCollection | EmbeddingCollection)
        if not plain and part.kind not in (*kinds.INTERFACES, kinds.FUSED):
            raise part.refusal(
                f"holds a {type(part.collection).__name__}, which torchrec cannot shard there. "
                "Give it a plain collection, or leave a tower's sharder out of sharders."
            )
        for name in sorted(names.intersection(part.tables)):
            raise part.refusal(f"has a table {name!r} in two towers. Rename one.")
        names.update(part.tables)
    if sharder and parts and set(sharder.shardable_parameters(parts[0].module)) != names:
        raise InputError(f"The sharder leaves out tables of {parts[0].path!r}. torchrec needs all.")
    return parts


def _is_from(module: nn.Module, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(module).__mro__)


def _refusal(path: str, module: nn.Module, cause: str) -> InputError:
    return InputError(f"The module {path!r}, a {type(module).__name__}, {cause}")


def _objection(module: nn.Module) -> str:
    if isinstance(module, ShardedModule):
        return (
            "is already sharded, and live resharding is not supported. Pass the model as it was "
            "built, with the running plan as previous, and move the weights by a checkpoint."
        )
    for kind in kinds.KINDS:
        if isinstance(module, kind.module):
            return (
                "has no sharder whose module_type is exactly its type. "
                f"Add one to sharders: {kind.sharder.__name__}, or a subclass."
            )
    return (
        "cannot be planned: shardplan supports EmbeddingBagCollection and EmbeddingCollection, "
        "alone, fused, feature-processed, with managed collisions or in towers. "
        "Move its tables into one of them."
    )
