"""Infers from a checkpoint's keys and chunks how its tables were sharded and optimised.

A table's weights are under `PATH.embedding_bags.NAME.weight`. Its optimizer state has the same key
behind `state.`, followed by `.NAME.momentum1` if it was fused, and by a dense optimizer's own
names, such as `.exp_avg`, if it was not.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from constraints.errors import InputError, some_of
from constraints.vocabulary import ShardingType
from planner.io.checkpoint_metadata import METADATA, Chunk, Saved, read_metadata
from planner.problem.previous import Key, PreviousSharding, PreviousTable, SavedState, paired
from planner.problem.problem import MOST_RANKS
from planner.problem.result import Placement
from planner.problem.traits import optimizers_with

_OF_TABLE = re.compile(r"(?:(.*)\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight(?:\.(.+))?")
_STATE_PREFIX = re.compile(r"(?:.*\.)?state(?:\.|$)")
_NAMES_OF_MAKE_OPTIMIZER = {"momentum1", "momentum2", "step"}

_Values = Mapping[str, Saved]


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether the path is to be read as a checkpoint: any folder, or a `.metadata` file."""
    return os.path.isdir(path) or (os.path.basename(path) == METADATA and os.path.isfile(path))


def read_checkpoint(path: str | os.PathLike[str]) -> PreviousSharding:
    """Reads a checkpoint's sharding from the folder's metadata, or else from its subfolders'."""
    folder = Path(path) if os.path.isdir(path) else Path(path).parent
    values = _values_in(folder)
    weights = _weights(values)
    if not weights:
        raise InputError(
            f"{folder} holds no weights of torchrec's tables, but "
            f"{some_of(list(values)) or 'nothing'}. Give the checkpoint of the sharded model, or "
            "the folder above its model and optimizer."
        )
    states, saved_state = _states(values)
    ranks = (chunk.rank for value in values.values() for chunk in value.chunks)
    world, owners = min(max(ranks, default=0) + 1, MOST_RANKS), paired(states, list(weights))
    tables = {
        key: _table(key, weight, states[owners[index]] if index in owners else {}, world)
        for index, (key, weight) in enumerate(weights.items())
    }
    if any(table.by_make_optimizer is False for table in tables.values()):
        saved_state = "dense"
    warning = (
        f"{folder} holds no optimizer state, so there is none to keep. If that lies in another "
        "folder, give the one above both."
    )
    warnings = (warning,) if saved_state == "none" else ()
    return PreviousSharding(tables, str(folder), world, None, saved_state, warnings)


def _values_in(folder: Path) -> _Values:
    if os.path.lexists(folder / METADATA):
        return read_metadata(folder)
    parts = {one.parent.name: one.parent for one in sorted(folder.glob(f"*/{METADATA}"))}
    if not parts:
        deeper = sorted({str(one.parents[1]) for one in folder.glob(f"*/*/{METADATA}")})
        remedy = "a folder that torch.distributed.checkpoint.save() has finished"
        raise InputError(
            f"{folder} is no checkpoint: neither it nor a subfolder has a file {METADATA}. "
            f"Give {f'one of {some_of(deeper)}' if deeper else remedy}."
        )
    read = {name: read_metadata(part) for name, part in parts.items()}
    models = [name for name, values in read.items() if _weights(values)]
    if len(models) > 1 and "model" not in models:
        raise InputError(f"{folder} holds several checkpoints: {some_of(models)}. Give one.")
    if unfinished := sorted({one.parent.name for one in folder.glob("*/*.distcp")} - {*parts}):
        raise InputError(
            f"{folder} is damaged, or was not saved to its end: there is data but no file "
            f"{METADATA} in {some_of(unfinished)}. Restore that file, or give another folder."
        )
    # Any other copy of the weights, such as a moving average, is not what training resumes from.
    copies = set(models) - {"model"} if len(models) > 1 else set()
    return {key: one for name in read if name not in copies for key, one in read[name].items()}


def _weights(values: _Values) -> dict[Key, Saved]:
    return {
        (found[1] or "", found[2]): value
        for key, value in values.items()
        if (found := _OF_TABLE.fullmatch(key)) and not found[3] and len(value.shape) == 2
    }


def _states(values: _Values) -> tuple[dict[Key, dict[str, Saved]], SavedState]:
    """Each table's optimizer state by the state's name, and which kind of state was saved."""
    states: dict[Key, dict[str, Saved]] = {}
    of_others = False
    for key, value in values.items():
        if not (found := _OF_TABLE.fullmatch(key)):
            of_others |= bool(_STATE_PREFIX.match(key))
        elif found[3] and (prefix := _STATE_PREFIX.match(path := found[1] or "")):
            states.setdefault((path[prefix.end() :], found[2]), {})[found[3]] = value
    return states, "dense" if of_others else "tables" if states else "none"


def _table(key: Key, weight: Saved, state: _Values, world: int) -> PreviousTable:
    (module, name), (rows, dim) = key, weight.shape
    chunks = sorted(weight.chunks, key=lambda chunk: (chunk.offsets[::-1], chunk.sizes))
    fused = all(part.startswith(f"{name}.") for part in state)
    replicated = not fused and len(chunks) == 1
    blocks = [(one.offsets[0], one.sizes[0], one.offsets[1], one.sizes[1]) for one in chunks]
    placement = Placement(
        module=module,
        table=name,
        sharding_type="data_parallel" if replicated else _sharding_type(chunks, world),
        compute_kernel="fused" if fused else "dense",
        ranks=tuple(range(world) if replicated else (chunk.rank for chunk in chunks)),
        blocks=() if replicated else tuple(blocks),
    )
    if not fused and not set(state) <= _NAMES_OF_MAKE_OPTIMIZER:
        return PreviousTable(placement, (rows, dim), by_make_optimizer=False)
    # Counters of steps have no value for each row.
    shapes = [one.shape for part, one in state.items() if not part.endswith(("step", ".iter"))]
    by_element = shapes.count((rows, dim))
    optimizers = optimizers_with(by_element, has_row_states=len(shapes) > by_element)
    return PreviousTable(placement, (rows, dim), optimizers, None if fused else True)


def _sharding_type(chunks: list[Chunk], world: int) -> ShardingType:
    """Infers a table's sharding type from its chunks.

    A whole table with no state counts as table_wise. It may also have been data_parallel, since
    only one rank saves those.
    """
    column_blocks = len({chunk.offsets[1] for chunk in chunks})
    if len(chunks) <= column_blocks:
        return "column_wise" if column_blocks > 1 else "table_wise"
    if column_blocks > 1:
        return "grid_shard"
    # Of several empty row shards, a checkpoint lists only one.
    on_one_host = len(chunks) < world and all(chunk.sizes[0] for chunk in chunks)
    return "table_row_wise" if on_one_host else "row_wise"
