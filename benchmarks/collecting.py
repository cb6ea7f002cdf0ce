"""The time and memory of `Statistics.collect`, and how well it foretells each row block's misses.

python -m benchmarks.collecting
"""

import time
import tracemalloc
from typing import Any

import numpy as np

from benchmarks.simulated_cache import simulated_miss_rates
from benchmarks.traffic import Traffic
from planner import Rule, Statistics, Table, plan

TABLES, ROWS, SAMPLES, POOLING = 10, 1_000_000, 4096, 5
RANKS, BATCH, STEPS = 8, 128, 600


def time_and_memory() -> None:
    tables = [Table(f"t{index}", ROWS, 64, pooling_factors=POOLING) for index in range(TABLES)]
    traffic = Traffic(tables, [1.05] * TABLES, by_frequency=False)
    batches = list(traffic.batches(50, SAMPLES, seed=0))
    Statistics.collect(batches[:1], tables)
    start = time.process_time()
    ids = Statistics.collect(batches, tables).tables.ids.sum()
    print(f"Measured: {ids / (time.process_time() - start) / 1e6:.0f} million ids a second")
    for count in (10, 100, 1000):
        tracemalloc.start()
        statistics = Statistics.collect(traffic.batches(count, SAMPLES, seed=0), tables)
        peak_mib = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        print(
            f"Measured: {statistics.tables.ids.sum():,} ids, {peak_mib:.1f} MiB at the peak with "
            f"the batch, a file of {len(statistics.to_json()) / 1024:.0f} KiB"
        )


def row_blocks(by_frequency: bool) -> None:
    table, random = Table("t", ROWS, 64, pooling_factors=POOLING), np.random.default_rng(0)
    traffic = Traffic([table], [1.05], by_frequency)
    statistics = Statistics.collect(traffic.batches(200, SAMPLES, seed=1), [table])
    rules = {"t": Rule("row_wise:fused_uvm_caching", cache_params={"load_factor": 0.05})}
    job: dict[str, Any] = {"world_size": RANKS, "batch_size": BATCH, "constraints": rules}
    result = plan([table], "h100", statistics=statistics, **job)
    ids = (traffic.ids(0, RANKS * BATCH * POOLING, random) for _ in range(STEPS))
    steps = ([np.unique(step, return_counts=True)] for step in ids)
    simulated = simulated_miss_rates(result._usage, steps, STEPS // 2)
    print("Ids sorted by frequency:" if by_frequency else "Shuffled ids:")
    print(result.shards[["rank", "ids", "miss_rate"]].assign(simulated=simulated).round(2))


if __name__ == "__main__":
    time_and_memory()
    row_blocks(by_frequency=True)
    row_blocks(by_frequency=False)
