"""`CpSatPlanner`, which stands in for torchrec's `EmbeddingShardingPlanner`."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from constraints.errors import InfeasibleError, InputError, suggestion
from constraints.warning import warn, warn_here
from planner.api.grouping import solve_grouped
from planner.api.plan import Plan
from planner.inputs.arguments import Arguments, checked_options
from planner.inputs.previous import read_previous
from planner.io.statistics_json import recorded_of
from planner.io.swap_log import report_lines
from planner.problem.build import Origins
from planner.problem.options import SolveOptions, policy_of, slowdown_warnings
from planner.problem.replicas import replica_request
from planner.problem.reserve import reserve_of, with_reserve
from planner.problem.result import Result
from planner.report.progress import Progress
from planner.runtime.applying.frozen import refuse_frozen
from planner.runtime.applying.sharding_plan import build
from planner.runtime.ranks.collective import from_first_rank, group_or_world, job_size
from planner.runtime.reading.discovery import sharders_in_use
from planner.runtime.reading.model import read_model
from planner.runtime.stock import planner_base as base
from planner.runtime.stock.enumerator import read_enumerator
from planner.runtime.stock.planner_errors import (
    InsufficientStorageError,
    as_planner_errors,
    lacks_storage,
)
from planner.runtime.stock.reservation import default_reservation, reserved_cluster
from planner.runtime.stock.sharding_options import sharding_options
from planner.runtime.stock.topology import default_topology, read_topology

_LOGGER = logging.getLogger("shardplan")
# These only steer torchrec's search, or report on it.
_IGNORED = {
    "proposer": "a CP-SAT model chooses each table's type and kernel",
    "partitioner": "a local search places the shards",
    "performance_model": "objective= says how ranks' estimated times make a step",
    "stats": "the plan is logged at the level INFO, and planner.result has every detail",
}
# These decide what plan the job gets, so it would get another one without them.
_REFUSED = {
    "callbacks": "they rewrite the plan, which would then be unverified. Say it in constraints",
    "plan_loader": "the stored plan would be lost. Pass its ShardingPlan as previous",
}


class CpSatPlanner(base.ShardingPlanner):
    """Replaces torchrec's `EmbeddingShardingPlanner`, and takes its arguments in their order.

    It reads `enumerator`, warns of the parts of torchrec's search that it ignores, and refuses
    `callbacks` and `plan_loader`.
    The job keeps its own `DistributedModelParallel` and optimizers, so choices that would harm a
    table's training under those are opt-in, or never made.
    `result` is the last `Plan`. Errors are both shardplan's and torchrec's `PlannerError`.
    The rank that plans logs the plan at the level INFO, whatever `debug` is.
    """

    def __init__(
        self,
        topology: Any = None,
        batch_size: int | None = None,
        enumerator: Any = None,
        storage_reservation: Any = None,
        proposer: Any = None,
        partitioner: Any = None,
        performance_model: Any = None,
        stats: Any = None,
        constraints: Mapping[str, Any] | None = None,
        debug: bool = True,
        callbacks: None = None,
        timeout_seconds: float | None = None,
        plan_loader: None = None,
        *,
        use: Any = None,
        policy: str | None = None,
        slowdown: float | str | None = None,
        previous: Any = None,
        keep_optimizer_state: bool = True,
        statistics: Any = None,
        pipeline: str | None = None,
        variable_batch: bool | None = None,
        cost_model: str | None = None,
        objective: str | None = None,
        mode: str | None = None,
        replicas: int | str | None = None,
        sync_every: int | None = None,
        replica_layout: str | None = None,
        options: SolveOptions | None = None,
        progress: bool = False,
        **unknown: Any,
    ) -> None:
        with as_planner_errors():
            for (name, reason), part in zip(
                _REFUSED.items(), (callbacks, plan_loader), strict=True
            ):
                if part not in (None, []):
                    raise InputError(f"CpSatPlanner takes no {name}: {reason}.")
            for name in unknown:
                taken = (
                    "topology",
                    "batch_size",
                    "storage_reservation",
                    "constraints",
                    "timeout_seconds",
                )
                raise InputError(f"CpSatPlanner takes no {name}. {suggestion(name, taken)}")
            if storage_reservation is not None and not hasattr(storage_reservation, "reserve"):
                raise InputError("storage_reservation must be a torchrec StorageReservation.")
            self._topology = default_topology() if topology is None else topology
            self._cluster = read_topology(self._topology)
            self._options = checked_options(options)
            self._replicas = replica_request(replicas, replica_layout, sync_every)
            self._policy = policy_of(
                policy, slowdown, read_previous(previous), keep_optimizer_state
            )
            statistics = None if statistics is None else recorded_of(statistics)
            if timeout_seconds is not None:
                self._options = SolveOptions(
                    **{**dict(self._options), "time_limit": timeout_seconds}
                )
        parts = (proposer, partitioner, performance_model, stats)
        self._ignored = [
            f"{name} ({reason})"
            for (name, reason), part in zip(_IGNORED.items(), parts, strict=True)
            if part not in (None, [])
        ]
        self._warnings = slowdown_warnings(policy, slowdown, self._policy)
        self._batch_size, self._enumerator = batch_size, enumerator
        self._storage_reservation = storage_reservation
        self._job = Arguments(
            None,
            constraints=constraints,
            use=use,
            statistics=statistics,
            pipeline=pipeline,
            variable_batch=variable_batch,
            cost_model=cost_model,
            objective=objective,
            mode=mode,
            exact_partition=True,
            drop_in=True,
        )
        self._progress = progress
        # The size of the process group, while `collective_plan` runs.
        self._group_size: int | None = None
        self._module: Any = None
        self.result: Plan | None = None

    def plan(self, module: Any, sharders: Sequence[Any] | None = None) -> Any:
        """Returns the module's `ShardingPlan`, the same in every process for the same input."""
        self.result, self._module = None, module
        with as_planner_errors():
            return self._finish(self._solve(module, sharders, warn), module, sharders)

    def collective_plan(
        self, module: Any, sharders: Sequence[Any] | None = None, pg: Any = None
    ) -> Any:
        """Solves on the first rank of `pg`. Every rank gets the same plan or the same error."""
        self.result, self._module = None, module
        with as_planner_errors():
            group = group_or_world(pg)
            self._group_size = group.size()
            try:
                if type(self).plan is not CpSatPlanner.plan:
                    return self._through_subclass(module, sharders, group)
                result = from_first_rank(group, lambda: self._solve(module, sharders, warn_here))
            finally:
                self._group_size = None
            return self._finish(result, module, sharders)

    def get_selected_options(self) -> list[Any]:
        """The last plan as torchrec's `ShardingOption`s, which its planner executor reports."""
        if self.result is None:
            return []
        return sharding_options(self.result._result, self.result._usage, self._module)

    def get_search_space(self) -> None:
        """None, which tells torchrec's planner executor that no `ShardingOption`s were listed."""

    def _through_subclass(self, module: Any, sharders: Sequence[Any] | None, group: Any) -> Any:
        """Calls a subclass's `plan` on the first rank, as torchrec's `collective_plan` does."""
        given = base.get_default_sharders() if sharders is None else sharders
        found, made = from_first_rank(group, lambda: (self.plan(module, given), self.result))
        self.result = made and Plan(made._result, sharders_in_use(module, sharders))
        return found

    def _solve(
        self, module: Any, sharders: Sequence[Any] | None, emit: Callable[[str], None]
    ) -> Result | None:
        start = time.monotonic()
        sharders = base.get_default_sharders() if sharders is None else sharders
        inventory = read_model(module, sharders, self._cluster.device)
        warnings = inventory.warnings
        if not inventory.entries:
            for warning in warnings:
                emit(warning)
            return None
        if not inventory.quantised:
            refuse_frozen(module, sharders)
        job = read_enumerator(
            self._enumerator,
            self._batch_size,
            self._job.constraints,
            self._topology,
            module,
            sharders,
            [(entry.table.module, entry.table.name) for entry in inventory.entries],
            inventory.quantised,
        )
        if ignored := list(dict.fromkeys([*self._ignored, *job.ignored])):
            warnings.append(f"CpSatPlanner ignores {'; '.join(ignored)}.")
        problem = replace(
            self._job,
            batch_size=job.batch_size,
            constraints=job.constraints,
            pipeline=self._job.pipeline or (None if inventory.quantised else job.pipeline),
        ).problem_on(self._cluster, inventory)
        warnings += self._warnings
        ranks = self._group_size or job_size()
        if ranks > self._cluster.world_size and problem.mode == "training":
            problem = problem.model_copy(update={"part_of_job": True})
            warnings.append(_part_of_job_warning(ranks, self._cluster.world_size))
        if inventory.quantised and self._storage_reservation is None:
            # torchrec's default is for training, with six copies of the dense model.
            reserve = reserve_of(problem, None, inventory.dense_bytes)
            problem = with_reserve(problem, reserve)
        else:
            reservation = self._storage_reservation or default_reservation()
            cluster, reserve = reserved_cluster(
                reservation, self._topology, problem, module, sharders, job.constraints
            )
            problem = problem.model_copy(update={"cluster": cluster, "reserve": reserve})
        origins = Origins(reserve, job.constraints, self._job.use)
        try:
            with Progress(self._progress) as line:
                result = solve_grouped(
                    problem,
                    self._replicas,
                    self._options,
                    warnings,
                    line.say_figures,
                    self._policy,
                    origins,
                    emit,
                    start + self._options.time_limit,
                )
        except InfeasibleError as error:
            if problem.part_of_job:
                emit(_part_of_job_warning(ranks, self._cluster.world_size))
            if lacks_storage(error, problem):
                raise InsufficientStorageError(*error.args) from None
            raise
        if _LOGGER.isEnabledFor(logging.INFO):
            for text in report_lines(result, Plan(result).step_ms, time.monotonic() - start):
                _LOGGER.info(text)
        return result

    def _finish(self, result: Result | None, module: Any, sharders: Sequence[Any] | None) -> Any:
        if result is None:
            return base.ShardingPlan({})
        self.result = Plan(result, sharders_in_use(module, sharders))
        return build(result, self._cluster.device)


def _part_of_job_warning(ranks: int, planned: int) -> str:
    return (
        f"The process group has {ranks} ranks and the Topology {planned}, so the plan is taken to "
        "be for one sharding group of a DMPCollection. It leaves out what that cannot run, and "
        "does not price the sync. To plan the whole 2D job, give a Topology of all its ranks and "
        f"replicas=. For a model on only {planned} ranks, give their group to collective_plan()."
    )
