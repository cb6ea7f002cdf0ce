"""Hand-placed plans of every kind that a view must show."""

from pathlib import Path

from planner import Plan, Rule, Table, load_profile
from planner.problem.reserve import reserve_of, with_reserve
from support.jobs import gpu, placed, problem_for, sized, unverified

HOSTILE = [
    "<script>alert(1)</script>",
    "$x^$ and $\\frac$",
    "\x1b[31m\n[bold]red\u202e",
    "用户" * 60,
    "=cmd()",
    "007",
]


def by_hand(choices, hardware="a100-80gb", world=4, local=None, reserve=0.15, **arguments):
    """`choices` has a table, its `type:kernel` and its ranks in each item."""
    problem = problem_for([table for table, _, _ in choices], hardware, world, local, **arguments)
    placements = [placed(*choice) for choice in choices]
    return Plan(unverified(with_reserve(problem, reserve_of(problem, reserve, 0)), placements))


def changed(plan, **fields):
    return Plan(plan._result.model_copy(update=fields))


def under(plan, objective):
    return changed(plan, problem=plan._result.problem.with_objective(objective))


def with_margin(plan):
    problem = plan._result.problem
    cluster = problem.cluster.model_copy(update={"torchrec_margin": True})
    return changed(plan, problem=problem.model_copy(update={"cluster": cluster}))


def named(names):
    return by_hand([(Table(name, 1000, 64), "table_wise", [0]) for name in names], world=1)


_CACHE = {
    "stats": {"expected_lookups": 1e5, "miss_rate": 0.3, "cacheability": 0.3},
    "prefetch_pipeline": True,
    "load_factor": 0.2,
}
_OFFLOADED = by_hand(
    [
        (sized("cached", 20), "table_wise:fused_uvm_caching", [0]),
        (sized("far", 8, pooling_factors=50), "column_wise:fused_uvm", [2, 2]),
        (sized("forced", 1), "table_wise:fused_uvm", [3]),
        (sized("grid", 2), "grid_shard", range(4)),
        (Table("tiny", 10, 8), "data_parallel", range(4)),
    ],
    [gpu(40), load_profile("v100-32gb")],
    local=2,
    optimizer="adam",
    rules={"cached": {"cache_params": _CACHE}, "forced": Rule(enforce_hbm=True)},
)
# Rank 0 is the slowest at lookups, and rank 1 at sending outputs.
CROSSED = by_hand(
    [
        (Table("deep", 10**6, 32, pooling_factors=400), "table_wise", [0]),
        (Table("broad", 10**6, 512, pooling_factors=[1] * 4), "table_wise", [1]),
        (Table("even", 10**6, 16, pooling_factors=2), "row_wise", range(4)),
    ]
)
PLANS = {
    "saved": Plan.from_json(Path(__file__).parents[1] / "samples" / "plan-v1.json"),
    "offloaded": _OFFLOADED,
    "margin": with_margin(_OFFLOADED),
    "cpu": by_hand([(sized("a", 8), "row_wise", range(4))], "cpu", local=2),
    "hostile": named(HOSTILE),
    "idle": by_hand([(Table("a", 9, 8, pooling_factors=0), "table_wise", [1])]),
    "overflowing": by_hand(
        [(sized("a", 20), "table_wise", [1]), (sized("b", 1), "table_wise", [0])],
        gpu(16),
        reserve=0,
    ),
    "wide": by_hand(
        [(sized(f"rows{index}", 1), "row_wise", range(128)) for index in range(40)]
        + [(sized(f"whole{index}", index + 1), "table_wise", [index]) for index in range(40)],
        world=128,
        local=8,
    ),
}
# A collection for each name, so that there are many phases, and their names are the user's text.
_MODULES = by_hand(
    [
        (
            Table(f"t{index}", 1000, 64, module=name, pooling_factors=index + 1),
            "table_wise",
            [index % 4],
        )
        for index, name in enumerate(HOSTILE)
    ]
)
PLANS |= {
    f"{name}, phased": under(plan, "critical_path")
    for name, plan in {**PLANS, "crossed": CROSSED, "modules": _MODULES}.items()
    if name not in ("saved", "margin", "overflowing")
}
