"""The solver against an exhaustive search that knows only the verifier and the cost model."""

from collections import Counter
from itertools import product

import pytest

from constraints.vocabulary import OBJECTIVES
from planner import Rule, Table, load_profile
from planner.verify import fault_messages
from support.brute_force import (
    SLACK,
    THEMES,
    Oracle,
    assert_solver_agrees,
    batches,
    cases,
    usual_cases,
    with_cluster,
)
from support.jobs import gpu, problem_for

pytestmark = pytest.mark.slow

MODELS = [f"{model} on {device}" for model in ("auto", "torchrec") for device in ("cuda", "cpu")]
# The fewest of the usual problems whose best plan each feature must shape.
SHAPED = {
    **{f"{model}, {what}": 10 for model in MODELS for what in (*OBJECTIVES, "several types")},
    **dict.fromkeys(["the objective", "collections of unlike types", "offloading"], 50),
    **dict.fromkeys(["device memory", "host memory", "unlike hosts"], 20),
    **dict.fromkeys(["skew", "cache sizes", "padded caches", "together"], 10),
    **dict.fromkeys(["pins", "apart", "towers", "one type", "margins", "padding overflows"], 4),
    **dict.fromkeys(["mean pooling", "sequences", "16-bit outputs", "empty CPU shards"], 4),
}


@pytest.mark.parametrize(
    ("theme", "batch"),
    [(one, batch) for one in ("awkward", "bonded", "offloaded") for batch in batches(THEMES[one])],
)
def test_the_optimum_the_bound_and_infeasibility_agree(theme, batch):
    for label, oracle in cases(theme, batch):
        assert_solver_agrees(label, oracle)


def twin_for_an_exchange(**model):
    """The first table's two blocks leave a rank without 16-bit outputs of its type."""
    tables = [
        Table("t0", 23, 16, pooling_factors=20, is_weighted=True),
        Table("t1", 101, 8, pooling_factors=[3, 0.5], feature_names=["a", "b"], is_weighted=True),
    ]
    rules = {
        "*": Rule(min_partition=8, output_dtype="fp16"),
        "t0": Rule("column_wise:fused_uvm_caching"),
        "t1": Rule("table_wise|column_wise:fused"),
    }
    return problem_for(tables, gpu(), 3, 3, "adagrad", rules, 2, **model)


def twin_for_empty_shards(**model):
    """On CPUs, the first table's empty shards need a neighbour of their own type."""
    tables = [Table("t0", 1, 8, pooling_factors=0.5), Table("t1", 101, 8, pooling_factors=1)]
    rules = {
        "*": Rule(min_partition=8),
        "t0": Rule("grid_shard:fused"),
        "t1": Rule("table_wise|row_wise|table_row_wise|grid_shard:fused"),
    }
    return problem_for(tables, load_profile("cpu"), 3, 3, "adagrad", rules, 2, **model)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("cost_model", ["torchrec", "auto"])
@pytest.mark.parametrize("problem", [twin_for_an_exchange, twin_for_empty_shards])
def test_they_agree_where_only_the_twin_of_a_simpler_type_fits(problem, cost_model, objective):
    oracle = Oracle(problem(cost_model=cost_model, objective=objective))
    assert oracle.fastest
    assert not any(oracle.plans(where=oracle.twins == 0))
    assert_solver_agrees(problem.__name__, oracle)


@pytest.mark.parametrize("theme", THEMES)
def test_the_oracle_finds_the_plans_that_trying_each_one_finds(theme):
    for label, oracle in sorted(cases(theme, 0), key=lambda one: len(one[1].step_ms))[:2]:
        valid = {p for p in product(*oracle.options) if not fault_messages(oracle.problem, p)}
        assert {plan.placements for plan in oracle.plans()} == valid, label


def changed(problem, part=None, **fields):
    """With these fields in every entry, or in its table or rule."""
    entries = (
        entry.model_copy(
            update={part: getattr(entry, part).model_copy(update=fields)} if part else fields
        )
        for entry in problem.entries
    )
    return problem.model_copy(update={"entries": tuple(entries)})


def without_each_feature(problem):
    other = next(one for one in OBJECTIVES if one != problem.objective)
    speeds = problem.cluster.host_speeds
    return {
        "the objective": problem.model_copy(update={"objective": other}),
        "unlike hosts": with_cluster(problem, host_speeds=speeds[:1] * len(speeds)),
        "device memory": with_cluster(problem, device_memory=(2**50,)),
        "host memory": with_cluster(problem, host_memory=(2**50,)),
        "pins": changed(problem, "rule", ranks=None),
        "together": changed(problem, "rule", together=None),
        "apart": changed(problem, "rule", apart=None),
        "towers": changed(problem, wrapper=None),
        "one type": problem if problem.mixes_types else problem.model_copy(update={"use": None}),
        "mean pooling": changed(problem, "table", pooling="sum"),
        "sequences": changed(problem, "table", sequence=False),
        "16-bit outputs": changed(problem, "rule", output_dtype=None),
        "skew": changed(problem, skew=None),
    }


def what_shapes_the_best_plan(oracle):
    """Mostly: whether another plan would beat it, were the feature not there."""
    problem, (index, placements, usage) = oracle.problem, oracle.fastest
    found = {}
    for name, other in without_each_feature(problem).items():
        if other != problem:
            without = Oracle(other, oracle.options)
            faster = without.step_ms * SLACK < without.step_ms[index]
            found[name] = any(without.plans(where=faster))
    types = {}
    for table, placement in zip(oracle.traits, placements, strict=True):
        types.setdefault(table.collection, set()).add(placement.sharding_type)
    model = f"{problem.cost_model} on {problem.cluster.device}"
    refusals = str(
        [oracle.faults[i] for i in oracle.faults if oracle.step_ms[i] * SLACK < usage.step_ms]
    )
    return found | {
        f"{model}, {problem.objective}": True,
        f"{model}, several types": max(map(len, types.values())) > 1,
        "collections of unlike types": len(set(map(frozenset, types.values()))) > 1,
        "margins": oracle.preferred.usage.step_ms > usage.step_ms * SLACK,
        "offloading": oracle.offloaded[index] > 0,
        "padded caches": usage.memory.device.sum() > oracle.device_bytes[index].sum(),
        "padding overflows": "of device memory" in refusals,
        "empty CPU shards": "empty shard" in refusals,
        "cache sizes": any(one.load_factor not in (None, 0.2) for one in placements),
    }


def test_most_problems_have_a_plan_and_each_feature_shapes_some():
    oracles = [oracle for _, oracle in usual_cases()]
    feasible = [oracle for oracle in oracles if oracle.fastest]
    assert len(oracles) >= 300
    assert 0.75 * len(oracles) <= len(feasible) <= len(oracles) - 20
    counts = Counter()
    for oracle in feasible:
        counts.update({name: int(on) for name, on in what_shapes_the_best_plan(oracle).items()})
    assert not {name: counts[name] for name, least in SHAPED.items() if counts[name] < least}
