"""Checks the training of a `WrappedModel` against the unsharded model."""

import torch
import torch.distributed as dist
from torchrec.modules import mc_modules
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule

from support.models import SETTINGS, loss_of
from support.modules import FRESH, WrappedModel

STEPS = 3


def assert_trains_like_unsharded(result, tables, optimizer="sgd", shard=None):
    """Call it on every rank. Compares each step's outputs, and then every parameter.

    A managed module gives an id another row once it is sharded, so the unsharded model is fed the
    rows that the sharded one chose.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    tolerance = 2e-2 if any(table.dtype == "fp16" for table in tables) else 1e-4
    reference = WrappedModel(tables, "cpu").float()
    kind, settings = SETTINGS[optimizer]
    weights = reference.table_weights()
    dense = [p for p in reference.parameters() if all(p is not weight for weight in weights)]
    references = [kind(weights, **settings), torch.optim.SGD(dense, lr=0.1)]
    sharded = (shard or result.shard)(WrappedModel(tables, "cpu", optimizer))
    trainer = result.make_optimizer(sharded, lambda params: torch.optim.SGD(params, lr=0.1))
    for module in sharded.modules():
        if isinstance(module, HashZchManagedCollisionModule):
            module.eval()  # FBGEMM's CPU kernel cannot insert ids.

    for step in range(STEPS):
        before = _owners(sharded)
        outputs, chosen = sharded(reference.batch(step, rank))
        for name, row, _ in _owners(sharded) - before:
            reference.get_parameter(name).data[row] = FRESH
        rows = [None] * world
        dist.all_gather_object(rows, chosen)
        expected = [reference(reference.batch(step, r), rows[r])[0] for r in range(world)]
        loss_of(outputs).backward()
        (sum(map(loss_of, expected)) / world).backward()
        _assert_close_on_all_ranks(outputs, expected[rank], tolerance)
        for one in (trainer, *references):
            one.step()
            one.zero_grad()

    state, actual, wanted = sharded.state_dict(), {}, {}
    trained = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    for name in trained.keys() & state.keys():
        if not hasattr(state[name], "local_shards"):
            actual[name], wanted[name] = state[name].float(), trained[name]
            continue
        for shard in state[name].local_shards():
            (top, left), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            actual[name, top, left] = shard.tensor.float()
            wanted[name, top, left] = trained[name][top : top + height, left : left + width]
    _assert_close_on_all_ranks(actual, wanted, tolerance)
    held = [None] * world
    dist.all_gather_object(held, set(state))
    assert trained.keys() <= set().union(*held)


def _assert_close_on_all_ranks(actual, expected, tolerance):
    """Fails everywhere or nowhere, so that the ranks can go on to another case."""
    failure, failures = None, [None] * dist.get_world_size()
    try:
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    except AssertionError as error:
        failure = str(error)
    dist.all_gather_object(failures, failure)
    assert not any(failures), next(filter(None, failures))


def _owners(sharded):
    """The table's weight, the row and the id, for each row that a sorted table has given out."""
    found, everyone = set(), [None] * dist.get_world_size()
    for path, module in sharded.module.named_modules():
        if isinstance(module, mc_modules.MCHManagedCollisionModule):
            name, *_, table = path.split(".")
            kind = "embedding_bags" if getattr(sharded.module, name).bagged else "embeddings"
            rows, ids = module._mch_remapped_ids_mapping, module._mch_sorted_raw_ids
            weight = f"{name}._embedding_module.{kind}.{table}.weight"
            found |= {(weight, *pair) for pair in zip(rows.tolist(), ids.tolist(), strict=True)}
    dist.all_gather_object(everyone, found)
    return set().union(*everyone)
