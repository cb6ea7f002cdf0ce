"""Pods: hosts that share an NVLink domain. The planner and torchrec treat one as a single host."""

from collections.abc import Callable, Sequence
from typing import Any

from hardware_profiles.profile import MOST_BYTES
from planner.problem.problem import Cluster, Speeds, for_each, one_if_equal


def in_pods(cluster: Cluster, pod_size: int) -> Cluster:
    """The cluster with every `pod_size` hosts merged into one, each counted as the weakest.

    `pod_size` must divide the number of hosts.
    """
    if pod_size == 1:
        return cluster

    def by_pod(name: str, join: Callable[[Sequence[Any]], Any]) -> tuple[Any, ...]:
        items = for_each(getattr(cluster, name), cluster.hosts)
        return one_if_equal([join(items[i : i + pod_size]) for i in range(0, len(items), pod_size)])

    pooled = _pooled_hosts(cluster, pod_size)
    fields = {
        "pod_size": pod_size,
        "local_world_size": cluster.local_world_size * pod_size,
        "host_memory": by_pod("host_memory", lambda own: min(MOST_BYTES, min(own) * pooled)),
        "reserved_host_memory": by_pod(
            "reserved_host_memory", lambda own: min(MOST_BYTES, max(own) * pooled)
        ),
        "host_speeds": by_pod("host_speeds", slowest),
    }
    return cluster.model_copy(update=fields)


def by_hosts(cluster: Cluster) -> Cluster:
    """The cluster with its pods split back into real hosts."""
    size = cluster.pod_size
    if size == 1:
        return cluster
    pooled = _pooled_hosts(cluster, size)
    lists: dict[str, Sequence[Any]] = {
        name: [total // pooled for total in getattr(cluster, name)]
        for name in ("host_memory", "reserved_host_memory")
    }
    lists["host_speeds"] = cluster.host_speeds
    fields = {
        name: one_if_equal([item for item in items for _ in range(size)])
        for name, items in lists.items()
    }
    return cluster.model_copy(
        update={**fields, "pod_size": 1, "local_world_size": cluster.host_ranks}
    )


def in_largest_pods(cluster: Cluster, most: int, warnings: list[str]) -> Cluster:
    """The cluster in the largest equal pods of up to `most` hosts.

    torchrec needs pods of one size, so a job may have to leave part of each unused, with a warning.
    """
    most = min(most, cluster.hosts)
    size = max(count for count in range(1, most + 1) if cluster.hosts % count == 0)
    if size != most:
        warnings.append(
            f"Assumed pods of {size} host(s), since {cluster.hosts} hosts do not divide into pods "
            f"of {most}. Start each run of {size * cluster.local_world_size} ranks in one NVLink "
            "domain, or set the profile's pod_size."
        )
    return in_pods(cluster, size)


def slowest(hosts: Sequence[Speeds]) -> Speeds:
    return Speeds(**{n: min(getattr(one, n) for one in hosts) for n in Speeds.model_fields})


def _pooled_hosts(cluster: Cluster, pod_size: int) -> int:
    """How many hosts' memory a pod can count on.

    What a pod of GPUs offloads is spread evenly over its hosts. CPU shards may all lie on one.
    """
    return 1 if cluster.device == "cpu" else pod_size
