"""Makes torchrec's runtime group ranks into the same hosts, or pods of hosts, as the plan."""

import inspect
import os
from functools import cache

import torch.distributed as dist
from torchrec.distributed import comm

from constraints.errors import InputError, some_of
from constraints.vocabulary import HOST_WIDE_TYPES
from constraints.warning import warn
from planner.problem.result import Result
from planner.runtime.release import torchrec_name

_RESOLVED, _MULTIPLE = "TORCHREC_RESOLVED_POD_SIZE", "TOPOLOGY_DOMAIN_MULTIPLE"


@cache
def pod_variable() -> str | None:
    """The environment variable from which torchrec's runtime reads the pod size, or None.

    Since 1.8 it is not the one that planners read.
    """
    read = getattr(comm, "get_topology_group_world_size", None)
    return read and (_RESOLVED if _RESOLVED in inspect.getsource(read) else _MULTIPLE)


def ranks_per_host(world_size: int) -> int:
    """The number of ranks that torchrec takes for one host, or for one pod of hosts."""
    return int(comm.get_local_size(world_size)) * (_stated_pod_size() or 1)


def host_wide_tables(result: Result) -> list[str]:
    """The labels of the tables for which torchrec forms a process group on each host."""
    return [
        entry.label
        for entry, placement in zip(result.problem.entries, result.placements, strict=True)
        if placement.sharding_type in HOST_WIDE_TYPES
        or (entry.wrapper and entry.wrapper.host_group)
    ]


def agree_on_hosts(result: Result) -> None:
    """Check that torchrec's hosts and pods are the plan's, and set the pod size if it is unset.

    On other groups than the planned ones, grid_shard doubles its output.
    """
    cluster, name = result.problem.cluster, pod_variable()
    planned, local = cluster.local_world_size, comm.get_local_size(cluster.world_size)
    stated, needed = _stated_pod_size(), planned // local
    in_pods = cluster.pod_size > 1 and planned % local == 0
    if planned != local and not in_pods:
        raise InputError(
            f"The plan has {cluster.host_ranks} ranks a host, and torchrec sees {local}. Set "
            f"LOCAL_WORLD_SIZE as torchrun does, or plan again with local_world_size={local}."
        )
    if needed > 1 and name is None:
        raise InputError(
            f"{some_of(host_wide_tables(result))} span a pod, which {torchrec_name()} cannot do. "
            "Upgrade to 1.6, or plan again with use=['tw', 'rw', 'cw', 'dp']."
        )
    if stated not in (None, needed):
        raise InputError(
            f"The plan has pods of {needed} host(s), and {name} is {stated}. "
            f"Unset it, or plan again with a pod_size of {stated}."
        )
    if (formed := comm._INTRA_PG) is not None and formed.size() != planned:
        raise InputError(
            f"The plan has {planned} ranks a host or pod, and torchrec keeps the groups of "
            f"{formed.size()} that it formed for an earlier model. Shard in new processes."
        )
    if name and needed > 1:
        os.environ[name] = str(needed)


def prepare_for_export(result: Result) -> None:
    """Check or set the pod size for a plan that the user's DistributedModelParallel will apply.

    Outside a running job of the plan's size, it only warns.
    """
    cluster, tables = result.problem.cluster, host_wide_tables(result)
    if (
        cluster.replication
        or not tables
        or (cluster.pod_size == 1 and _stated_pod_size() in (None, 1))
    ):
        return
    if dist.is_initialized() and dist.get_world_size() == cluster.world_size:
        agree_on_hosts(result)
    elif _stated_pod_size() != cluster.pod_size:
        warn(
            f"{some_of(tables)} span pods of {cluster.pod_size} host(s). Set "
            f"{pod_variable() or _RESOLVED}={cluster.pod_size} on every rank, or use Plan.shard(): "
            "otherwise torchrec crashes or returns wrong outputs."
        )


def _stated_pod_size() -> int | None:
    name = pod_variable()
    if name is None or (text := os.environ.get(name)) is None:
        return None
    if not text.strip().isdecimal() or not int(text):
        raise InputError(f"{name} must be a number of hosts, not {text!r:.60}. Unset it.")
    return int(text)
