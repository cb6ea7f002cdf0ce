"""Reads a job's tables and settings into a `Problem`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, TypeVar

from constraints.errors import InputError, suggestion
from constraints.matching import merged
from constraints.schema import is_instance, lower_name, respelt_optimizer
from constraints.vocabulary import (
    COST_MODELS,
    MODES,
    OBJECTIVES,
    OPTIMIZERS,
    Device,
    Mode,
    Objective,
    Optimizer,
)
from planner.inputs.anchor import anchor_of, with_baseline_repriced
from planner.inputs.hardware import as_profiles, read_hardware
from planner.inputs.logged import logged_arguments
from planner.inputs.previous import read_previous
from planner.io.job import is_job_file, read_job
from planner.io.planner_log import log_in
from planner.io.statistics_json import recorded_of
from planner.io.tables import read_tables_file, read_tables_frame
from planner.problem.build import Inventory, Origins, problem_of
from planner.problem.dense import dense_of
from planner.problem.hardware_limits import mode_objection
from planner.problem.options import Policy, SolveOptions, policy_of, slowdown_warnings
from planner.problem.problem import Anchor, Cluster, Entry, Problem, Reserve, matcher_of
from planner.problem.replicas import ReplicaRequest, replica_request
from planner.problem.reserve import reserve_of, with_reserve
from planner.problem.result import Result
from planner.problem.settings import Settings
from planner.problem.table import Table
from planner.statistics.apply import with_statistics

DEFAULT_BATCH_SIZE = 512
_Job = TypeVar("_Job", bound="Arguments")
_Name = TypeVar("_Name", bound=str)
# The settings that `Problem` holds in another form than they are given in.
_CONVERTED = ("reserve", "use", "cost_model", "objective")


class Prepared(NamedTuple):
    """A job that has been read and checked, and is ready for the search."""

    problem: Problem
    # Without them, an `InfeasibleError` is not diagnosed, and holds only the limits.
    origins: Origins | None
    # The warnings that reading the inputs gave.
    warnings: list[str]
    options: SolveOptions
    policy: Policy
    replicas: ReplicaRequest | None


@dataclass(frozen=True)
class Arguments(Settings):
    """A job's tables and settings. `prepared()` is the one way from them to a `Problem`.

    A subclass may take the cluster, the tables or the reserve from elsewhere.
    """

    tables: Any
    # The rest is set by the way in, and not by users. `Problem` explains the last four.
    warnings: tuple[str, ...] = ()
    # The plan from which the anchor's baseline was taken, or a later one that carries it.
    anchored_plan: Result | None = None
    anchor: Anchor | None = None
    exact_partition: bool | None = None
    drop_in: bool | None = None
    part_of_job: bool | None = None

    def with_files_read(self) -> "Arguments":
        """A copy with `tables` read from its file. A job file or log fills unset arguments."""
        read = self
        if isinstance(self.tables, str | os.PathLike) and is_job_file(self.tables):
            job = read_job(self.tables)
            given = {n: v for n, v in vars(self).items() if v is not None and n != "tables"}
            if self.previous is not None:
                given.setdefault("policy", "stable")
            read = Arguments(
                **{**job.arguments, **given, "warnings": (*self.warnings, *job.warnings)}
            )
        if isinstance(read.tables, str | os.PathLike) and (log := log_in(read.tables)):
            read = replace(read, **logged_arguments(log, vars(read)))
        if isinstance(read.tables, str | os.PathLike):
            tables, warnings = read_tables_file(read.tables)
            read = replace(read, tables=tables, warnings=(*read.warnings, *warnings))
        return read

    def with_objects_loaded(self: _Job, say: Callable[[str], None] = lambda _: None) -> _Job:
        """A copy with its statistics, previous plan and measured step read, to plan it often.

        `say` is told how much of a trace has been read.
        """
        if self.options is not None and not isinstance(self.options, SolveOptions):
            raise InputError(
                f"options must be a SolveOptions, not a {type(self.options).__name__}."
            )
        statistics = None if self.statistics is None else recorded_of(self.statistics)
        return replace(
            self,
            statistics=statistics,
            previous=read_previous(self.previous),
            # A new measurement replaces the one that a saved plan handed back.
            anchor=anchor_of(self.measured_step_ms, self.trace, say) or self.anchor,
            measured_step_ms=None,
            trace=None,
        )

    def with_profiles(self: _Job) -> _Job:
        """A copy with its hardware loaded, so that a file is read, and `auto` detected, once."""
        return self if self.hardware is None else replace(self, hardware=as_profiles(self.hardware))

    def prepared(self) -> Prepared:
        """Reads and checks the whole job. Raises `InputError` if it cannot be used as given."""
        read, warnings = self.with_files_read().with_objects_loaded().with_profiles(), list[str]()
        policy, request = read.chosen_policy(), read.replica_request()
        cluster = read.cluster(warnings)
        inventory = read.inventory(cluster.device)
        problem = read.reserved(read.problem_on(cluster, inventory), inventory)
        warnings += [*read.warnings, *inventory.warnings]
        warnings += slowdown_warnings(read.policy, read.slowdown, policy)
        profiles = None if hasattr(read.hardware, "compute_device") else read.hardware
        origins = Origins(problem.reserve or Reserve(), read.constraints, read.use, profiles)
        return Prepared(problem, origins, warnings, read.options or SolveOptions(), policy, request)

    def cluster(self, warnings: list[str]) -> Cluster:
        if self.hardware is None:
            raise InputError("Give hardware: a profile such as 'a100-80gb', its file, or 'auto'.")
        return read_hardware(self.hardware, self.world_size, self.local_world_size, warnings)

    def inventory(self, device: Device) -> Inventory:
        return inventory_of(self.tables, self.sharders, device)

    def reserved(self, problem: Problem, inventory: Inventory) -> Problem:
        """The problem with the job's reserve held back. It may add to the inventory's warnings."""
        return with_reserve(problem, reserve_of(problem, self.reserve, inventory.dense_bytes))

    def chosen_policy(self) -> Policy:
        keeps_state = True if self.keep_optimizer_state is None else self.keep_optimizer_state
        return policy_of(self.policy, self.slowdown, self.previous, keeps_state)

    def mode_of(self, inventory: Inventory, cluster: Cluster) -> Mode:
        """The job's mode. It is decided only here, and all later stages read `Problem.mode`."""
        name = _one_of(MODES, "mode", self.mode, inventory.mode or "training")
        if name == "training" and inventory.mode == "inference":
            raise InputError("The model is quantised, and cannot train. Leave mode out.")
        if name == "training":
            return "training"
        if inventory.mode == "training":
            raise InputError(
                "mode 'inference' needs a quantised model. Call torchrec's "
                "quantize_inference_model() first, which also takes tables on the meta device."
            )
        given = vars(self) | {"replicas": self.replica_request()}
        for field in ("optimizer", "pipeline", "variable_batch", "replicas"):
            if given[field]:
                raise InputError(f"{field} is for training, and this is inference. Leave it out.")
        if objection := mode_objection(cluster, name):
            raise InputError(objection)
        return "inference"

    def replica_request(self) -> ReplicaRequest | None:
        return replica_request(self.replicas, self.replica_layout, self.sync_every)

    def cost_model_name(self) -> str:
        return _one_of(COST_MODELS, "cost_model", self.cost_model, "auto")

    def objective_name(self) -> Objective:
        """The objective that was given, or else the cost model's default."""
        by_formulas = self.cost_model_name() == "torchrec"
        default: Objective = "slowest_rank" if by_formulas else "critical_path"
        return _one_of(OBJECTIVES, "objective", self.objective, default)

    def problem_on(self, cluster: Cluster, inventory: Inventory) -> Problem:
        """Builds the `Problem`, without its reserve. It adds to the inventory's warnings."""
        stored: dict[str, Any] = {"batch_size": DEFAULT_BATCH_SIZE}
        stored |= {name: value for name in STORED if (value := getattr(self, name)) is not None}
        resolved: dict[str, Any] = {
            "optimizer": optimizer_of(self.optimizer),
            "cost_model": self.cost_model_name(),
            "objective": self.objective_name(),
            "mode": self.mode_of(inventory, cluster),
            "dense": None if self.dense is None else dense_of(self.dense),
        }
        problem = problem_of(
            inventory, cluster, constraints=self.constraints, use=self.use, **stored | resolved
        )
        if self.statistics is not None:
            problem = with_statistics(problem, recorded_of(self.statistics), inventory.warnings)
        if self.anchored_plan is not None:
            problem = with_baseline_repriced(problem, self.anchored_plan)
        return problem


# The arguments that `Problem` stores under their own name, and so a saved plan too.
STORED = tuple(
    one.name
    for one in fields(Arguments)
    if one.name in Problem.model_fields and one.name not in _CONVERTED
)


def _one_of(known: Sequence[_Name], setting: str, given: Any, default: _Name) -> _Name:
    name = default if given is None else lower_name(given)
    if name not in known:
        raise InputError(f"{setting} {name!r:.60} is unknown. {suggestion(str(name), known)}")
    return known[known.index(name)]


def entries_of(tables: Any) -> list[Entry]:
    """Reads anything that `plan()` takes as tables into entries, with a job file's rules."""
    read = Arguments(tables).with_files_read()
    entries = inventory_of(read.tables, None, "cuda").entries
    if not entries:
        raise InputError("There are no tables. Give a model with embedding tables, or its tables.")
    matcher = matcher_of(entries)
    rules = map(merged, matcher.sources(matcher.read(read.constraints)))
    return [e.model_copy(update={"rule": rule}) for e, rule in zip(entries, rules, strict=True)]


def inventory_of(given: Any, sharders: Sequence[Any] | None, device: Device) -> Inventory:
    warnings: list[str] = []
    if is_instance(given, "torch.nn", "Module"):
        from planner.runtime.reading.model import read_model

        return read_model(given, sharders, device)
    if is_instance(given, "pandas", "DataFrame"):
        tables, warnings = read_tables_frame(given)
    elif isinstance(given, Table):
        tables = [given]
    elif isinstance(given, Iterable) and not isinstance(given, Mapping | bytes | set | frozenset):
        tables = list(given)
    else:
        raise InputError(
            f"tables cannot be a {type(given).__name__}. Give an nn.Module, a list of Tables or "
            "torchrec table configs, a DataFrame, or the path of a file."
        )
    inventory = Inventory(list(map(_entry, tables)), warnings=warnings)
    if sharders is not None:
        from planner.runtime.reading.model import apply_sharders

        apply_sharders(inventory, sharders, device)
    return inventory


def _entry(item: Any) -> Entry:
    if isinstance(item, Entry):
        return item
    if isinstance(item, Table):
        return Entry(table=item)
    if not is_instance(item, "torchrec.modules.embedding_configs", "BaseEmbeddingConfig"):
        raise InputError(f"tables holds {item!r:.60}, which is no Table or torchrec table config.")
    from planner.runtime.reading.model import read_config

    return Entry(table=read_config(item))


def optimizer_of(given: Any) -> Optimizer | None:
    """The optimizer's name, from any spelling of it, an optimizer class or an `EmbOptimType`."""
    if given is None:
        return None
    spelling = str(getattr(given, "__name__", getattr(given, "name", given)))
    for name in OPTIMIZERS:
        if name == respelt_optimizer(spelling):
            return name
    raise InputError(f"optimizer {spelling!r} is not supported. {suggestion(spelling, OPTIMIZERS)}")
