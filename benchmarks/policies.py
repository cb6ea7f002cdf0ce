"""What each policy gains within a 5% slowdown, and how much a replan moves. All are estimates."""

import sys
import time
from typing import Any

from benchmarks.jobs import GIB, RESERVED_SHARE, Job, job_profile, published_jobs
from planner import Plan, Table, plan

_JOBS = ("mlperf-8", "mlperf-64", "small-8", "medium-32", "unlike300-16")


def _plan(job: Job, **changes: Any) -> tuple[Plan, float]:
    arguments = {
        "tables": job.tables,
        "hardware": job_profile(job),
        "world_size": job.world,
        "local_world_size": job.local,
        "batch_size": job.batch,
        "optimizer": job.optimizer,
        "reserve": RESERVED_SHARE,
    }
    start = time.perf_counter()
    return plan(**{**arguments, **changes}), time.perf_counter() - start


def _moved(old: Plan, job: Job, **changes: Any) -> str:
    (new, _), (fresh, _) = _plan(job, previous=old, **changes), _plan(job, **changes)
    weights = sum(t.num_embeddings * t.embedding_dim * 4 for t in job.tables)
    shares = (old.diff(one).moved_bytes / weights for one in (new, fresh))
    slower = new.step_ms / fresh.step_ms - 1
    return "{:.1%} ({:.0%}), ".format(*shares) + f"{slower:+.0%}"


def _shards(result: Plan) -> str:
    copies = int((result.shards.sharding_type == "data_parallel").sum())
    return f"{len(result.shards) - copies} + {copies}"


def main() -> None:
    print(
        "| Job | Peak GiB: fastest, headroom | Shards + copies: fastest, simple "
        "| Moved: a table added | Moved: twice the ranks "
        "| Seconds: fastest, headroom, simple |\n|---|--:|--:|--:|--:|--:|"
    )
    jobs = published_jobs()
    for name in sys.argv[1:] or _JOBS:
        job = jobs[name]
        plans, seconds = zip(
            *(_plan(job, policy=policy) for policy in ("fastest", "headroom", "simple")),
            strict=True,
        )
        fastest, roomy, plain = plans
        added = [*job.tables, Table("added", 5_000_000, 128, pooling_factors=20)]
        cells = (
            ", ".join(f"{one.ranks.device_bytes.max() / GIB:.1f}" for one in (fastest, roomy)),
            ", ".join(map(_shards, (fastest, plain))),
            _moved(fastest, job, tables=added),
            _moved(fastest, job, world_size=2 * job.world),
            ", ".join(f"{one:.1f}" for one in seconds),
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
