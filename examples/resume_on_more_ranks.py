"""Trains on 2 ranks and saves a checkpoint, then replans for 4 ranks, loads it and goes on.

torchrun --standalone --nproc-per-node 2 examples/resume_on_more_ranks.py start build/run
torchrun --standalone --nproc-per-node 4 examples/resume_on_more_ranks.py resume build/run

The first run also goes on without a break, so that the second has something to compare with.
"""

import gc
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from planner import Plan, Rule, plan

# Rows, columns and ids a sample.
TABLES = {"user": (5000, 64, 2), "item": (3000, 128, 20), "shop": (900, 32, 1), "city": (40, 16, 9)}
RULES = {name: Rule(pooling_factors=ids) for name, (_, _, ids) in TABLES.items()}
GLOBAL_BATCH, STEPS, TOLERANCE = 64, 5, 1e-5


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        configs = [EmbeddingBagConfig(rows, dim, name) for name, (rows, dim, _) in TABLES.items()]
        self.ebc = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.head = nn.Linear(sum(dim for _, dim, _ in TABLES.values()), 1)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        # By name: the order of the columns in `pooled.values()` changes with the plan.
        pooled = self.ebc(features)
        logits: torch.Tensor = self.head(torch.cat([pooled[name] for name in TABLES], 1))
        return logits.squeeze(1)


class Run:
    def __init__(
        self, previous: Path | None, optimizer: EmbOptimType, rules: dict[str, Any]
    ) -> None:
        model, fused = Model(), {"optimizer": optimizer, "learning_rate": 0.05, "eps": 0.01}
        self.plan: Plan = plan(
            model,
            "cpu",
            batch_size=GLOBAL_BATCH // dist.get_world_size(),
            sharders=[EmbeddingBagCollectionSharder(fused_params=fused)],
            constraints=rules,
            previous=previous,
            process_group=dist.group.WORLD,
        )
        self.model = self.plan.shard(model)
        self.optimizer = self.plan.make_optimizer(
            self.model, lambda params: torch.optim.Adagrad(params, lr=0.01)
        )

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, folder: Path) -> None:
        state = self.state()
        dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def train(self, steps: range) -> torch.Tensor:
        """The loss of each step, over a global batch that is the same on any number of ranks."""
        rank, world, losses = dist.get_rank(), dist.get_world_size(), []
        for step in steps:
            random = torch.Generator().manual_seed(step)
            ids = [
                torch.randint(rows, (GLOBAL_BATCH, count), generator=random).chunk(world)[rank]
                for rows, _, count in TABLES.values()
            ]
            lengths = torch.cat([torch.full((len(own),), own.shape[1]) for own in ids])
            values = torch.cat([own.flatten() for own in ids])
            logits = self.model(KeyedJaggedTensor(list(TABLES), values, lengths=lengths))
            loss = nn.functional.binary_cross_entropy_with_logits(logits, ids[2][:, 0] % 2.0)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.detach() / world)
        dist.all_reduce(total := torch.stack(losses))
        return total

    def whole_tensors(self) -> dict[str, torch.Tensor]:
        """Every weight and every piece of optimizer state, put together from all ranks."""
        tensors = dict(self.model.state_dict())
        for name, state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{name}/{key}": value for key, value in state.items()}
        # A rank lists optimizer state only for the tables that it has shards of.
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, {name: _blocks(one) for name, one in tensors.items()})
        whole: dict[str, torch.Tensor] = {}
        for name, blocks in (item for own in gathered for item in own.items()):
            for size, where, block in blocks:
                whole.setdefault(name, torch.full(size, torch.nan))[where] = block
        return whole


def _blocks(tensor: Any) -> list[tuple[Any, Any, torch.Tensor]]:
    """The whole's size, and the place and values of each block on this rank."""
    if not hasattr(tensor, "local_shards"):
        return [(tensor.shape, ..., tensor.detach().clone())]
    return [
        (
            tensor.metadata().size,
            tuple(slice(at, at + size) for at, size in zip(offsets, block.shape, strict=True)),
            block.detach().clone(),
        )
        for block, offsets in ((s.tensor, s.metadata.shard_offsets) for s in tensor.local_shards())
    ]


def start(folder: Path, optimizer: EmbOptimType, rules: dict[str, Any]) -> Plan:
    run = Run(None, optimizer, rules)
    run.train(range(STEPS))
    dcp.save(run.state(), checkpoint_id=folder / "checkpoint")  # type: ignore[attr-defined]
    saved = run.whole_tensors()
    losses = run.train(range(STEPS, 2 * STEPS))
    expected = {"loaded": saved, "losses": {"": losses}, "trained": run.whole_tensors()}
    if dist.get_rank() == 0:
        run.plan.to_json(folder / "plan.json")
        torch.save(expected, folder / "expected.pt")
    return run.plan


def resume(
    folder: Path, optimizer: EmbOptimType, rules: dict[str, Any]
) -> tuple[Plan, dict[str, float]]:
    """The new plan, and the largest differences from the run that had no break."""
    run = Run(folder / "plan.json", optimizer, rules)
    run.load(folder / "checkpoint")
    loaded = run.whole_tensors()
    losses = run.train(range(STEPS, 2 * STEPS))
    found = {"loaded": loaded, "losses": {"": losses}, "trained": run.whole_tensors()}
    return run.plan, {
        stage: max(
            float((found[stage][name] - tensor).abs().max().nan_to_num(torch.inf))
            for name, tensor in tensors.items()
        )
        for stage, tensors in torch.load(folder / "expected.pt").items()
    }


def main(command: str, folder: Path) -> int:
    dist.init_process_group("gloo")
    arguments = (folder, EmbOptimType.EXACT_ROWWISE_ADAGRAD, RULES)
    result, differences = (start(*arguments), {}) if command == "start" else resume(*arguments)
    if dist.get_rank() == 0:
        print(Plan.from_json(folder / "plan.json").diff(result) if differences else result)
        for stage, difference in differences.items():
            print(f"Largest difference from the run on 2 ranks, {stage}: {difference:.1e}")
    dist.destroy_process_group()
    return 0 if all(difference < TOLERANCE for difference in differences.values()) else 1


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("start", "resume"):
        sys.exit(__doc__)
    # torchrec logs several lines for each table, and calls parts of torch that are deprecated.
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="torch")
    status = main(sys.argv[1], Path(sys.argv[2]))
    # gloo's threads live as long as the sharded model, and can abort an interpreter that exits.
    gc.collect()
    sys.exit(status)
