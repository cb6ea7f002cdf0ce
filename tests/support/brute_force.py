"""All plans of a small problem, known only from the verifier and the cost model."""

import math
import os
from dataclasses import replace
from functools import cache, cached_property, reduce
from itertools import combinations_with_replacement, product
from random import Random
from typing import NamedTuple

import numpy as np
import pytest

from constraints.vocabulary import (
    COLUMN_SPLIT_TYPES,
    KERNEL,
    KERNELS,
    OBJECTIVES,
    SHARDING_TYPES,
)
from planner import InfeasibleError, Plan, Rule, SolveOptions, Table
from planner.candidates.legal import cache_sizes
from planner.cost.calibrated import base_ms, contention, fixed_ms, offload_margin, type_margin
from planner.cost.phases import phases_of
from planner.cost.usage import Usage, usage_of
from planner.pipeline import solve_problem
from planner.problem.options import Policy
from planner.problem.result import Placement, column_blocks, shards_of
from planner.problem.traits import traits_of
from planner.verify import fault_messages, find_faults
from planner.verify.collection import collection_faults
from planner.verify.tables import Placed, group_faults, kernel_checks, rule_checks
from support.jobs import gpu, placed
from support.random_jobs import KERNEL_RULES, random_problem

EXACT = SolveOptions(gap=0)
MOST_PLANS = 50_000
BATCH = 24
# The themes of `random_problem`, and how many batches of each are usually run.
THEMES = {"mixed": 2, "awkward": 5, "bonded": 4, "offloaded": 2, "skewed": 2}
# Sums in another order differ by less than this factor.
SLACK = 1 + 1e-9


def batches(usual):
    return range(int(os.environ.get("SHARDPLAN_BRUTE_FORCE_BATCHES", usual)))


def every_placement(entry, cluster):
    table, rule = entry.table, entry.rule
    for kind, kernel in product(rule.sharding_types, rule.compute_kernels or KERNELS):
        span = cluster.span(kind)
        if (kind == "data_parallel") != (kernel == "dense"):
            continue
        most = table.embedding_dim // (rule.min_partition or 4) if kind in COLUMN_SPLIT_TYPES else 1
        for blocks in (n for n in range(1, max(1, most) + 1) if table.embedding_dim % n == 0):
            for starts in combinations_with_replacement(range(0, cluster.world_size, span), blocks):
                ranks = [start + step for start in starts for step in range(span)]
                yield placed(table, f"{kind}:{kernel}", ranks)


def options_of(problem):
    """Each table's placements, with every size of cache that is offered."""
    return [
        [
            one.model_copy(update={"load_factor": size}) if size else one
            for one in every_placement(entry, problem.cluster)
            for size in (cache_sizes(table) if KERNEL[one.compute_kernel].cached else [None])
        ]
        for entry, table in zip(problem.entries, traits_of(problem), strict=True)
    ]


class Valid(NamedTuple):
    """A plan that the verifier accepts. `index` is its row in the oracle's arrays."""

    index: int
    placements: tuple[Placement, ...]
    usage: Usage


class Oracle:
    """Arrays with a row for each combination of the tables' placements, valid or not.

    They only order the plans and rule some out. Every answer is confirmed by the real thing.
    """

    def __init__(self, problem, options=None):
        self.problem, self.cluster, self.traits = problem, problem.cluster, traits_of(problem)
        self.options = options or options_of(problem)
        # The placements of all tables in one list, and each plan's indices into it.
        self.items = [
            Placed(entry, table, one, shards_of(one, table.rows, table.dim, self.cluster)[0])
            for entry, table, own in zip(problem.entries, self.traits, self.options, strict=True)
            for one in own
        ]
        sizes = [len(own) for own in self.options]
        self.picks = np.indices(sizes).reshape(len(sizes), -1).T + np.cumsum([0, *sizes[:-1]])
        # As if each had a collection to itself, so that no cache is padded.
        alone = [replace(item.traits, collection=n) for n, item in enumerate(self.items)]
        self._usage = usage_of([item.placement for item in self.items], alone, self.cluster)
        self.device_bytes = self._summed(self._by_rank(self._usage.memory.device))
        on_hosts = self._by_rank(self._usage.memory.host)
        self.host_bytes = self._summed(on_hosts.reshape(len(alone), self.cluster.hosts, -1).sum(2))
        self.types = self.count(lambda item: item.placement.sharding_type)
        self.offloaded = self.total(lambda item: KERNEL[item.placement.compute_kernel].offloaded)
        self.types_ms = self.count(
            lambda item: (
                item.traits.collection,
                item.placement.sharding_type,
                item.traits.sequence,
            ),
            lambda key: fixed_ms(self.cluster, *key[1:]),
        )
        mean_ms = self._summed(self._by_rank(self._usage.times.total).mean(axis=1))
        shared_ms = base_ms(self.cluster, self.traits) + contention(self.cluster) * mean_ms
        self.step_ms = self._phases_ms() + self.types_ms + shared_ms
        # By index, for the plans that the verifier was asked about.
        self.faults = {}
        self._valid = {}

    def total(self, value_of):
        """For each plan, the sum over its tables. `value_of` takes the verifier's `Placed`."""
        return self._summed(np.array([value_of(item) for item in self.items], dtype=float))

    def count(self, key_of, weight_of=lambda key: 1):
        """For each plan, the distinct keys of its tables."""
        keys = [key_of(item) for item in self.items]
        distinct = list(dict.fromkeys(keys))
        has = np.array([[key == one for one in distinct] for key in keys], dtype=int)
        return (self._summed(has) > 0) @ np.array([weight_of(one) for one in distinct])

    @cached_property
    def ms_with_margins(self):
        narrow = self.total(
            lambda item: column_blocks(item.placement, self.cluster) > 1 and item.first.columns < 32
        )
        pairs = self.count(lambda item: (item.traits.collection, item.placement.sharding_type))
        margin = (1 + type_margin(self.cluster)) ** (pairs + (narrow > 0))
        return self.step_ms * margin * (1 + offload_margin(self.cluster) * (self.offloaded > 0))

    @cached_property
    def excess_bytes(self):
        """Over the room of the fullest device, or host of CPU ranks, without caches' padding."""
        if self.cluster.device == "cpu":
            return (self.host_bytes - self.cluster.usable_host_bytes()).max(axis=1)
        return (self.device_bytes - self.cluster.usable_device_bytes()).max(axis=1)

    @cached_property
    def twins(self):
        """How many tables have shards that a simpler type also gives."""
        return self.total(lambda item: bool(self.simpler_twins(item)))

    @cached_property
    def fastest(self):
        """None if there is no plan."""
        return next(self.plans(), None)

    @cached_property
    def preferred(self):
        """The plan with the least step with margins."""
        return next(self.plans(self.ms_with_margins), None)

    @property
    def least_ms(self):
        return self.fastest and self.fastest.usage.step_ms

    @property
    def least_ms_with_margins(self):
        return self.preferred and float(self.ms_with_margins[self.preferred.index])

    def plans(self, *keys, where=True):
        """All valid plans, lazily, by rising `keys` and then step. Each takes 3 ms to confirm."""
        hopeful = np.flatnonzero(self._hopeful & where)
        order = np.lexsort([key[hopeful] for key in (self.step_ms, *reversed(keys))])
        return filter(None, map(self.valid, hopeful[order].tolist()))

    def within(self, slowdown):
        return self.step_ms <= self.least_ms * (1 + slowdown) * SLACK

    def valid(self, index):
        """None if the verifier refuses that plan."""
        if index not in self._valid:
            items = [self.items[pick] for pick in self.picks[index].tolist()]
            placements = tuple(item.placement for item in items)
            faults = self._quick_faults(items) or fault_messages(self.problem, placements)
            self.faults[index], self._valid[index] = faults, None
            if not faults:
                usage = usage_of(placements, self.traits, self.cluster)
                assert math.isclose(usage.step_ms, self.step_ms[index], rel_tol=1e-10)
                self._valid[index] = Valid(index, placements, usage)
        return self._valid[index]

    def index_of(self, placements):
        """The order of a table's blocks of columns changes no cost."""

        def key(one):
            return one.sharding_type, one.compute_kernel, one.load_factor, sorted(one.ranks)

        pairs = zip(self.options, placements, strict=True)
        picks = [[key(one) for one in own].index(key(chosen)) for own, chosen in pairs]
        return int(np.ravel_multi_index(picks, [len(own) for own in self.options]))

    def simpler_twins(self, item):
        """The table's placements of a simpler type that have the same shards."""
        one, size = item.placement, (item.traits.rows, item.traits.dim, self.cluster)
        simpler = SHARDING_TYPES[: SHARDING_TYPES.index(one.sharding_type)]
        twins = (one.model_copy(update={"sharding_type": kind}) for kind in simpler)
        own = self.options[self.problem.entries.index(item.entry)]
        return [t for t in twins if t in own and shards_of(t, *size) == shards_of(one, *size)]

    def gains_only_padding(self, plan):
        """Whether simpler twins would be as fast, and only their caches' padding overflows."""
        items = (self.items[pick] for pick in self.picks[plan.index])
        for other in product(*([item.placement, *self.simpler_twins(item)] for item in items)):
            as_fast = self.step_ms[self.index_of(other)] <= plan.usage.step_ms * SLACK
            if as_fast and {fault.kind for fault in find_faults(self.problem, other)} == {"memory"}:
                return True
        return False

    def _summed(self, by_item):
        return reduce(np.add, (by_item[picks] for picks in self.picks.T))

    def _by_rank(self, by_shard):
        sums = np.zeros((len(self.items), self.cluster.world_size))
        np.add.at(sums, (self._usage.tables, self._usage.ranks), by_shard)
        return sums

    def _phases_ms(self):
        by_activity = [self._by_rank(ms) for ms in self._usage.times.by_activity]
        phases = {}
        for n, item in enumerate(self.items):
            own = phases_of(item.traits, item.placement.sharding_type)
            for phase, ms in zip(own, by_activity, strict=True):
                phases.setdefault(phase, np.zeros_like(ms))[n] += ms[n]
        return sum(reduce(np.maximum, self._summed(ms).T) for ms in phases.values() if ms.any())

    @cached_property
    def _hopeful(self):
        problem, cluster = self.problem, self.cluster
        used = problem.use and problem.use.allowed()

        def is_refused(item):
            checks = rule_checks(problem, item, True)
            checks |= kernel_checks(item, cluster, cluster.device == "cpu")
            pair = (item.placement.sharding_type, item.placement.compute_kernel)
            return any(checks.values()) or bool(used and pair not in used)

        return (
            (self.total(is_refused) == 0)
            & (self.device_bytes <= cluster.usable_device_bytes()).all(axis=1)
            & (self.host_bytes <= cluster.usable_host_bytes()).all(axis=1)
            & ((self.types == 1) | problem.mixes_types)
        )

    def _quick_faults(self, items):
        """The first that the verifier's checks between tables find. They need no prices."""
        for _, text in group_faults(self.problem, [item.placement for item in items]):
            return [text]
        for collection in {item.traits.collection for item in items}:
            members = [item for item in items if item.traits.collection == collection]
            for _, text in collection_faults(members, self.cluster, self.cluster.device == "cpu"):
                return [text]
        return []


def with_cluster(problem, **fields):
    return problem.model_copy(update={"cluster": problem.cluster.model_copy(update=fields)})


def tightened(random, roomy, memory):
    """With a byte too little for the fastest plan, or just enough for a smaller one, or less."""
    usage = roomy.fastest.usage
    if memory == "device":
        peaks, count = roomy.device_bytes.max(axis=1), roomy.cluster.world_size
    else:
        peaks, count = roomy.host_bytes.max(axis=1), roomy.cluster.hosts
    needed = usage.by_rank(getattr(usage.memory, memory)).reshape(count, -1).sum(axis=1).max()
    least = peaks[next(roomy.plans(peaks)).index]
    smaller = np.unique(peaks[(least <= peaks) & (peaks < needed)]).tolist()
    size = random.choice([needed - 1, random.choice(smaller), least]) if smaller else needed
    size = least - 1 if random.random() < 0.08 else size
    # Now and then the last host has more.
    factors = np.ones(roomy.cluster.hosts)
    factors[1:][-1:] = random.choice([1, 1, 1.5])
    sizes = np.repeat(factors, count // len(factors)) * max(size, 1024)
    return with_cluster(roomy.problem, **{f"{memory}_memory": tuple(map(int, sizes))})


@cache
def case(theme, seed):
    """A random problem's oracle. Any 6 seeds in a row have each objective under each model."""
    random = Random(f"{theme} {seed}")
    objective, cost_model = OBJECTIVES[seed % 2], ("torchrec", "auto", "auto")[seed % 3]
    while True:
        problem = random_problem(random, theme, objective, cost_model)
        options = options_of(problem)
        if not 8 <= math.prod(map(len, options)) <= MOST_PLANS:
            continue
        oracle = Oracle(problem, options)
        if not oracle.fastest and random.random() < 0.85:
            continue
        tight = {"device": 0.5, "host": 0.4} if problem.cluster.device != "cpu" else {"host": 0.5}
        tight |= {"device": 0.9, "host": 0.2} if theme == "offloaded" else {}
        for memory, chance in tight.items():
            if oracle.fastest and random.random() < chance:
                oracle = Oracle(tightened(random, oracle, memory), options)
        # The solver may miss such a plan, so there would be no one right answer.
        if not any(p and oracle.gains_only_padding(p) for p in (oracle.fastest, oracle.preferred)):
            return oracle


def cases(theme, batch, size=BATCH):
    """Oracles, each with a label for assertions."""
    for seed in range(size * batch, size * (batch + 1)):
        yield f"case({theme!r}, {seed})", case(theme, seed)


def usual_cases():
    for theme, count in THEMES.items():
        yield from cases(theme, 0, count * BATCH)


def solved_or_none(problem, options=EXACT):
    try:
        return solve_problem(problem, options, [])
    except InfeasibleError:
        return None


def assert_solver_agrees(label, oracle):
    result, least_ms = solved_or_none(oracle.problem), oracle.least_ms
    assert (result is None) == (least_ms is None), label
    if result is None:
        return
    assert least_ms * (1 - 1e-5) <= result.lower_bound_ms <= least_ms * SLACK, label
    if type_margin(oracle.cluster) or offload_margin(oracle.cluster):
        found_ms = oracle.ms_with_margins[oracle.index_of(result.placements)]
        assert found_ms == pytest.approx(oracle.least_ms_with_margins, rel=1e-4), label
    else:
        assert Plan(result).step_ms == pytest.approx(least_ms, rel=1e-6), label
        assert Plan(result).status == "optimal", label


def slowdown_for(number):
    return (0.0, 0.1, 0.3, 0.5, 3.0, 0.05, 200.0)[number % 7]


def solved_within(label, oracle, policy):
    result = solve_problem(oracle.problem, EXACT, [], policy=policy)
    assert Plan(result).step_ms <= oracle.least_ms * (1 + policy.slowdown) * SLACK, label
    assert result.policy.fastest_ms == pytest.approx(oracle.least_ms, rel=1e-6), label
    return result


def assert_simple_agrees(label, oracle, slowdown):
    """Returns whether the policy has anything to gain."""
    keys = (oracle.total(lambda item: len(item.placement.ranks)), oracle.types, oracle.offloaded)
    best = next(oracle.plans(*keys, where=oracle.within(slowdown)))
    result = solved_within(label, oracle, Policy("simple", slowdown))
    found, least, of_fastest = (
        [key[index] for key in keys]
        for index in (oracle.index_of(result.placements), best.index, oracle.fastest.index)
    )
    assert found == least, label
    return least < of_fastest


def assert_headroom_agrees(label, oracle, slowdown):
    """Returns whether the policy has anything to gain. It need not try twins of simpler types."""
    cluster = oracle.cluster

    def excess(usage):
        if cluster.device == "cpu":
            used = usage.by_rank(usage.memory.host).reshape(cluster.hosts, -1).sum(axis=1)
            return (used - cluster.usable_host_bytes()).max()
        return (usage.by_rank(usage.memory.device) - cluster.usable_device_bytes()).max()

    least, plain = math.inf, oracle.twins == 0
    for plan in oracle.plans(oracle.excess_bytes, where=oracle.within(slowdown) & plain):
        if oracle.excess_bytes[plan.index] >= least:
            break
        least = min(least, excess(plan.usage))
    result = solved_within(label, oracle, Policy("headroom", slowdown))
    assert excess(usage_of(result.placements, oracle.traits, cluster)) <= least, label
    return least < excess(oracle.fastest.usage)


def random_bonded_job(random):
    """The arguments of `plan()` for plain tables, with pins, groups and `use`."""
    world, local = random.choice([(2, 2), (2, 1), (3, 3), (4, 2), (4, 2)])
    tables = [
        Table(
            f"t{index}",
            random.choice([24, 64, 300]),
            random.choice([8, 16]),
            pooling_factors=random.choice([1, 3, 20]),
        )
        for index in range(random.randint(2, 4))
    ]
    rules = {
        table.name: Rule(
            sharding_types=random.sample(SHARDING_TYPES, random.choice([1, 2, 3, 4])),
            compute_kernels=random.choice(KERNEL_RULES[:3]),
            min_partition=8,
            ranks=random.sample(range(world), random.randint(1, world))
            if random.random() < 0.25
            else None,
            together=random.choice([None] * 5 + ["a", "a", "b"]),
            apart=random.choice([None] * 6 + ["x", "x", ["x", "y"], "y"]),
        )
        for table in tables
    }
    size = sum(table.num_embeddings * table.embedding_dim * 8 + 1500 for table in tables)
    return {
        "tables": tables,
        "hardware": gpu(size * random.choice([1.1, 1.5, 2, 9]) / world / 2**30),
        "world_size": world,
        "local_world_size": local,
        "batch_size": 2,
        "optimizer": "adagrad",
        "constraints": rules,
        "use": random.choice([None] * 4 + [{"mix_types": False}, ["table_*", "*_wise:fused"]]),
    }
