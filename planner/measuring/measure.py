"""`Plan.measure()`: runs a plan on real ranks."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from constraints.errors import InputError, some_of
from constraints.vocabulary import ROW_SPLIT_TYPES
from planner.measuring.launching.machine import read_machine
from planner.measuring.launching.ranks import launched, on_launched_ranks, on_local_ranks
from planner.measuring.measurement import Measurement, RankMemory
from planner.problem.problem import Cluster
from planner.problem.result import Result
from planner.report.progress import Progress, Say
from planner.verify.real_memory import allocated_by
from planner.verify.runnable import runnable

if TYPE_CHECKING:
    from planner.runtime.timing.group import TimedGroup

_LEAST_STEPS, _MOST_STEPS = 3, 100_000
_WARM_UP_STEPS, _STEPS_BETWEEN_REPORTS = 3, 10
_MOST_BATCHES = 64


def measure(
    result: Result,
    model: Any = None,
    batches: Iterable[Any] | None = None,
    *,
    steps: int,
    sharders: Sequence[Any] | None = None,
    device: str | None = None,
    process_group: Any = None,
    progress: bool = False,
) -> Measurement:
    if type(steps) is not int or not _LEAST_STEPS <= steps <= _MOST_STEPS:
        raise InputError(
            f"steps must be a whole number from {_LEAST_STEPS} to {_MOST_STEPS:,}, not {steps!r}."
        )
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"device must be 'cpu' or 'cuda', not {device!r}.")
    if result.problem.cluster.replication:
        raise InputError("A plan with replicas cannot be measured. Plan.rehearse() checks it.")
    _check_inputs(result, model, batches)
    if batches is None:
        # Generated bags hold one id where no pooling factor was given.
        problem = result.problem.model_copy(update={"assumed_pooling_factor": 1.0})
        result = result.model_copy(update={"problem": problem})
    cluster, machine = result.problem.cluster, read_machine()
    if device is None:
        on_gpu = cluster.device == "cuda" and _has_gpu(machine.gpus, process_group)
        device = "cuda" if on_gpu else "cpu"
    own_ranks = process_group is None and launched() is None
    if own_ranks and device == "cuda" and cluster.host_ranks < cluster.world_size:
        raise InputError(
            f"The plan is for {cluster.world_size // cluster.host_ranks} hosts. "
            "Measure it there, under torchrun."
        )
    heading = f"The plan cannot run on {device}. Plan again for it:"
    as_run, changes = runnable(result, device, heading)
    if own_ranks:
        machine.check_ranks(cluster.world_size, device)
        machine.check_memory(as_run, device)
    if model is not None:
        from planner.runtime.meta_model import copy_of

        model = copy_of(model)
    takers = cluster.world_size if own_ranks else 1
    taken = _taken(batches, takers * min(_MOST_BATCHES, steps + _WARM_UP_STEPS))
    task = _Task(result, as_run, changes, model, taken, takers, sharders, steps)
    with Progress(progress) as line:
        say = line.say
        if own_ranks:
            return on_local_ranks(task, device, say, cluster.world_size, cluster.local_world_size)
        return on_launched_ranks(task, device, say, process_group)


@dataclass(frozen=True)
class _Task:
    result: Result
    # The plan as it runs. It differs where CPUs lack a planned choice, and `changes` says how.
    as_run: Result
    changes: list[str]
    model: Any
    batches: list[Any]
    # How many ranks the batches are dealt to.
    takers: int
    sharders: Sequence[Any] | None
    steps: int

    def __call__(self, ranks: "TimedGroup", say: Say) -> Measurement:
        from planner.runtime.timing.trial import Trial

        problem, device = self.result.problem, ranks.device.type
        usage, machine = allocated_by(self.as_run), read_machine()
        if ranks.world_size != usage.world_size:
            raise InputError(
                f"The plan is for {usage.world_size} ranks, and {ranks.world_size} are running. "
                f"Start {usage.world_size}, or plan again with world_size={ranks.world_size}."
            )
        say("building the tables")
        own = self.batches[ranks.rank % self.takers :: self.takers] or self.batches
        sizes = ranks.gathered(_sizes(own))
        if device == "cpu":
            _check_sizes_for_gloo(self.as_run, sizes)
        trial = Trial(ranks, self.result, self.model, own, self.sharders)
        trial.warm_up(_WARM_UP_STEPS)
        steps_ms: list[float] = []
        while left := self.steps - len(steps_ms):
            say(f"timed {len(steps_ms)} of {self.steps} steps")
            steps_ms += trial.step_ms(min(left, _STEPS_BETWEEN_REPORTS))

        memory = usage.memory
        tables = memory.weights + memory.optimizer + memory.cache
        peaks = memory.device if device == "cuda" else tables + memory.buffers
        estimates = zip(usage.by_rank(tables), usage.by_rank(peaks), trial.memory(), strict=True)
        on_machine = len(ranks.ranks_on_machine)
        core_warnings = ranks.gathered(machine.core_warnings(on_machine, device))[0]
        return Measurement(
            device=device,
            batch_size=problem.batch_size,
            generated=not self.batches,
            estimated_ms=usage.step_ms,
            steps_ms=tuple(steps_ms),
            memory=tuple(
                RankMemory(rank, int(table), held, int(peak), grown)
                for rank, (table, peak, (held, grown)) in enumerate(estimates)
            ),
            warnings=(*self.changes, *self._caveats(problem.cluster, ranks, sizes), *core_warnings),
            objective=problem.objective,
        )

    def _caveats(
        self, cluster: Cluster, ranks: "TimedGroup", sizes: list[list[int]]
    ) -> Iterator[str]:
        """Yield the reasons why the estimate and the measurement may differ."""
        from planner.runtime.timing.batches import unplanned_features

        if cluster.device != ranks.device.type:
            yield f"The estimate is for {cluster.name}, and the steps ran on {ranks.device.type}."
        elif not (cluster.calibration and cluster.calibration.device and cluster.calibration.steps):
            yield "The profile has no calibrated lookups. Run shardplan calibrate, and plan again."
        if cluster.hosts > 1 and len(ranks.ranks_on_machine) == ranks.world_size:
            yield f"The estimate is for {cluster.hosts} hosts, and all ranks ran on one."
        if self.model is not None and self.batches:
            yield "The measured figures include the dense model, and the estimates do not."
        if not self.batches and any(entry.skew for entry in self.result.problem.entries):
            yield "The estimate is for skewed ids, and generated ones are even. Give batches."
        planned = self.result.problem.batch_size
        if others := {size for own in sizes for size in own} - {planned}:
            yield f"The estimate is for batches of {planned}, and some given had {max(others)}."
        if names := ranks.gathered(unplanned_features(self.result.problem, self.batches))[0]:
            yield (
                f"The batches' pooling factors are far from the planned ones for {some_of(names)}. "
                "Plan again with statistics=Statistics.collect(batches, tables)."
            )


def _sizes(batches: list[Any]) -> list[int]:
    """The batch size of each batch, skipping those with a variable size for each feature."""
    ids = [getattr(batch, "sparse_features", batch) for batch in batches]
    jagged = [one for one in ids if hasattr(one, "length_per_key")]
    return [one.stride() for one in jagged if not one.variable_stride_per_key()]


def _check_sizes_for_gloo(result: Result, by_rank: list[list[int]]) -> None:
    """Refuse batch sizes that differ between ranks if a pooled table is split by rows.

    gloo's all-gather takes only equal parts, and a loader's last batch is often short.
    """
    pairs = zip(result.problem.entries, result.placements, strict=True)
    split = [
        e.label for e, p in pairs if p.sharding_type in ROW_SPLIT_TYPES and not e.table.sequence
    ]
    sizes = {size for own in by_rank for size in own}
    if split and len(sizes) > 1 and any(own != by_rank[0] for own in by_rank):
        raise InputError(
            f"{some_of(split)}: on CPUs, tables split by rows need one batch size on all ranks, "
            f"and the batches have {min(sizes)} to {max(sizes)} samples. Leave out the short ones."
        )


def _has_gpu(gpus: int, process_group: Any) -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return gpus > 0
    from planner.runtime.ranks.collective import group_or_world
    from planner.runtime.ranks.gpus import on_nccl

    return on_nccl(group_or_world(process_group))


def _check_inputs(result: Result, model: Any, batches: Any) -> None:
    if model is not None and not isinstance(
        model, getattr(sys.modules.get("torch.nn"), "Module", ())
    ):
        raise InputError(f"model must be an nn.Module, not a {type(model).__name__}.")
    one_batch = hasattr(batches, "length_per_key") or isinstance(batches, str | bytes | Mapping)
    if batches is not None and (one_batch or not isinstance(batches, Iterable)):
        raise InputError(
            f"batches must be a list or other iterable of batches, not a {type(batches).__name__}."
        )
    entries = result.problem.entries
    if (model is None or batches is None) and (wrapped := [e.label for e in entries if e.wrapper]):
        raise InputError(
            f"{some_of(wrapped)}: feature processors, managed collisions and towers cannot be "
            "built from a plan. Call Plan.measure(model, batches)."
        )
    uneven = [e.label for e in entries if e.rule.batch_sizes or e.rule.num_poolings]
    if batches is None and uneven:
        raise InputError(
            f"{some_of(uneven)}: generated batches cannot follow batch_sizes or num_poolings. "
            "Call Plan.measure(batches=...)."
        )


def _taken(batches: Iterable[Any] | None, most: int) -> list[Any]:
    taken = [] if batches is None else list(islice(batches, most))
    if batches is not None and not taken:
        raise InputError("batches is empty. Give at least one, or leave it out to generate them.")
    return taken
