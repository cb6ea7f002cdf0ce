"""Times the explanation of infeasible jobs with 500 unlike tables, and plans with every fix."""

import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from planner import InfeasibleError, Rule, SolveOptions, Table, load_profile, plan

_GIB = 2**30


def _tables(gib: float) -> list[Table]:
    random = np.random.default_rng(0)
    dims = random.choice([32, 64, 128, 256], 500)
    shares = 10 ** random.uniform(0, 2.5, 500)
    rows = shares / shares.sum() * gib * _GIB / (4 * dims)
    ids = random.choice([1, 1, 3, 10, 50], 500)
    return [
        Table(f"t{index}", int(rows[index]) + 100, int(dims[index]), pooling_factors=ids[index])
        for index in range(500)
    ]


def _jobs() -> Iterator[tuple[str, dict[str, Any]]]:
    roomy, large = _tables(300), _tables(1300)
    harmless = {table.name: "*:fused|dense" for table in roomy}
    huge = Table("huge", 100 * _GIB // 512, 128)
    thirds = [Table(f"big{index}", 25 * _GIB // 512, 128) for index in range(33)]
    yield (
        "one table too large",
        {"tables": [*roomy, huge], "constraints": {**harmless, "huge": "tw:fused"}},
    )
    yield "memory, one rule", {"tables": large, "constraints": {"*": "*:fused"}}
    yield "memory, 500 rules", {"tables": large, "constraints": harmless}
    yield "memory, use", {"tables": large, "use": "*:fused|dense"}
    small_hosts = load_profile("a100-80gb").replace(host_memory="64GiB")
    yield "memory, no rule", {"tables": large, "hardware": small_hosts}
    yield (
        "packing",
        {"tables": _tables(30)[:467] + thirds, "constraints": {"big*": "tw", "*": "*:fused"}},
    )
    pinned = {name: Rule(ranks=[3], apart="hot") for name in ("t7", "t9")}
    yield "pins and apart", {"tables": roomy, "constraints": {**harmless, **pinned}}
    grouped = {"t1??": Rule(together="a"), "t2??": Rule(together="a"), "*": "*:fused"}
    yield "together", {"tables": roomy, "constraints": grouped}
    yield "ascend-910b", {"tables": _tables(300), "hardware": "ascend-910b", "world_size": 4}


def main() -> None:
    print("| Job | Seconds | Rules in the clash | Proven minimal | Fixes |\n|---|--:|--:|---|--:|")
    for name, job in _jobs():
        if name not in (sys.argv[1:] or [name]):
            continue
        job = {"hardware": "a100-80gb", "world_size": 16, "optimizer": "sgd", **job}
        start = time.perf_counter()
        try:
            plan(**job)
        except InfeasibleError as error:
            seconds = time.perf_counter() - start
            rules = sum(conflict.rule is not None for conflict in error.conflicts)
            minimal = "Yes" if error.minimal else "No"
            print(f"| {name} | {seconds:.1f} | {rules} | {minimal} | {len(error.fixes)} |")
            print(error, file=sys.stderr)
            for fix in error.fixes:
                plan(**{**job, **fix.arguments}, options=SolveOptions(gap=0.99))
        else:
            raise AssertionError(f"{name} has a plan")


if __name__ == "__main__":
    main()
