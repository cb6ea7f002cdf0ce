"""A small job, whose checkpoints in tests/samples were written by release 1b914c0.

To write them again, call `write_checkpoints` on two ranks in that folder, under that release.
"""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from planner import Table
from support.jobs import quick_plan
from support.models import Model, loss_of

TABLES = [Table(name, 12, 4, pooling_factors=2) for name in "ab"]
# By optimizer. FBGEMM has no fused Adam for CPUs.
RULES = {
    "rowwise_adagrad": {"a": "row_wise", "b": "data_parallel"},
    "adam": {"*": "data_parallel"},
}
SAVED_STEPS = 2


class SmallJob:
    def __init__(self, optimizer):
        model = Model(TABLES, "cpu", optimizer)
        self.plan = quick_plan(model, "cpu", constraints=RULES[optimizer])
        self.model = self.plan.shard(model)
        self.optimizer = self.plan.make_optimizer(self.model, torch.optim.Adam)

    def state(self):
        self.optimizer.save_param_groups(True)
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, folder):
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def train(self, steps):
        for step in steps:
            loss_of(self.model(self.model.module.batch(step, dist.get_rank()))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


def write_checkpoints():
    for optimizer in RULES:
        job = SmallJob(optimizer)
        job.train(range(SAVED_STEPS))
        dcp.save(job.state(), checkpoint_id=f"checkpoint-1b914c0-{optimizer}")
