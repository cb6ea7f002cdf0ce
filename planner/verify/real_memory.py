"""Checks a plan against the memory that a card and a host really have. It needs no torch."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from constraints.errors import InputError
from constraints.vocabulary import Device
from constraints.warning import warn_here
from hardware_profiles.detect import host_memory
from hardware_profiles.units import format_size
from planner.cost.usage import Usage, usage_of
from planner.problem.pods import by_hosts
from planner.problem.problem import RESERVED_SHARE, for_each
from planner.problem.result import Result
from planner.problem.traits import traits_of

# A card or host that reports at most this much under its nominal size counts as the planned
# hardware, and its reserve takes the loss. An L4 of "24GiB" shows 22.0, and an A40 of "48GiB" 44.4.
_CARD_SHORTFALL, _MOST_CARD_SHORTFALL, _HOST_SHORTFALL = 0.1, 4 * 2**30, 0.05
_REMEDY = 'Plan again for this hardware, as hardware="auto" does, or with a smaller reserve.'


def allocated_by(result: Result) -> Usage:
    """The plan's usage without `torchrec_margin`, which is memory that nothing allocates."""
    cluster = result.problem.cluster.model_copy(update={"torchrec_margin": False})
    return usage_of(result.placements, traits_of(result.problem), cluster)


def check_capacity(result: Result, rank: int, capacity: int, free: int | None = None) -> None:
    """Raises `InputError` if a rank's GPU is too small or too full for the plan.

    It only warns where a smaller GPU cuts the reserve in proportion. `capacity` is the GPU's
    memory, less what other processes hold of it.
    """
    cluster, usage = result.problem.cluster, allocated_by(result)
    memory = usage.memory
    need = int(usage.by_rank(memory.device)[rank])
    if result.outdated:
        # The plan may already be running, so count only weights, state and caches, which are exact.
        offloaded = memory.host > 0
        tables = memory.cache + (memory.weights + memory.optimizer) * ~offloaded
        need = int(usage.by_rank(tables)[rank])
    planned, reserve = (
        for_each(sizes, cluster.world_size)[rank]
        for sizes in (cluster.device_memory, cluster.reserved_device_memory)
    )
    if result.outdated or planned - capacity <= min(
        _CARD_SHORTFALL * planned, _MOST_CARD_SHORTFALL
    ):
        reserve = 0
    # The default reserve is in part a share, which a smaller card needs less of.
    least = reserve
    if reserve >= int(RESERVED_SHARE * planned):
        least -= int(RESERVED_SHARE * (planned - capacity))
    needs = f"Rank {rank} needs an estimated {format_size(need)} of GPU memory"
    has = f"has {format_size(capacity)} for this process, and not {format_size(planned)}"
    if need + least > capacity:
        beside = f" and a reserve of {format_size(least)}" if least else ""
        raise InputError(
            f"{needs}{beside}. Its GPU is smaller than the planned one, or shared: it {has}. "
            f"{_REMEDY}"
        )
    if free is not None and need > free:
        raise InputError(
            f"{needs}, and only {format_size(free)} is free. End what else uses the GPU, build the "
            "model's tables on the meta device, or plan again with a larger reserve."
        )
    if need + reserve > capacity:
        warn_here(
            f"{needs}. Its GPU {has}, which leaves {format_size(capacity - need)} of the planned "
            f"reserve of {format_size(reserve)}. Plan again for this hardware."
        )


def check_host(result: Result, ranks: Sequence[int], device: Device, overhead: int = 0) -> None:
    """Raises `InputError` if this host's memory is too small or too full for its `ranks`.

    `overhead` is the bytes for processes that have yet to start.
    """
    cluster, usage = result.problem.cluster, allocated_by(result)
    memory = usage.memory
    peak, tables = memory.host, (memory.weights + memory.optimizer) * (memory.host > 0)
    if device == "cpu":
        tables = memory.weights + memory.optimizer
        peak = tables + memory.buffers
    held = tables.clip(max=peak) if result.outdated else peak
    need = int(usage.by_rank(held)[list(ranks)].sum())
    size, free = host_bytes()
    needs = f"The plan needs an estimated {format_size(need + overhead)} of host memory to run here"
    if need and size is not None:
        planned, reserve = (
            for_each(sizes, hosts.hosts)[ranks[0] // hosts.local_world_size]
            for hosts in [by_hosts(cluster.all_groups())]
            for sizes in (hosts.host_memory, hosts.reserved_host_memory)
        )
        share = 0 if result.outdated else min(1, reserve / max(planned, 1))
        nominal = planned if 0 < planned - size <= _HOST_SHORTFALL * planned else size
        usable = min(size, round(nominal * (1 - share)))
        if need > usable:
            raise InputError(
                f"{needs}, for {len(ranks)} rank(s). This host has {format_size(size)}, of which "
                f"{format_size(usable)} is left after the reserve. {_REMEDY}"
            )
    if free is not None and need + overhead > free:
        raise InputError(
            f"{needs}, and only {format_size(free)} is free. Free some, build the model's tables "
            "on the meta device, or plan for more hosts."
        )


def host_bytes() -> tuple[int | None, int | None]:
    """This host's bytes of memory, and how many are free or can be freed. None if unknown."""
    size, free = None, None
    with suppress(InputError):
        size = host_memory()
    with suppress(OSError):
        found = dict(re.findall(r"(\w+): *(\d+) kB", Path("/proc/meminfo").read_text()))
        if "MemAvailable" in found:
            free = (int(found["MemAvailable"]) + int(found.get("SwapFree", 0))) * 1024
    return size, free
