"""Finds the tables of a model, and refuses what cannot be sharded correctly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardedModule
from torchrec.distributed.utils import optimizer_type_to_emb_opt_type
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from constraints.errors import InputError
from constraints.matching import qualified
from constraints.vocabulary import Device
from planner.assemble import DENSE_PARAMETER_COPIES, Inventory
from planner.problem import Entry, FusedParams
from planner.runtime.fused_params import to_plain
from planner.runtime.sharders import by_kind, read_sharder
from planner.table import Table

_UNSUPPORTED_CONFIG_FIELDS = (
    "use_virtual_table",
    "num_embeddings_post_pruning",
    "enable_embedding_update",
    "stash_weights",
)


def read_model(model: nn.Module, sharders: Sequence[Any] | None, device: Device) -> Inventory:
    collections = find_collections(model, sharders)
    inventory = Inventory([], from_model=True)
    weights = {}
    for path, collection in collections.items():
        sequence = isinstance(collection, EmbeddingCollection)
        configs = collection.embedding_configs() if sequence else collection.embedding_bag_configs()
        weighted = not sequence and collection.is_weighted()
        for config in configs:
            table = read_config(config, path, sequence, weighted)
            label = qualified(path, table.name)
            weight = weights[label] = table_modules(collection)[table.name].weight
            if tuple(weight.shape) != (table.num_embeddings, table.embedding_dim):
                raise InputError(f"{label!r} has a weight of another shape than its config's.")
            inventory.entries.append(Entry(table=table, backward_params=_backward(label, weight)))
    _refuse_ties(model, weights)

    sharded = {id(weight) for weight in weights.values()}
    dense = sum(p.numel() * p.element_size() for p in model.parameters() if id(p) not in sharded)
    buffers = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())
    inventory.dense_bytes = DENSE_PARAMETER_COPIES * dense + buffers
    inventory.notes += [
        f"{qualified(path, name)!r} repeats a module under one parent. Plan.shard() handles that, "
        "but DistributedModelParallel alone would leave it unsharded."
        for path, _, name, _ in repeated_children(model)
        if any(model.get_submodule(qualified(path, name)) is c for c in collections.values())
    ]
    apply_sharders(inventory, sharders, device)
    return inventory


def read_config(
    config: Any, module: str = "", sequence: bool = False, weighted: bool = False
) -> Table:
    if not isinstance(config, BaseEmbeddingConfig):
        raise InputError(f"A {type(config).__name__} is not a Table or a torchrec table config.")
    for field in _UNSUPPORTED_CONFIG_FIELDS:
        if getattr(config, field, None):
            raise InputError(
                f"{qualified(module, config.name)!r} sets {field}, which is not supported."
            )
    sequence = sequence or isinstance(config, EmbeddingConfig)
    return Table(
        config.name,
        config.num_embeddings,
        config.embedding_dim,
        dtype=config.data_type,
        pooling="sum" if sequence else config.pooling,
        sequence=sequence,
        is_weighted=weighted,
        feature_names=config.feature_names or [config.name],
        module=module,
    )


def apply_sharders(inventory: Inventory, sharders: Sequence[Any] | None, device: Device) -> None:
    """Records the sharders, and gives each table the optimizer that torchrec would."""
    kinds = {entry.table.sequence for entry in inventory.entries}
    found = by_kind(sharders) if sharders is not None else {}
    if sharders is not None and not kinds <= found.keys():
        missing = (
            "EmbeddingCollection" if True in kinds - found.keys() else "EmbeddingBagCollection"
        )
        raise InputError(f"sharders has none for some of the tables. Add an {missing}Sharder.")
    if False in kinds and found:
        inventory.pooled_sharder = read_sharder(found[False], False, device)
    if True in kinds and found:
        inventory.sequence_sharder = read_sharder(found[True], True, device)
    for index, entry in enumerate(inventory.entries):
        sharder = inventory.sequence_sharder if entry.table.sequence else inventory.pooled_sharder
        optimizer = {**sharder.fused_params, **entry.backward_params}.get("optimizer")
        inventory.entries[index] = entry.model_copy(update={"optimizer": optimizer})


def find_collections(model: nn.Module, sharders: Sequence[Any] | None) -> dict[str, Any]:
    """Each collection once, under the path at which DistributedModelParallel first meets it."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected an nn.Module, not a {type(model).__name__}.")
    plannable = {EmbeddingBagCollection, EmbeddingCollection}
    if sharders is not None:
        plannable = {sharder.module_type for sharder in by_kind(sharders).values()}
    shardable = tuple(s.module_type for s in [*get_default_sharders(), *(sharders or ())])
    found: dict[str, Any] = {}
    seen = set()

    def visit(path: str, module: nn.Module) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        if type(module) in plannable:
            found[path] = module
        elif isinstance(module, (ShardedModule, *shardable)):
            raise InputError(
                f"The module {path!r}, a {type(module).__name__}, {_objection(module)}"
            )
        else:
            for name, child in module.named_children():
                visit(qualified(path, name), child)

    visit("", model)
    for sharder in by_kind(sharders or []).values():
        for path, collection in found.items():
            if type(collection) is sharder.module_type and set(
                sharder.shardable_parameters(collection)
            ) != set(table_modules(collection)):
                raise InputError(f"The sharder leaves out tables of {path!r}. torchrec needs all.")
    return found


def table_modules(collection: Any) -> Any:
    sequence = isinstance(collection, EmbeddingCollection)
    return collection.embeddings if sequence else collection.embedding_bags


def repeated_children(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, str]]:
    """A parent's path, the parent, a repeated child's name and its first name.

    `named_children` skips repeats, so torchrec replaces only the first with its sharded form.
    """
    for path, parent in model.named_modules():
        first_names: dict[int, str] = {}
        for name, child in parent._modules.items():
            if child is not None and first_names.setdefault(id(child), name) != name:
                yield path, parent, name, first_names[id(child)]


def _objection(module: nn.Module) -> str:
    if isinstance(module, ShardedModule):
        return "is already sharded. Pass the model as it was built."
    if isinstance(module, EmbeddingBagCollection | EmbeddingCollection):
        return "has no sharder whose module_type is exactly its type. Add one to sharders."
    return (
        "cannot be planned: shardplan supports EmbeddingBagCollection and EmbeddingCollection. "
        "Move its tables into one of them."
    )


def _backward(label: str, weight: nn.Parameter) -> FusedParams:
    classes = getattr(weight, "_optimizer_classes", [])
    if not classes:
        return {}
    if len(classes) > 1:
        raise InputError(f"{label!r} has several optimizers in the backward pass. Apply one.")
    params = dict(weight._optimizer_kwargs[0])  # type: ignore[attr-defined]
    if "lr" in params:
        params["learning_rate"] = params.pop("lr")
    try:
        if "optimizer" not in params:
            params["optimizer"] = optimizer_type_to_emb_opt_type(classes[0])
    except ValueError:
        raise InputError(
            f"{label!r} has {classes[0].__name__} in the backward pass, which FBGEMM cannot fuse. "
            "Use SGD, Adagrad, Adam or one of torchrec.optim."
        ) from None
    return to_plain(params)


def _refuse_ties(model: nn.Module, weights: dict[str, nn.Parameter]) -> None:
    labels: dict[int, list[str]] = defaultdict(list)
    for label, weight in weights.items():
        labels[id(weight)].append(label)
    owners: dict[int, list[str]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[id(parameter)].append(qualified(path, name))
    for key, tables in labels.items():
        tied = tables if len(tables) > 1 else owners[key]
        if len(tied) > 1:
            raise InputError(
                f"{tied[0]!r} and {tied[1]!r} are tied to one weight, and sharding would turn them "
                "into separate copies. Give one table both features, or untie them."
            )
