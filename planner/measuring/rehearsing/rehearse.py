"""`Plan.rehearse()`: trains a scaled-down copy of a plan, against unsharded tables."""

import math
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from constraints.errors import InputError, MissingRuntimeError, PlanningError, some_of
from constraints.vocabulary import Device, Optimizer
from constraints.warning import warn
from planner.measuring.launching.machine import Machine, read_machine
from planner.measuring.launching.ranks import has_group, launched, on_launched_ranks, on_local_ranks
from planner.measuring.rehearsing.folding import Shape, shape_of, shape_within
from planner.measuring.rehearsing.rehearsal import Rehearsal, RehearsalError, TableVerdict, Verdict
from planner.measuring.rehearsing.rehearse_inference import rehearse_inference
from planner.measuring.rehearsing.scaled_copy import ScaledCopy, unsafe_faults
from planner.problem.problem import Cluster
from planner.problem.result import Result
from planner.report.progress import Progress, Say
from planner.report.wording import counted
from planner.verify.imported import imported_faults

if TYPE_CHECKING:
    from planner.runtime.rehearsal.findings import Finding
    from planner.runtime.timing.group import TimedGroup

MOST_TABLES = 500

# The second step uses the optimizer's state, and the third reads rows that a cache has evicted.
_STEPS = 3
# Each CPU rank imports torchrec, which takes seconds and half a GiB.
_CPU_RANKS_ANYWHERE, _MOST_CPU_RANKS, _CPU_RANK_BYTES = 8, 64, 2**30
# A faulty plan can leave ranks waiting for each other.
_PATIENCE_SECONDS = 300


def rehearse(
    result: Result,
    *,
    max_tables: int | None,
    sharders: Sequence[Any] | None = None,
    device: str | None = None,
    process_group: Any = None,
    progress: bool = False,
) -> Rehearsal:
    """Run a scaled-down copy of the plan beside unsharded tables, and return the findings.

    A failed rehearsal is returned too. `required_to_pass` raises for one.
    """
    _check_inputs(result.problem.cluster, max_tables, device)
    if result.problem.inference:
        return rehearse_inference(result, device)
    if sharders is not None:
        from planner.runtime.rehearsal.findings import with_sharders

        result = with_sharders(result, sharders)
    start = time.monotonic()
    with Progress(progress) as line:
        say = line.say
        run = _Run(result, max_tables, sharders, say)
        try:
            if process_group is None and launched() is None:
                run.on_local_ranks(device)
            else:
                run.on_launched_ranks(device, process_group)
        except (InputError, MissingRuntimeError):
            raise
        except Exception as error:
            if run.copy is None:
                raise
            run.note_crash(error)
    return run.rehearsal(time.monotonic() - start)


def required_to_pass(rehearsal: Rehearsal) -> Rehearsal:
    """Raise if the rehearsal failed, and warn of its limits, for a script that never reads it."""
    if not rehearsal.passed:
        raise RehearsalError(rehearsal)
    if caveats := [*rehearsal.explanations, *rehearsal.notes]:
        warn(" ".join(["The rehearsal passed, with limits.", *caveats]))
    return rehearsal


class _Run:
    def __init__(
        self,
        result: Result,
        max_tables: int | None,
        sharders: Sequence[Any] | None,
        say: Say,
    ) -> None:
        self._result, self._cluster = result, result.problem.cluster
        self._max_tables, self._sharders = max_tables, sharders
        self._show, self._stage = say, "starting"
        self._findings: list[Finding] = []
        self._crash: str | None = None
        self.copy: ScaledCopy | None = None

    def on_local_ranks(self, given: str | None) -> None:
        device, shape = _local_ranks(self._cluster, read_machine(), given)
        self.copy = ScaledCopy(self._result, device, shape, self._max_tables)
        task = partial(_findings, self.copy.result, self._cuda_optimizers(), self._sharders)
        world = shape.world_size * shape.replicas
        # DMPCollection takes a GPU's index from the host's size, and its node groups from the plan.
        local = world if shape.replicas > 1 else shape.local_world_size
        self._findings = on_local_ranks(task, device, self._say, world, local, _PATIENCE_SECONDS)

    def on_launched_ranks(self, given: str | None, process_group: Any) -> None:
        def task(ranks: "TimedGroup", _: Say) -> None:
            shape = _launched_shape(self._cluster, ranks.world_size, ranks.local_world_size)
            self.copy = ScaledCopy(self._result, ranks.device.type, shape, self._max_tables)
            # Any rank may be the one to report a crash, so each follows the stages.
            say = self._say if ranks.rank == 0 else partial(setattr, self, "_stage")
            self._findings = _findings(
                self.copy.result, self._cuda_optimizers(), self._sharders, ranks, say
            )

        joins = process_group is None and not has_group()
        device = given or (None if self._cluster.device == "cuda" else "cpu")
        if joins and device is None:
            device = "cuda" if read_machine().gpus else "cpu"
        with _as_planned_hosts(self._cluster) if joins else nullcontext():
            on_launched_ranks(task, device, self._say, process_group)

    def note_crash(self, error: Exception) -> None:
        """Record the error and its stage, with the copy's table names turned into the plan's."""
        assert self.copy is not None
        entries = self._result.problem.entries
        names = {f"table{own}": entries[index].label for own, index in enumerate(self.copy.indices)}
        text = (
            str(error) if isinstance(error, PlanningError) else f"{type(error).__name__}: {error}"
        )
        text = re.sub(r"\btable\d+\b", lambda name: names.get(name[0], name[0]), text)
        self._crash = f"While {self._stage}: {text}"

    def rehearsal(self, seconds: float) -> Rehearsal:
        assert self.copy is not None
        cluster = self.copy.result.problem.cluster
        return Rehearsal(
            device=self.copy.device,
            world_size=cluster.job_world_size,
            local_world_size=cluster.local_world_size,
            steps=_STEPS,
            seconds=seconds,
            verdicts=tuple(self._verdicts(self.copy)),
            crash=self._crash,
            faults=tuple(unsafe_faults(self._result)),
            notes=(*self._notes(self.copy), *self.copy.notes),
        )

    def _cuda_optimizers(self) -> dict[int, Optimizer]:
        """The planned fused optimizers that the copy replaces, if the plan is for CUDA."""
        assert self.copy is not None
        return self.copy.fused_optimizers if self._cluster.device == "cuda" else {}

    def _say(self, text: str) -> None:
        self._stage = text
        self._show(text)

    def _verdicts(self, copy: ScaledCopy) -> Iterator[TableVerdict]:
        places = {index: own for own, index in enumerate(copy.indices)}
        for index, entry in enumerate(self._result.problem.entries):
            own = places.get(index)
            placement = (
                self._result.placements[index] if own is None else copy.result.placements[own]
            )
            rows = 0 if own is None else copy.result.problem.entries[own].table.num_embeddings
            facts = (entry.label, placement.sharding_type, placement.compute_kernel, rows)
            if own is None or not self._findings:
                yield TableVerdict(*facts, "not run")
                continue
            differences, tolerance, cause, beyond, start_fault = self._findings[own]
            verdict: Verdict = "explained" if cause else "matches"
            if max(beyond) > tolerance or start_fault:
                verdict, differences, cause = "differs", beyond, start_fault
            yield TableVerdict(*facts, verdict, *differences, tolerance, cause)

    def _notes(self, copy: ScaledCopy) -> Iterator[str]:
        problem, planned, ran = self._result.problem, self._cluster, copy.result.problem.cluster
        if copy.device != planned.device:
            yield (
                f"The plan is for {planned.name}, and the copy ran on CPUs. That checks the "
                f"layout, and none of the {planned.device} kernels or collectives."
            )
        if planned.replication:
            yield (
                f"It ran {ran.replicas} of the {planned.replicas} replicas, against as many "
                "unsharded tables, and averaged both after each step."
            )
        if shape_of(ran)[:2] != shape_of(planned)[:2]:
            yield (
                f"The plan is for {counted(planned.hosts, 'host')} of "
                f"{counted(planned.local_world_size, 'rank')}, and its shards were folded onto "
                f"{ran.hosts} of {ran.local_world_size}. For the real layout, rehearse under "
                "torchrun on the job's machines."
            )
        if len(copy.indices) == self._max_tables and len(problem.entries) > len(copy.indices):
            yield (
                f"To be quick, it took {len(copy.indices):,} of {len(problem.entries):,} tables, "
                "of as many kinds as it could. max_tables=None or --all-tables takes all."
            )
        custom = [e.label for e in problem.entries if not problem.sharder_of(e.table).rebuildable]
        if custom and self._sharders is None:
            yield (
                f"A plan file cannot hold the sharder of {some_of(custom)}. The stock one ran with "
                "its plain settings, and FP16 for any quantised communication. Pass sharders=."
            )
        if problem.drop_in:
            yield (
                "The copy ran under shard() and make_optimizer(). Under your own "
                "DistributedModelParallel, split tables can start otherwise and data_parallel ones "
                "step otherwise, as the plan's warnings say."
            )
        if problem.pipeline not in (None, "base"):
            yield f"The steps ran one after another, and not in the {problem.pipeline} pipeline."
        if any(fault.kind != "unsafe" for fault in imported_faults(self._result)):
            yield "The plan overflows memory or breaks a rule, which no copy shows. See its faults."


def _findings(
    copy: Result,
    replaced: dict[int, Optimizer],
    sharders: Sequence[Any] | None,
    ranks: "TimedGroup",
    say: Say,
) -> "list[Finding]":
    from planner.runtime.rehearsal.findings import build_for_gpus, findings_of

    if replaced:
        say("building the planned optimizers for GPUs")
        build_for_gpus(ranks, copy, replaced)
    return findings_of(ranks, copy, sharders, _STEPS, say)


def _launched_shape(cluster: Cluster, world: int, local: int) -> Shape:
    planned = cluster.job_world_size
    if world > planned:
        raise InputError(
            f"The plan is for {planned} ranks, and {world} are running. "
            f"Start {planned}, or plan again for them all."
        )
    if world == planned and (cluster.replication or local == cluster.host_ranks):
        return shape_of(cluster)
    if cluster.replication is None:
        return Shape(world, world if world % local else local)
    if world % 2 or world > 2 * cluster.world_size:
        raise InputError(
            f"{world} ranks do not make two replicas of at most {cluster.world_size}. "
            f"Start {planned}, or an even number up to {2 * cluster.world_size}."
        )
    return Shape(world // 2, math.gcd(world // 2, cluster.local_world_size), 2)


def _local_ranks(cluster: Cluster, machine: Machine, given: str | None) -> tuple[Device, Shape]:
    """Choose the device and the number of ranks for a rehearsal on this machine.

    For a CUDA plan, a few real GPUs show more than the planned number of CPU ranks, unless one GPU
    would hold every shard.
    """
    enough = machine.gpus >= min(2, cluster.job_world_size)
    device = given or ("cuda" if cluster.device == "cuda" and enough else "cpu")
    if device == "cuda":
        if not machine.gpus:
            raise InputError("There is no GPU here to rehearse on. Leave device out.")
        return device, shape_within(cluster, machine.gpus)
    most = min(max(_CPU_RANKS_ANYWHERE, machine.cores), _MOST_CPU_RANKS)
    if machine.free_host_bytes is not None:
        most = min(most, max(2, machine.free_host_bytes // _CPU_RANK_BYTES))
    return device, shape_within(cluster, most)


@contextmanager
def _as_planned_hosts(cluster: Cluster) -> Iterator[None]:
    """Temporarily set LOCAL_WORLD_SIZE to the plan's, if that divides torchrun's.

    One machine then stands for several of the plan's hosts. It does nothing for a plan with
    replicas.
    """
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    divides = local.isdecimal() and int(local) % cluster.local_world_size == 0
    divides = divides and not cluster.replication
    if divides:
        os.environ["LOCAL_WORLD_SIZE"] = str(cluster.local_world_size)
    try:
        yield
    finally:
        if divides:
            os.environ["LOCAL_WORLD_SIZE"] = local


def _check_inputs(cluster: Cluster, max_tables: Any, device: Any) -> None:
    if max_tables is not None and (type(max_tables) is not int or max_tables < 1):
        raise InputError(f"max_tables must be a whole number from 1, or None, not {max_tables!r}.")
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"device must be 'cpu' or 'cuda', not {device!r}.")
    if device == "cuda" and cluster.device != "cuda":
        raise InputError(f"The plan is for {cluster.device}, and not for cuda. Leave device out.")
