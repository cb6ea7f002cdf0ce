"""Reads what wraps a collection, and refuses what torchrec would get wrong under any plan."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from constraints.vocabulary import Device
from planner.problem.wrapper import Wrapper
from planner.runtime.reading import kinds
from planner.runtime.reading.discovery import FoundCollection
from planner.runtime.release import at_least_1_5

_MOST_MCH_SHARDS = 1024
# Each history of an MCH module holds 8 bytes an id, with a quarter to spare.
_HISTORY_BYTES = 10
_NO_TOWER_SHARDER = "or leave the tower's sharder out of sharders."


def wrappers_of(
    found: FoundCollection, everything: Sequence[FoundCollection], model: nn.Module
) -> dict[str, Wrapper]:
    """What wraps each table of the collection, by table name. Empty for a bare collection."""
    if found.kind in kinds.MANAGED_KINDS:
        _check_managed(found)
        return {name: _managed(found, name) for name in found.tables}
    if found.kind is kinds.FUSED:
        if not all(table.weight.requires_grad for table in found.tables.values()):
            raise found.refusal(
                "has a frozen table, which its own optimizer would train. "
                "Move that table to an EmbeddingBagCollection."
            )
        return dict.fromkeys(found.tables, Wrapper(kind="fused"))
    if found.kind is kinds.PROCESSED:
        return dict.fromkeys(found.tables, _processed(found, everything))
    return dict.fromkeys(found.tables, _tower(found, everything, model)) if found.tower else {}


def row_tensors(found: FoundCollection, name: str) -> list[torch.Tensor]:
    """What a managed-collision module holds for each row of a table, and shards with it."""
    if found.kind not in kinds.MANAGED_KINDS:
        return []
    # Through a container, because some modules list their parameters as buffers too.
    held = nn.ModuleList([_remapper(found, name)])
    rows = found.tables[name].num_embeddings
    return [t for t in (*held.parameters(), *held.buffers()) if t.shape[:1] == (rows,)]


def wrapper_notes(found: FoundCollection, device: Device) -> Iterator[str]:
    if found.tower and device == "cpu":
        yield (
            f"torchrec's tower sharders crash on a CPU. Plan.shard() handles that for "
            f"{found.path!r}, but DistributedModelParallel alone does not."
        )
    if found.tower and any(p.is_meta for p in found.tower.interaction.parameters()):
        yield (
            f"{found.path!r} has an interaction on the meta device. Plan.shard() handles that, "
            "but DistributedModelParallel alone would crash."
        )
    if device == "cpu" and any(map(_is_hashed, found.module.modules())):
        yield (
            f"FBGEMM's CPU kernel cannot insert ids, so the HashZchManagedCollisionModules of "
            f"{found.path!r} run only in eval mode. MCHManagedCollisionModule trains on a CPU."
        )


def _processed(found: FoundCollection, everything: Sequence[FoundCollection]) -> Wrapper:
    held = found.module._feature_processors
    if not list(held.parameters()):
        raise found.refusal(
            "has feature processors without parameters, on which torchrec's sharded form crashes. "
            "Apply them before a plain weighted EmbeddingBagCollection."
        )
    if not at_least_1_5():
        return Wrapper(kind="feature_processed", whole_rows="release")
    if not all(map(_survives_rows, held.values() if isinstance(held, nn.ModuleDict) else [held])):
        return Wrapper(kind="feature_processed", whole_rows="processor")
    alone = all(other is found or other.sequence for other in everything)
    return Wrapper(kind="feature_processed", whole_rows=None if alone else "neighbour")


def _survives_rows(processor: nn.Module) -> bool:
    """Whether a feature processor works on tables split by rows, through `pre_process_input`.

    An inherited `pre_process_input` does not count if a subclass has overridden `forward`.
    """
    methods = (vars(kind).keys() for kind in type(processor).__mro__)
    return "pre_process_input" in next(m for m in methods if m & {"forward", "pre_process_input"})


def _check_managed(found: FoundCollection) -> None:
    if found.weighted and found.module._managed_collision_collection.need_preprocess:
        raise found.refusal(
            "is weighted, and once sharded its preprocessing drops the weights. Pass "
            "need_preprocess=False to its ManagedCollisionCollection, and hash the ids beforehand."
        )
    if name := _shared_feature([found]):
        raise found.refusal(
            f"has tables that share the feature {name!r}, but torchrec maps a feature to one "
            "managed table. Give each table its own feature."
        )


def _shared_feature(collections: Sequence[FoundCollection]) -> str | None:
    uses = Counter(
        (name, found.weighted)
        for found in collections
        for config in found.configs
        for name in config.feature_names
    )
    return next((name for (name, _), count in uses.items() if count > 1), None)


def _managed(found: FoundCollection, name: str) -> Wrapper:
    remapper, rows = _remapper(found, name), found.tables[name].num_embeddings
    fields = {"row_bytes": sum(tensor.nbytes for tensor in row_tensors(found, name)) // rows}
    if isinstance(remapper, MCHManagedCollisionModule):
        histories = 1 + sum(m.is_history_metadata for m in remapper._eviction_policy.metadata_info)
        fields["id_bytes"] = _HISTORY_BYTES * histories * remapper._eviction_interval
        fields["most_shards"] = _MOST_MCH_SHARDS
    if _is_hashed(remapper):
        buckets = fields["buckets"] = remapper.buckets()
        if any(start * buckets != rows * n for n, start in enumerate(remapper._output_segments)):
            raise found.refusal(
                f"gives {name!r} buckets of unequal size, and row shards are equal blocks. "
                "Leave output_segments out."
            )
    return Wrapper.model_validate({"kind": "managed_collision", **fields})


def _is_hashed(module: nn.Module) -> bool:
    """Whether it is a HashZchManagedCollisionModule. Not imported: torchrec before 1.3 lacks it."""
    home = sys.modules.get("torchrec.modules.hash_mc_modules")
    return isinstance(module, getattr(home, "HashZchManagedCollisionModule", ()))


def _remapper(found: FoundCollection, name: str) -> Any:
    return found.module._managed_collision_collection._managed_collision_modules[name]


def _tower(
    found: FoundCollection, everything: Sequence[FoundCollection], model: nn.Module
) -> Wrapper:
    if name := _shared_feature([other for other in everything if other.module is found.module]):
        raise found.refusal(
            f"has tables that share the feature {name!r}, on which torchrec's sharded tower "
            f"crashes. Give each table its own feature, {_NO_TOWER_SHARDER}"
        )
    trained = {id(p) for p in found.tower.interaction.parameters() if p.requires_grad}
    if not trained:
        raise found.refusal(
            "has an interaction without trainable parameters, which torchrec cannot wrap for "
            f"training. Give it one, {_NO_TOWER_SHARDER}"
        )
    if any(id(parameter) in trained for parameter in _parameters_outside(model, found.tower)):
        raise found.refusal(
            "shares an interaction's parameters with another module, but a tower trains them on "
            f"its own host alone. Untie them, {_NO_TOWER_SHARDER}"
        )
    # A collection joins its towers' outputs in the order of their hosts, so they all share one.
    return Wrapper(
        kind="tower",
        host_group=found.path or type(found.module).__name__,
        tower_index=found.tower_index,
        sequence_tower=found.sequence,
    )


def _parameters_outside(model: nn.Module, tower: nn.Module) -> Iterator[nn.Parameter]:
    for _, module in model.named_modules(memo={tower}):
        yield from module.parameters(recurse=False)
