"""The solver against an exhaustive search that knows only the verifier and the cost model."""

import math
import os
from itertools import combinations_with_replacement, islice, product
from random import Random

import pytest

from constraints.vocabulary import COLUMN_SPLIT_TYPES, KERNELS
from planner import InfeasibleError, Plan, SolveOptions
from planner.candidates.menus import menus_of
from planner.cost.usage import usage_of
from planner.pipeline import solve_problem
from planner.solver import model
from planner.solver.engine import SOLVED, Engine
from planner.solver.patterns import PatternBound
from planner.solver.pooled_model import PooledModel
from planner.solver.space import Space
from planner.solver.state import State
from planner.traits import traits_of
from planner.verify import faults_of
from support.jobs import gpu, placed, problem_for
from support.random_jobs import random_rules, random_tables

KERNEL_RULES = [
    ["fused", "dense"],
    ["fused", "dense"],
    ["fused", "fused_uvm"],
    ["fused_uvm_caching"],
]
MOST_PLANS = 2500
# The best plan needs a type that is otherwise the twin of a simpler one.
TWINS_MATTER = [219, 550]


def every_placement(entry, cluster):
    table, rule = entry.table, entry.rule
    for kind, kernel in product(rule.sharding_types, rule.compute_kernels or KERNELS):
        span = cluster.span(kind)
        if (kind == "data_parallel") != (kernel == "dense"):
            continue
        most = (
            max(1, table.embedding_dim // rule.min_partition) if kind in COLUMN_SPLIT_TYPES else 1
        )
        for blocks in (n for n in range(1, most + 1) if table.embedding_dim % n == 0):
            for starts in combinations_with_replacement(range(0, cluster.world_size, span), blocks):
                ranks = [start + step for start in starts for step in range(span)]
                yield placed(table, f"{kind}:{kernel}", ranks)


def random_problem(seed):
    random = Random(seed)
    while True:
        tables = random_tables(random, "m", 4, dims=(8, 16))
        world, local = random.choice([(1, 1), (2, 2), (2, 1), (3, 3), (4, 2)])
        size = sum(table.num_embeddings * table.embedding_dim * 8 + 1500 for table in tables)
        hosts = [
            gpu(
                max(1024, size * random.choice([0.7, 1.1, 1.5, 2, 9]) / world) / 2**30,
                host_memory=int(size * random.choice([0.5, 1, 9])),
                memory_bandwidth=random.choice([2e12, 2e12, 1e11]),
            )
            for _ in range(world // local)
        ]
        hardware = hosts if random.random() < 0.5 else hosts[0]
        rules = random_rules(random, tables, KERNEL_RULES)
        problem = problem_for(tables, hardware, world, local, "adagrad", rules, batch=2)
        options = [list(every_placement(entry, problem.cluster)) for entry in problem.entries]
        if len(tables) > 1 and 1 < math.prod(map(len, options)) <= MOST_PLANS:
            return problem, options


def cheapest(problem, options):
    """Plans that also run on a CPU come first, as docs/solver.md says."""
    traits = traits_of(problem)
    plans = sorted(product(*options), key=lambda p: usage_of(p, traits, problem.cluster).step_ms)

    def preferred(placements):
        return all(
            "dense kernel pools" in f for f in faults_of(problem, placements, "cpu")
        ) and not any(
            e.table.sequence
            and p.compute_kernel == "dense"
            and len({o.compute_kernel for o in own}) > 1
            for e, p, own in zip(problem.entries, placements, options, strict=True)
        )

    for valid in (preferred, lambda placements: not faults_of(problem, placements)):
        for placements in plans:
            if valid(placements):
                return usage_of(placements, traits, problem.cluster).step_ms
    return None


def bounds_short_of_the_whole_model(problem, known_ms):
    """Each on its own, since the search would prove so small a problem without them."""
    menus = menus_of(problem, traits_of(problem), last_resort=True)
    engine = Engine(SolveOptions(), lambda cost_ms, bound_ms: None)
    state = State(Space(menus, problem.cluster, in_order=False), engine)
    inputs = (state.space, state.relaxation, state.relaxation.promising(known_ms), known_ms)
    pooled = PooledModel(*inputs)
    solver, status = engine.run(pooled.cp, 1.0)
    assert status in SOLVED
    yield solver.best_objective_bound * pooled.tick_ms
    yield from islice(PatternBound(*inputs).rounds(0.0), 50)


@pytest.mark.parametrize("batch", range(int(os.environ.get("SHARDPLAN_BRUTE_FORCE_BATCHES", 6))))
def test_the_optimum_the_bounds_and_infeasibility_agree(batch, monkeypatch):
    if batch % 2:
        monkeypatch.setattr(model, "_MANY_RANKS", 1)
    outcomes = set()
    for seed in [*range(25 * batch, 25 * batch + 25), *TWINS_MATTER[batch : batch + 1]]:
        problem, options = random_problem(seed)
        best = cheapest(problem, options)
        outcomes.add(best is None)
        try:
            result = solve_problem(problem, SolveOptions(), [])
        except InfeasibleError:
            assert best is None, f"seed {seed}"
            continue
        assert Plan(result).step_ms == pytest.approx(best, rel=1e-6), f"seed {seed}"
        assert result.lower_bound_ms <= best * (1 + 1e-9), f"seed {seed}"
        assert Plan(result).status == "optimal", f"seed {seed}"
        bounds = bounds_short_of_the_whole_model(problem, 1.3 * best)
        assert max(bounds) <= best * (1 + 1e-9), f"seed {seed}"
    assert outcomes == {True, False}
