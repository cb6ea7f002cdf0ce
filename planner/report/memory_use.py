"""The memories that a plan fills: one on each device, and one on each host."""

from typing import Literal, NamedTuple

import numpy as np

from constraints.vocabulary import OFFLOADED_KERNELS
from planner.cost.usage import Usage, usage_of
from planner.problem.arrays import Floats, Ints
from planner.problem.problem import for_each
from planner.problem.result import Result
from planner.problem.traits import traits_of

Memory = Literal["device", "host"]


class Pools(NamedTuple):
    """The bytes used, reserved and installed, on each rank's device or on each host."""

    memory: Memory
    used: Ints
    reserved: Ints
    capacity: Ints
    # What has one such pool: a rank, a host or a pod.
    owner: str

    @property
    def usable(self) -> Ints:
        return (self.capacity - self.reserved).clip(min=0)

    @property
    def free(self) -> Ints:
        """The bytes left after the reserve and the plan. Negative where the plan overflows."""
        return self.capacity - self.reserved - self.used

    @property
    def fullness(self) -> Floats:
        return self.used / np.maximum(self.usable, 1)


def pools_of(result: Result, usage: Usage, memory: Memory) -> Pools:
    cluster = result.problem.cluster
    sizes = (cluster.reserved_host_memory, cluster.host_memory)
    if memory == "device":
        sizes = (cluster.reserved_device_memory, cluster.device_memory)
    used = _by_pool(result, usage, memory, getattr(usage.memory, memory))
    owner = "rank" if memory == "device" else "pod" if cluster.pod_size > 1 else "host"
    reserved, capacity = (np.array(for_each(one, len(used)), np.int64) for one in sizes)
    return Pools(memory, used, reserved, capacity, owner)


def pools_in_use(result: Result, usage: Usage) -> list[Pools]:
    """First the memory that the ranks compute in, then the hosts' if the plan offloads."""
    hosts = pools_of(result, usage, "host")
    if result.problem.cluster.device == "cpu":
        return [hosts]
    devices = pools_of(result, usage, "device")
    return [devices, hosts] if hosts.used.any() else [devices]


def contents_of(result: Result, usage: Usage) -> dict[str, Ints]:
    """What fills the first of `pools_in_use`, by purpose."""
    problem, memory = result.problem, usage.memory
    pools, weights, margin = pools_in_use(result, usage)[0], memory.weights, 0 * memory.weights
    if pools.memory == "device":
        traits = traits_of(problem)
        stays = [
            placement.compute_kernel not in OFFLOADED_KERNELS or table.enforce_hbm
            for placement, table in zip(result.placements, traits, strict=True)
        ]
        weights = weights * np.array(stays)[usage.tables]
        if problem.cluster.torchrec_margin:
            without = problem.cluster.model_copy(update={"torchrec_margin": False})
            margin = memory.device - usage_of(result.placements, traits, without).memory.device
    buffers = memory.buffers - memory.start_up
    others = weights + memory.cache + buffers + margin
    parts = {
        "weights": weights,
        "optimizer state": getattr(memory, pools.memory) - others,
        "cache": memory.cache,
        "buffers": buffers,
        "margin": margin,
    }
    return {name: _by_pool(result, usage, pools.memory, part) for name, part in parts.items()}


def _by_pool(result: Result, usage: Usage, memory: Memory, sizes: Ints) -> Ints:
    cluster = result.problem.cluster
    count = cluster.world_size if memory == "device" else cluster.hosts
    return np.asarray(usage.by_rank(sizes).reshape(count, -1).sum(axis=1), np.int64)
