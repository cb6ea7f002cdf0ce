"""Runs shardplan and torchrec's planner side by side, and writes a table and a chart."""

import argparse
import warnings
from functools import partial
from pathlib import Path

from benchmarks.contestants import OURS, outcome_of
from benchmarks.jobs import our_plan, published_jobs
from benchmarks.report import Row, chart, summary, table
from constraints.vocabulary import OBJECTIVES


def main() -> None:
    jobs = published_jobs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(jobs)}")
    parser.add_argument("--limit", type=float, default=30, help="seconds for each planner")
    parser.add_argument("--output", type=Path, default=Path("build"), help="a folder")
    parser.add_argument("--objective", choices=OBJECTIVES, default="critical_path")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(jobs):
        parser.error(f"no such job: {', '.join(sorted(unknown))}")

    warnings.simplefilter("ignore")
    rows = []
    for name in arguments.names or jobs:
        job, objective = jobs[name], arguments.objective
        run = partial(outcome_of, job, limit=arguments.limit, objective=objective)
        outcomes = {True: (run(OURS), run("default"))}
        if not outcomes[True][1].at_limit:
            outcomes[False] = (run(OURS, told=False), run("default", told=False))
        by_plan = our_plan(job, objective=objective)._result.placements
        rows.append(Row(job, outcomes, objective, by_plan))
        lines = table(rows).splitlines()
        print("\n".join(lines if len(rows) == 1 else lines[-1:]), flush=True)

    print("\n" + summary(rows))
    arguments.output.mkdir(parents=True, exist_ok=True)
    text = f"{table(rows)}\n\n{summary(rows)}\n"
    (arguments.output / "benchmark.md").write_text(text, encoding="utf-8")
    chart(rows).savefig(arguments.output / "benchmark.png", dpi=110)


if __name__ == "__main__":
    main()
