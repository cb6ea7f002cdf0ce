"""The arguments of `plan()`: reads them into a `Problem`."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from constraints.errors import InputError, suggestion
from constraints.matching import merged
from constraints.schema import lower_name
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
from planner.inputs.hardware import as_profiles, read_hardware
from planner.inputs.logged import logged_arguments
from planner.io.job import is_job_file, read_job
from planner.io.planner_log import log_in
from planner.io.statistics_json import recorded_of
from planner.io.tables import read_tables_file, read_tables_frame
from planner.problem.build import Inventory, Origins, problem_of
from planner.problem.options import SolveOptions
from planner.problem.problem import Cluster, Entry, Problem, matcher_of
from planner.problem.replicas import ReplicaRequest, replica_request
from planner.problem.reserve import reserve_of, with_reserve
from planner.problem.table import Table
from planner.statistics.apply import with_statistics

DEFAULT_BATCH_SIZE = 512


class Prepared(NamedTuple):
    problem: Problem
    origins: Origins
    # The warnings that reading the inputs gave.
    warnings: list[str]


@dataclass(frozen=True)
class Arguments:
    """The arguments of `plan()`, with None for any that was not given."""

    tables: Any
    hardware: Any = None
    batch_size: int | None = None
    world_size: int | None = None
    local_world_size: int | None = None
    optimizer: Any = None
    constraints: Mapping[str, Any] | None = None
    use: Any = None
    sharders: Sequence[Any] | None = None
    policy: str | None = None
    slowdown: float | str | None = None
    previous: Any = None
    keep_optimizer_state: bool | None = None
    statistics: Any = None
    reserve: float | str | None = None
    pipeline: str | None = None
    variable_batch: bool | None = None
    cost_model: str | None = None
    objective: str | None = None
    mode: str | None = None
    replicas: int | str | None = None
    sync_every: int | None = None
    replica_layout: str | None = None
    options: SolveOptions | None = None
    warnings: tuple[str, ...] = ()
    # As in torchrec's planner, min_partition gives the width of column shards, and is no floor.
    exact_partition: bool | None = None
    # The job's own DistributedModelParallel and optimizers run the plan.
    drop_in: bool | None = None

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

    def prepared(self) -> Prepared:
        read, warnings = self.with_files_read(), list[str]()
        if read.hardware is None:
            raise InputError("Give hardware: a profile such as 'a100-80gb', its file, or 'auto'.")
        profiles = as_profiles(read.hardware)
        cluster = read_hardware(profiles, read.world_size, read.local_world_size, warnings)
        inventory = inventory_of(read.tables, read.sharders, cluster.device)
        problem = read.problem_on(cluster, inventory)
        reserve = reserve_of(problem, read.reserve, inventory.dense_bytes)
        hardware = None if hasattr(profiles, "compute_device") else profiles
        origins = Origins(reserve, read.constraints, read.use, hardware)
        return Prepared(
            with_reserve(problem, reserve),
            origins,
            [*warnings, *read.warnings, *inventory.warnings],
        )

    def mode_of(self, inventory: Inventory, cluster: Cluster) -> Mode:
        implied: Mode = "inference" if inventory.quantised else "training"
        name = implied if self.mode is None else lower_name(self.mode)
        if name not in MODES:
            raise InputError(f"mode {name!r:.60} is unknown. {suggestion(str(name), MODES)}")
        if name == "training" and inventory.quantised:
            raise InputError("The model is quantised, and cannot train. Leave mode out.")
        if name == "training":
            return "training"
        if inventory.from_model and not inventory.quantised:
            raise InputError(
                "mode 'inference' needs a quantised model. Call torchrec's "
                "quantize_inference_model() first, which also takes tables on the meta device."
            )
        for field in ("optimizer", "pipeline", "variable_batch"):
            if getattr(self, field):
                raise InputError(f"{field} is for training, and this is inference. Leave it out.")
        if cluster.world_size > cluster.host_ranks:
            raise InputError(
                f"In inference one process drives every device, and {cluster.world_size} do not "
                f"fit a host of {cluster.host_ranks}. Use fewer, or raise local_world_size."
            )
        return "inference"

    def replica_request(self) -> ReplicaRequest | None:
        return replica_request(self.replicas, self.replica_layout, self.sync_every)

    def cost_model_name(self) -> str:
        name = "auto" if self.cost_model is None else lower_name(self.cost_model)
        if name not in COST_MODELS:
            raise InputError(
                f"cost_model {name!r:.60} is unknown. {suggestion(str(name), COST_MODELS)}"
            )
        return str(name)

    def objective_name(self) -> Objective:
        """The objective that was given, or else the cost model's default."""
        if self.objective is None:
            return "slowest_rank" if self.cost_model_name() == "torchrec" else "critical_path"
        name = lower_name(self.objective)
        for known in OBJECTIVES:
            if name == known:
                return known
        raise InputError(f"objective {name!r:.60} is unknown. {suggestion(str(name), OBJECTIVES)}")

    def problem_on(self, cluster: Cluster, inventory: Inventory) -> Problem:
        """Builds the `Problem`, without its reserve. It adds to the inventory's warnings."""
        problem = problem_of(
            inventory,
            cluster,
            DEFAULT_BATCH_SIZE if self.batch_size is None else self.batch_size,
            optimizer_of(self.optimizer),
            self.constraints,
            self.use,
            pipeline=self.pipeline,
            variable_batch=self.variable_batch,
            exact_partition=bool(self.exact_partition),
            drop_in=bool(self.drop_in),
            cost_model=self.cost_model_name(),
            objective=self.objective_name(),
            mode=self.mode_of(inventory, cluster),
        )
        if self.statistics is None:
            return problem
        return with_statistics(problem, recorded_of(self.statistics), inventory.warnings)


# The fields of `Arguments` that users give. The others are set by the way in.
PUBLIC_ARGUMENTS = tuple(
    one.name
    for one in fields(Arguments)
    if one.name not in ("warnings", "exact_partition", "drop_in")
)


def checked_options(options: SolveOptions | None) -> SolveOptions:
    if options is not None and not isinstance(options, SolveOptions):
        raise InputError(f"options must be a SolveOptions, not a {type(options).__name__}.")
    return options or SolveOptions()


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
    folded = spelling.lower().replace("_", "").replace("-", "").removeprefix("exact")
    for name in OPTIMIZERS:
        if name.replace("_", "") == folded:
            return name
    raise InputError(f"optimizer {spelling!r} is not supported. {suggestion(spelling, OPTIMIZERS)}")


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: an instance exists only if its module is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
