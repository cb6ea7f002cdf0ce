"""Fits a calibration to timings. Errors are relative, so short and long ones count alike."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from hardware_profiles.calibration import (
    Calibration,
    Collective,
    FitError,
    Link,
    Links,
    Steps,
    Terms,
    traffic_share,
)
from planner.cost import terms
from planner.cost.phases import ACTIVITIES
from planner.cost.usage import usage_of
from planner.problem.arrays import Bools, Floats, Ints
from planner.problem.result import Result
from planner.problem.traits import traits_of

# Folds of the cross-validation. It shares no factor with `probes.ONE_ROUND`, so that every fold has
# every sharding type.
_FOLDS = 5
# An error beyond this counts by its size and not by its square, so that a stall does little harm.
_OUTLIER = 0.15
# Plans of one model that were timed in turn share most of their error, such as the machine's speed
# just then. This share of the common error is subtracted, so that their differences count more.
_FORGIVEN = 0.7
_REWEIGHTINGS = 6
_CONTENTIONS = (0.0, 0.15, 0.3, 0.5, 1.0, 2.0)
_MOST_EFFICIENCY = 1e6
_LAUNCHES = ("exchanged_type", "replicated_type")


class Timed(NamedTuple):
    plan: Result
    ms: float
    # Each rank's time in FBGEMM's kernels within that step.
    lookup_ms: Sequence[float]


class _Phases(NamedTuple):
    """The phases of some timings. A timing is the sum of the slowest rank of each of its phases."""

    # By phase, rank and term.
    counts: Floats
    # By phase and rank: the milliseconds that need no fitting.
    known: Floats
    # By phase: the timing that it belongs to.
    timing: Ints

    @classmethod
    def lone(cls, counts: Floats) -> "_Phases":
        """Build timings that each have one phase on one rank, from counts by timing and term."""
        return cls(counts[:, None, :], np.zeros((len(counts), 1)), np.arange(len(counts)))

    def of(self, chosen: Bools) -> "_Phases":
        """The phases of the chosen timings only, with the timings renumbered from 0."""
        kept = chosen[self.timing]
        return _Phases(self.counts[kept], self.known[kept], chosen.cumsum()[self.timing[kept]] - 1)

    def summed(self, values: Floats) -> Floats:
        """Sum values with a row for each phase into a row for each timing."""
        return np.add.reduceat(values, np.flatnonzero(np.diff(self.timing, prepend=-1)))

    def critical(self, prices: Floats) -> tuple[Floats, Floats]:
        """Each timing's counts and known time, on the ranks that are slowest at these prices."""
        at = np.arange(len(self.timing)), (self.counts @ prices + self.known).argmax(axis=1)
        return self.summed(self.counts[at]), self.summed(self.known[at])


class _Counted(NamedTuple):
    """How often one plan incurs each term of the cost model, and its time on links."""

    # By phase, rank and term: what its shards count. By phase and rank: their time on links.
    counts: Floats
    on_links: Floats
    # What every rank pays: by term, and for the links' latency.
    fixed: Floats
    latency_ms: float
    # By term: whether FBGEMM's kernels spend it.
    in_kernel: Bools

    def phases(self, contention: float) -> tuple[Floats, Floats]:
        """`counts` and `on_links`, with the fixed costs as one more phase."""
        ranks = self.on_links.shape[1]
        counts = self.fixed + contention * self.counts.sum(axis=(0, 1)) / ranks
        ms = self.latency_ms + contention * self.on_links.sum() / ranks
        return (
            np.concatenate([self.counts, np.tile(counts, (1, ranks, 1))]),
            np.concatenate([self.on_links, np.full((1, ranks), ms)]),
        )


def fit_links(
    timings: Mapping[Collective, Mapping[int, float]], speed: float, world_size: int, hosts: int
) -> Links:
    """Fit a latency and an efficiency for each collective.

    `timings` has the milliseconds for each size of a rank's whole buffer, in bytes.
    """
    fitted: dict[str, Any] = {}
    errors = []
    for name, by_size in timings.items():
        sizes, ms = np.array(sorted(by_size.items())).T
        at_peak_ms = sizes * traffic_share(name, world_size) / speed * 1000
        counts = np.column_stack([np.ones_like(ms), at_peak_ms])
        (latency_ms, slowness), held_out = _fit(_Phases.lone(counts), ms, np.arange(len(ms)))
        efficiency = 1 / max(slowness, 1 / _MOST_EFFICIENCY)
        fitted[name] = Link(latency_us=_rounded(latency_ms * 1000), efficiency=_rounded(efficiency))
        errors += list(held_out)
    error = fit_error(errors) if errors else None
    return Links(world_size=world_size, hosts=hosts, error=error, **fitted)


def fit_steps(by_model: Sequence[Sequence[Timed]], links: Links) -> Steps:
    """Fit the price of each term of the cost model, and the contention, to timed plans.

    The lookups are fitted first. The other terms explain the time that lookups and links leave.
    """
    timed = [one for rivals in by_model for one in rivals]
    models = np.repeat(np.arange(len(by_model)), list(map(len, by_model)))
    only_links = Calibration(links=(links,), steps=Steps(ns=Terms()))
    counted = [_counted(one.plan, only_links) for one in timed]
    in_kernel = counted[0].in_kernel

    lookup_ms = np.array([one.lookup_ms for one in timed])
    busy = lookup_ms > 0
    # Launches are fitted here and then dropped: their price is part of each type's fixed cost.
    launches = np.array([name in _LAUNCHES for name in Terms.model_fields])
    by_rank = np.array([one.counts.sum(axis=0) + one.fixed for one in counted])
    own = _Phases.lone((by_rank * (in_kernel | launches))[busy])
    of_lookups, lookup_errors = _fit(own, lookup_ms[busy], models[np.nonzero(busy)[0]])
    of_lookups *= in_kernel

    ms = np.array([one.ms for one in timed])

    def fitted(contention: float) -> tuple[float, Floats, Floats]:
        """Fit the other terms at this contention. Returns it, all prices and the errors.

        The lookups were timed beside other ranks, so their contention is divided out first.
        """
        counts, on_links = zip(*(one.phases(contention) for one in counted), strict=True)
        timing = np.repeat(np.arange(len(timed)), list(map(len, counts)))
        shared, lookups = np.concatenate(counts), of_lookups / (1 + contention)
        phases = _Phases(shared * ~in_kernel, np.concatenate(on_links) + shared @ lookups, timing)
        others, errors = _fit(phases, ms, models, _FORGIVEN)
        return contention, lookups + others, errors

    def spread(errors: Floats) -> float:
        """How far errors differ among plans of one model, which is what misleads a solver."""
        common = np.bincount(models, errors) / np.bincount(models)
        return float(np.abs(errors - common[models]).mean())

    on_cpu = timed[0].plan.problem.cluster.device == "cpu"
    fits = map(fitted, _CONTENTIONS if on_cpu else (0.0,))
    contention, prices, errors = min(fits, key=lambda fit: spread(fit[2]))
    ns = map(_rounded, prices / terms.MS_PER_NS)
    return Steps(
        ns=Terms(**dict(zip(Terms.model_fields, ns, strict=True))),
        contention=contention,
        error=fit_error(list(errors)),
        lookup_error=fit_error(list(lookup_errors)),
    )


def _counted(plan: Result, only_links: Calibration) -> _Counted:
    """Counts each term in the phase in which the plan's objective prices it."""
    cluster = plan.problem.cluster.model_copy(update={"calibration": only_links})
    traits, placements = traits_of(plan.problem), plan.placements
    usage = usage_of(placements, traits, cluster)
    shards = usage.kinds
    lookups = terms.of_lookups(shards)
    own = lookups | terms.of_exchanges(shards) | terms.of_data_parallel(shards)
    shared = Counter(terms.of_job(traits))
    pairs = zip(placements, traits, strict=True)
    for (_, kind), table in {(t.collection, p.sharding_type): t for p, t in pairs}.items():
        shared.update(terms.of_type(kind, table.sequence))

    def by_phase(name: str) -> list[Floats]:
        activity = "lookups" if name in lookups else "ids" if name in terms.OF_IDS else "outputs"
        counts = np.zeros((len(ACTIVITIES), len(usage.ranks)))
        if name in own:
            counts[ACTIVITIES.index(activity)] = own[name][usage.kind_of]
        return list(usage.by_phase(counts).values())

    names = list(Terms.model_fields)
    counts = np.stack([by_phase(name) for name in names], axis=-1)
    on_links = np.array(list(usage.by_phase(usage.times.by_activity).values()))
    used = counts.any(axis=(1, 2)) | on_links.any(axis=1)
    fixed = np.array([shared[name] for name in names], dtype=np.float64)
    in_kernel = np.isin(names, list(lookups))
    return _Counted(counts[used], on_links[used], fixed, usage.fixed_ms, in_kernel)


def _fit(phases: _Phases, ms: Floats, groups: Ints, forgiven: float = 0.0) -> tuple[Floats, Floats]:
    """Gives each term's price, and each timing's error under a fit that left its group out."""

    def prices(chosen: Bools) -> Floats:
        return _prices(phases.of(chosen), ms[chosen], groups[chosen], forgiven)

    estimates = np.zeros(len(ms))
    for left_out in (groups % _FOLDS == fold for fold in range(_FOLDS)):
        found = prices(~left_out)
        rows, given = phases.of(left_out).critical(found)
        estimates[left_out] = rows @ found + given
    return prices(np.full(len(ms), True)), estimates / ms - 1


def _prices(phases: _Phases, ms: Floats, groups: Ints, forgiven: float) -> Floats:
    """Fit each term's price by reweighted non-negative least squares.

    It takes several rounds, because which rank is the slowest in a phase depends on the prices.
    """
    rows, given = (phases.summed(one.mean(axis=1)) for one in (phases.counts, phases.known))
    prices, weights = np.zeros(rows.shape[-1]), 1 / ms
    for _ in range(_REWEIGHTINGS):
        system = np.column_stack([rows, ms - given]) * weights[:, None]
        sums = np.zeros((groups.max() + 1, system.shape[1]))
        np.add.at(sums, groups, system)
        system -= forgiven * sums[groups] / np.bincount(groups)[groups, None]
        # Counts range from ones to billions.
        scales = np.maximum(np.linalg.norm(system[:, :-1], axis=0), 1e-300)
        prices = nnls(system[:, :-1] / scales, system[:, -1])[0] / scales
        rows, given = phases.critical(prices)
        estimates = np.maximum(rows @ prices + given, ms / 100)
        trust = _OUTLIER / np.maximum(np.abs(np.log(estimates / ms)), _OUTLIER)
        # Dividing by the timing alone would favour estimates that are too low.
        weights = np.sqrt(trust / (estimates * ms))
    return prices


def fit_error(errors: Sequence[float]) -> FitError:
    median, high = (round(float(error), 3) for error in np.percentile(np.abs(errors), [50, 90]))
    return FitError(points=len(errors), median=median, ninetieth_percentile=high)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
