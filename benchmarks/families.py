"""Seeded jobs of every family that is hard for the solver, and the distribution of their gaps."""

import argparse
import logging
import math
import sys
import time
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from logging.handlers import BufferingHandler
from random import Random
from typing import Any, NamedTuple

import numpy as np

from benchmarks.jobs import unlike_tables
from planner import InfeasibleError, Rule, SolveOptions, Table, TimeLimitError, load_profile, plan

FAMILIES = (
    "plain",
    "few tables",
    "full memory",
    "offloading",
    "mixed hosts",
    "pins",
    "mean pooling",
    "collections",
)
_GPUS = ("a100-40gb", "a100-80gb", "h100", "h200", "l40s")
_STATE_COPIES = {"sgd": 1, "rowwise_adagrad": 1, "adagrad": 2}
_USABLE_SHARE = 0.85
_SECONDS = 30


def family_job(seed: int) -> dict[str, Any]:
    """The arguments of `plan()`. The families take the seeds in turn."""
    random, family = Random(seed), FAMILIES[seed % len(FAMILIES)]
    world = random.choice(
        [16, 32, 64] if family in ("few tables", "mixed hosts") else [4, 8, 16, 32]
    )
    count = int(math.exp(random.uniform(math.log(12), math.log(300))))
    if family == "few tables":
        count = random.randint(4, 2 * world - 1)
    tables, optimizer = unlike_tables(count, random), random.choice(list(_STATE_COPIES))
    hosts = [load_profile(random.choice(_GPUS))]
    if family == "mixed hosts":
        kinds = random.sample(_GPUS[:4], 2)
        hosts = [load_profile(kinds[host % 2]) for host in range(world // 8)]
    fills = {"full memory": [0.9, 0.95], "offloading": [1.1, 1.4]}.get(family, [0.1, 0.3, 0.6])
    usable = _USABLE_SHARE * world * np.mean([host.device_memory for host in hosts])
    size = sum(t.num_embeddings * t.embedding_dim * 4 for t in tables) * _STATE_COPIES[optimizer]
    growth = random.choice(fills) * usable / size

    def varied(table: Table) -> Table:
        fields = dict(table) | {"num_embeddings": max(1, int(table.num_embeddings * growth))}
        if family == "mean pooling" and random.random() < 0.4:
            fields["pooling"] = "mean"
        if family == "collections":
            fields["module"] = random.choice(["user", "item", "context"])
        return Table(**fields)

    rules = {}
    if family == "pins":
        small = sorted(tables, key=lambda table: table.num_embeddings)[: count // 2]
        pinned = random.sample(small, min(len(small), 6))
        rules = {t.name: Rule(ranks=random.sample(range(world), 2)) for t in pinned[:2]}
        rules |= {t.name: Rule(together="a") for t in pinned[2:4]}
        rules |= {t.name: Rule(apart="b") for t in pinned[4:]}
    return {
        "tables": list(map(varied, tables)),
        "hardware": hosts if len(hosts) > 1 else hosts[0],
        "world_size": world,
        "batch_size": random.choice([16384, 65536]) // world,
        "optimizer": optimizer,
        "constraints": rules,
        "reserve": 1 - _USABLE_SHARE,
    }


class Outcome(NamedTuple):
    # NaN for a proof that there is no plan.
    gap: float
    seconds: float
    # The share of the tables whose type or kernel is not the one that CP-SAT chose.
    repaired: float


def outcome(seed: int) -> Outcome:
    warnings.simplefilter("ignore")
    logger, log = logging.getLogger("planner.solver"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.DEBUG)
    logger.handlers = [log]
    start = time.perf_counter()
    try:
        gap = plan(**family_job(seed), options=SolveOptions(time_limit=_SECONDS)).gap
    except (InfeasibleError, TimeLimitError) as error:
        gap = math.nan if isinstance(error, InfeasibleError) else 1.0
        return Outcome(gap, time.perf_counter() - start, math.nan)
    [line] = (one.getMessage() for one in log.buffer if "changed the type" in one.msg)
    repaired, tables = (int(word) for word in line.split() if word.isdigit())
    return Outcome(gap, time.perf_counter() - start, repaired / tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=1000, help="tuning used those below")
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.jobs)
    found: dict[str, list[Outcome]] = defaultdict(list)
    with ProcessPoolExecutor(arguments.processes) as pool:
        for seed, one in zip(seeds, pool.map(outcome, seeds), strict=True):
            found[FAMILIES[seed % len(FAMILIES)]].append(one)
    found["all"] = [one for family in found.values() for one in family]
    print("| Family | Jobs | Median gap | 90th | Largest | Median s | Most s | Repaired | Wholly |")
    print("|---|" + "--:|" * 8)
    for family, outcomes in found.items():
        gaps, seconds, repaired = np.array(outcomes).T
        shares = " | ".join(f"{gap:.1%}" for gap in np.nanpercentile(gaps, [50, 90, 100]))
        print(
            f"| {family} | {len(gaps)} | {shares} | {np.median(seconds):.1f} | {seconds.max():.1f} "
            f"| {(repaired > 0).sum()} | {(repaired == 1).sum()} |"
        )
    partly = repaired[(repaired > 0) & (repaired < 1)]
    print(f"\nInfeasible: {np.isnan(gaps).sum()}. Within 10%: {(gaps <= 0.1).sum()}.")
    print(f"A partial repair changed {np.median(partly):.0%} of the tables, as the median.")


if __name__ == "__main__":
    main()
