"""Converts between a cluster and a torchrec `Topology`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import Topology, types

from constraints.errors import InputError
from hardware_profiles.catalogue import load_profile
from hardware_profiles.supported import Limits, Supported
from planner.problem.build import checked_cluster
from planner.problem.pods import by_hosts, in_pods
from planner.problem.problem import Cluster, Speeds, one_if_equal
from planner.runtime.ranks.devices import STOCK_DEVICES
from planner.runtime.release import hosts_per_pod

_MS_PER_SECOND = 1000


def read_topology(topology: Any, reserved: Any = None) -> Cluster:
    """Convert a `Topology` to a cluster. `reserved` is what a `StorageReservation` left of it."""
    if not isinstance(topology, Topology):
        raise InputError(f"topology must be a torchrec Topology, not a {type(topology).__name__}.")
    if topology.compute_device not in (*STOCK_DEVICES, "npu"):
        raise InputError(
            f"A Topology with compute_device {topology.compute_device!r} is not supported. "
            "Describe the device in a profile, and pass that to plan()."
        )
    local = min(topology.local_world_size, topology.world_size)
    pod_size = _pod_size(topology, local)
    device, host = _memory(topology, local)
    free_device, free_host = _memory(reserved or topology, local)
    on_cpu = topology.compute_device == "cpu"
    speeds = {
        "memory": topology.ddr_mem_bw if on_cpu else topology.hbm_mem_bw,
        "host_link": topology.hbm_to_ddr_mem_bw,
        **_link_speeds(topology, local * pod_size),
    }
    cluster = checked_cluster(
        name=topology.compute_device,
        device=topology.compute_device,
        world_size=topology.world_size,
        local_world_size=local,
        device_memory=one_if_equal(device),
        host_memory=one_if_equal(host),
        reserved_device_memory=_held(device, free_device),
        reserved_host_memory=_held(host, free_host),
        host_speeds=[{name: speeds[name] * _MS_PER_SECOND for name in Speeds.model_fields}],
        backward_multiplier=topology.bwd_compute_multiplier,
        weighted_backward_multiplier=topology.weighted_feature_bwd_compute_multiplier,
        torchrec_margin=True,
        supported=(_ascend_limits(),) if topology.compute_device == "npu" else (),
    )
    return in_pods(cluster, pod_size)


def _pod_size(topology: Topology, local: int) -> int:
    """How many hosts of one pod the job uses, which may be only some. 1 before torchrec 1.6."""
    ranks = min(getattr(topology, "intra_group_size", local), topology.world_size)
    if ranks > local and topology.world_size % ranks:
        raise InputError(
            f"The Topology's pod_size gives pods of {ranks} ranks, which do not divide its "
            f"world_size of {topology.world_size}. torchrec cannot run that. Change either."
        )
    return int(max(1, ranks // local))


def _link_speeds(topology: Topology, local: int) -> dict[str, float]:
    """The topology's bandwidths within a host and between hosts.

    Generalized bandwidths, which came with torchrec 1.3, are asked for those of an all-to-all.
    """
    bandwidths = getattr(topology, "comms_bandwidths", None)
    if bandwidths is None or type(bandwidths) is types.BasicCommsBandwidths:
        return {"intra_host": topology.intra_host_bw, "inter_host": topology.inter_host_bw}
    speeds = {}
    for name, world in (("intra_host", local), ("inter_host", topology.world_size)):
        try:
            speeds[name] = float(
                bandwidths.get_bw(
                    local_world_size=local,
                    world_size=world,
                    collective_type=types.CollectiveType.ALL_TO_ALL,
                )
            )
        except Exception as error:  # It is the user's code.
            raise InputError(
                f"The Topology's generalized_comms_bandwidths gives no speed for an all-to-all of "
                f"{world} ranks, {local} to a host ({type(error).__name__}: {error}). Add that."
            ) from error
    return speeds


def usable_topology(cluster: Cluster) -> Topology:
    """Convert a cluster to a `Topology`, less its reserve and with its slowest host's speeds."""
    has_pods = (
        cluster.pod_size > 1 and not cluster.replication and hasattr(Topology, "intra_group_size")
    )
    pods = {"pod_size": cluster.pod_size} if has_pods else {}
    cluster = by_hosts(cluster) if has_pods else cluster
    world, local = cluster.world_size, cluster.local_world_size
    memory = {
        "hbm_cap": cluster.usable_device_bytes(),
        "ddr_cap": [size // local for size in cluster.usable_host_bytes() for _ in range(local)],
    }
    uneven = any(len(set(sizes)) > 1 for sizes in memory.values())
    speeds = {
        name: min(getattr(host, name) for host in cluster.host_speeds) / _MS_PER_SECOND
        for name in Speeds.model_fields
    }
    on_cpu = cluster.device == "cpu"
    return Topology(
        world,
        "cpu" if on_cpu else "cuda",
        local_world_size=local,
        hbm_cap=memory["hbm_cap"][0],
        ddr_cap=memory["ddr_cap"][0],
        custom_topology_data=types.CustomTopologyData(memory, world) if uneven else None,
        hbm_to_ddr_mem_bw=speeds["host_link"],
        intra_host_bw=speeds["intra_host"],
        inter_host_bw=speeds["inter_host"],
        bwd_compute_multiplier=cluster.backward_multiplier,
        weighted_feature_bwd_compute_multiplier=cluster.weighted_backward_multiplier,
        **{"ddr_mem_bw" if on_cpu else "hbm_mem_bw": speeds["memory"]},
        **pods,
    )


def default_topology() -> Topology:
    """The `Topology` that `EmbeddingShardingPlanner` assumes when it is given none."""
    if not dist.is_initialized():
        raise InputError("Pass a topology, or initialise the process group first.")
    pods = hosts_per_pod()
    return Topology(
        world_size=dist.get_world_size(),
        local_world_size=get_local_size(),
        compute_device="cuda" if torch.cuda.is_available() else "cpu",
        **({"pod_size": pods} if pods else {}),
    )


def _ascend_limits() -> Supported:
    """What an npu `Topology` supports: Ascend's limits, as only its torchrec takes that name.

    The limits on size are lifted, since the topology says how many devices there are. Pooling
    factors are allowed, since they never reach the runtime.
    """
    stated = load_profile("ascend-910b").supported
    open_size = {name: getattr(Limits(), name) for name in ("hosts", "world_size")}
    return stated.model_copy(
        update={
            "limits": stated.limits.model_copy(update=open_size),
            "rule_fields": (*(stated.rule_fields or ()), "pooling_factors"),
        }
    )


def _memory(topology: Topology, local: int) -> tuple[list[int], list[int]]:
    shares = [int(device.storage.ddr) for device in topology.devices]
    hosts = [sum(shares[first : first + local]) for first in range(0, len(shares), local)]
    return [int(device.storage.hbm) for device in topology.devices], hosts


def _held(sizes: Sequence[int], free: Sequence[int]) -> tuple[int, ...]:
    return one_if_equal([max(0, size - left) for size, left in zip(sizes, free, strict=True)])
