"""Measures how planning time and memory grow with the number of distinct tables."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from benchmarks.jobs import GIB, Job, generated_job, our_plan

_RANKS = 1024
# The share of device memory that the tables fill, and the sharding types that they may take.
_KINDS: dict[str, tuple[float, tuple[str, ...]]] = {
    "any type": (0.7, ()),
    "offloading": (1.3, ()),
    "row_wise or data_parallel": (0.01, ("row_wise", "data_parallel")),
}


def measure(job: Job) -> str:
    start = time.perf_counter()
    gap = our_plan(job).gap
    seconds = time.perf_counter() - start
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{seconds:.1f} | {peak_bytes / GIB:.2f} | {gap:.1%}"


def main() -> None:
    print(f"| Job on {_RANKS} ranks | Tables | Seconds | Peak GiB | Gap |\n|---|--:|--:|--:|--:|")
    for kind, (fill, sharding_types) in _KINDS.items():
        for tables in (1000, 10_000):
            job = generated_job(5, tables, _RANKS, fill)
            job = replace(job, sharding_types=sharding_types, kernels=())
            with ProcessPoolExecutor(1) as fresh_process:
                figures = fresh_process.submit(measure, job).result()
            print(f"| {kind} | {tables} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
