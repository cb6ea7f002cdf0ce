"""A plan changes a job's speed and memory, and not the model that it trains."""

import os
from collections import Counter
from random import Random

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import nn
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from constraints.vocabulary import ROW_SPLIT_TYPES, SHARDING_TYPES
from planner import Plan, Rule, Table
from planner.problem.result import column_blocks
from planner.runtime.reading.fused_params import fused_optimizer
from planner.verify import fault_messages
from support import initialisers
from support.jobs import placed, quick_plan
from support.models import Model, loss_of, whole_state
from support.random_jobs import random_tables
from support.ranks import run_on_ranks

pytestmark = pytest.mark.slow

RECIPES = (
    "accumulation",
    "clipping",
    "scaling",
    "no division",
    "called twice",
    "short last batch",
    "warm-up",
    "evaluation",
    "fused clipping",
    "weight decay",
)
# Of jobs with column shards.
STARTS = ("one seed", "own seeds", "given start", "drawn start")
STEPS = 3


class WithHead(Model):
    """Its dense layer is on the meta device too, and its gradients depend on its outputs."""

    def __init__(self, job):
        super().__init__(job.tables, seed=job.seeds[dist.get_rank()], frozen=job.frozen)
        self.head = nn.Linear(1, 1, device="meta")
        initialisers.give_init_fns(self, job.init_fns)

    def forward(self, *batches):
        outputs = [Model.forward(self, batch) for batch in batches]
        return sum(
            loss_of({key: self.head(value[..., None]).tanh() for key, value in one.items()})
            for one in outputs
        )


class Job:
    """A random model and recipe. Every rank draws the same."""

    def __init__(self, seed):
        random = self.random = Random(seed)
        self.tables = random_tables(random, "ab"[: random.randint(1, 2)], 3)
        self.init_fns = random.choices(initialisers.EXACT + initialisers.RANDOM, k=len(self.tables))
        self.frozen = [f"{t.module}.{t.name}" for t in self.tables[1:] if random.random() < 0.1]
        self.recipe = {name for name in RECIPES if random.random() < 0.5}
        self.optimizer = random.choice(["sgd", "adagrad", "rowwise_adagrad"])
        if self.optimizer != "rowwise_adagrad":
            self.recipe.discard("weight decay")
        self.seeds = [seed + rank * (seed % 2) for rank in range(dist.get_world_size())]
        params = {"optimizer": fused_optimizer(self.optimizer), "learning_rate": 0.2, "eps": 0.1}
        if "fused clipping" in self.recipe:
            params |= {"gradient_clipping": True, "max_gradient": 0.01}
        if "weight decay" in self.recipe:
            mode = random.choice([WeightDecayMode.L2, WeightDecayMode.DECOUPLE])
            params |= {"weight_decay": 0.1, "weight_decay_mode": mode}
        self.sharders = [EmbeddingBagCollectionSharder(params), EmbeddingCollectionSharder(params)]

    def plans(self, local):
        """Two with random placements, of those that the verifier accepts."""
        world, rule = dist.get_world_size(), Rule(sharding_types=SHARDING_TYPES, min_partition=4)
        whole = quick_plan(
            WithHead(self),
            "cpu",
            world,
            local_world_size=local,
            sharders=self.sharders,
            constraints={"*": Rule("table_wise", pooling_factors=1)},
        )._result
        entries = tuple(entry.model_copy(update={"rule": rule}) for entry in whole.problem.entries)
        problem = whole.problem.model_copy(update={"entries": entries})
        for _ in range(2):
            placements = list(whole.placements)
            for index in [*range(len(entries))] * 2:
                tried = list(placements)
                tried[index] = self._placement(entries[index].table, world, local)
                placements = placements if fault_messages(problem, tried) else tried
            changes = {"problem": problem, "placements": tuple(placements)}
            yield Plan(whole.model_copy(update=changes), self.sharders)

    def _placement(self, table, world, local):
        random, first = self.random, self.random.randrange(0, world, local)
        host = range(first, first + local)
        ranks = {"data_parallel": range(world), "table_wise": [random.randrange(world)]}
        # The choices that are left out do change the updates, and so are opt-in.
        if not (table.pooling == "mean" and "fused clipping" in self.recipe):
            ranks |= {"row_wise": range(world), "table_row_wise": host}
        if self.optimizer != "rowwise_adagrad":
            ranks["column_wise"] = random.choices(range(world), k=2)
            ranks["table_column_wise"] = random.choices(host, k=2)
            ranks["grid_shard"] = range(world)
        kind = random.choice([*ranks, "data_parallel"])
        return placed(table, kind, ranks[kind])

    def train(self, result, uneven):
        """The whole model's state at the start and at the end."""
        recipe, rank, model = self.recipe, dist.get_rank(), WithHead(self)
        set_gradient_division("no division" not in recipe)
        sharded = result.shard(model)
        optimizer = result.make_optimizer(sharded, lambda params: torch.optim.SGD(params, lr=0.05))
        if "warm-up" in recipe:
            optimizer = WarmupOptimizer(optimizer, [WarmupStage(WarmupPolicy.LINEAR, 4, 0.1)], 0.2)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, enabled="scaling" in recipe)
        first, numbers = whole_state(sharded), iter(range(99))
        for step in range(STEPS):
            short = step == STEPS - 1 and "short last batch" in recipe
            form = {"samples": 1, "uneven": uneven} if short else {}
            for _ in range(2 if "accumulation" in recipe else 1):
                calls = range(2 if "called twice" in recipe else 1)
                batches = [model.batch(next(numbers), rank, **form) for _ in calls]
                scaler.scale(sharded(*batches)).backward()
            if "clipping" in recipe:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(sharded.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if "evaluation" in recipe:
                with torch.no_grad():
                    sharded(model.batch(next(numbers), rank))
        return first, whole_state(sharded)


def train_pairs_of_plans(seeds, local):
    """Counts the pairs in which each type, recipe and kind of start was put to the test."""
    seen = Counter()
    for seed in seeds:
        job = Job(seed)
        plans = list(job.plans(local))
        kinds = [[one.sharding_type for one in plan._result.placements] for plan in plans]
        # gloo cannot reduce row shards over batches whose sizes differ by rank.
        uneven = not {*kinds[0], *kinds[1]} & set(ROW_SPLIT_TYPES)
        (first, last), (other_first, other_last) = (job.train(plan, uneven) for plan in plans)
        case = f"seed {seed}: {job.optimizer}, {sorted(job.recipe)}, {kinds}"
        # One FP16 weight that rounds the other way reaches all others through the dense layer.
        tolerance = 4e-3 if any(table.dtype == "fp16" for table in job.tables) else 1e-5
        torch.testing.assert_close(first, other_first, atol=0, rtol=0, msg=f"{case}\n{{}}".format)
        torch.testing.assert_close(
            last, other_last, atol=tolerance, rtol=tolerance, msg=f"{case}\n{{}}".format
        )
        moved = [
            (last[name] - first[name]).abs().max() > 10 * tolerance
            for table in job.tables
            for name in last
            if name.startswith(f"{table.module}.") and name.endswith(f".{table.name}.weight")
        ]
        changes = [{*pair} for *pair, own in zip(*kinds, moved, strict=True) if own]
        changed = {kind for pair in changes if len(pair) == 2 for kind in pair}
        seen.update([*changed, *(job.recipe if "data_parallel" in changed else ())])
        seen["uneven batch"] += uneven and "short last batch" in job.recipe and bool(changed)
        split = [
            init_fn
            for plan in plans
            for init_fn, one in zip(job.init_fns, plan._result.placements, strict=True)
            if column_blocks(one, plan._result.problem.cluster) > 1
        ]
        if split:
            seen.update(["split columns", "one seed" if len({*job.seeds}) == 1 else "own seeds"])
            seen.update(
                {"given start" if f in initialisers.EXACT else "drawn start" for f in split}
            )
    return seen


@pytest.mark.parametrize(("world", "first", "count", "least"), [(2, 2000, 24, 2), (4, 4010, 8, 1)])
def test_random_models_end_with_equal_weights_under_any_two_plans(world, first, count, least):
    count = int(os.environ.get("SHARDPLAN_RANDOM_JOBS", count))
    seeds = range(first, first + count)
    seen = run_on_ranks(train_pairs_of_plans, seeds, 2, world=world, local=2)[0]
    assert seen["data_parallel"] >= count / 3
    assert seen["split columns"] >= count / 4
    wanted = (*RECIPES, *SHARDING_TYPES, *STARTS, "uneven batch")
    assert [name for name in wanted if seen[name] < least] == []


def test_row_shards_of_a_mean_under_fused_clipping_are_opt_in():
    model = Model([Table("mean", 10**7, 4, pooling="mean")])

    def planned(clipping, kind=None):
        sharders = [EmbeddingBagCollectionSharder({"gradient_clipping": clipping})]
        rules = {"*": Rule(kind, pooling_factors=500)}
        return quick_plan(model, sharders=sharders, constraints=rules)

    assert planned(False).tables.sharding_type[0] in ROW_SPLIT_TYPES
    assert planned(True).tables.sharding_type[0] not in ROW_SPLIT_TYPES
    assert any("clip a mean's gradient" in text for text in planned(True, "row_wise").warnings)
