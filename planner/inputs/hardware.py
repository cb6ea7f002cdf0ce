"""Turns the `hardware` and rank counts that a user gives into a `Cluster`."""

import os
import sys
from numbers import Integral
from typing import Any

from constraints.errors import InputError
from hardware_profiles.catalogue import load_profile
from hardware_profiles.profile import Profile
from planner.problem.build import cluster_of
from planner.problem.pods import in_largest_pods
from planner.problem.problem import MOST_RANKS, Cluster


def read_hardware(
    hardware: Any, world_size: int | None, local_world_size: int | None, warnings: list[str]
) -> Cluster:
    """Builds the `Cluster`, and adds to `warnings` what it had to assume."""
    for name, count in (("world_size", world_size), ("local_world_size", local_world_size)):
        valid = isinstance(count, Integral) and count is not True and 0 < int(count) <= MOST_RANKS
        if count is not None and not valid:
            raise InputError(
                f"{name} must be a whole number from 1 to {MOST_RANKS}, not {count!r}."
            )
    if hasattr(hardware, "compute_device"):
        return _from_topology(hardware, world_size, local_world_size)

    hardware = as_profiles(hardware)
    per_host = isinstance(hardware, list)
    profiles = hardware if per_host else [hardware]
    launched = _launched_world_size()
    world = world_size or launched
    if world is None:
        raise InputError("Give world_size: there is no process group to take it from.")
    if per_host:
        local = local_world_size or world // max(1, len(profiles))
        if len(profiles) * local != world:
            raise InputError(
                f"hardware lists {len(profiles)} hosts, which cannot hold {world} ranks at "
                f"{local} each. Give one profile for each host."
            )
        if not local_world_size and local > min(one.devices_per_host for one in profiles):
            warnings.append(
                f"Assumed {local} ranks on each of the {len(profiles)} listed hosts, which is more "
                "than a profile's devices_per_host. List every host, or give local_world_size."
            )
        pod_size = min(one.pod_size for one in profiles)
        return in_largest_pods(cluster_of(profiles, world, local), pod_size, warnings)
    from_launcher = os.environ.get("LOCAL_WORLD_SIZE", "") if world == launched else ""
    if local_world_size is None and from_launcher.isdecimal():
        local_world_size = int(from_launcher)
    most = min(world, local_world_size or profiles[0].devices_per_host)
    local = most if local_world_size else max(n for n in range(1, most + 1) if world % n == 0)
    if local != most:
        warnings.append(f"Assumed hosts of {local} ranks. Give local_world_size if that is not so.")
    return in_largest_pods(cluster_of(profiles, world, local), profiles[0].pod_size, warnings)


def as_profiles(hardware: Any) -> Any:
    """Loads names and files as a `Profile` or a list of them. A `Topology` stays as it is."""
    if isinstance(hardware, list | tuple):
        return [one if isinstance(one, Profile) else load_profile(one) for one in hardware]
    known = isinstance(hardware, Profile) or hasattr(hardware, "compute_device")
    return hardware if known else load_profile(hardware)


def _from_topology(topology: Any, world_size: int | None, local_world_size: int | None) -> Cluster:
    from planner.runtime.stock.topology import read_topology

    cluster = read_topology(topology)
    for name, count, own in (
        ("world_size", world_size, cluster.world_size),
        ("local_world_size", local_world_size, cluster.host_ranks),
    ):
        if count not in (None, own):
            raise InputError(f"{name} is {count}, and the Topology's is {own}.")
    return cluster


def _launched_world_size() -> int | None:
    """The size of the running process group, or None. It does not import torch."""
    dist = sys.modules.get("torch.distributed")
    running = dist is not None and dist.is_available() and dist.is_initialized()
    return int(dist.get_world_size()) if dist and running else None
