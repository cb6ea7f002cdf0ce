"""The kinds of module that can be planned, each with its stock sharder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import embedding_tower_sharding, fp_embeddingbag
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fused_embeddingbag import FusedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder
from torchrec.modules import embedding_tower, fp_embedding_modules, mc_embedding_modules
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from constraints.errors import InputError
from planner.problem.problem import Entry


class Kind(NamedTuple):
    module: Any
    sharder: Any
    # For a wrapper's sharder, the attribute that holds the inner sharder of the tables.
    delegate: str | None = None

    def stock_sharder(self, fused_params: dict[str, Any] | None) -> Any:
        if self is PROCESSED:
            return self.sharder(EmbeddingBagCollectionSharder(fused_params))
        return self.sharder(fused_params=fused_params)

    def table_sharder(self, sharder: Any) -> Any:
        return getattr(sharder, self.delegate) if self.delegate else sharder


POOLED = Kind(EmbeddingBagCollection, EmbeddingBagCollectionSharder)
SEQUENCE = Kind(EmbeddingCollection, EmbeddingCollectionSharder)
FUSED = Kind(FusedEmbeddingBagCollection, FusedEmbeddingBagCollectionSharder)
PROCESSED = Kind(
    fp_embedding_modules.FeatureProcessedEmbeddingBagCollection,
    fp_embeddingbag.FeatureProcessedEmbeddingBagCollectionSharder,
    "_ebc_sharder",
)
MANAGED_POOLED = Kind(
    mc_embedding_modules.ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingBagCollectionSharder,
    "_e_sharder",
)
MANAGED_SEQUENCE = Kind(
    mc_embedding_modules.ManagedCollisionEmbeddingCollection,
    ManagedCollisionEmbeddingCollectionSharder,
    "_e_sharder",
)
TOWER = Kind(embedding_tower.EmbeddingTower, embedding_tower_sharding.EmbeddingTowerSharder)
TOWERS = Kind(
    embedding_tower.EmbeddingTowerCollection,
    embedding_tower_sharding.EmbeddingTowerCollectionSharder,
    "_tower_sharder",
)

MANAGED_KINDS = (MANAGED_POOLED, MANAGED_SEQUENCE)
TOWER_KINDS = (TOWER, TOWERS)
# As in torchrec, a tower is sharded as one only where its sharder is passed.
DEFAULT_KINDS = (POOLED, SEQUENCE, FUSED, PROCESSED, *MANAGED_KINDS)
KINDS = (*DEFAULT_KINDS, *TOWER_KINDS)
INTERFACES = {POOLED: EmbeddingBagCollectionInterface, SEQUENCE: EmbeddingCollectionInterface}


def kind_of(entry: Entry) -> Kind:
    wrapper, sequence = entry.wrapper, entry.table.sequence
    if wrapper is None:
        return SEQUENCE if sequence else POOLED
    if wrapper.kind == "managed_collision":
        return MANAGED_SEQUENCE if sequence else MANAGED_POOLED
    if wrapper.kind == "tower":
        return TOWER if wrapper.tower_index is None else TOWERS
    return FUSED if wrapper.kind == "fused" else PROCESSED


def by_kind(sharders: Sequence[Any]) -> dict[Kind, Any]:
    found: dict[Kind, Any] = {}
    for sharder in checked(sharders):
        for kind in KINDS:
            if not _shards(sharder, kind):
                continue
            if kind in found and found[kind].module_type is not sharder.module_type:
                names = " and ".join(type(one).__name__ for one in (found[kind], sharder))
                raise InputError(
                    f"Two sharders derive from {kind.sharder.__name__}, or stand in for it: "
                    f"{names}. Pass one of them."
                )
            found[kind] = sharder  # As in torchrec, the last for a module type wins.
    return found


def checked(sharders: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(sharders, list | tuple) or not all(
        isinstance(sharder, ModuleSharder) for sharder in sharders
    ):
        raise InputError("sharders must be a list, such as [EmbeddingBagCollectionSharder()].")
    return sharders


def _shards(sharder: Any, kind: Kind) -> bool:
    """Whether the sharder is one for this kind of module.

    A vendor's sharder may share only torchrec's base class, and its collection only the interface.
    """
    if isinstance(sharder, kind.sharder):
        return True
    if kind not in INTERFACES or not isinstance(sharder, BaseEmbeddingSharder):
        return False
    ancestors = sharder.module_type.__mro__
    nearest_stock = next((c for c in ancestors if c.__module__.startswith("torchrec.")), None)
    return nearest_stock in (kind.module, INTERFACES[kind])
