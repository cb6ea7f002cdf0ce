"""`plan()`: reads the inputs, and calls the stages in order."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from constraints.errors import InputError, suggestion
from constraints.vocabulary import OPTIMIZERS, Device, Optimizer
from planner.assemble import Inventory, problem_of
from planner.diagnosis import Origins
from planner.hardware import as_profiles, read_hardware
from planner.io.tables import read_tables_file, read_tables_frame
from planner.options import SolveOptions, policy_of
from planner.pipeline import solve_problem
from planner.planned import Plan
from planner.problem import Entry
from planner.report.progress import ProgressLine
from planner.reserve import reserve_of
from planner.result import Result
from planner.table import Table


def plan(
    tables: Any,
    hardware: Any,
    *,
    batch_size: int = 512,
    world_size: int | None = None,
    local_world_size: int | None = None,
    optimizer: Any = None,
    constraints: Mapping[str, Any] | None = None,
    use: Any = None,
    sharders: Sequence[Any] | None = None,
    policy: str | None = None,
    slowdown: float | str | None = None,
    reserve: float | str | None = None,
    options: SolveOptions | None = None,
    process_group: Any = None,
    progress: bool = False,
) -> Plan:
    """Chooses each table's sharding type, kernel, column width and ranks.

    Args:
        tables: An `nn.Module`, torchrec table configs, `Table`s, a DataFrame or a CSV file.
        hardware: A profile's name or file, a `Profile`, a list of these with one for each host,
            or a torchrec `Topology`.
        batch_size: Samples per rank.
        world_size: Defaults to the process group's.
        local_world_size: Ranks per host. Defaults to the launcher's, then to the profile's.
        optimizer: That of the tables, such as `"adagrad"`. Defaults to the model's or sharders'.
        constraints: A `ParameterConstraints` or `Rule` by table name, qualified name or glob.
        use: The types and kernels that the job may use, such as `["table_*", "rw:fused"]`.
            Defaults to the profile's `use`, and else to all that it supports.
        sharders: torchrec sharders, whose types, kernels and settings are honoured.
        policy: `"fastest"` (the default), `"headroom"` for the most free memory, or `"simple"`
            for the fewest shards and types.
        slowdown: How much slower than the fastest plan another policy may be. Defaults to 5%.
        reserve: Memory kept for all but the tables: a share (`0.15`) or a size (`"12GiB"`).
            Defaults to 15%, plus 6 times the dense parameters, plus 20 batches of ids.
        options: Settings of the search.
        process_group: Solve on its first rank, and give every rank the plan or the error.
        progress: Show the cost, the bound and the seconds while searching.

    Raises:
        InputError: Something given cannot be used.
        InfeasibleError: No valid plan exists.
        TimeLimitError: Time ran out before any plan was found.
    """

    def solve(world_size: int | None) -> Result:
        notes: list[str] = []
        profiles = as_profiles(hardware)
        cluster = read_hardware(profiles, world_size, local_world_size, notes)
        inventory = _read_tables(tables, sharders, cluster.device)
        problem = problem_of(
            inventory, cluster, batch_size, _optimizer(optimizer), constraints, use
        )
        held = reserve_of(problem, reserve, inventory.dense_bytes)
        origins = Origins(
            held, constraints, use, None if hasattr(profiles, "world_size") else profiles
        )
        with ProgressLine(progress) as line:
            return solve_problem(
                held.applied(problem),
                checked_options(options),
                notes + inventory.notes,
                line,
                policy_of(policy, slowdown),
                origins,
            )

    if process_group is None:
        return Plan(solve(world_size), sharders)
    from planner.runtime.collective import from_first_rank, group_or_world

    group = group_or_world(process_group)
    ranks = (
        group.size() if world_size is None and not hasattr(hardware, "world_size") else world_size
    )
    return Plan(from_first_rank(group, lambda: solve(ranks)), sharders)


def checked_options(options: SolveOptions | None) -> SolveOptions:
    if options is not None and not isinstance(options, SolveOptions):
        raise InputError(f"options must be a SolveOptions, not a {type(options).__name__}.")
    return options or SolveOptions()


def _read_tables(given: Any, sharders: Sequence[Any] | None, device: Device) -> Inventory:
    notes: list[str] = []
    if _is_instance(given, "torch.nn", "Module"):
        from planner.runtime.model import read_model

        return read_model(given, sharders, device)
    if isinstance(given, str | os.PathLike):
        tables, notes = read_tables_file(given)
    elif _is_instance(given, "pandas", "DataFrame"):
        tables, notes = read_tables_frame(given)
    elif isinstance(given, Table):
        tables = [given]
    elif isinstance(given, Iterable) and not isinstance(given, Mapping | bytes | set | frozenset):
        tables = [_table(item) for item in given]
    else:
        raise InputError(
            f"tables cannot be a {type(given).__name__}. Give an nn.Module, a list of Tables or "
            "torchrec table configs, a DataFrame, or the path of a CSV file."
        )
    inventory = Inventory([Entry(table=table) for table in tables], notes=notes)
    if sharders is not None:
        from planner.runtime.model import apply_sharders

        apply_sharders(inventory, sharders, device)
    return inventory


def _table(item: Any) -> Table:
    if isinstance(item, Table):
        return item
    if not _is_instance(item, "torchrec.modules.embedding_configs", "BaseEmbeddingConfig"):
        raise InputError(f"tables holds {item!r:.60}, which is no Table or torchrec table config.")
    from planner.runtime.model import read_config

    return read_config(item)


def _optimizer(given: Any) -> Optimizer | None:
    """Takes a name, an optimizer class or an `EmbOptimType`."""
    if given is None:
        return None
    spelling = str(getattr(given, "__name__", getattr(given, "name", given)))
    folded = spelling.lower().replace("_", "").replace("-", "").removeprefix("exact")
    for name in OPTIMIZERS:
        if name.replace("_", "") == folded:
            return name
    raise InputError(f"optimizer {spelling!r} is not supported. {suggestion(spelling, OPTIMIZERS)}")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Imports nothing: there can be an instance only if its module is already loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
