"""The ranks of a job, their memory, and the classes of alike hosts that relaxations pool."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from planner.candidates.pricing import speed_classes
from planner.problem.arrays import Floats, Ints
from planner.problem.problem import Cluster

# With more kinds of host than this, those of one speed form one class.
_MOST_CLASSES = 8


@dataclass(frozen=True)
class Ranks:
    world: int
    local: int
    on_cpu: bool
    # By rank: its class of speed, its class of hosts, and its device's bytes after the reserve.
    speed: Ints
    host_class: Ints
    device_bytes: Floats
    # By host.
    host_bytes: Floats

    @cached_property
    def class_size(self) -> Ints:
        """The number of ranks in each class."""
        return np.bincount(self.host_class)

    @cached_property
    def class_speed(self) -> Ints:
        return self.speed[np.unique(self.host_class, return_index=True)[1]]

    @cached_property
    def class_memory(self) -> Floats:
        """The device memory (row 0) and the host memory (row 1) of all ranks of each class."""
        device = np.bincount(self.host_class, self.device_bytes)
        return np.array([device, np.bincount(self.host_class[:: self.local], self.host_bytes)])

    @cached_property
    def largest_device(self) -> Floats:
        """The bytes of the largest device of each class."""
        classes = range(len(self.class_size))
        return np.array([self.device_bytes[self.host_class == one].max() for one in classes])

    def keeping_free(self, spare: float) -> "Ranks":
        """A copy with `spare` bytes less on each device or, for CPU ranks, on each host."""
        if self.on_cpu:
            return replace(self, host_bytes=self.host_bytes - spare)
        return replace(self, device_bytes=self.device_bytes - spare)


def ranks_of(cluster: Cluster) -> Ranks:
    local, speeds = cluster.local_world_size, np.array(speed_classes(cluster))
    devices = np.array(cluster.usable_device_bytes(), dtype=np.float64)
    hosts = np.array(cluster.usable_host_bytes(), dtype=np.float64)
    kinds = np.column_stack([speeds, devices.reshape(-1, local).sum(axis=1), hosts])
    classes = np.unique(kinds, axis=0, return_inverse=True)[1].ravel()
    if classes.max() >= _MOST_CLASSES:
        classes = speeds
    on_cpu = cluster.device == "cpu"
    speed, host_class = speeds.repeat(local), classes.repeat(local)
    return Ranks(cluster.world_size, local, on_cpu, speed, host_class, devices, hosts)
