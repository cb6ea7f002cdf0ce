"""Rehearsals on real gloo ranks: sound plans pass, and plans that are known to be wrong fail."""

import json
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torchrec.distributed.comm_ops import set_gradient_division
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

from constraints.vocabulary import OPTIMIZERS, SHARDING_TYPES
from planner import InfeasibleError, InputError, Plan, PlanningError, PlanningWarning, Rule, Table
from planner.runtime.rehearsal.starts import start_fault
from support.jobs import gpu, placed, problem_for, quick_plan, unverified
from support.models import Model
from support.ranks import run_on_ranks

pytestmark = pytest.mark.slow

ONE_OF_EACH = [Table(kind, 10**7 + 1, 64, pooling_factors=[1, 30]) for kind in SHARDING_TYPES]


def imported(tables, choices, hardware="cpu", **job):
    """A plan as another planner might make it."""
    placements = tuple(
        placed(table, *choice) for table, choice in zip(tables, choices, strict=True)
    )
    result = unverified(problem_for(tables, hardware, **job), placements)
    return Plan(result.model_copy(update={"imported": True}))


def mean_by_rows_beside_a_whole_table():
    tables = [Table("mean", 10**6, 16, pooling="mean"), Table("other", 10**6, 16)]
    return imported(tables, [("row_wise", [0, 1]), ("table_wise", [1])])


def rehearsed(result, **options):
    return result.rehearse(check=False, **options)


def test_every_type_matches_the_unsharded_tables_on_two_hosts():
    tables = [*ONE_OF_EACH, Table("history", 10**7, 32, sequence=True, pooling_factors=50)]
    rules = {kind: Rule(sharding_types=kind, min_partition=16) for kind in SHARDING_TYPES}
    result = quick_plan(
        tables, gpu(80), 4, local_world_size=2, optimizer="adagrad", constraints=rules
    )
    first, *others = run_on_ranks(rehearsed, result, world=4, local=2)
    frame = first.tables
    assert first.passed
    assert all(other.tables.equals(frame) for other in others)
    assert set(frame.verdict) == {"matches"}
    assert list(frame.sharding_type) == list(result.tables.sharding_type)
    assert frame.rows.max() < 1000
    assert "none of the cuda kernels" in first.notes[0]


def test_variable_batches_match_too():
    rules = {kind: kind for kind in ("table_wise", "row_wise", "data_parallel")}
    result = quick_plan(ONE_OF_EACH[:3], optimizer="adam", constraints=rules, variable_batch=True)
    assert set(run_on_ranks(rehearsed, result)[0].tables.verdict) == {"matches"}


def test_a_mean_table_split_by_rows_is_caught_spoiling_its_neighbour():
    found = run_on_ranks(rehearsed, mean_by_rows_beside_a_whole_table())[0]
    verdicts = dict(zip(found.tables.table, found.tables.verdict, strict=True))
    assert not found
    assert verdicts["other"] == "differs"
    assert "'other'" in str(found).splitlines()[0]


def raised_by(result):
    with pytest.raises(PlanningError) as raised:
        result.rehearse()
    return str(raised.value)


def test_a_failed_rehearsal_raises_on_every_rank():
    for text in run_on_ranks(raised_by, mean_by_rows_beside_a_whole_table()):
        assert "did not train as unsharded tables do" in text


def warned_of(result):
    state = torch.random.get_rng_state()
    if dist.get_rank():
        return result.rehearse()
    with pytest.warns(PlanningWarning, match="each column shard as a row of its own"):
        found = result.rehearse()
    assert torch.equal(state, torch.random.get_rng_state())
    return found


def test_a_column_split_under_rowwise_adagrad_differs_by_design():
    tables = [Table("wide", 10**6, 64)]
    result = imported(tables, [("column_wise", [0, 1])], optimizer="rowwise_adagrad")
    (row,) = run_on_ranks(warned_of, result)[0].tables.itertuples()
    assert row.verdict == "explained"
    assert row.weight_difference > 100 * row.tolerance


def rehearsed_all(results, gradient_division=True):
    set_gradient_division(gradient_division)
    return [rehearsed(result) for result in results]


def fused_with(tables, hardware, kind, **params):
    sharders = [EmbeddingBagCollectionSharder(params)]
    return quick_plan(Model(tables), hardware, sharders=sharders, constraints={"*": kind})


def test_sound_plans_pass_whatever_a_cpu_lacks_and_keep_a_replicas_optimizer():
    table, replicas = Table("a", 1000, 16, pooling_factors=3), {"*": "data_parallel"}
    history = Table("s", 1000, 16, sequence=True, pooling_factors=3)
    shared = Table("shared", 1000, 16, feature_names=["x", "y"])
    decay = {"weight_decay": 0.5, "weight_decay_mode": WeightDecayMode.L2}
    clipping = {"gradient_clipping": True, "max_gradient": 0.001}
    plans = [
        quick_plan([table], optimizer="adagrad", variable_batch=True),
        quick_plan([history], optimizer="sgd", variable_batch=True, use="table_wise"),
        quick_plan([history], constraints={"*": Rule("data_parallel", output_dtype="fp16")}),
        quick_plan([table], "cpu", optimizer="adam"),
        quick_plan([table], optimizer="adam", constraints=replicas),
        fused_with([shared], "h100", "tw", optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD, **decay),
        fused_with([Table("narrow", 1000, 16, dtype="fp16")], "h100", "tw", **clipping),
        quick_plan([table], optimizer="lamb", constraints=replicas),
        fused_with([Table("mean", 1000, 16, pooling="mean")], "h100", "rw", **clipping),
    ]
    found = run_on_ranks(rehearsed_all, plans, False)[0]
    assert [one.crash for one in found] == [None] * len(plans)
    assert [one.verdicts[0].verdict for one in found] == ["matches"] * 7 + ["explained"] * 2
    assert not any("adam" in note for one in found for note in one.notes)


def test_a_crash_of_the_planned_optimizer_shows_although_a_cpu_runs_another():
    tables = [Table("a", 1000, 16)]
    plans = [imported(tables, [("table_wise", [0])], "h100", optimizer=one) for one in OPTIMIZERS]
    found = dict(zip(OPTIMIZERS, run_on_ranks(rehearsed_all, plans)[0], strict=True))
    assert [name for name in OPTIMIZERS if not found[name]] == ["lars_sgd"]
    assert "Getting optimizer state lars_sgd" in found["lars_sgd"].crash
    assert "fused lars_sgd" in found["lars_sgd"].faults[0]
    with pytest.raises(InfeasibleError, match="cannot shard a table under fused lars_sgd"):
        quick_plan(tables, optimizer="lars_sgd", use="*:fused")


def rehearsed_with_torchrecs_start(result):
    """Each rank then runs the init_fn on its own shards, as without `shard()`."""

    def by_shard(tables, *_):
        for table in tables:
            for shard, _, _ in table.shards:
                with suppress(RuntimeError):
                    table.config.init_fn(shard)

    with mock.patch("planner.runtime.initialising.weights.start_tables", by_shard):
        return rehearsed(result)


def test_tables_that_start_otherwise_than_unsharded_ones_are_caught():
    tables = [Table(name, 1000, 16) for name in ("drawn", "copied", "whole")]
    choices = [("column_wise", [0, 1]), ("row_wise", [0, 1]), ("table_wise", [0])]
    found = run_on_ranks(rehearsed_with_torchrecs_start, imported(tables, choices))[0]
    assert list(found.tables.verdict) == ["differs", "differs", "matches"]
    assert "'drawn', 'copied' did not start as unsharded tables do" in str(found)
    assert "a table of its shape" in found.verdicts[0].cause


def test_twin_shards_and_unequal_replicas_are_wrong_starts():
    first = torch.zeros(2, 8)
    block, other = np.random.default_rng(0).uniform(3, 4, (2, 2, 4))
    assert not start_fault(0, first, [(0, 0, block), (0, 4, other)])
    assert "copies of each other" in start_fault(0, first, [(0, 0, block), (0, 4, block)])
    assert "different weights" in start_fault(0, first, [(0, 0, block), (0, 0, other)])


def test_a_large_plan_is_folded_onto_the_running_ranks_and_sampled():
    tables = [Table(f"t{i}", 10 ** (2 + i % 7), 16 << i % 4, pooling_factors=3) for i in range(60)]
    result = quick_plan(tables, "h100", 64)
    found = run_on_ranks(rehearsed_few, result)[0]
    ran = found.tables[found.tables.verdict == "matches"]
    assert found.passed
    assert len(ran) == 12
    assert set(ran.sharding_type) == set(result.tables.sharding_type)
    assert any("folded onto 1 of 2" in note for note in found.notes)


def rehearsed_few(result):
    return rehearsed(result, max_tables=12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tables": 0}, "max_tables must be"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda"}, "The plan is for cpu"),
    ],
)
def test_bad_arguments_are_refused_before_any_rank_starts(options, message):
    with pytest.raises(InputError, match=message):
        quick_plan([Table("a", 10, 8)], "cpu").rehearse(**options)


def command(result, folder, *launcher):
    result.to_json(folder / "plan.json")
    line = [sys.executable, *launcher, "-m", "planner", "rehearse", "plan.json", "--json"]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)


def test_the_command_starts_its_own_ranks_and_exits_with_5_for_a_wrong_plan(tmp_path):
    ran = command(mean_by_rows_beside_a_whole_table(), tmp_path)
    assert (ran.returncode, json.loads(ran.stdout)["passed"]) == (5, False)


def test_the_command_joins_the_ranks_of_torchrun(tmp_path):
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    ran = command(quick_plan(ONE_OF_EACH[:2], "cpu"), tmp_path, *torchrun.split())
    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["passed"]
