"""`CpSatPlanner`, which stands in for torchrec's `EmbeddingShardingPlanner`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from constraints.errors import InputError, suggestion
from planner.arguments import DEFAULT_BATCH_SIZE, checked_options, result_of
from planner.assemble import problem_of
from planner.diagnosis import Origins
from planner.options import SolveOptions, policy_of
from planner.pipeline import solve_problem
from planner.planned import Plan
from planner.report.progress import ProgressLine
from planner.reserve import RESERVED_SHARE, reserve_in
from planner.result import Result
from planner.runtime import planner_base as base
from planner.runtime.collective import from_first_rank, group_or_world
from planner.runtime.model import read_model
from planner.runtime.sharding_plan import build
from planner.runtime.topology import default_topology, read_topology
from planner.statistics.applied import with_statistics
from planner.statistics.recorded import recorded_of

_REFUSED = {
    "enumerator": "shardplan lists and prices the candidates itself",
    "proposer": "CP-SAT chooses among the candidates",
    "partitioner": "CP-SAT places the shards",
    "performance_model": "the slowest rank's estimated time is always the objective",
    "stats": "print(planner.result) reports the plan",
    "callbacks": "there are no proposals to change; use constraints",
    "plan_loader": "Plan.from_json() loads a saved plan",
}


class CpSatPlanner(base.ShardingPlanner):
    """Takes the arguments of `EmbeddingShardingPlanner` in their order, or refuses them by name.

    `result` is the last `Plan`. Errors are both shardplan's and torchrec's `PlannerError`.
    `debug` is accepted, and has nothing to switch on: `result` always holds every detail.
    """

    def __init__(
        self,
        topology: Any = None,
        batch_size: int | None = None,
        enumerator: None = None,
        storage_reservation: Any = None,
        proposer: None = None,
        partitioner: None = None,
        performance_model: None = None,
        stats: None = None,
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
        options: SolveOptions | None = None,
        progress: bool = False,
        **unknown: Any,
    ) -> None:
        parts = (
            enumerator,
            proposer,
            partitioner,
            performance_model,
            stats,
            callbacks,
            plan_loader,
        )
        with base.as_planner_errors():
            for (name, reason), part in zip(_REFUSED.items(), parts, strict=True):
                if part not in (None, []):
                    raise InputError(f"CpSatPlanner takes no {name}: {reason}. Leave it out.")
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
            self._policy = policy_of(policy, slowdown, result_of(previous), keep_optimizer_state)
            self._statistics = None if statistics is None else recorded_of(statistics)
            if timeout_seconds is not None:
                self._options = SolveOptions(
                    **{**dict(self._options), "time_limit": timeout_seconds}
                )
        self._batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        self._storage_reservation = storage_reservation
        self._constraints, self._use = constraints, use
        self._progress = progress
        self.result: Plan | None = None

    def plan(self, module: Any, sharders: Sequence[Any] | None = None) -> Any:
        """A `ShardingPlan`. The same input gives the same plan in every process."""
        self.result = None
        with base.as_planner_errors():
            return self._finish(self._solve(module, sharders), sharders)

    def collective_plan(
        self, module: Any, sharders: Sequence[Any] | None = None, pg: Any = None
    ) -> Any:
        """Solves on the first rank of `pg`. Every rank gets the same plan or the same error."""
        self.result = None
        with base.as_planner_errors():
            result = from_first_rank(group_or_world(pg), lambda: self._solve(module, sharders))
            return self._finish(result, sharders)

    def _solve(self, module: Any, sharders: Sequence[Any] | None) -> Result | None:
        sharders = base.get_default_sharders() if sharders is None else sharders
        inventory = read_model(module, sharders, self._cluster.device)
        if not inventory.entries:
            return None
        for note in inventory.notes:
            warnings.warn(note, stacklevel=3)
        problem = problem_of(
            inventory, self._cluster, self._batch_size, None, self._constraints, self._use
        )
        if self._statistics is not None:
            problem = with_statistics(problem, self._statistics, inventory.notes)
        reserved = base.reserved_topology(
            self._storage_reservation, self._topology, problem, module, sharders, self._constraints
        )
        problem = problem.model_copy(update={"cluster": read_topology(self._topology, reserved)})
        reservation = self._storage_reservation
        share = RESERVED_SHARE if reservation is None else getattr(reservation, "_percentage", 0.0)
        origins = Origins(reserve_in(problem.cluster, share), self._constraints, self._use)
        with ProgressLine(self._progress) as line:
            notes = inventory.notes
            return solve_problem(problem, self._options, notes, line, self._policy, origins)

    def _finish(self, result: Result | None, sharders: Sequence[Any] | None) -> Any:
        if result is None:
            return base.ShardingPlan({})
        self.result = Plan(result, sharders)
        return build(result, self._cluster.device)
