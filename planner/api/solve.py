"""`plan()`, the one entry point."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from constraints.errors import InfeasibleError
from constraints.warning import warn, warn_here
from planner.api.dense import Dense
from planner.api.grouping import solve_prepared
from planner.api.plan import Plan
from planner.api.statistics import Statistics
from planner.inputs.arguments import Arguments
from planner.problem.options import SolveOptions
from planner.problem.result import Result
from planner.problem.settings import settings_among
from planner.report.progress import Progress


def plan(
    tables: Any,
    hardware: Any = None,
    *,
    batch_size: int | None = None,
    world_size: int | None = None,
    local_world_size: int | None = None,
    optimizer: Any = None,
    constraints: Mapping[str, Any] | None = None,
    use: Any = None,
    sharders: Sequence[Any] | None = None,
    policy: str | None = None,
    slowdown: float | str | None = None,
    previous: Plan | str | os.PathLike[str] | None = None,
    keep_optimizer_state: bool | None = None,
    pooling_factor: float | None = None,
    statistics: Statistics | str | os.PathLike[str] | None = None,
    dense: Dense | Mapping[str, Any] | str | None = None,
    measured_step_ms: float | None = None,
    trace: Any = None,
    reserve: float | str | None = None,
    pipeline: str | None = None,
    variable_batch: bool | None = None,
    cost_model: str | None = None,
    objective: str | None = None,
    mode: str | None = None,
    replicas: int | str | None = None,
    sync_every: int | None = None,
    replica_layout: str | None = None,
    options: SolveOptions | None = None,
    process_group: Any = None,
    progress: bool = False,
) -> Plan:
    """Chooses each table's sharding type, kernel, column width and ranks.

    Args:
        tables: An `nn.Module`, torchrec table configs, `Table`s, a DataFrame, a tables file, or
            a job file, whose settings the other arguments override.
        hardware: A profile's name or file, a `Profile`, a list of these with one for each host,
            or a torchrec `Topology`.
        batch_size: Samples per rank. Defaults to 512.
        world_size: Defaults to the process group's.
        local_world_size: Ranks per host. Defaults to the launcher's, then to the profile's.
        optimizer: That of the tables, such as `"adagrad"`. Defaults to the model's or sharders'.
        constraints: A `ParameterConstraints` or `Rule` by table name, qualified name or glob.
        use: The types and kernels that the job may use, such as `["table_*", "rw:fused"]`.
            Defaults to the profile's `use`, and else to all that it supports.
        sharders: torchrec sharders, whose types, kernels and settings are honoured.
        policy: `"fastest"` (the default), `"headroom"` for the most free memory, `"simple"`
            for the fewest shards and types, or `"stable"` for the fewest bytes moved.
        slowdown: How much slower than the fastest plan another policy may be. Defaults to 5%.
        previous: What `"stable"` stays close to: a plan, its file, a checkpoint's folder, a job's
            log or a torchrec `ShardingPlan`. It implies that policy.
        keep_optimizer_state: False lets `"stable"` make choices that old state cannot load into.
        pooling_factor: The ids per sample of each table that neither states its own nor has
            statistics. 1 says that the model is one-hot. Without it, they count as unknown.
        statistics: From `Statistics.collect()`, or its file: pooling factors, which a rule's
            override, and skew, which prices row shards and sizes caches.
        dense: The rest of the model, from `Dense.count()`. Its activations take memory on top of
            `reserve`, and it gives `whole_step_ms` a floor.
        measured_step_ms: What a whole step of the job takes today, under `previous` if that is
            given. It anchors `whole_step_ms`, and changes no placement.
        trace: What `read_trace()` returns or takes. It anchors `whole_step_ms` too, and says how
            much of the step is embeddings and dense work.
        reserve: Memory kept for all but the tables: a share (`0.15`) or a size (`"12GiB"`).
            Defaults to 15%, plus 6 times the dense parameters, plus 20 batches of ids.
        pipeline: The train pipeline, whose batches in flight take memory: `"base"`,
            `"sparse_dist"` or `"prefetch"`. Defaults to the last where a table sets
            `prefetch_pipeline`, and else to the first.
        variable_batch: Whether features have batch sizes of their own. Implied by a rule's
            `batch_sizes`, and by statistics that saw such batches.
        cost_model: `"auto"`, the default, is the best that the hardware has. `"torchrec"` prices
            time by torchrec's formulas alone, and takes a missing pooling factor for 1.
        objective: How ranks' times make a step. `"critical_path"` adds up the slowest rank of
            each phase, since ranks wait for each other at every collective. `"slowest_rank"`
            takes the largest total of any rank. Defaults to the first, and to the second under
            `cost_model="torchrec"`.
        mode: `"inference"` plans a forward pass of quantised tables, on one host's devices, for
            `batch_size` samples in all. Implied by a quantised model.
        replicas: For 2D parallelism, how many sharding groups each hold all the tables, or
            `"auto"`. Averaging them changes training. Defaults to one group.
        sync_every: The steps between two averagings of the replicas. Defaults to 1.
        replica_layout: `"interleaved"` makes a shard's replicas neighbours, and `"blocks"` a
            group's ranks. Defaults to the faster.
        options: Settings of the search.
        process_group: Solve on its first rank, and give every rank the plan or the error.
        progress: Show the cost, the bound and the seconds while searching.

    Warns:
        PlanningWarning: On one rank, of choices that change training and inputs that were guessed.

    Raises:
        InputError: Something given cannot be used.
        InfeasibleError: No valid plan exists.
        TimeLimitError: Time ran out before any plan was found.
    """
    given = settings_among(locals())
    arguments = Arguments(tables, **given)
    if process_group is None:
        try:
            return Plan(_solved(arguments, progress, warn), sharders)
        except InfeasibleError as error:
            error.job = {"tables": tables, **given}
            raise
    from planner.runtime.ranks.collective import from_first_rank, group_or_world

    group = group_or_world(process_group)
    if world_size is None and not hasattr(hardware, "world_size"):
        arguments = replace(arguments, world_size=group.size())
    return Plan(from_first_rank(group, lambda: _solved(arguments, progress, warn_here)), sharders)


def _solved(arguments: Arguments, progress: bool, emit: Callable[[str], None]) -> Result:
    with Progress(progress) as line:
        job = arguments.with_files_read().with_objects_loaded(line.say)
    # Only now, since reading a large trace could use up the whole time limit.
    start = time.monotonic()
    return solve_prepared(job.prepared(), start, progress, emit)
