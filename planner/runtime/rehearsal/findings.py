"""Shards a plan's tables on the running ranks, trains them, and compares with unsharded ones."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torchrec.distributed import fbgemm_qcomm_codec as codecs
from torchrec.distributed.comm_ops import get_gradient_division

from constraints.vocabulary import (
    DATA_PARALLEL_OPTIMIZERS,
    ROW_COUPLED_OPTIMIZERS,
    ROW_SPLIT_TYPES,
    Optimizer,
)
from planner.problem.build import Inventory
from planner.problem.problem import Entry, Problem, Sharder
from planner.problem.result import Result, fingerprint_of, shards_of
from planner.problem.traits import carried_params, params_lost_to_data_parallel
from planner.runtime.applying.shard import shard_model
from planner.runtime.initialising.init_shards import seed_torch
from planner.runtime.meta_model import bare_model, usable_params
from planner.runtime.optimizers.optimizer import make_optimizer
from planner.runtime.ranks.collective import on_every_rank
from planner.runtime.reading import kinds
from planner.runtime.reading.discovery import find_collections
from planner.runtime.reading.fused_params import fused_optimizer
from planner.runtime.reading.model import apply_sharders
from planner.runtime.reading.sharders import read_sharder, sharders_for
from planner.runtime.rehearsal.cpu_replicas import replicas_on_cpus
from planner.runtime.rehearsal.recording import Recorder
from planner.runtime.rehearsal.starts import set_init_fns, start_fault
from planner.runtime.rehearsal.unsharded import (
    Differences,
    Trace,
    UnshardedTable,
    differences_of,
    first_weights,
    fused_kernel,
)
from planner.runtime.timing.group import TimedGroup

# The relative difference allowed, by the narrowest format that a table's numbers pass through.
_TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 5e-2, "one byte": 0.4}
# A sharder's record does not tell the two 16-bit formats apart.
_WIRE_FORMATS = {1: "one byte", 2: "bf16"}
_DENSE_LEARNING_RATE = 0.25


class Finding(NamedTuple):
    """How one sharded table differed from the unsharded one.

    `cause` is why the plan is known to train the table differently, if it is. `beyond_cause` is
    what still differs from an unsharded table that is changed in the same way.
    """

    differences: Differences
    tolerance: float
    cause: str
    beyond_cause: Differences
    # What was wrong with the table's initial weights, or "" if nothing was.
    start_fault: str


def with_sharders(result: Result, sharders: Sequence[Any]) -> Result:
    """The plan as it would train under these sharders."""
    problem = result.problem
    found = Inventory(list(problem.entries))
    apply_sharders(found, sharders_for(problem, sharders), problem.cluster.device)
    fields = {
        "entries": tuple(found.entries),
        "pooled_sharder": found.pooled_sharder,
        "sequence_sharder": found.sequence_sharder,
        "module_sharders": found.module_sharders,
    }
    return result.model_copy(update={"problem": problem.model_copy(update=fields)})


def build_for_gpus(ranks: TimedGroup, result: Result, optimizers: Mapping[int, Optimizer]) -> None:
    """Raises on every rank if torchrec could not shard these entries under these optimizers.

    It builds their CUDA kernels on the meta device, which needs no GPU.
    """

    def build() -> None:
        tried = []
        for index, optimizer in optimizers.items():
            planned = {**result.problem.entries[index].backward_params, "optimizer": optimizer}
            if planned not in tried:
                tried.append(planned)
                kernel = fused_kernel(1, [4], usable_params(planned), torch.device("meta"))
                kernel.get_optimizer_state()

    on_every_rank(ranks.group, "", build)


def findings_of(
    ranks: TimedGroup,
    result: Result,
    sharders: Sequence[Any] | None,
    steps: int,
    say: Callable[[str], None],
) -> list[Finding]:
    """Train the plan's tables for `steps` steps, and compare each with an unsharded one.

    Returns a finding for each table, the same on every rank.
    """
    fingerprint, device = fingerprint_of(result), ranks.device
    gpus = [device] if device.type == "cuda" else []
    # Building tables draws random numbers, and the caller's own job must not notice.
    with (
        torch.random.fork_rng(gpus),
        torch.enable_grad(),
        nullcontext() if gpus else replicas_on_cpus(),
    ):
        say("building the tables")
        result, model = bare_model(result)
        problem = result.problem
        used = _sharders(problem, sharders)
        firsts = [first_weights(entry.table, index) for index, entry in enumerate(problem.entries)]
        configs = {c.name: c for found in find_collections(model, None) for c in found.configs}
        set_init_fns([configs[entry.table.name] for entry in problem.entries], firsts)
        # One seed on every rank, as most jobs have it.
        seed_torch(0, device)
        sharded = shard_model(
            result, fingerprint, model, list(used.values()), device, ranks.group, None, verify=False
        )
        # Replicas are averaged after each step, since a rehearsal takes so few.
        sync_every = 1 if problem.cluster.replication else None
        optimizer = make_optimizer(
            sharded, lambda own: torch.optim.SGD(own, _DENSE_LEARNING_RATE), sync_every
        )
        recorder = Recorder(problem, sharded, optimizer, ranks.rank, device)
        recorder.load(firsts)
        for step in range(steps):
            say(f"taking step {step + 1} of {steps}")
            recorder.step()
        say("comparing with the unsharded tables")
        traces = _traces_to_compare(ranks, recorder.traces())

        def compare() -> dict[int, Finding]:
            judge = _Judge(result, used, device)
            return {
                index: judge.finding(index, firsts[index], own) for index, own in traces.items()
            }

        shares = ranks.gathered(on_every_rank(ranks.group, fingerprint, compare))
    return [shares[index % ranks.world_size][index] for index in range(len(firsts))]


def _sharders(problem: Problem, given: Sequence[Any] | None) -> dict[kinds.Kind, Any]:
    """A sharder for each kind of module: the given one, or else a stock one.

    The tables carry their own settings, so a stock sharder only has to quantise communication if
    the planned one does.
    """
    found = kinds.by_kind(given or [])
    used = {}
    for entry in problem.entries:
        kind = kinds.kind_of(entry)
        if kind not in used:
            used[kind] = found.get(kind) or _stock(kind, problem.sharder_of(entry.table))
    return used


def _stock(kind: kinds.Kind, planned: Sharder) -> Any:
    if min(planned.all_to_all_bytes or [4]) >= 4:
        return kind.stock_sharder(None)
    config = codecs.QCommsConfig(codecs.CommType.FP16, codecs.CommType.FP16)
    return kind.sharder(qcomm_codecs_registry=codecs.get_qcomm_codecs_registry(config))


def _traces_to_compare(ranks: TimedGroup, traces: list[Trace]) -> dict[int, Sequence[Trace]]:
    """Share the tables out among the ranks. Returns every rank's traces of this rank's share."""
    world, by_rank = ranks.world_size, list[Any]([None] * ranks.world_size)
    for judge in range(min(world, len(traces))):
        dist.gather_object(
            traces[judge::world],
            by_rank if judge == ranks.rank else None,
            dst=dist.get_global_rank(ranks.group, judge),
            group=ranks.group,
        )
    own = range(ranks.rank, len(traces), world)
    return {index: [share[place] for share in by_rank] for place, index in enumerate(own)}


class _Judge:
    def __init__(self, result: Result, sharders: dict[kinds.Kind, Any], device: torch.device):
        self._problem, self._placements = result.problem, result.placements
        self._sharders, self._device = sharders, device
        self._records = {kind: read_sharder(one, kind, "cuda") for kind, one in sharders.items()}

    def finding(self, index: int, first: torch.Tensor, traces: Sequence[Trace]) -> Finding:
        entry, placement = self._problem.entries[index], self._placements[index]
        table, cluster, kind = entry.table, self._problem.cluster, placement.sharding_type
        shared = self._sharders[kinds.kind_of(entry)].fused_params or {}
        params = {**shared, **usable_params(entry.backward_params)}

        # A data_parallel table is synchronised over all replica groups, so they count as one.
        groups = [[traces[rank] for rank in group] for group in cluster.ranks_by_group()]
        groups = [list(traces)] if kind == "data_parallel" else groups

        def against(
            params: dict[str, Any], widths: Sequence[int], late: bool = False
        ) -> Differences:
            form = (None if entry.frozen else params, widths, self._device, late)
            copies = [UnshardedTable(table, first, *form) for _ in groups]
            return differences_of(copies, groups, cluster.world_size)

        whole, tolerance = self._strips(table.embedding_dim), self._tolerance(entry)
        fault = start_fault(index, first, [one for trace in traces for one in trace.first_shards])
        if kind == "data_parallel" and entry.optimizer not in DATA_PARALLEL_OPTIMIZERS:
            cause = (
                f"{entry.optimizer} exists only fused, so your dense optimizer trains these "
                "data_parallel tables. Give them another type"
            )
            # The dense optimizer gets the ranks' mean, whatever fused tables get.
            rate = _DENSE_LEARNING_RATE / (1 if get_gradient_division() else cluster.world_size)
            beyond = against({"optimizer": fused_optimizer("sgd"), "learning_rate": rate}, whole)
            # A CPU has no kernel for the optimizer that was meant.
            differences = beyond if self._device.type == "cpu" else against(params, whole)
            return Finding(differences, tolerance, cause, beyond, fault)
        differences = beyond = against(params, whole)
        shards = shards_of(placement, table.num_embeddings, table.embedding_dim, cluster)
        widths = [width for _, width in sorted({(s.column_offset, s.columns) for s in shards})]
        cause, differs = "", max(differences) > tolerance
        clipped_mean = table.pooling == "mean" and params.get("gradient_clipping")
        lost = params_lost_to_data_parallel(entry.backward_params)
        if len(widths) > 1 and entry.optimizer in ROW_COUPLED_OPTIMIZERS:
            cause = (
                f"{entry.optimizer} treats each column shard as a row of its own. Give these "
                "tables a type that keeps rows whole"
            )
            beyond = against(params, widths)
        elif differs and kind in ROW_SPLIT_TYPES and clipped_mean:
            cause = (
                "Row shards clip a mean's gradient after dividing it by the bag's length. Give "
                "these tables another type"
            )
            beyond = against(params, whole, late=True)
        elif differs and kind == "data_parallel" and lost:
            cause = f"data_parallel tables train without {', '.join(lost)}. Give them another type"
            beyond = against({k: v for k, v in params.items() if k not in lost}, whole)
        return Finding(differences, tolerance, cause, beyond, fault)

    def _strips(self, dim: int) -> list[int]:
        """The column widths of the unsharded table: all of `dim`, split if too wide for CUDA."""
        widest = self._problem.cluster.widest_fused_shard
        widest = min(widest, self._problem.release.widest_pooled_shard or widest)
        if self._device.type == "cpu":
            return [dim]
        return [min(widest, dim - left) for left in range(0, dim, widest)]

    def _tolerance(self, entry: Entry) -> float:
        params = {**entry.backward_params, **carried_params(entry.rule)}
        record = self._records[kinds.kind_of(entry)]
        wire = [*(record.all_to_all_bytes or ()), *(record.reduce_scatter_bytes or ())]
        formats = [
            entry.table.dtype,
            params.get("output_dtype"),
            params.get("cache_precision"),
            "bf16" if params.get("optimizer_state_dtypes") else None,
            *map(_WIRE_FORMATS.get, wire),
        ]
        return max(_TOLERANCES[name] for name in formats if name)
