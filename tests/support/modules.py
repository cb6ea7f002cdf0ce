"""Real torchrec models of wrapped collections, built from `Table`s.

A table's module name, up to any digits, says how its collection is wrapped. In `towers`, tables
whose names start with the same letter form one tower.
"""

from itertools import groupby

import torch
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import embedding_tower_sharding
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules import feature_processor_ as processors
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from planner import Table
from support.models import BATCH, SETTINGS, collection_of, features_of

PROCESSED = ("positions", "each_position", "decay")
LONGEST_BAG = 4
BUCKETS = 4
# What a row holds once it is given to another id.
FRESH = 0.125


def table_in(module, name="a", rows=40, dim=16, **fields):
    fields.setdefault("is_weighted", module.startswith(PROCESSED))
    return Table(name, rows, dim, module=module, **fields)


def all_sharders():
    return [
        *get_default_sharders(),
        embedding_tower_sharding.EmbeddingTowerSharder(),
        embedding_tower_sharding.EmbeddingTowerCollectionSharder(),
    ]


class Decay(processors.FeatureProcessor):
    """A user's processor, which knows nothing of row shards."""

    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.tensor(0.5))

    def forward(self, ids):
        places = torch.ops.fbgemm.offsets_range(ids.offsets().long(), len(ids.values()))
        return torchrec.JaggedTensor(ids.values(), (-self.rate * places).exp(), ids.lengths())


class Interaction(nn.Module):
    def __init__(self, tables):
        super().__init__()
        width = sum(table.embedding_dim * len(features_of(table)) for table in tables)
        self.linear = nn.Linear(width, 3)

    def forward(self, found):
        if hasattr(found, "length_per_key"):
            # By key: the order of values() follows the plan.
            bags = [bag for _, bag in sorted(found.to_dict().items())]
        else:
            bags = [ids.to_padded_dense(LONGEST_BAG).sum(1) for _, ids in sorted(found.items())]
        return self.linear(torch.cat(bags, 1).float()).tanh()


def processed(tables, device, build):
    features = list(dict.fromkeys(name for table in tables for name in features_of(table)))
    module = FeatureProcessedEmbeddingBagCollection(collection_of(tables, device), build(features))
    for weight in module._feature_processors.parameters():
        nn.init.uniform_(weight, 0.5, 1.5)
    return module


def managed(tables, device, build, **settings):
    collection, sequence = collection_of(tables, device), tables[0].sequence
    configs = collection.embedding_configs() if sequence else collection.embedding_bag_configs()
    for config in configs:
        config.init_fn = lambda rows: nn.init.constant_(rows, FRESH)
    remappers = {table.name: build(table.num_embeddings, torch.device(device)) for table in tables}
    kind = f"ManagedCollisionEmbedding{'' if sequence else 'Bag'}Collection"
    return getattr(mc_embedding_modules, kind)(
        collection,
        mc_modules.ManagedCollisionCollection(remappers, configs, **settings),
        return_remapped_features=True,
    )


def sorted_ids(rows, device):
    policy = mc_modules.DistanceLFU_EvictionPolicy()
    return mc_modules.MCHManagedCollisionModule(rows, device, policy, eviction_interval=1)


def hashed_ids(rows, device):
    return HashZchManagedCollisionModule(rows, device, BUCKETS)


def tower(tables, device):
    return EmbeddingTower(collection_of(tables, device), Interaction(tables))


def towers(tables, device):
    groups = groupby(tables, lambda table: table.name[0])
    return EmbeddingTowerCollection([tower(list(group), device) for _, group in groups])


def _position_weights(features):
    return processors.PositionWeightedModuleCollection(dict.fromkeys(features, LONGEST_BAG))


def _each(build):
    return lambda features: {name: build() for name in features}


BUILDERS = {
    "plain": collection_of,
    "positions": lambda *both: processed(*both, _position_weights),
    "each_position": lambda *both: processed(
        *both, _each(lambda: processors.PositionWeightedModule(LONGEST_BAG))
    ),
    "decay": lambda *both: processed(*both, _each(Decay)),
    "sorted": lambda *both: managed(*both, sorted_ids),
    "sorted_raw": lambda *both: managed(*both, sorted_ids, need_preprocess=False),
    "hashed": lambda *both: managed(*both, hashed_ids),
    "tower": tower,
    "towers": towers,
}


class WrappedModel(nn.Module):
    """All its unweighted modules read one batch of ids, and all weighted ones another."""

    def __init__(self, tables, device="meta", optimizer=None):
        super().__init__()
        torch.manual_seed(0)
        self.tables = tables
        self.names = list(dict.fromkeys(table.module for table in tables))
        for name in self.names:
            members = [table for table in tables if table.module == name]
            self.add_module(name, BUILDERS[name.rstrip("0123456789")](members, device))
        if optimizer:
            kind, settings = SETTINGS[optimizer]
            for weight in self.table_weights():
                _apply_optimizer_in_backward(kind, [weight], dict(settings))
        self.scale = nn.Parameter(torch.ones(()))

    def table_weights(self):
        return [m.weight for m in self.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]

    def forward(self, batch, rows=None):
        """The outputs, and the rows that managed modules chose. Given `rows`, they use those."""
        outputs, chosen = {}, {}
        for name in self.names:
            module = getattr(self, name)
            weighted = {_reads_weights(table) for table in self.tables if table.module == name}
            if rows and name in rows:
                found = module._embedding_module(_with_rows(batch[max(weighted)], rows[name]))
            elif name.startswith("towers"):
                found = module(*(batch[w] if w in weighted else None for w in (False, True)))
            else:
                found = module(batch[max(weighted)])
            if isinstance(found, tuple):
                found, remapped = found
                chosen[name] = {key: ids.values() for key, ids in remapped.to_dict().items()}
            outputs |= {f"{name}.{key}": one.float() * self.scale for key, one in _tensors(found)}
        return outputs, chosen

    def batch(self, step, rank):
        random = torch.Generator().manual_seed(100 * step + rank)
        batch = {}
        for weighted in {_reads_weights(table) for table in self.tables}:
            limits = {}
            for table in self.tables:
                for name in features_of(table) if _reads_weights(table) == weighted else ():
                    limits[name] = min(table.num_embeddings, limits.get(name, 10**9))
            lengths = torch.randint(LONGEST_BAG, (len(limits), BATCH), generator=random)
            lengths[:, 0] += 1
            ids = torch.cat(
                [
                    torch.randint(limit, (int(length.sum()),), generator=random)
                    for limit, length in zip(limits.values(), lengths, strict=True)
                ]
            )
            weights = torch.rand(len(ids), generator=random) if weighted else None
            batch[weighted] = torchrec.KeyedJaggedTensor(
                list(limits), ids, weights, lengths.flatten()
            )
        return batch


def _reads_weights(table):
    return table.is_weighted and not table.module.startswith(PROCESSED)


def _with_rows(batch, rows):
    ids = batch.to_dict()
    return torchrec.KeyedJaggedTensor.from_jt_dict(
        {
            key: torchrec.JaggedTensor(values, ids[key].weights_or_none(), ids[key].lengths())
            for key, values in rows.items()
        }
    )


def _tensors(found):
    if hasattr(found, "wait"):
        found = found.wait()
    if isinstance(found, torch.Tensor):
        return [("", found)]
    if isinstance(found, dict):
        return [(key, found[key].values()) for key in sorted(found)]
    return sorted(found.to_dict().items())
