"""Real torchrec models built from `Table`s, and a check of training against the unsharded model."""

from collections import defaultdict

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.optim import RowWiseAdagrad

BATCH = 6
SETTINGS = {
    "sgd": (torch.optim.SGD, {"lr": 0.3}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.1, "eps": 0.1}),
    "rowwise_adagrad": (RowWiseAdagrad, {"lr": 0.1, "eps": 0.1}),
    "adam": (torch.optim.Adam, {"lr": 0.1}),
}


def features_of(table):
    return list(table.feature_names or [f"{table.module}_{table.name}"])


def collection_of(tables, device="meta"):
    sequence = tables[0].sequence
    configs = [
        (torchrec.EmbeddingConfig if sequence else torchrec.EmbeddingBagConfig)(
            name=table.name,
            num_embeddings=table.num_embeddings,
            embedding_dim=table.embedding_dim,
            data_type=torchrec.DataType[table.dtype.upper()],
            feature_names=features_of(table),
            **({} if sequence else {"pooling": torchrec.PoolingType[table.pooling.upper()]}),
        )
        for table in tables
    ]
    if sequence:
        return torchrec.EmbeddingCollection(configs, torch.device(device))
    return torchrec.EmbeddingBagCollection(configs, tables[0].is_weighted, torch.device(device))


class Model(nn.Module):
    """One collection for each module name among the tables, and one dense parameter."""

    def __init__(self, tables, device="meta", optimizer=None, seed=0, frozen=()):
        """`frozen` has tables' qualified names."""
        super().__init__()
        torch.manual_seed(seed)
        self.tables = defaultdict(list)
        for table in tables:
            self.tables[table.module or "ebc"].append(table)
        for name, members in self.tables.items():
            self.add_module(name, collection_of(members, device))
        for name, parameter in self.named_parameters():
            module, _, table, _ = name.split(".")
            parameter.requires_grad_(f"{module}.{table}" not in frozen)
            if optimizer and parameter.requires_grad:
                kind, settings = SETTINGS[optimizer]
                _apply_optimizer_in_backward(kind, [parameter], dict(settings))
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        outputs = {}
        for name, members in self.tables.items():
            found = getattr(self, name)(batch[name])
            if members[0].sequence:
                found = {key: jagged.values() for key, jagged in found.items()}
            else:
                found = found.to_dict()
            outputs |= {f"{name}.{key}": found[key].float() * self.scale for key in sorted(found)}
        return outputs

    def batch(self, step, rank, uneven=False, variable=False, samples=BATCH):
        """`uneven` sizes differ by rank. In a `variable` batch, samples share pooled bags."""
        samples += rank * (uneven and not variable)
        random = torch.Generator().manual_seed(100 * step + rank)
        batch = {}
        for name, members in self.tables.items():
            rows = {}
            for table in members:
                for feature in features_of(table):
                    rows[feature] = min(table.num_embeddings, rows.get(feature, 10**9))
            counts, fields = [samples] * len(rows), {}
            if variable and not members[0].sequence:
                counts = [2 + (step + index + rank * uneven) % 4 for index in range(len(rows))]
                shared = [torch.randperm(samples, generator=random) % count for count in counts]
                fields["stride_per_key_per_rank"] = [[count] for count in counts]
                fields["inverse_indices"] = (list(rows), torch.stack(shared))
            lengths = [torch.randint(4, (count,), generator=random) for count in counts]
            for length in lengths:
                length[0] += 1
            ids = torch.cat(
                [
                    torch.randint(limit, (int(length.sum()),), generator=random)
                    for limit, length in zip(rows.values(), lengths, strict=True)
                ]
            )
            weights = torch.rand(len(ids), generator=random) if members[0].is_weighted else None
            batch[name] = torchrec.KeyedJaggedTensor(
                list(rows), ids, weights, torch.cat(lengths), **fields
            )
        return batch


def loss_of(outputs):
    """Gives every element its own gradient, so that swapped rows or columns show."""
    return sum(
        (value * torch.arange(value.numel()).add(index).cos().view_as(value)).sum() / BATCH
        for index, value in enumerate(outputs.values())
    )


def assert_trains_like_unsharded(
    result, tables, optimizer="sgd", shard=None, *, frozen=(), group=None, own=True, **form
):
    """Call it on every rank. Compares three steps' outputs, and then the weights.

    Unless there is a `shard` of the caller's, each rank seeds its model differently. Without `own`,
    the optimizer is left to the sharders.
    """
    rank, world = dist.get_rank(group), dist.get_world_size(group)
    tolerance = 2e-2 if any(table.dtype == "fp16" for table in tables) else 1e-4
    reference = Model(tables, "cpu", frozen=frozen).float()
    kind, settings = SETTINGS[optimizer]
    weights = [parameter for parameter in reference.parameters() if parameter.dim() == 2]
    references = [kind(weights, **settings), torch.optim.SGD([reference.scale], lr=0.01)]
    model = Model(tables, "cpu", optimizer if own else None, 0 if shard else rank, frozen)
    sharded = shard(model) if shard else result.shard(model, process_group=group)
    trainer = result.make_optimizer(sharded, lambda params: torch.optim.SGD(params, lr=0.01))

    for step in range(3):
        expected = [reference(reference.batch(step, other, **form)) for other in range(world)]
        outputs = sharded(reference.batch(step, rank, **form))
        torch.testing.assert_close(outputs, expected[rank], atol=tolerance, rtol=tolerance)
        loss_of(outputs).backward()
        (sum(map(loss_of, expected)) / world).backward()
        for one in (trainer, *references):
            one.step()
            one.zero_grad()

    state = sharded.state_dict()
    for name, expected in reference.state_dict().items():
        blocks = [(state[name], expected)]
        if hasattr(state[name], "local_shards"):
            blocks = [(s.tensor, _block(expected, s.metadata)) for s in state[name].local_shards()]
        for actual, wanted in blocks:
            torch.testing.assert_close(actual.float(), wanted, atol=tolerance, rtol=tolerance)


def whole_state(sharded):
    """A copy of the model's state in FP32, put together from all ranks. Replicas must agree."""
    own = {}
    for name, held in sharded.state_dict().items():
        shards = held.local_shards() if hasattr(held, "local_shards") else None
        blocks = [(None, held)] if shards is None else [(s.metadata, s.tensor) for s in shards]
        own[name] = (held.size(), [(place, block.detach().float()) for place, block in blocks])
    everyone, whole = [None] * dist.get_world_size(), {}
    dist.all_gather_object(everyone, own)
    for name, (size, blocks) in (item for state in everyone for item in state.items()):
        for place, block in blocks:
            if place is None:
                assert torch.equal(whole.setdefault(name, block), block), f"{name} differs by rank"
            else:
                _block(whole.setdefault(name, torch.full(size, torch.nan)), place).copy_(block)
    return whole


def _block(weight, metadata):
    (top, left), (rows, columns) = metadata.shard_offsets, metadata.shard_sizes
    return weight[top : top + rows, left : left + columns]
