"""The argument `previous`: reads it, and turns it into the plan that a job ran under before."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from constraints.errors import InputError, some_of
from constraints.matching import qualified
from constraints.schema import is_instance
from planner.io import plan_json
from planner.io.checkpoint import is_checkpoint, read_checkpoint
from planner.io.job_flags import is_plan_file
from planner.io.planner_log import log_in
from planner.problem.options import Policy, SolveOptions
from planner.problem.previous import Checkpointed, PreviousSharding, PreviousTable, paired
from planner.problem.problem import Cluster, Entry, Problem
from planner.problem.result import Placement, Result, column_blocks, shard_array
from planner.verify.layout import layout_faults


def read_previous(previous: Any) -> Result | PreviousSharding | None:
    """Reads `previous` in any form. `previous_result` later makes a `PreviousSharding` a plan."""
    found = getattr(previous, "_result", previous)
    if found is None or isinstance(found, Result | PreviousSharding):
        return found
    if is_instance(found, "torchrec.distributed.types", "ShardingPlan"):
        from planner.runtime.stock.previous import previous_sharding_of

        return previous_sharding_of(found)
    if not isinstance(found, str | bytes | os.PathLike):
        raise InputError(
            "previous must be a Plan, its JSON file, a checkpoint's folder, a job's log or a "
            f"torchrec ShardingPlan, not a {type(found).__name__}."
        )
    if not isinstance(found, bytes) and not is_plan_file(found):
        if is_checkpoint(found):
            return read_checkpoint(found)
        if log := log_in(found):
            return log.as_previous()
    return plan_json.load(found)


def with_previous_read(policy: Policy, problem: Problem, warnings: list[str]) -> Policy:
    if not isinstance(policy.previous, PreviousSharding):
        return policy
    result, lost = previous_result(policy.previous, problem, warnings)
    warnings += [
        f"Planned afresh, so old optimizer state may not load. {some_of(names, len(names))}: {why}"
        for why, names in lost.items()
    ]
    return policy._replace(previous=result)


def previous_result(
    sharding: PreviousSharding, problem: Problem, warnings: list[str]
) -> tuple[Result, dict[str, list[str]]]:
    """Rebuilds the old plan for this job's tables. Also returns those it lacks, by cause."""
    keys = paired(sharding.tables, [(e.table.module, e.table.name) for e in problem.entries])
    if not keys:
        old, new = [qualified(*key) for key in sharding.tables], [e.label for e in problem.entries]
        raise InputError(
            f"{sharding.source} has no table of this job. It has {some_of(old) or 'none'}, and the "
            f"job has {some_of(new)}. Give what this model ran under."
        )
    tables = {index: sharding.tables[key] for index, key in keys.items()}
    placements = [one.placement for one in tables.values() if not isinstance(one, str)]
    cluster = _old_cluster(sharding, placements, problem.cluster)
    before = problem.model_copy(update={"cluster": cluster, "rules": ()})
    kept: list[tuple[Entry, Placement]] = []
    lost: dict[str, list[str]] = {}
    for index, entry in enumerate(problem.entries):
        table = tables.get(index, f"not in {sharding.source}.")
        rebuilt = table if isinstance(table, str) else _rebuilt(table, entry, before, sharding)
        if isinstance(rebuilt, str):
            lost.setdefault(rebuilt, []).append(entry.label)
        else:
            kept.append(rebuilt)
    if not kept:
        said = " ".join(f"{some_of(labels)}: {why}" for why, labels in lost.items())
        raise InputError(f"No table of {sharding.source} can be read. {said}")
    warnings += [*sharding.warnings, *_state_warnings(problem, tables, sharding)]
    entries, placed = zip(*kept, strict=True)
    result = Result(
        problem=before.model_copy(update={"entries": entries}),
        options=SolveOptions(),
        placements=placed,
        lower_bound_ms=0.0,
        imported=True,
    )
    if sharding.saved_state:
        result = Checkpointed(**dict(result), saved_state=sharding.saved_state)
    return result, lost


def _old_cluster(
    sharding: PreviousSharding, placements: Sequence[Placement], now: Cluster
) -> Cluster:
    """Infers the old cluster from the shards. Only its counts of ranks are meaningful."""
    world, local, highest = sharding.world_size or 0, sharding.local_world_size or 0, 0
    for one in placements:
        highest = max([highest, *one.ranks])
        if one.sharding_type in ("row_wise", "data_parallel"):
            world = max(world, len(one.ranks))
        elif one.sharding_type in ("table_row_wise", "grid_shard") and one.blocks:
            local = max(local, len(one.blocks) // column_blocks(one, now))
    world = max(world or now.world_size, highest + 1)
    local = local or math.gcd(world, now.local_world_size)
    lists = {name: value[:1] for name, value in now if name.endswith(("_memory", "_speeds"))}
    counts = {"world_size": -(-world // local) * local, "local_world_size": local}
    return now.model_copy(
        update={**lists, **counts, "calibration": None, "pod_size": 1, "replication": None}
    )


def _rebuilt(
    old: PreviousTable, entry: Entry, before: Problem, sharding: PreviousSharding
) -> tuple[Entry, Placement] | str:
    """The table's old entry and placement, or a message if its shards make up no table."""
    table, optimizer, placement = entry.table, entry.optimizer, old.placement
    if old.shape:
        rows, dim = old.shape
        table = table.model_copy(update={"num_embeddings": rows, "embedding_dim": dim})
    if old.optimizers and (optimizer or "sgd") not in old.optimizers:
        whole_and_stateless = old.optimizers == ("sgd",) and len(placement.ranks) == 1
        if whole_and_stateless and sharding.saved_state == "tables":
            # Fused, it would have had state. So it was data_parallel, under a dense SGD.
            changes = {"sharding_type": "data_parallel", "compute_kernel": "dense", "blocks": ()}
            placement = placement.model_copy(update=changes)
        else:
            optimizer = old.optimizers[0]
    entry = entry.model_copy(update={"table": table, "optimizer": optimizer})
    placement = placement.model_copy(update={"module": table.module})
    if placement.sharding_type == "data_parallel":
        placement = placement.model_copy(update={"ranks": tuple(range(before.cluster.world_size))})
    before = before.model_copy(update={"entries": (entry,)})
    if not (table.num_embeddings and table.embedding_dim) or any(
        layout_faults(before, [placement])
    ):
        return f"its shards in {sharding.source} do not make up a table."
    # Only a placement without stated blocks counts as one that the solver could choose again.
    usual = placement.model_copy(update={"blocks": ()})
    if placement.blocks and not any(layout_faults(before, [usual])):
        implied = shard_array(usual, table.num_embeddings, table.embedding_dim, before.cluster)
        placement = usual if (implied[:, 1:] == placement.blocks).all() else placement
    return entry, placement


def _state_warnings(
    problem: Problem, tables: dict[int, PreviousTable | str], sharding: PreviousSharding
) -> Iterator[str]:
    found: dict[str, list[str]] = {}
    for index, old in sorted(tables.items()):
        if isinstance(old, str):
            continue
        entry = problem.entries[index]
        applies = {
            "Optimizer state is kept from previous only where the optimizer is known. Unless it is "
            "SGD, set it before planning": entry.optimizer is None
            and not (old.optimizers or sharding.saved_state),
            "A dense optimizer saved the state of these tables, and Plan.make_optimizer() cannot "
            "load it. Keep giving them to that optimizer": old.by_make_optimizer is False
            and not problem.drop_in,
            "Plan.make_optimizer() saved the state of these tables, and a dense optimizer cannot "
            "load it. Keep using that": old.by_make_optimizer and problem.drop_in,
        }
        for text in (text for text, holds in applies.items() if holds):
            found.setdefault(text, []).append(entry.label)
    yield from (f"{text}: {some_of(labels, len(labels))}." for text, labels in found.items())
