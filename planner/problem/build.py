"""Builds a `Problem` from a user's tables, hardware and rules."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from typing import Any

from pydantic import ValidationError

from constraints.errors import InputError, bulleted, some_of
from constraints.matching import KeyedRule, Matcher, merged
from constraints.rule import apart_labels, ignored_fields
from constraints.schema import describe
from constraints.use import Use, allowed_by, use_of
from constraints.vocabulary import PAIRS, Mode, Optimizer
from constraints.warning import Remark
from hardware_profiles.calibration import Calibration
from hardware_profiles.catalogue import load_profile, profile_names
from hardware_profiles.fitted import with_defaults
from hardware_profiles.flops import PeakTflops
from hardware_profiles.profile import Profile
from hardware_profiles.supported import Supported
from planner.problem.hardware_limits import limit_faults, resolved_use, rule_faults
from planner.problem.problem import (
    Cluster,
    Entry,
    Problem,
    Reserve,
    Sharder,
    Speeds,
    matcher_of,
    one_if_equal,
)
from planner.problem.release import Release

# A table can have a shard on every rank, and each shard takes about 250 bytes to verify.
_MOST_TABLES, _MOST_TABLE_RANKS = 50_000, 20_000_000

_ENOUGH_TIMED_PLANS, _ROUGH_FIT = 120, 0.3
_ALTERED = "-altered"
# For a table that states no pooling factor. docs/cost-model.md explains the value.
ASSUMED_POOLING_FACTOR = 16.0
_FIGURES = [name for name in Profile.model_fields if name.endswith(("_memory", "_bandwidth"))]


@dataclass
class Inventory:
    """The tables, and what their model and sharders say about them."""

    entries: list[Entry]
    pooled_sharder: Sharder = field(default_factory=Sharder)
    sequence_sharder: Sharder = field(default_factory=Sharder)
    module_sharders: dict[str, Sharder] = field(default_factory=dict)
    # What their model is for: a quantised one serves, and any other trains. None without a model.
    mode: Mode | None = None
    release: Release = field(default_factory=Release)
    dense_bytes: int = 0
    # The module and name of each table whose sharder is left out.
    unsharded: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def from_model(self) -> bool:
        return self.mode is not None


def cluster_of(profiles: Sequence[Profile], world_size: int, local_world_size: int) -> Cluster:
    """Builds a `Cluster` from one profile for all hosts, or from one for each host."""
    devices = sorted({profile.device for profile in profiles})
    if len(devices) > 1:
        mixed = "CPUs and GPUs" if devices == ["cpu", "cuda"] else f"the devices {some_of(devices)}"
        raise InputError(f"hardware mixes {mixed}, which one torchrec job cannot do.")
    device_memory = [p.device_memory for p in profiles for _ in range(local_world_size)]
    speeds = [
        Speeds(
            memory=profile.memory_bandwidth,
            host_link=profile.host_link_bandwidth,
            intra_host=profile.intra_host_bandwidth,
            inter_host=profile.inter_host_bandwidth,
        )
        for profile in profiles
    ]
    supported = tuple(dict.fromkeys(profile.supported for profile in profiles))
    return checked_cluster(
        name="+".join(dict.fromkeys(map(name_of, profiles))),
        device=profiles[0].device,
        world_size=world_size,
        local_world_size=local_world_size,
        device_memory=one_if_equal(device_memory),
        host_memory=one_if_equal([profile.host_memory for profile in profiles]),
        host_speeds=one_if_equal(speeds),
        supported=() if supported == (Supported(),) else supported,
        default_use=_default_use(profiles),
        calibration=_calibration(profiles),
        peak_tflops=_least_peaks(profiles),
        price_per_hour=_mean_price(profiles),
    )


def _least_peaks(profiles: Sequence[Profile]) -> PeakTflops | None:
    """The lowest peak in each format, since ranks wait for the slowest. None if one has none."""
    peaks = [dict(profile.peak_tflops) for profile in profiles if profile.peak_tflops]
    if len(peaks) < len(profiles):
        return None
    shared = (name for name in peaks[0] if all(one[name] for one in peaks))
    return PeakTflops(**{name: min(one[name] for one in peaks) for name in shared})


def _mean_price(profiles: Sequence[Profile]) -> float | None:
    prices = [one.price_per_hour for one in profiles if one.price_per_hour is not None]
    return sum(prices) / len(prices) if len(prices) == len(profiles) else None


def name_of(profile: Profile) -> str:
    """The profile's name, with `-altered` if its memory or speeds differ from the built-in's."""
    stock = _built_in(profile.name) or profile
    same = all(getattr(profile, name) == getattr(stock, name) for name in _FIGURES)
    return profile.name if same else profile.name + _ALTERED


def stock_profile(name: str) -> Profile | None:
    """The built-in profile behind a cluster's name, altered or not. None for a user's own."""
    return _built_in(name.removesuffix(_ALTERED))


@cache
def _built_in(name: str) -> Profile | None:
    return load_profile(name) if name in profile_names() else None


def _calibration(profiles: Sequence[Profile]) -> Calibration | None:
    if len({profile.calibration for profile in profiles}) > 1:
        names = list(dict.fromkeys(profile.name for profile in profiles))
        raise InputError(
            f"The hosts' profiles ({some_of(names)}) differ in calibration, which describes a "
            "whole group of ranks. Give all of them the same one, or none."
        )
    return profiles[0].calibration


def _calibration_warnings(cluster: Cluster) -> Iterator[str]:
    calibration, group = cluster.calibration, (cluster.world_size, cluster.hosts)
    # A calibration with a network model extends to any group of ranks, as the defaults do.
    if calibration is None or calibration.network:
        return
    made_on = calibration.links_for(*group)
    if (made_on.world_size, made_on.hosts) != group:
        yield (
            f"The calibration was measured on {made_on.world_size} rank(s) of {made_on.hosts} "
            f"host(s), and this job has {cluster.world_size} of {cluster.hosts}, so its stated "
            "error does not apply. Run shardplan calibrate on the job's own ranks."
        )
    error = calibration.steps and calibration.steps.error
    if error and (error.points < _ENOUGH_TIMED_PLANS or error.median > _ROUGH_FIT):
        yield (
            f"The calibration is rough: it rests on {error.points} timed plans, with a median "
            f"error of {error.median:.0%}. Calibrate for more seconds, on an idle machine."
        )


def _default_use(profiles: Sequence[Profile]) -> Use | None:
    """The `use` that all hosts' profiles support and allow. None if no profile sets one."""
    lists = [allowed_by(pairs) for pairs in {p.supported.pairs for p in profiles}]
    uses = {profile.use for profile in profiles if profile.use}
    lists += [use.allowed() for use in uses]
    common = [pair for pair in PAIRS if all(pair in pairs for pairs in lists)]
    if not common:
        raise InputError(
            "The hosts' profiles have no sharding type and kernel in common. "
            "Widen their supported or use."
        )
    named = {kind for use in uses for kind in use.named_types()}
    return use_of(common, all(use.mix_types for use in uses), named) if uses else None


def checked_cluster(**fields: Any) -> Cluster:
    try:
        return Cluster(**fields)
    except ValidationError as error:
        raise InputError(bulleted("In the hardware:", describe(error, Cluster))) from None


def problem_of(
    inventory: Inventory,
    cluster: Cluster,
    batch_size: int,
    optimizer: Optimizer | None,
    constraints: Mapping[str, Any] | None,
    use: Any = None,
    *,
    cost_model: Any = "calibration",
    mode: Mode = "training",
    **stored: Any,
) -> Problem:
    """Builds and checks a `Problem`, without its reserve. `stored` has more of its fields."""
    entries = inventory.entries
    if not entries:
        raise InputError(
            "There are no tables to plan. A model needs an EmbeddingBagCollection or an "
            "EmbeddingCollection."
        )
    if len(entries) > min(_MOST_TABLES, _MOST_TABLE_RANKS // cluster.world_size):
        raise InputError(
            f"{len(entries):,} tables on {cluster.world_size:,} ranks are too many: shardplan "
            f"plans at most {_MOST_TABLES:,} tables, and {_MOST_TABLE_RANKS:,} tables times ranks. "
            "Merge small tables, or plan for a smaller group of ranks."
        )
    matcher = matcher_of(entries)
    if inventory.unsharded and isinstance(constraints, Mapping):
        idle = Matcher(inventory.unsharded)
        constraints = {
            k: v for k, v in constraints.items() if matcher.finds(k) or not idle.finds(k)
        }
    keyed = matcher.read(constraints)
    if inventory.from_model and constraints:
        entries, keyed = _with_ones_judged(entries, matcher, keyed, list(constraints.values()))
    if faults := list(rule_faults(keyed, cluster, constraints)):
        raise InputError(bulleted("In constraints:", faults))
    rules = map(merged, matcher.sources(keyed))
    # Calibrations are fitted to training steps.
    if cost_model == "torchrec" or mode == "inference":
        cluster = cluster.model_copy(update={"calibration": None})
    else:
        inventory.warnings += map(Remark, _calibration_warnings(cluster))
        if cost_model == "auto":
            filled = with_defaults(cluster.calibration, cluster.device, cluster.hosts)
            cluster = cluster.model_copy(update={"calibration": filled})
    if ignored := {name for rule in (constraints or {}).values() for name in ignored_fields(rule)}:
        inventory.warnings.append(
            f"These fields of the constraints are unknown to shardplan, and are ignored: "
            f"{some_of(sorted(ignored))}."
        )
    optimizers = [e.optimizer if e.frozen else optimizer or e.optimizer for e in entries]
    overruled = [
        entry.label
        for entry, planned in zip(entries, optimizers, strict=True)
        if entry.optimizer not in (None, planned)
    ]
    if overruled:
        inventory.warnings.append(
            f"Planned for {optimizer}, but the model or its sharders set another optimizer, and "
            f"must be changed before this plan can run: {some_of(overruled)}."
        )
    try:
        problem = Problem(
            batch_size=batch_size,
            mode=mode,
            cluster=cluster,
            pooled_sharder=inventory.pooled_sharder,
            sequence_sharder=inventory.sequence_sharder,
            module_sharders=inventory.module_sharders,
            from_model=inventory.from_model,
            release=inventory.release,
            cost_model=cost_model,
            assumed_pooling_factor=ASSUMED_POOLING_FACTOR if cost_model == "auto" else 1,
            use=resolved_use(use, cluster),
            rules=keyed,
            entries=tuple(entries),
            **stored,
        )
    except ValidationError as error:
        raise InputError(" ".join(describe(error, Problem))) from None
    shared = {"default_pooling_factor": problem.pooling_factor}
    ruled = tuple(
        entry.model_copy(update={"rule": rule, "optimizer": planned, **shared})
        for entry, rule, planned in zip(entries, rules, optimizers, strict=True)
    )
    problem = problem.model_copy(update={"entries": ruled})
    if faults := limit_faults(problem):
        raise InputError(bulleted("The job is beyond its hardware:", faults))
    inventory.warnings += _label_warnings(problem.entries)
    return problem


def _with_ones_judged(
    entries: list[Entry], matcher: Matcher, rules: tuple[KeyedRule, ...], given: Sequence[Any]
) -> tuple[list[Entry], tuple[KeyedRule, ...]]:
    """Decides whether pooling factors of 1 in torchrec's `ParameterConstraints` are known.

    1 is torchrec's default, and its users write ones as a filler. So ones are known beside real
    factors, and unknown where all are 1.
    """
    factors = {
        keyed.key: set(one.pooling_factors)
        for keyed, one in zip(rules, given, strict=True)
        if is_dataclass(one) and hasattr(one, "pooling_factors") and one.pooling_factors
    }
    ones = {key for key, values in factors.items() if values == {1}}
    if len(ones) == len(factors):
        unset = (one.rule.model_copy(update={"pooling_factors": None}) for one in rules)
        return entries, tuple(
            one.model_copy(update={"rule": rule}) if one.key in ones else one
            for one, rule in zip(rules, unset, strict=True)
        )
    # Stated on the table, since a default must not override statistics or another rule.
    entries = list(entries)
    for index in {index for key in ones for index in matcher.indices(key)}:
        table = entries[index].table
        stated = table.model_copy(update={"pooling_factors": table.pooling_factors})
        entries[index] = entries[index].model_copy(update={"table": stated})
    return entries, rules


def _label_warnings(entries: Sequence[Entry]) -> list[str]:
    """Warns of an `apart` or `together` label that is the name of a table outside its group.

    `apart="item"` reads like "apart from item", but is only a label.
    """
    users: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        for label in apart_labels(entry.rule):
            users["apart", label].append(entry)
        if entry.rule.together:
            users["together", entry.rule.together].append(entry)
    names = {name for entry in entries for name in (entry.table.name, entry.label)}
    return [
        f"{kind}={label!r} is a group's label, and does not bind the table of that name. Give "
        f"{label!r} the same label as {some_of([entry.label for entry in group])}."
        for (kind, label), group in users.items()
        if label in names and not any(label in (e.table.name, e.label) for e in group)
    ]


@dataclass(frozen=True)
class Origins:
    """The arguments that a problem came from, so that remedies can be put in their terms."""

    reserve: Reserve
    constraints: Mapping[str, Any] | None = None
    use: Any = None
    # One for all hosts, or a list with one for each. None for a torchrec Topology.
    hardware: Profile | list[Profile] | None = None
