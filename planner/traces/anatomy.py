"""Where the step of a traced job goes, over all the ranks that were recorded."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from constraints.errors import InputError, some_of
from planner.problem.arrays import Floats
from planner.traces.chrome import ChromeTrace
from planner.traces.files import TraceFiles
from planner.traces.parts import OF_EMBEDDINGS, Part
from planner.traces.rank import Breakdown, RankTrace, read_rank
from planner.traces.timeline import KIND
from planner.traces.waiting import BLAME, CALL, with_waiting

# Sharding is not the problem of a job if no plan could save this share of its step.
WORTH_PLANNING = 0.1
# A rank is a straggler if it keeps the others waiting for this share of the step.
_STRAGGLING = 0.02


class Straggler(NamedTuple):
    """The rank for which the others wait longest."""

    rank: int
    # The part of the step that makes it late. "idle" means that its CPU launches work late.
    cause: str
    # How long each other rank waits for it in a step, with nothing else to do.
    delay_ms: float


@dataclass(frozen=True)
class Anatomy:
    """The traces of a job's ranks. Every time is measured, and is that of the mean step."""

    ranks: dict[int, RankTrace]
    # About the files as a whole. Each rank has its own too.
    warnings: tuple[str, ...]

    @property
    def step_ms(self) -> float:
        return float(np.mean([one.step_ms for one in self.ranks.values()]))

    @property
    def has_steps(self) -> bool:
        """False if no steps were found, so that `step_ms` is the length of the whole trace."""
        return all(one.has_steps for one in self.ranks.values())

    @property
    def world_size(self) -> int | None:
        return next((one.world_size for one in self.ranks.values() if one.world_size), None)

    @property
    def on_gpu(self) -> bool:
        return any(one.on_gpu for one in self.ranks.values())

    @property
    def gpu(self) -> tuple[str, int] | None:
        """The name of the ranks' GPU, and its bytes of memory."""
        return next((one.gpu for one in self.ranks.values() if one.gpu), None)

    @cached_property
    def breakdowns(self) -> dict[int, Breakdown]:
        """Where each rank's step goes. A rank whose trace lacks its device's work is left out."""
        return {rank: one.breakdown for rank, one in self.ranks.items() if one.breakdown}

    @property
    def part_ms(self) -> Floats:
        """The time of each `Part`, with a row for each of the `breakdowns`."""
        return np.array([one.part_ms for one in self.breakdowns.values()])

    @property
    def exposed_ms(self) -> Floats:
        return np.array([one.exposed_ms for one in self.breakdowns.values()])

    @property
    def shows_embeddings(self) -> bool:
        """Whether any lookup or exchange was recognised."""
        return bool(self.breakdowns) and bool(self.part_ms[:, OF_EMBEDDINGS].any())

    @cached_property
    def _calls(self) -> pd.DataFrame:
        """Every collective on every rank. `weight` turns a rank's sums into means of a step."""
        frames = [
            one.collectives.assign(rank=rank, weight=1 / len(self.ranks[rank].steps_ms))
            for rank, one in self.breakdowns.items()
        ]
        filled = [frame for frame in frames if len(frame)] or frames
        return with_waiting(pd.concat(filled, ignore_index=True))

    @cached_property
    def collectives(self) -> pd.DataFrame:
        """Each collective of a step, with its mean time and its fastest instance.

        The rest of the mean is waiting for other ranks or sharing the device, so only the
        fastest instance says anything of the link. `per_step` is below 1 if some steps skip it.
        """
        calls = self._calls.assign(moving_ms=self._calls.ms - self._calls.waiting_ms)
        calls["moving_ms"] = calls.groupby(CALL).moving_ms.transform("max")
        found = calls.groupby([*KIND, "turn"], as_index=False).agg(
            bytes=("bytes", "mean"),
            fastest_ms=("moving_ms", "min"),
            mean_ms=("ms", "mean"),
            per_step=("weight", "sum"),
        )
        return found.assign(per_step=found.per_step / len(self.breakdowns))

    @property
    def shows_waiting(self) -> bool:
        """Whether any collective was found on more than one rank."""
        return bool(self.breakdowns) and bool(self._calls.peers.any())

    @property
    def waiting_ms(self) -> "pd.Series[float]":
        """For each rank, how long it waits for later ones with nothing else to do."""
        return self._by_rank(self._calls[BLAME].sum(axis=1))

    @property
    def part_waiting_ms(self) -> Floats:
        """The mean of `waiting_ms` over the ranks, by the `Part` in which they wait."""
        calls = self._calls
        waits = calls[BLAME].sum(axis=1) * calls.weight / len(self.breakdowns)
        return np.bincount(calls.part, waits, len(Part)).astype(np.float64)

    @cached_property
    def delay_ms(self) -> pd.DataFrame:
        """How long the others wait for each rank, with a column for each `Part` as the cause."""
        calls = self._calls
        each = calls[BLAME].mul(calls.weight / calls.peers.clip(lower=1), axis=0)
        delays = each.groupby(calls.late_rank).sum().reindex(list(self.breakdowns), fill_value=0.0)
        return delays.set_axis([part.name for part in Part], axis=1)

    @property
    def straggler(self) -> Straggler | None:
        if not self.shows_waiting:
            return None
        delays = self.delay_ms.sum(axis=1)
        rank, delay = list(self.breakdowns)[delays.argmax()], float(delays.max())
        cause = str(self.delay_ms.loc[rank].idxmax())
        return Straggler(rank, cause, delay) if delay >= _STRAGGLING * self.step_ms else None

    @cached_property
    def most_saved_ms(self) -> float | None:
        """What the step would lose if embeddings took no time. None if that is not known.

        No plan shortens the rest of any rank's step, so the rank with the least to lose decides.
        """
        if not self.breakdowns:
            return None
        calls = self._calls
        # Other collectives count where they carry tables' gradients, or wait for embeddings.
        waits = calls[[BLAME[part] for part in OF_EMBEDDINGS]].sum(axis=1)
        elsewhere = calls.exposed_ms.where(calls.of_tables, waits) * ~calls.part.isin(OF_EMBEDDINGS)
        saved = self.exposed_ms[:, OF_EMBEDDINGS].sum(axis=1) + self._by_rank(elsewhere)
        if not self.on_gpu:
            saved += [one.idle_in_torchrec_ms for one in self.breakdowns.values()]
        return float(saved.min())

    @property
    def unexplained_ms(self) -> float:
        """The exposed time of other collectives, if they may wait for untraced ranks' lookups."""
        if len(self.breakdowns) >= (self.world_size or math.inf):
            return 0.0
        calls = self._calls
        others = ~calls.part.isin(OF_EMBEDDINGS) & ~calls.of_tables
        return float(self._by_rank((calls.exposed_ms - calls[BLAME].sum(axis=1)) * others).min())

    def _by_rank(self, ms: "pd.Series[float]") -> "pd.Series[float]":
        sums = (ms * self._calls.weight).groupby(self._calls["rank"]).sum()
        return sums.reindex(list(self.breakdowns), fill_value=0.0)


def read_anatomy(
    path: str | os.PathLike[str], say: Callable[[str], None] = lambda _: None
) -> Anatomy:
    """Reads a profiler's file, or a folder or archive of them. `say` is told the progress."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"A {type(path).__name__} is not a trace. Give the path of the file that the "
            "profiler's export_chrome_trace() wrote, or of a folder of them."
        )
    try:
        traces = (ChromeTrace(*file) for file in TraceFiles(Path(path), say))
        read = {trace.name: read_rank(trace) for trace in traces}
    except OSError as error:
        name = os.fspath(error.filename or path)
        raise InputError(f"Cannot read {name!r:.200}: {error.strerror}. Check the path.") from None
    found = [one for one in read.values() if one]
    if not found:
        raise InputError(
            f"{os.fspath(path)} holds no trace of PyTorch's profiler, or is cut off before its "
            "first operator. Record one with torch.profiler.profile(..., on_trace_ready="
            "torch.profiler.tensorboard_trace_handler(FOLDER)), and give that folder."
        )
    _refuse_several_jobs(found)
    ranks, warnings = _numbered(found)
    stepless = [Path(one.file).name for one in ranks.values() if not one.has_steps]
    if 0 < len(stepless) < len(ranks):
        ranks = {rank: one for rank, one in ranks.items() if one.has_steps}
        warnings.append(
            f"Left out what has no whole step, and may be cut off: {some_of(stepless)}."
        )
    if others := [Path(name).name for name, one in read.items() if not one]:
        warnings.append(f"Left out what holds no trace: {some_of(others)}.")
    return Anatomy(ranks, tuple(warnings))


def _refuse_several_jobs(found: list[RankTrace]) -> None:
    jobs = {one.world_size: one for one in found if one.world_size}
    if len(jobs) > 1:
        first, second = (f"{one.file} has {size} ranks" for size, one in list(jobs.items())[:2])
        raise InputError(f"These are traces of different jobs: {first}, and {second}. Give one.")


def _numbered(found: list[RankTrace]) -> tuple[dict[int, RankTrace], list[str]]:
    """The latest trace of each rank, and warnings of what had to be chosen or guessed."""
    stated, warnings = {one.rank for one in found}, []
    free = (rank for rank in count() if rank not in stated)
    found = [replace(one, rank=next(free)) if one.rank is None else one for one in found]
    if None in stated and len(found) > 1:
        warnings.append(
            "Files that name no rank were numbered in the order of their names. Start the "
            "profiler after init_process_group(), or name the files rank0.json, rank1.json, ..."
        )
    found.sort(key=lambda one: (one.rank, one.breakdown is not None, one.recorded))
    ranks = {one.rank or 0: one for one in found}
    if len(ranks) < len(found):
        warnings.append(
            f"Some ranks were recorded more than once. Read the latest trace of each, and left "
            f"out {len(found) - len(ranks):,}."
        )
    return ranks, warnings
