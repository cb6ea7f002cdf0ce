"""2D parallelism: how a job's ranks form sharding groups, and the problem of one such group."""

from numbers import Integral
from typing import Any, NamedTuple

from constraints.errors import InputError, some_of, suggestion
from constraints.schema import lower_name
from constraints.vocabulary import REPLICA_LAYOUTS, ReplicaLayout
from planner.problem.pods import slowest
from planner.problem.problem import MOST_RANKS, Cluster, Entry, Problem, Replication, for_each

_MOST_STEPS = 10**9
# The optimizers that work with replicas: DMPCollection asks each kernel's state for Adagrad's sums.
_AVERAGED_OPTIMIZERS = (None, "sgd", "adagrad", "rowwise_adagrad")


class ReplicaRequest(NamedTuple):
    """The 2D parallelism that the user asked for. None leaves a choice to the planner."""

    replicas: int | None
    layout: ReplicaLayout | None
    sync_every: int

    def keeping(self, was: Replication) -> "ReplicaRequest | None":
        """This request with an earlier layout. None if it names one, or other replicas."""
        is_open = (self.replicas, self.layout) == (was.count, None)
        return self._replace(layout=was.layout) if is_open else None


def replica_request(replicas: Any, layout: Any, sync_every: Any) -> ReplicaRequest | None:
    """Validates the replica arguments of `plan()`. Returns None for a job of one group."""
    if replicas is None:
        if layout is not None or sync_every is not None:
            name = "sync_every" if layout is None else "replica_layout"
            raise InputError(f"{name} needs replicas. Give a number of them, or 'auto'.")
        return None
    count = lower_name(replicas)
    count = int(count) if isinstance(count, str) and count.isdecimal() else count
    if count != "auto" and not _is_count(count, MOST_RANKS):
        raise InputError(
            f"replicas must be a whole number from 1, or 'auto', not {replicas!r:.60}."
        )
    if sync_every is not None and not _is_count(sync_every, _MOST_STEPS):
        raise InputError(f"sync_every must be a number of steps from 1, not {sync_every!r:.60}.")
    if (layout := lower_name(layout)) not in (None, *REPLICA_LAYOUTS):
        hint = suggestion(str(layout), REPLICA_LAYOUTS)
        raise InputError(f"replica_layout {layout!r:.60} is unknown. {hint}")
    if count == 1:
        return None
    return ReplicaRequest(None if count == "auto" else int(count), layout, int(sync_every or 1))


def groupings_of(problem: Problem, request: ReplicaRequest | None) -> list[Problem]:
    """The problem of one group, for each way to group the ranks of the whole job's `problem`."""
    if request is None:
        return [problem]
    _refuse_unreplicable(problem)
    groups = [problem] if request.replicas is None else []
    return groups + [of_one_group(problem, one) for one in replications_of(problem, request)]


def replications_of(problem: Problem, request: ReplicaRequest) -> list[Replication]:
    """The ways to group the whole job's ranks that the request allows, fewest replicas first."""
    world, local = problem.cluster.world_size, problem.cluster.local_world_size
    pinned = max(max(entry.rule.ranks or [0]) for entry in problem.entries)
    counts = [n for n in range(2, world + 1) if world % n == 0 and world // n > pinned]
    found: dict[tuple[int, int], Replication] = {}
    for count in counts:
        for layout in [request.layout] if request.layout else REPLICA_LAYOUTS:
            run = count if layout == "interleaved" else world // count
            # Otherwise groups would differ in how they lie on the hosts, and they share one plan.
            if local % run == 0 or run % local == 0:
                per_host = min(count, local) if layout == "interleaved" else max(1, local // run)
                one = Replication(
                    count=count, layout=layout, sync_every=request.sync_every, per_host=per_host
                )
                found.setdefault((count, per_host), one)
    asked = [one for one in found.values() if request.replicas in (None, one.count)]
    if request.replicas and not asked:
        possible = ", ".join(map(str, sorted({1, *(count for count, _ in found)})))
        pins = f", with a rank {pinned} in each for the rules' ranks" if pinned else ""
        raise InputError(
            f"replicas={request.replicas} does not cut {world} ranks, {local} to a host, into "
            f"equal {request.layout or 'sharding'} groups that lie alike on the hosts{pins}. "
            f"Choose from {possible}."
        )
    return asked


def _refuse_unreplicable(problem: Problem) -> None:
    if problem.cluster.device != "cuda":
        raise InputError(
            f"replicas needs torchrec's DMPCollection, which does not run on "
            f"{problem.cluster.device}. Leave replicas out, or plan for GPUs."
        )
    for reason in filter(None, map(replica_objection, problem.entries)):
        tables = [entry.label for entry in problem.entries if replica_objection(entry) == reason]
        raise InputError(f"{some_of(tables)}: {reason}. Change that, or leave replicas out.")


def replica_objection(entry: Entry) -> str | None:
    """Why no plan with replicas can train the table, if none can."""
    if entry.optimizer not in _AVERAGED_OPTIMIZERS:
        return (
            f"DMPCollection cannot average the state of {entry.optimizer} over replicas, but only "
            "that of sgd, adagrad and rowwise_adagrad"
        )
    if entry.wrapper and entry.wrapper.kind == "managed_collision":
        return "replicas of a managed-collision module would give one row to different ids"
    if entry.wrapper and entry.wrapper.kind == "tower":
        return "a sharded tower knows no sharding groups, and so no replicas"
    return None


def of_one_group(problem: Problem, replication: Replication) -> Problem:
    """The problem of one sharding group of the whole job's `problem`.

    Every group runs the same plan, so each device and host counts as the job's weakest.
    """
    job, shared = problem.cluster, replication.per_host
    device, of_device = _least_usable(job.device_memory, job.reserved_device_memory)
    host, of_host = _least_usable(job.host_memory, job.reserved_host_memory)
    fields = {
        "replication": replication,
        "world_size": job.world_size // replication.count,
        "local_world_size": job.local_world_size // shared,
        "device_memory": (device,),
        "reserved_device_memory": (of_device,),
        "host_memory": (host // shared,),
        "reserved_host_memory": (-(-of_host // shared),),
        "host_speeds": (slowest(job.host_speeds),),
    }
    return problem.model_copy(update={"cluster": job.model_copy(update=fields)})


def _least_usable(sizes: tuple[int, ...], reserved: tuple[int, ...]) -> tuple[int, int]:
    """The size and the reserve of the memory that has the least left after its own reserve."""
    count = max(len(sizes), len(reserved))
    pairs = zip(for_each(sizes, count), for_each(reserved, count), strict=True)
    return min(pairs, key=lambda pair: pair[0] - pair[1])


def planned_ranks(cluster: Cluster) -> dict[int, int]:
    """For each rank of the job, the rank of the plan whose shards it holds."""
    return {rank: own for group in cluster.ranks_by_group() for own, rank in enumerate(group)}


def collection_arguments(cluster: Cluster) -> dict[str, Any]:
    """The arguments of torchrec's DMPCollection that follow from a plan's cluster."""
    return {
        "world_size": cluster.job_world_size,
        "sharding_group_size": cluster.world_size,
        "node_group_size": cluster.local_world_size,
        "use_inter_host_allreduce": not cluster.replication
        or cluster.replication.layout == "blocks",
    }


def _is_count(value: Any, most: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 < int(value) <= most
