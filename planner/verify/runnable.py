"""Verifies a plan for the device that it is about to run on, which need not be the planned one."""

from constraints.errors import InputError, bulleted, some_of
from constraints.vocabulary import ROW_SPLIT_TYPES, Device
from planner.problem.result import Placement, Result
from planner.verify import Fault, find_faults


def runnable(result: Result, device: Device, heading: str) -> tuple[Result, list[str]]:
    """The plan as it can run on `device`, with a warning if it had to be changed.

    Where a plan for accelerators is tried on CPUs, tables that only their kernels can run as
    planned become table_wise. Any other fault raises an `InputError` that begins with `heading`.
    """
    problem = result.problem
    faults = [
        fault
        for fault in find_faults(problem, result.placements, device)
        if not (result.outdated and fault.kind == "memory")
    ]
    if not faults:
        return result, []
    only_here = all(fault.kind == "unsafe" for fault in faults) and not _unsafe(result, None)
    changed = _with_whole_tables(result) if device == "cpu" and only_here else None
    if changed is None:
        raise InputError(bulleted(heading, [fault.text for fault in faults]))
    pairs = zip(problem.entries, result.placements, changed.placements, strict=True)
    labels = [entry.label for entry, old, new in pairs if old != new]
    state = ", with that type's optimizer state" * (not problem.inference)
    return changed, [
        f"CPUs cannot run these tables as they were planned for {problem.cluster.device}, so here "
        f"they are table_wise{state}: {some_of(labels, most=10)}."
    ]


def _with_whole_tables(result: Result) -> Result | None:
    """The plan with the tables that are unsafe on CPUs made table_wise. None if that fails.

    It repeats, since a table that moves can leave another's empty shard alone in its kernel.
    """
    problem, placements = result.problem, list(result.placements)
    inference = problem.inference
    changeable = ("column_wise",) if inference else (*ROW_SPLIT_TYPES, "data_parallel")
    while faults := _unsafe(result, "cpu"):
        named = [
            index
            for index, entry in enumerate(problem.entries)
            if placements[index].sharding_type in changeable
            and any(fault.table == entry.label for fault in faults)
        ]
        if not named:
            return None
        for index in named:
            old = placements[index]
            placements[index] = Placement(
                module=old.module,
                table=old.table,
                sharding_type="table_wise",
                compute_kernel="quant" if inference else "fused",
                ranks=(old.ranks[index % len(old.ranks)],),
            )
        result = result.model_copy(update={"placements": tuple(placements)})
    return result


def _unsafe(result: Result, device: Device | None) -> list[Fault]:
    faults = find_faults(result.problem, result.placements, device)
    return [fault for fault in faults if fault.kind in ("layout", "unsafe")]
