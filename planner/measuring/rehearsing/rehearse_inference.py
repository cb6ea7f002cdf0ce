"""`Plan.rehearse()` for an inference plan, which runs in this process and takes no step."""

import time

from constraints.errors import InputError, MissingRuntimeError
from constraints.vocabulary import INTEGER_TYPES
from planner.measuring.launching.machine import read_machine
from planner.measuring.rehearsing.fewer_rows import rows_like, with_rows
from planner.measuring.rehearsing.rehearsal import Rehearsal, TableVerdict
from planner.measuring.rehearsing.scaled_copy import BATCH_SIZE, unsafe_faults
from planner.problem.result import Result
from planner.verify.runnable import runnable

_BATCHES, _LEAST_BLOCK_ROWS = 3, 32
# Both sides read the same quantised rows, and differ only in the order of their sums.
_TOLERANCE = 1e-4
# FBGEMM's CUDA kernels round each value of an integer table to FP16. Its own tests allow this much.
_ROUNDED_TOLERANCE = 1e-2


def rehearse_inference(result: Result, given: str | None) -> Rehearsal:
    from planner.runtime.rehearsal.serving import output_differences

    cluster, start = result.problem.cluster, time.monotonic()
    has_gpus = cluster.device == "cuda" and read_machine().gpus >= cluster.world_size
    device, faults = given or ("cuda" if has_gpus else "cpu"), unsafe_faults(result)
    copy, notes = _with_few_rows(result), list[str]()
    if not faults and unsafe_faults(copy, device):
        copy, notes = runnable(copy, device, f"The plan cannot run on {device}:")
    if device != cluster.device:
        notes.append(
            f"The plan is for {cluster.name}, and the copy ran on the CPU. That checks the layout, "
            f"and none of the {cluster.device} kernels."
        )
    gaps, crash = [], None
    try:
        gaps = output_differences(copy, device, _BATCHES)
    except (InputError, MissingRuntimeError):
        raise
    except Exception as error:
        crash = f"{type(error).__name__}: {error}"
    verdicts = []
    for index, (entry, one) in enumerate(zip(copy.problem.entries, copy.placements, strict=True)):
        facts = (entry.label, one.sharding_type, one.compute_kernel, entry.table.num_embeddings)
        verdict = TableVerdict(*facts, "not run")
        if gaps:
            rounded = device == "cuda" and entry.table.dtype in INTEGER_TYPES
            most = _ROUNDED_TOLERANCE if rounded else _TOLERANCE
            same = gaps[index] <= most
            verdict = TableVerdict(*facts, "matches" if same else "differs", gaps[index], 0.0, most)
        verdicts.append(verdict)
    return Rehearsal(
        device=device,
        world_size=cluster.world_size,
        local_world_size=cluster.world_size,
        steps=_BATCHES,
        seconds=time.monotonic() - start,
        verdicts=tuple(verdicts),
        crash=crash,
        faults=tuple(faults),
        notes=tuple(notes),
    )


def _with_few_rows(result: Result) -> Result:
    problem, entries, placements = result.problem, [], []
    for entry, placement in zip(problem.entries, result.placements, strict=True):
        planned, span = entry.table.num_embeddings, problem.cluster.span(placement.sharding_type)
        rows = rows_like(planned, span, span, _LEAST_BLOCK_ROWS * max(span, len(placement.blocks)))
        table = entry.table.model_copy(update={"num_embeddings": rows})
        entries.append(entry.model_copy(update={"table": table, "skew": None}))
        placements.append(with_rows(placement, planned, rows, span))
    small = problem.model_copy(update={"entries": tuple(entries), "batch_size": BATCH_SIZE})
    return result.model_copy(update={"problem": small, "placements": tuple(placements)})
