"""Choices that change training, or that torchrec seldom runs, come only when asked or needed."""

import re

import pytest

from constraints.vocabulary import ROW_COUPLED_OPTIMIZERS
from planner import InfeasibleError, Plan, Rule, Table, sweep
from planner.pipeline import solve_problem
from planner.problem.options import SolveOptions
from planner.problem.problem import Sharder
from planner.problem.release import Release
from planner.verify import fault_messages
from support.jobs import choices, gpu, placed, problem_for, quick_plan, sized

BUSY = Table("busy", 10**7, 128, pooling_factors=1)
TWO_HOSTS = {"world_size": 16, "local_world_size": 8, "batch_size": 4096, "optimizer": "sgd"}
HEAVY = Table("heavy", 10**7, 128, pooling_factors=30)
COLUMNS = "column_wise|table_wise"


def kind(result):
    return result.tables.sharding_type[0]


def width(result):
    return result.tables.shard_columns[0]


@pytest.mark.parametrize(
    "job",
    [
        {},
        {"use": "*:fused"},
        {"use": ["grid_*", "*_wise"]},
        {"use": {"mix_types": False}},
        {"constraints": {"*": "*_shard|*_wise"}},
        {"constraints": {"*": {"sharding_types": ["*"]}}},
        {"constraints": {"*": Rule(min_partition=32)}},
        {"policy": "headroom"},
    ],
    ids=str,
)
def test_grid_shard_is_not_opened_by_default_or_by_a_wildcard(job):
    result = quick_plan([HEAVY], **TWO_HOSTS, **job)
    assert kind(result) != "grid_shard"
    saved = sweep(result.to_json(), over={"batch_size": [4096]}).plans[0]
    assert kind(saved) != "grid_shard"


@pytest.mark.parametrize(
    "job",
    [
        {"use": ["*", "grid_shard"]},
        {"use": "grid|tw"},
        {"constraints": {"heavy": "grid|*_wise"}},
        {"constraints": {"*": "*_wise", "heavy": {"sharding_types": ["grid_shard", "row_wise"]}}},
    ],
    ids=str,
)
def test_its_name_opens_it(job):
    result = quick_plan([HEAVY], **TWO_HOSTS, **job)
    assert kind(result) == "grid_shard"
    assert result.warnings == []
    assert kind(sweep(result.to_json(), over={"batch_size": [4096]}).plans[0]) == "grid_shard"


def test_a_plan_says_what_opening_would_gain_and_how():
    closed = quick_plan([HEAVY], **TWO_HOSTS)
    (hint,) = closed.warnings
    gain, use = re.search(r"(\d+)% shorter.*pass use=(\[.*\])", hint).groups()
    opened = quick_plan([HEAVY], **TWO_HOSTS, use=eval(use))
    assert 1 - opened.step_ms / closed.step_ms == pytest.approx(int(gain) / 100, abs=0.01)
    assert "opt-in" in str(closed.explain("heavy"))


def test_a_small_gain_is_not_mentioned():
    tables = [Table(f"t{n}", 10**6, 32, pooling_factors=1) for n in range(32)]
    assert quick_plan(tables, **TWO_HOSTS).warnings == []


@pytest.mark.parametrize("optimizer", ROW_COUPLED_OPTIMIZERS)
def test_a_row_coupled_optimizer_keeps_rows_whole(optimizer):
    assert width(quick_plan([BUSY], world_size=4, optimizer="adagrad")) < 128
    assert width(quick_plan([BUSY], world_size=4, optimizer=optimizer)) == 128


@pytest.mark.parametrize(
    "job",
    [
        {"use": COLUMNS},
        {"constraints": {"busy": COLUMNS}},
        {"constraints": {"busy": Rule(min_partition=32)}},
    ],
    ids=str,
)
def test_a_name_or_min_partition_opens_column_splits_with_a_warning(job):
    result = quick_plan([BUSY], world_size=4, optimizer="rowwise_adagrad", **job)
    assert width(result) == 32
    assert "splitting columns changes the updates" in result.warnings[0]


def test_only_the_table_that_needs_a_split_gets_one():
    tables = [Table("wide", 1000, 4096, pooling_factors=0.01), BUSY]
    result = quick_plan(tables, **TWO_HOSTS | {"optimizer": "rowwise_adagrad"})
    assert kind(result) != "grid_shard"
    assert result.tables.shard_columns.tolist()[1] == 128
    assert re.match("No plan was found without opt-in.*: 'wide'.$", result.warnings[0])


def test_columns_are_split_where_whole_tables_cannot_be_packed():
    tables = [sized(name, 9) for name in "abc"]
    rules = {"*": "table_w*|col*:fused"}
    result = quick_plan(tables, gpu(), optimizer="rowwise_adagrad", constraints=rules)
    assert result.tables.shard_columns.min() == 32
    assert any(text.startswith("No plan was found without") for text in result.warnings)


def test_offloading_comes_before_a_change_of_training():
    job = {"optimizer": "rowwise_adagrad", "constraints": {"t": "table_w*|col*"}}
    result = quick_plan([sized("t", 20)], gpu(), **job)
    assert width(result) == 64
    assert "uvm" in choices(result)["t"]


def test_a_previous_plan_keeps_its_splits_and_opens_no_others():
    job = {"world_size": 4, "optimizer": "rowwise_adagrad"}
    old = quick_plan([BUSY], **job, use=COLUMNS)
    new = quick_plan([BUSY, HEAVY], **job, previous=old)
    assert new.tables.shard_columns.tolist() == [32, 128]


@pytest.mark.parametrize(
    ("optimizer", "params"),
    [("lamb", {}), ("sgd", {"gradient_clipping": True}), ("rowwise_adagrad", {"max_norm": 1.0})],
)
def test_a_replica_that_would_train_otherwise_is_opt_in(optimizer, params):
    def planned(optimizer, params):
        problem = problem_for([Table("t", 8, 64)], gpu(), optimizer=optimizer)
        problem = problem.model_copy(update={"pooled_sharder": Sharder(fused_params=params)})
        return kind(Plan(solve_problem(problem, SolveOptions(), [])))

    assert planned("adagrad", {}) == "data_parallel"
    assert planned(optimizer, params) != "data_parallel"


def test_on_cpus_row_shards_are_opt_in_as_they_need_equal_batches():
    tables = [Table("t", 10**6, 16, pooling_factors=100)]
    assert kind(quick_plan(tables, "cpu")) == "table_wise"
    named = quick_plan(tables, "cpu", optimizer="sgd", use=["*", "row_wise"])
    assert kind(named) == "row_wise"
    assert "same batch size" in named.warnings[0]


@pytest.mark.parametrize(
    "told", [{"variable_batch": True}, {"constraints": {"t": Rule(batch_sizes=64)}}], ids=str
)
@pytest.mark.parametrize(
    ("hardware", "choice", "ranks"), [("h100", "grid_shard", [0, 1]), ("cpu", "dp", [0, 1])]
)
def test_variable_batches_rule_out_what_cannot_run_them(told, hardware, choice, ranks):
    tables = [Table("t", 1000, 64)]
    with pytest.raises(InfeasibleError, match="cannot run variable batches"):
        quick_plan(tables, hardware, use=choice, **told)
    allowed = quick_plan(tables, hardware, use=choice, **told | {"variable_batch": False})._result
    problem = allowed.problem.model_copy(update={"variable_batch": True})
    assert "variable batches" in fault_messages(problem, allowed.placements)[0]


@pytest.mark.parametrize(
    ("optimizer", "size", "warned"), [("adagrad", 512, 0), ("sgd", 512, 0), ("adagrad", 64, 1)]
)
def test_batch_sizes_imply_no_variable_batch_that_is_not_or_cannot_be_one(optimizer, size, warned):
    job = {"optimizer": optimizer, "constraints": {"t": Rule(batch_sizes=size)}}
    found = quick_plan([Table("t", 1000, 64)], use="grid_shard", **job)
    assert kind(found) == "grid_shard"
    assert sum("Set variable_batch" in text for text in found.warnings) == warned


def test_variable_batches_leave_replicas_to_gpus():
    assert kind(quick_plan([Table("t", 8, 64)], variable_batch=True)) == "data_parallel"


@pytest.mark.parametrize(("sequence", "widest"), [(False, 1024), (True, 2048)])
def test_an_old_release_has_narrower_pooled_shards(sequence, widest):
    table = Table("t", 10**6, 2048, sequence=sequence)
    problem = problem_for([table], gpu(), 1)
    problem = problem.model_copy(update={"release": Release(name="old", widest_pooled_shard=1024)})
    assert width(Plan(solve_problem(problem, SolveOptions(), []))) == widest
    assert bool(fault_messages(problem, [placed(table, "table_wise", [0])])) != sequence


@pytest.mark.parametrize(("floor", "block"), [(32, 32), (33, 48), (10, 12), (200, 96)])
def test_an_exact_partition_is_the_first_width_that_divides_the_table(floor, block):
    problem = problem_for(
        [Table("t", 99, 96)], gpu(), 1, rules={"t": Rule("cw", min_partition=floor)}
    )
    exact = problem.model_copy(update={"exact_partition": True})
    assert width(Plan(solve_problem(problem, SolveOptions(), []))) == 96
    assert width(Plan(solve_problem(exact, SolveOptions(), []))) == block
