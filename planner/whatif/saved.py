"""Turns a finished plan back into a job, with what its model and sharders said. Needs no torch."""

from dataclasses import dataclass, field, replace
from typing import Any

from constraints.errors import InputError
from constraints.rule import NO_RULE
from constraints.use import use_of
from constraints.vocabulary import Device, Objective, runs_on
from hardware_profiles.catalogue import load_profile, profile_names
from hardware_profiles.units import format_size
from planner.cost.whole_step import anchored_on
from planner.inputs.arguments import STORED, Arguments
from planner.inputs.hardware import read_hardware
from planner.problem.build import Inventory, checked_cluster
from planner.problem.pods import by_hosts, in_largest_pods
from planner.problem.problem import RESERVED_SHARE, Cluster, Problem, Replication, Reserve
from planner.problem.replicas import ReplicaRequest
from planner.problem.reserve import as_share, compute_memory, reserve_in, reserve_of, with_reserve
from planner.problem.result import Result

RESERVED = ("reserved_device_memory", "reserved_host_memory")
_LISTS = ("device_memory", "host_memory", "host_speeds")
# People write sizes that are multiples of this.
_ROUND_BYTES = 2**20


@dataclass(frozen=True)
class SavedJob(Arguments):
    """The arguments that plan a saved job again, with its entries as `tables`.

    Hardware, rules, `use` and reserve that are None are taken from `saved`.
    """

    saved: Problem = field(kw_only=True)
    # How the plan's ranks were grouped. `saved` is the whole job.
    replication: Replication | None = field(kw_only=True)

    @classmethod
    def of(cls, result: Result) -> "SavedJob":
        problem, policy = anchored_on(result, result).problem, result.policy
        replication = problem.cluster.replication
        problem = problem.model_copy(update={"cluster": problem.cluster.all_groups()})
        # "stable" is a relation to another plan, which the file does not hold.
        policy = None if policy and policy.name == "stable" else policy
        return cls(
            tables=problem.entries,
            world_size=problem.cluster.world_size,
            # One host may have room for more ranks than the plan took.
            local_world_size=problem.cluster.host_ranks
            if problem.cluster.host_ranks < problem.cluster.world_size
            else None,
            policy=policy.name if policy else None,
            slowdown=policy.slowdown if policy else None,
            replicas=replication.count if replication else None,
            sync_every=replication.sync_every if replication else None,
            options=result.options,
            saved=problem,
            replication=replication,
            anchored_plan=result,
            **{name: getattr(problem, name) for name in STORED},
        )

    def replica_request(self) -> ReplicaRequest | None:
        """The job's request, with the plan's layout while its ranks and replicas are the plan's."""
        request, was = super().replica_request(), self.replication
        if request and was and self.world_size == self.saved.cluster.world_size:
            return request.keeping(was) or request
        return request

    def cluster(self, warnings: list[str]) -> Cluster:
        if self.hardware is not None:
            return super().cluster(warnings)
        was = self.saved.cluster
        world = was.world_size if self.world_size is None else self.world_size
        if world == was.world_size and self.local_world_size in (None, was.host_ranks):
            return was
        built_in = load_profile(was.name).pod_size if was.name in profile_names() else 1
        was, pod_size = by_hosts(was), max(built_in, was.pod_size)
        # Only to check the counts, and to fill the hosts as plan() would.
        like = load_profile("cpu").replace(devices_per_host=self.devices_per_host)
        local = read_hardware(like, world, self.local_world_size, warnings).local_world_size
        fields = dict(was) | {name: (max(getattr(was, name)),) for name in RESERVED}
        if self.local_world_size is None and local < world and was.name not in profile_names():
            warnings.append(
                f"Assumed that a host holds no more than the plan's {was.local_world_size} "
                "rank(s). Give hardware or local_world_size if that is not so."
            )
        hosts = checked_cluster(**fields | {"world_size": world, "local_world_size": local})
        return in_largest_pods(hosts, pod_size, warnings)

    @property
    def devices_per_host(self) -> int:
        """The ranks that a host can hold. Raises `InputError` if the plan's hosts differ."""
        was = self.saved.cluster
        if any(len(getattr(was, name)) > 1 for name in _LISTS):
            raise InputError(
                f"The plan's hosts ({was.name!r}) differ, so it cannot be resized. Give hardware."
            )
        built_in = load_profile(was.name).devices_per_host if was.name in profile_names() else 0
        return max(built_in, was.host_ranks)

    def inventory(self, device: Device) -> Inventory:
        saved, entries = self.saved, list(self.tables)
        if self.optimizer is not None and not saved.from_model:
            # No model holds these tables to the optimizer that they were planned for.
            entries = [entry.model_copy(update={"optimizer": None}) for entry in entries]
        return Inventory(
            entries,
            saved.pooled_sharder,
            saved.sequence_sharder,
            saved.module_sharders,
            saved.mode if saved.from_model else None,
            saved.release,
            dense_bytes=(saved.reserve and saved.reserve.dense_bytes) or 0,
        )

    def problem_on(self, cluster: Cluster, inventory: Inventory) -> Problem:
        rules = self.rules()
        use = self._saved_use(cluster) if self.use is None else self.use
        return Arguments.problem_on(replace(self, constraints=rules, use=use), cluster, inventory)

    def cost_model_name(self) -> str:
        return self.saved.cost_model if self.cost_model is None else super().cost_model_name()

    def objective_name(self) -> Objective:
        """The plan's own objective, unless another is given, or another cost model brings one."""
        if self.objective is None and self.cost_model_name() == self.saved.cost_model:
            return self.saved.objective
        return super().objective_name()

    def reserved(self, problem: Problem, inventory: Inventory) -> Problem:
        was = self.saved.reserve
        # The default reserve grows with the batch, so it is worked out again.
        if self.reserve is not None or (was and was.dense_bytes is not None):
            return super().reserved(problem, inventory)
        return with_reserve(problem, was or self._guessed_reserve(problem, inventory.warnings))

    def rules(self) -> Any:
        """The rules that were given, or else the plan's own."""
        if self.constraints is not None:
            return self.constraints
        # The first format kept only what the rules come to for each table.
        merged = {entry.label: entry.rule for entry in self.saved.entries if entry.rule != NO_RULE}
        return {keyed.key: keyed.rule for keyed in self.saved.rules} or merged

    def _saved_use(self, cluster: Cluster) -> Any:
        """The plan's `use`, less what `cluster` cannot run. None if it was the default.

        A plan stores its wildcards spelt out, so every pair is treated as if a wildcard gave it.
        """
        use = self.saved.use
        if use is None or use == self.saved.cluster.default_use:
            return None
        supported = cluster.supported_pairs()
        pairs = [
            pair for pair in use.allowed() if pair in supported and runs_on(pair[1], cluster.device)
        ]
        return use_of(pairs, use.mix_types, use.named_types()) if pairs else use

    def _guessed_reserve(self, problem: Problem, warnings: list[str]) -> Reserve:
        """Infers a default, a share or a size from the bytes that formats 1 and 2 store."""
        saved = self.saved
        name, _ = compute_memory(saved.cluster)
        size, held = (getattr(saved.cluster, one)[0] for one in (name, f"reserved_{name}"))
        share = as_share(round(held / max(size, 1), 2))
        as_size = Reserve(per_rank=reserve_in(saved.cluster, 0.0).per_rank)
        beyond = reserve_in(saved.cluster, RESERVED_SHARE).per_rank
        dense_bytes = beyond - reserve_of(saved, None, 0).per_rank
        field = f"reserved_{name}"
        if getattr(with_reserve(saved, share).cluster, field) == getattr(saved.cluster, field):
            reserve, reading = share, f"{share.share:.0%} of memory"
        elif dense_bytes == 0:
            return reserve_of(problem, None, 0)
        elif dense_bytes > 0 and saved.from_model and as_size.per_rank % _ROUND_BYTES:
            reserve = reserve_of(problem, None, dense_bytes)
            reading = f"the default with {format_size(dense_bytes)} for dense parameters"
        else:
            reserve, reading = as_size, f"{format_size(as_size.per_rank)} a rank"
        if held and set(getattr(problem.cluster, name)) != set(getattr(saved.cluster, name)):
            warnings.append(
                f"Read the plan's reserve as {reading}. Give reserve if that is not so."
            )
        return reserve
