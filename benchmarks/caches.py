"""Caches sized from statistics against fixed ones of 20%, on held-out traffic. All is simulated.

python -m benchmarks.caches [JOB ...]
"""

import sys
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from benchmarks.jobs import job_profile, published_jobs
from benchmarks.simulated_cache import Step, simulated_miss_rates
from benchmarks.traffic import Traffic
from planner import Plan, Rule, Statistics, Table, plan
from planner.cost.shared_caches import pooled_miss_rates, step_ms_at
from planner.cost.usage import usage_of
from planner.problem.traits import Traits, traits_of

# The tables of a published job, what rows and batches are divided by, and whether ids are sorted.
JOBS = {
    "mlperf": ("mlperf-4-offload", 100, False),
    "mlperf-sorted": ("mlperf-4-offload", 100, True),
    "kaggle": ("kaggle-4", 16, False),
    "terabyte": ("terabyte-16", 400, False),
}
RANKS, GLOBAL_BATCH = 4, 32_768
# All devices together hold this share of the weights.
MEMORY_SHARES = (0.3, 0.5, 0.8)
EXPONENTS = (0.8, 1.3)
# In ids of a table with one id a sample, as a multiple of the largest table's rows.
SAMPLE, WARM_UP, COUNTED = 1.0, 1.0, 0.25
FIXED = {"*": Rule(cache_params={"load_factor": 0.2})}


class Outcome(NamedTuple):
    step_ms: float
    host_bytes: float
    miss_rate: float
    # The step as it was estimated, with separate and with pooled caches.
    priced_ms: float
    pooled_ms: float


def replayed(result: Plan, traits: list[Traits], steps: list[Step], warm_up: int) -> Outcome:
    """`traits` hold the statistics, so that all plans are priced alike."""
    usage = usage_of(result._result.placements, traits, result._result.problem.cluster)
    rates, kinds = simulated_miss_rates(usage, steps, warm_up), usage.kinds
    offloaded = (kinds.cached | (kinds.offloaded & ~kinds.cached))[usage.kind_of]
    looked_up = (kinds.ids * kinds.width * kinds.element_bytes)[usage.kind_of] * offloaded
    from_host = float(looked_up @ np.nan_to_num(rates, nan=1.0))
    pooled_ms = step_ms_at(usage, pooled_miss_rates(usage))
    miss_rate = from_host / max(1.0, looked_up.sum())
    return Outcome(step_ms_at(usage, rates), from_host, miss_rate, usage.step_ms, pooled_ms)


def compare(name: str) -> list[list[Outcome]]:
    source, scale, by_frequency = JOBS[name]
    job = replace(published_jobs()[source], local=RANKS)
    tables = [
        Table(t.name, max(100, t.num_embeddings // scale), t.embedding_dim, pooling_factors=ids)
        for t in job.tables
        for ids in [sum(t.pooling_factors)]
    ]
    batch, random = GLOBAL_BATCH // scale // RANKS, np.random.default_rng(0)
    traffic = Traffic(tables, random.uniform(*EXPONENTS, len(tables)).tolist(), by_frequency)
    rows = max(table.num_embeddings for table in tables)
    statistics = Statistics.collect(traffic.batches(50, int(SAMPLE * rows / 50), seed=1), tables)
    warm_up, counted = (int(share * rows / batch / RANKS) for share in (WARM_UP, COUNTED))
    sizes = [round(table.pooling_factors[0] * batch * RANKS) for table in tables]
    steps: list[Step] = [
        [np.unique(traffic.ids(t, n, random), return_counts=True) for t, n in enumerate(sizes)]
        for _ in range(warm_up + counted)
    ]
    weights = sum(table.num_embeddings * table.embedding_dim * 4 for table in tables)
    planned = partial(
        plan,
        tables,
        world_size=RANKS,
        batch_size=batch,
        optimizer="sgd",
        reserve=0,
        cost_model="torchrec",
        objective="critical_path",
    )
    found = []
    for share in MEMORY_SHARES:
        hardware = job_profile(job).replace(device_memory=int(weights * share / RANKS))
        fixed, sized = planned(hardware), planned(hardware, statistics=statistics)
        informed = planned(hardware, statistics=statistics, constraints=FIXED)
        as_much = hardware.replace(device_memory=int(fixed.ranks.device_bytes.mean()))
        plans = (fixed, informed, sized, planned(as_much, statistics=statistics))
        traits = traits_of(sized._result.problem)
        found.append([replayed(one, traits, steps, warm_up) for one in plans])
        cells = [f"{one.step_ms:.3g} / {one.host_bytes / 1e3:,.0f}" for one in found[-1]]
        print(f"| {name} | {share:.0%} | {' | '.join(cells)} |", flush=True)
    return found


def main() -> None:
    titles = ("Fixed 20%", "Fixed 20%, with statistics", "Sized", "Sized, equal memory")
    print(f"| Job | Memory | {' | '.join(titles)} |\n|---|--:|{'--:|' * len(titles)}")
    rows = [row for name in sys.argv[1:] or JOBS for row in compare(name)]
    print("\nEach cell: ms estimated at the simulated miss rates / simulated kB read from hosts.")
    for index, title in enumerate(titles[1:], 1):
        for field in ("step_ms", "host_bytes"):
            gains = [getattr(row[0], field) / max(1e-9, getattr(row[index], field)) for row in rows]
            print(
                f"Fixed 20% over {title!r}, {field}: {geometric_mean(gains):.2f} "
                f"({min(gains):.2f} to {max(gains):.2f})"
            )
    for field in ("priced_ms", "pooled_ms"):
        errors = [getattr(one, field) / one.step_ms - 1 for row in rows for one in row[2:]]
        print(
            f"Sized plans' {field} against the step at simulated miss rates: median "
            f"{np.median(errors):+.1%} ({min(errors):+.1%} to {max(errors):+.1%})"
        )


if __name__ == "__main__":
    main()
