"""Trains a scaled-down MLPerf DLRM from a saved plan, and compares it with the unsharded model.

torchrun --standalone --nproc-per-node 2 examples/train_dlrm.py build/dlrm-small.json
"""

import copy
import csv
import gc
import logging
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.models.dlrm import DLRM_DCN

from planner import Plan, plan

MOST_ROWS, DIM, DENSE_FEATURES = 20_000, 16, 13
BATCH_SIZE, STEPS, LEARNING_RATE, EPS = 64, 20, 0.02, 1e-3
TOLERANCE = 1e-4

with Path(__file__).with_name("mlperf_dlrm_dcnv2.csv").open() as file:
    TABLES = {
        row["name"]: (min(int(row["num_embeddings"]), MOST_ROWS), int(row["pooling_factor"]))
        for row in csv.DictReader(file)
    }


def build_model() -> nn.Module:
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(rows, DIM, name) for name, (rows, _) in TABLES.items()]
    model: nn.Module = DLRM_DCN(
        EmbeddingBagCollection(configs),
        dense_in_features=DENSE_FEATURES,
        dense_arch_layer_sizes=[32, DIM],
        over_arch_layer_sizes=[64, 1],
        dcn_num_layers=2,
        dcn_low_rank_dim=16,
    )
    return model


def loss_on_batch(model: nn.Module, step: int, rank: int) -> torch.Tensor:
    """Random features, with a label that one small table can learn."""
    random = torch.Generator().manual_seed(step * 1000 + rank)
    ids = {
        name: torch.randint(rows, (BATCH_SIZE * length,), generator=random)
        for name, (rows, length) in TABLES.items()
    }
    lengths = torch.tensor([length for _, length in TABLES.values()]).repeat_interleave(BATCH_SIZE)
    sparse = KeyedJaggedTensor(list(ids), torch.cat(list(ids.values())), lengths=lengths)
    logits = model(torch.rand(BATCH_SIZE, DENSE_FEATURES, generator=random), sparse)
    labels = (ids["cat_16"] % 2).float()
    return nn.functional.binary_cross_entropy_with_logits(logits.squeeze(1), labels)


def adagrad(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.Adagrad(parameters, lr=LEARNING_RATE, eps=EPS)


def largest_weight_difference(sharded: nn.Module, reference: nn.Module) -> float:
    expected, differences = reference.state_dict(), []
    for name, weight in sharded.state_dict().items():
        if not hasattr(weight, "local_shards"):
            differences.append((weight - expected[name]).abs().max())
            continue
        for shard in weight.local_shards():
            (top, left), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            block = expected[name][top : top + rows, left : left + columns]
            differences += [(shard.tensor - block).abs().max()] if rows else []
    largest = torch.stack(differences).max().nan_to_num(torch.inf)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return float(largest)


def main(plan_path: Path) -> int:
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = build_model()
    reference = copy.deepcopy(model)

    fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": LEARNING_RATE, "eps": EPS}
    result = plan(
        model,
        "cpu",
        batch_size=BATCH_SIZE,
        sharders=[EmbeddingBagCollectionSharder(fused_params=fused)],
        constraints={
            name: ParameterConstraints(["row_wise", "data_parallel"], pooling_factors=[length])
            for name, (_, length) in TABLES.items()
        },
        process_group=dist.group.WORLD,
    )
    if rank == 0:
        result.to_json(plan_path)
        print(result, end="\n\n")
    dist.barrier()

    loaded = Plan.from_json(plan_path)
    sharded = loaded.shard(model)
    optimizer = loaded.make_optimizer(sharded, adagrad)
    reference_optimizer = adagrad(list(reference.parameters()))
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_on_batch(sharded, step, rank)
        loss.backward()
        optimizer.step()

        # The unsharded model sees every rank's batch, and averages their gradients.
        reference_optimizer.zero_grad()
        losses = torch.stack([loss_on_batch(reference, step, r) for r in range(world_size)])
        losses.mean().backward()
        reference_optimizer.step()
        if rank == 0 and (step % 5 == 0 or step == STEPS - 1):
            print(f"step {step:2}: loss {loss:.6f} sharded, {losses[0]:.6f} unsharded")

    difference = largest_weight_difference(sharded, reference)
    matches = difference < TOLERANCE
    if rank == 0:
        verdict = "matches" if matches else "DOES NOT MATCH"
        print(f"The sharded model {verdict} the unsharded one: weights differ by {difference:.1e}.")
    dist.destroy_process_group()
    return 0 if matches else 1


if __name__ == "__main__":
    # torchrec logs several lines for each table, and calls parts of torch that are deprecated.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="torch")
    status = main(Path(sys.argv[1] if len(sys.argv) > 1 else "dlrm-small.json"))
    # gloo's threads live as long as the sharded model, and can abort an interpreter that exits.
    gc.collect()
    sys.exit(status)
