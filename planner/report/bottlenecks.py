"""What keeps a plan from being faster, or from fitting, in sentences."""

from collections.abc import Iterator

import numpy as np

from constraints.vocabulary import OFFLOADED_KERNELS
from hardware_profiles.units import format_size
from planner.cost.usage import Usage
from planner.problem.arrays import Floats
from planner.problem.result import Result
from planner.report.memory_use import Pools, contents_of, pools_in_use
from planner.report.phases import FIXED, PhaseTime, phase_times
from planner.report.wording import choice_of, counted, format_ms, shortened

_NEARLY_FULL, _ROOMY = 0.95, 0.75
_BALANCED = 0.01
_NAME_WIDTH = 40
_TIME = "the embedding time"
_ONLY_RANK = "Rank 0 is the only rank, and does all the work."


def slowest_rank(usage: Usage) -> int:
    """The rank with the most work. On the critical path, each phase has its own slowest rank."""
    return int(usage.by_rank(usage.times.total).argmax())


def bottlenecks(result: Result, usage: Usage) -> list[str]:
    pools = pools_in_use(result, usage)
    limits = [sentence for one in pools for sentence in _overflow(one)]
    if usage.step_ms:
        phased = result.problem.objective == "critical_path"
        limits += (_of_critical_path if phased else _of_slowest_rank)(result, usage)
    full = [sentence for one in pools for sentence in _nearly_full(one)]
    if pools[0].fullness.max() > _NEARLY_FULL:
        full.append(_largest_content(result, usage, pools[0]))
        full += _room_elsewhere(result, pools[0])
    return limits + full


def _of_critical_path(result: Result, usage: Usage) -> Iterator[str]:
    step_ms, phases = usage.step_ms, phase_times(result, usage)
    longest = max(phases, key=lambda phase: phase.ms)
    yield (
        f"The longest phase, {_name(longest)}, takes {longest.ms / step_ms:.0%} of {_TIME}"
        + ("." if usage.world_size == 1 else _slowest_in(longest))
    )
    yield _waiting(usage, phases, longest)
    if usage.critical_ms.any():
        shares = usage.by_table(usage.critical_ms) / step_ms
        yield from _dominant_type(result, shares, _TIME)
        costliest = usage.critical_ms * (usage.tables == shares.argmax())
        rank = int(usage.by_rank(costliest).argmax())
        name, share, where = _dominant_table(result, rank, shares)
        yield f"Of the tables, '{name}' adds the most time: {share} ({where} on rank {rank})."
        yield from _offloading(result, usage, shares, _TIME)


def _name(phase: PhaseTime) -> str:
    return shortened(phase.name, 2 * _NAME_WIDTH)


def _slowest_in(phase: PhaseTime) -> str:
    if phase.activity == FIXED:
        return ", on every rank."
    if phase.is_balanced:
        return ", and about as long on every rank."
    return (
        f". Rank {phase.slowest_rank} is its slowest, and the others wait "
        f"{format_ms(phase.waiting_ms)} ms for it on average."
    )


def _waiting(usage: Usage, phases: list[PhaseTime], longest: PhaseTime) -> str:
    if usage.world_size == 1:
        return _ONLY_RANK
    ms = float(usage.waiting_ms.mean())
    if ms < _BALANCED * usage.step_ms:
        return f"The average rank waits for under {_BALANCED:.0%} of {_TIME}."
    share = ms / usage.step_ms
    text = f"Over all phases, the average rank waits {format_ms(ms)} ms, {share:.0%} of {_TIME}."
    worst = max(phases, key=lambda phase: phase.waiting_ms)
    if worst is longest:
        return text
    return f"{text} It waits longest for rank {worst.slowest_rank}, in {_name(worst)}."


def _of_slowest_rank(result: Result, usage: Usage) -> Iterator[str]:
    rank, shares = slowest_rank(usage), usage.by_table(usage.critical_ms) / usage.step_ms
    yield _balance(usage, rank)
    yield _activity(usage, rank)
    yield from _dominant_type(result, shares, "that time")
    name, share, where = _dominant_table(result, rank, shares)
    yield f"Its costliest table, '{name}', takes {share} ({where})."
    yield from _offloading(result, usage, shares, "that time")


def _balance(usage: Usage, rank: int) -> str:
    if usage.world_size == 1:
        return _ONLY_RANK
    excess = usage.step_ms / usage.working_ms.mean() - 1
    if excess < _BALANCED:
        return f"Rank {rank} is the slowest, and within {_BALANCED:.0%} of the average rank."
    waited = format_ms(usage.waiting_ms.sum() / (usage.world_size - 1))
    return (
        f"Rank {rank} is the slowest, {excess:.0%} above the average rank. "
        f"The others wait {waited} ms for it on average."
    )


def _activity(usage: Usage, rank: int) -> str:
    comms = usage.by_rank(usage.times.comms)[rank] / usage.step_ms
    fixed = usage.fixed_ms / usage.step_ms
    shares = [(comms, "communication"), (max(0.0, 1 - comms - fixed), "lookup")]
    shares += [(fixed, "fixed cost of the job and its types")] if fixed else []
    *most, least = (f"{share:.0%} {name}" for share, name in sorted(shares, reverse=True))
    return f"Its time is {', '.join(most)} and {least}."


def _dominant_type(result: Result, shares: Floats, whole: str) -> Iterator[str]:
    """Names the costliest type, if its tables together take over twice the costliest table."""
    kinds = np.array([one.sharding_type for one in result.placements])
    kind = max(sorted(set(kinds)), key=lambda kind: shares[kinds == kind].sum())
    members = shares[(kinds == kind) & (shares > 0)]
    if len(set(kinds)) > 1 and members.sum() > 2 * shares.max():
        yield f"{len(members):,} {kind} tables together take {members.sum():.0%} of {whole}."


def _dominant_table(result: Result, rank: int, shares: Floats) -> tuple[str, str, str]:
    """The name of the table with the largest share, that share, and what lies on the rank."""
    index = int(shares.argmax())
    placement = result.placements[index]
    name = shortened(result.problem.entries[index].label, _NAME_WIDTH)
    here, count = placement.ranks.count(rank), len(placement.ranks)
    part = f"{here} of its {count} shards" if count > 1 else "whole"
    if placement.sharding_type == "data_parallel":
        part = "a copy"
    share = f"{shares[index]:.0%}" if shares[index] >= 0.01 else "under 1%"
    return name, share, f"{choice_of(placement)}, {part}"


def _offloading(result: Result, usage: Usage, shares: Floats, whole: str) -> Iterator[str]:
    offloaded = np.array([one.compute_kernel in OFFLOADED_KERNELS for one in result.placements])
    if offloaded.any():
        size = format_size(usage.by_table(usage.memory.host)[offloaded].sum())
        yield (
            f"Offloading {counted(int(offloaded.sum()), 'table')} puts {size} in host memory, "
            f"and offloaded shards take {shares[offloaded].sum():.0%} of {whole}."
        )


def _overflow(pools: Pools) -> Iterator[str]:
    short = pools.used - pools.usable
    if count := int((short > 0).sum()):
        yield (
            f"It does not fit: {pools.memory} memory overflows on {_among(count, pools)}. "
            f"{pools.owner.capitalize()} {short.argmax()} is {format_size(short.max())} short."
        )


def _nearly_full(pools: Pools) -> Iterator[str]:
    count = int((pools.fullness > _NEARLY_FULL).sum())
    if count and (pools.used <= pools.usable).all():
        yield (
            f"{pools.memory.capitalize()} memory is nearly full (over {_NEARLY_FULL:.0%}) on "
            f"{_among(count, pools)}, which may rule out faster choices."
        )


def _largest_content(result: Result, usage: Usage, pools: Pools) -> str:
    index, contents = int(pools.fullness.argmax()), contents_of(result, usage)
    size, name = max((sizes[index], name) for name, sizes in contents.items())
    share = size / pools.used[index]
    return f"On the fullest {pools.owner}, {share:.0%} of the used memory is {name}."


def _room_elsewhere(result: Result, pools: Pools) -> Iterator[str]:
    """Points to `headroom`, since the default policy fills a device as long as the plan fits."""
    fullness, fits = pools.fullness.mean(), (pools.used <= pools.usable).all()
    if fullness < _ROOMY and fits and not (result.policy or result.imported):
        yield (
            f"The average {pools.owner} is only {fullness:.0%} full. The policy headroom, with a "
            "slowdown of 0, looks for an equally fast plan that leaves more memory free."
        )


def _among(count: int, pools: Pools) -> str:
    return f"{count:,} of {counted(len(pools.used), pools.owner)}"
