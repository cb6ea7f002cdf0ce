"""A training job in torchrec's own terms, in which only the planner is swapped."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from support.models import loss_of


class StockJob:
    def __init__(self, source, planner):
        self.source, self.planner, sharders = source, planner, [EmbeddingBagCollectionSharder()]
        self.plan = planner.collective_plan(source, sharders, dist.GroupMember.WORLD)
        self.model = DistributedModelParallel(source, plan=self.plan, sharders=sharders)
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        wrapped = KeyedOptimizerWrapper(dense, lambda params: torch.optim.Adagrad(params, lr=0.1))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, wrapped])

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, folder):
        """From one checkpoint, or from one for the model and one for the optimizer."""
        state = self.state()
        if (folder / "model").exists():
            for name, part in state.items():
                dcp.load(part, checkpoint_id=folder / name)
        else:
            dcp.load(state, checkpoint_id=folder)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def train(self, batches, rank=None):
        """The outputs of each step. With `rank`, every rank takes that one's batches."""
        seen = []
        for step in batches:
            outputs = self.model(self.source.batch(step, dist.get_rank() if rank is None else rank))
            self.optimizer.zero_grad()
            loss_of(outputs).backward()
            self.optimizer.step()
            seen.append({name: value.detach() for name, value in outputs.items()})
        return seen
