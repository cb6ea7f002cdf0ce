"""Finds what rules out an option, by running the candidates' own checks one limit at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from constraints.matching import described_key
from constraints.vocabulary import PAIRS, SHARDING_TYPES, Pair, ShardingType
from hardware_profiles.units import format_size
from planner.candidates.candidate import Candidate, Menu
from planner.candidates.legal import (
    AllowedPairs,
    Option,
    Request,
    allowed_pairs_of,
    options_of,
    why_withheld,
)
from planner.candidates.memory_fit import MemoryFit
from planner.cost.calibrated import prices_narrow_columns
from planner.problem.problem import Problem, Sharder

Cause = Literal["supported", "safety", "sharder", "use", "rule", "memory", "opt_in", "last_resort"]
_ANY_SHARDER = Sharder()


class Exclusion(NamedTuple):
    cause: Cause
    reason: str
    # The rule's key, and its file and line.
    rule: str | None = None
    place: str | None = None
    # For the cause "memory": the bytes that it lacks, and of which memory.
    lacks: tuple[int, str] | None = None


def lacking(size: str, memory: str) -> str:
    return f"even alone it lacks {size} of {memory} memory"


def unruled(request: Request) -> Request:
    """Return the request without its rule's limits on types, kernels, widths and ranks.

    Every opt-in sharding type is opened too.
    """
    return replace(
        request,
        sharding_types=None,
        compute_kernels=None,
        min_partition=None,
        rank_rules=None,
        opened=frozenset(SHARDING_TYPES),
    )


class Exclusions:
    """Finds why a table cannot take an option. Of several limits, it names the hardest to lift."""

    def __init__(self, problem: Problem, index: int, request: Request) -> None:
        self._cluster, self._request, self._free = problem.cluster, request, unruled(request)
        self._entry, self._allowed_pairs = problem.entries[index], allowed_pairs_of(problem)
        self._sharder = problem.sharder_of(self._entry.table)
        self._room = MemoryFit(problem.cluster)
        self.sources = problem.rule_sources()[index]
        lifted = replace(self._free, min_partition=request.min_partition)
        everything = AllowedPairs(PAIRS, PAIRS, True)
        self._wide_enough = options_of(lifted, _ANY_SHARDER, everything, self._cluster, True)[0]
        narrow = prices_narrow_columns(self._cluster)
        self._usual = options_of(lifted, _ANY_SHARDER, everything, self._cluster, narrow)[0]

    def of_pair(self, pair: Pair) -> tuple[list[Option], Exclusion | None]:
        """The runnable options of a type and kernel, and what excludes them all, if anything."""
        if pair not in self._allowed_pairs.supported:
            return [], Exclusion("supported", f"{self._cluster.name!r} does not support it")
        alone = AllowedPairs(PAIRS, (pair,), True)
        options, reasons = options_of(self._free, _ANY_SHARDER, alone, self._cluster, True)
        if not options:
            return [], Exclusion("safety", reasons[0])
        return options, next(self._against(pair), None)

    def of_option(self, option: Option, candidate: Candidate) -> Exclusion | None:
        """What excludes this width and cache size of an allowed type and kernel, or None."""
        if option not in self._wide_enough:
            floor = self._request.min_partition
            return self._by_rule("min_partition", f"sets min_partition={floor}")
        tied = replace(candidate, rank_rules=self._request.rank_rules)
        if shortfall := self._room.narrowed(Menu([], [tied], [])).shortfall:
            size, memory = shortfall.missing_bytes, shortfall.memory
            return Exclusion("memory", lacking(format_size(size), memory), lacks=(size, memory))
        if caveat := why_withheld(self._request, self._cluster, option.sharding_type, option.width):
            return Exclusion("opt_in", f"it is opt-in, as {caveat} (name the type in a rule)")
        if option in self._usual:
            return None
        return Exclusion(
            "last_resort", "offered only where a job has no other plan (set min_partition)"
        )

    def _against(self, pair: Pair) -> Iterator[Exclusion]:
        request, (kind, kernel) = self._request, pair
        by_name = bool(request.sharding_types) or self._allowed_pairs.names_types
        named = AllowedPairs(PAIRS, (pair,), by_name, named=self._allowed_pairs.named)
        offered, reasons = options_of(self._free, self._sharder, named, self._cluster, True)
        if not offered:
            yield Exclusion("sharder", reasons[0])
        if pair not in self._allowed_pairs.used:
            yield Exclusion("use", "`use` leaves it out")
        for field, name in (("sharding_types", kind), ("compute_kernels", kernel)):
            if name not in (allowed := getattr(request, field) or [name]):
                yield self._by_rule(field, f"allows only {'|'.join(allowed)}")
        yield from self._by_rank_rules(kind)

    def _by_rank_rules(self, kind: ShardingType) -> Iterator[Exclusion]:
        if (rank_rules := self._request.rank_rules) is None:
            return
        loose = replace(rank_rules, ranks=None, windows=(), apart=())
        for field, one in (
            ("together", replace(loose, windows=rank_rules.windows)),
            ("apart", replace(loose, apart=rank_rules.apart)),
            ("ranks", replace(loose, ranks=rank_rules.ranks)),
        ):
            if objection := one.objection(kind, self._cluster):
                if getattr(self._entry.rule, field) is None:
                    yield Exclusion("safety", objection)
                else:
                    yield self._by_rule(field, f"sets {field}: {objection}")

    def _by_rule(self, field: str, text: str) -> Exclusion:
        # Older plan files do not hold the keys.
        if (keyed := self.sources.get(field)) is None:
            return Exclusion("rule", f"its rule {text}")
        who = described_key(keyed.key, keyed.place)
        return Exclusion("rule", f"the rule {who} {text}", keyed.key, keyed.place or None)
