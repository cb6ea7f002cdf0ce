from itertools import permutations
from random import Random

import pytest

from constraints.vocabulary import OBJECTIVES
from planner import InputError, Table
from planner.io.job_flags import job_with_flags
from planner.problem.options import Policy
from planner.report.changes import changes_of
from support.brute_force import Oracle, batches, options_of, solved_within
from support.jobs import choices, gpu, problem_for, quick_plan, unverified

TYPES = ["table_wise", "row_wise", "column_wise", "data_parallel", "table_row_wise", "grid_shard"]


def small_problem(random, tables, **model):
    rules = {
        table.name: {
            "sharding_types": random.sample(TYPES, random.choice([2, 3])),
            "compute_kernels": ["fused", "dense"],
            "min_partition": random.choice([8, 32]) if table.embedding_dim < 32 else 32,
        }
        for table in tables
    }
    world, local = random.choice([(2, 2), (2, 1), (3, 3), (4, 2)])
    return problem_for(tables, gpu(), world, local, "sgd", rules, 16384, **model)


def in_every_order(placement, cluster):
    span = cluster.span(placement.sharding_type)
    blocks = [placement.ranks[i : i + span] for i in range(0, len(placement.ranks), span)]
    for order in sorted(set(permutations(blocks))):
        yield placement.model_copy(update={"ranks": sum(order, ())})


def moved(old, new):
    return sum(change.moved_bytes for change in changes_of(old, new))


def replanning(random, **model):
    """The best plan of a job, and the oracle of that job after a change."""
    tables = [
        Table(
            f"t{i}", random.choice([240, 6400, 300_000]), random.choice([16, 64]), pooling_factors=p
        )
        for i, p in enumerate(random.choices([1, 3, 20], k=4))
    ]
    before = Oracle(small_problem(random, tables[:3], **model))
    tables[1] = tables[1].model_copy(update={"num_embeddings": random.choice([6400, 400_000])})
    problem = small_problem(random, random.choice([tables[:3], tables[1:]]), **model)
    options = [
        [one for placement in own for one in in_every_order(placement, problem.cluster)]
        for own in options_of(problem)
    ]
    return unverified(before.problem, before.preferred.placements), Oracle(problem, options)


def moved_by_each_plan(old, oracle):
    def of_table(item):
        alone = oracle.problem.model_copy(update={"entries": (item.entry,)})
        return moved(old, unverified(alone, (item.placement,)))

    return oracle.total(of_table)


@pytest.mark.parametrize("batch", batches(1))
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("cost_model", ["torchrec", "auto"])
@pytest.mark.slow
def test_stable_moves_as_little_as_brute_force(cost_model, objective, batch):
    gains = 0
    for seed in range(15 * batch, 15 * batch + 15):
        random = Random(f"{cost_model} {objective} {seed}")
        old, oracle = replanning(random, cost_model=cost_model, objective=objective)
        slowdown, moves = random.choice([0.05, 0.5, 5]), moved_by_each_plan(old, oracle)
        least = moves[next(oracle.plans(moves, where=oracle.within(slowdown))).index]
        new = solved_within(f"seed {seed}", oracle, Policy("stable", slowdown, old))
        assert moved(old, new) == least, f"seed {seed}"
        gains += least < moves[oracle.fastest.index]
    # The usual batch must put the policy to work. A further one may not.
    assert batch or gains >= 3


def unlike_tables(count):
    random = Random(1)
    return [
        Table(
            f"t{index}",
            int(10 ** random.uniform(3, 7.3)),
            random.choice([32, 64, 128]),
            pooling_factors=random.choice([1, 1, 3, 10, 40]),
        )
        for index in range(count)
    ]


@pytest.fixture(scope="module")
def job():
    return {"world_size": 8, "batch_size": 4096, "optimizer": "rowwise_adagrad"}


@pytest.fixture(scope="module")
def old(job):
    return quick_plan(unlike_tables(120), **job)


@pytest.mark.slow
def test_one_table_added_to_120_moves_under_5_percent_of_the_weights(job, old):
    tables = [*unlike_tables(120), Table("new", 20_000_000, 128, pooling_factors=100)]
    new, fresh = (quick_plan(tables, **job, previous=previous) for previous in (old, None))
    weights = old.tables.weight_bytes.sum()
    assert old.diff(new).moved_bytes < 0.05 * weights < old.diff(fresh).moved_bytes
    assert new.step_ms <= 1.05 * fresh.step_ms * (1 + 1e-6)
    assert new.policy == "stable"
    assert not [warning for warning in new.warnings if "will not load" in warning]


@pytest.mark.parametrize("ids", [3, 10, 20, 40])
@pytest.mark.slow
def test_a_new_table_takes_no_twin_of_a_plainer_type(ids):
    tables = [Table(f"t{i}", 10**6, 64, pooling_factors=5) for i in range(16)]
    job = {"world_size": 8, "optimizer": "adagrad"}
    added = Table("new", 10**6, 128, pooling_factors=ids)
    new = quick_plan([*tables, added], **job, previous=quick_plan(tables, **job))
    assert not {"table_column_wise", "table_row_wise", "grid_shard"} & set(new.tables.sharding_type)


def test_an_unchanged_job_keeps_its_plan_and_takes_it_from_a_file(job, old, tmp_path):
    old.to_json(tmp_path / "old.json")
    again = quick_plan(unlike_tables(120), **job, previous=tmp_path / "old.json")
    assert again.fingerprint == old.fingerprint


HOT = [Table("hot", 10**6, 256, pooling_factors=50), Table("cold", 10**6, 32)]
SPLIT_ONLY = {"optimizer": "rowwise_adagrad", "use": "tw|cw:fused"}


def test_row_wise_state_keeps_its_column_blocks_unless_told_otherwise():
    old = quick_plan(HOT, world_size=2, **SPLIT_ONLY)
    kept, free = (
        quick_plan(HOT, world_size=8, previous=old, keep_optimizer_state=keep, **SPLIT_ONLY)
        for keep in (None, False)
    )
    assert kept.tables.num_shards.tolist() == old.tables.num_shards.tolist()
    assert "keep_optimizer_state=False lifts that" in kept.warnings[0]
    assert free.step_ms < 0.9 * kept.step_ms
    assert "will not load from an old checkpoint" in free.warnings[0]


def test_it_warns_of_the_state_that_a_rule_or_a_new_shape_loses_and_keeps_the_rest():
    tables = [Table(name, 1000, 64) for name in "abc"]
    old = quick_plan(tables, optimizer="adagrad", constraints={"*": "dp"})
    tables[1] = Table("b", 2000, 64)
    new = quick_plan(tables, optimizer="adagrad", constraints={"a": "rw"}, previous=old)
    assert choices(new)["c"] == "data_parallel:dense"
    warnings = " ".join(new.warnings)
    assert "number of column blocks: 'a'." in warnings
    assert "as they are: 'b'." in warnings


def test_it_warns_where_pooled_outputs_may_change_their_order():
    tables = [Table(name, 10**5, 64, pooling_factors=1) for name in "ab"]
    old = quick_plan(tables, optimizer="sgd", use="tw")
    assert quick_plan(tables, optimizer="sgd", use="tw", previous=old).warnings == []
    moved = quick_plan(tables, optimizer="sgd", constraints={"a": "rw"}, previous=old)
    assert "KeyedTensor.values()" in moved.warnings[0]


def test_state_is_lost_for_as_few_tables_as_memory_allows():
    tables = [Table(name, 2**22, 64, pooling_factors=500) for name in "abc"]
    job = {"optimizer": "adagrad", "use": "dp|rw:fused|dense", "slowdown": 1000}
    old = quick_plan(tables, gpu(13), constraints={"*": "dp"}, **job)
    new = quick_plan(tables, gpu(9.5), previous=old, **job)
    assert sorted(new.tables.sharding_type) == ["data_parallel", "data_parallel", "row_wise"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "stable"}, "Give previous"),
        ({"previous": {}}, "must be a Plan"),
        ({"previous": "nowhere.json"}, "Cannot read"),
    ],
)
def test_a_bad_previous_plan_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        quick_plan(HOT, **arguments)


def lost_state(result):
    return [warning for warning in result.warnings if "number of column blocks" in warning]


def test_narrow_column_blocks_are_kept_after_their_rule_has_gone():
    tables, job = [Table("a", 10**6, 32)], {"world_size": 4, "optimizer": "rowwise_adagrad"}
    rules = {"a": {"sharding_types": "cw", "min_partition": 8}}
    old = quick_plan(tables, constraints=rules, **job)
    new = quick_plan(tables, previous=old, **job)
    assert old.tables.num_shards.tolist() == new.tables.num_shards.tolist() == [4]
    assert (old.diff(new).moved_bytes, lost_state(new)) == (0, [])


@pytest.mark.parametrize(("rows", "kind"), [(10**6, "data_parallel"), (100, "row_wise")])
def test_state_comes_before_the_slowdown_where_types_may_not_mix(rows, kind):
    job = {"tables": [Table("a", rows, 32)], "hardware": "ascend-910b", "optimizer": "adagrad"}
    new = quick_plan(**job, previous=quick_plan(**job, use=kind))
    assert quick_plan(**job).tables.sharding_type.tolist() != [kind]
    assert (new.tables.sharding_type.tolist(), lost_state(new)) == ([kind], [])


@pytest.mark.parametrize(("old_rows", "old_optimizer"), [(10**6, "adam"), (1000, "adagrad")])
def test_no_time_is_paid_for_state_that_cannot_load_anyway(old_rows, old_optimizer):
    old = quick_plan([Table("a", old_rows, 128)], optimizer=old_optimizer, use="dp")
    job = {"tables": [Table("a", 10**6, 128, pooling_factors=1)], "optimizer": "adagrad"}
    new = quick_plan(**job, previous=old)
    assert new.step_ms <= 1.05 * quick_plan(**job).step_ms
    assert len(new.warnings) == 1


def test_a_previous_plan_of_other_tables_gets_a_warning():
    old, new = ([Table("a", 1000, 64, module=module)] for module in ("ebc", "sparse.ebc"))
    assert "nothing was kept" in " ".join(quick_plan(new, previous=quick_plan(old)).warnings)


def test_previous_overrides_the_policy_of_a_job_file(tmp_path):
    job, old = tmp_path / "job.yaml", tmp_path / "old.json"
    job.write_text("tables: {a: {num_embeddings: 1M, embedding_dim: 64}}\npolicy: simple")
    quick_plan(job).to_json(old)
    flagged = job_with_flags(job, hardware=["h100"], world_size=2, previous=old).arguments
    assert quick_plan(job, previous=old).policy == "stable"
    assert quick_plan(**flagged | {"tables": job}).policy == "stable"
    with pytest.raises(InputError, match="makes no use of previous"):
        quick_plan(job, previous=old, policy="simple")
