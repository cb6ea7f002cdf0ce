"""What the ranks do in a calibration: time collectives and random plans (probes), then fit."""

import gc
import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from constraints.errors import InputError
from hardware_profiles.calibration import COLLECTIVES, Calibration, Links
from hardware_profiles.profile import Profile
from hardware_profiles.supported import Supported
from hardware_profiles.units import format_size
from planner.measuring.calibrating import probes
from planner.measuring.calibrating.fitting import Timed, fit_links, fit_steps
from planner.measuring.launching.machine import read_machine
from planner.problem.build import cluster_of
from planner.problem.problem import Cluster
from planner.problem.result import Result
from planner.report.progress import Say

if TYPE_CHECKING:
    from planner.runtime.timing.group import TimedGroup

_WARM_UP_STEPS, _COLLECTIVE_REPEATS = 2, 12
# Short steps are the noisiest, and the ones that show fixed costs, so more of them are timed.
_TURNS, _LEAST_STEPS, _MOST_STEPS, _MS_OF_A_TURN = 3, 2, 4, 45
_SMALLEST_MESSAGE = 256
_LEAST_BYTES_OF_A_RANK = 2**28


@dataclass(frozen=True)
class CalibrationRun:
    """The calibration task. Every rank calls it, and gets the same fitted profile."""

    base: Profile
    seconds: float

    def __call__(self, ranks: "TimedGroup", say: Say) -> Profile:
        start, cluster = time.monotonic(), self._cluster(ranks)
        timed: list[list[Timed]] = []
        with _quietly(), _young_garbage_only():
            links = _links(ranks, cluster, say)
            for plans in probes.probes(cluster):
                timed.append(_timed(ranks, plans))
                gc.collect()
                # One clock decides, so that all ranks stop at the same model.
                done = ranks.gathered((time.monotonic() - start) / self.seconds)[0]
                say(f"timed {len(timed)} models ({min(done, 1):.0%})")
                if done >= 1 and len(timed) >= probes.ONE_ROUND:
                    break
        notes = list(self._notes(ranks, len(timed)))

        def fitted() -> Profile:
            local = cluster.local_world_size
            return self.base.replace(
                devices_per_host=local if cluster.hosts > 1 else self.base.devices_per_host,
                calibration=Calibration(
                    device=cluster.device, links=(links,), steps=fit_steps(timed, links)
                ),
                sources=(*self.base.sources, f"shardplan calibrate, on {ranks.description}"),
                assumptions=(*self.base.assumptions, *notes),
            )

        say("fitting")
        return ranks.from_first(fitted)

    def _cluster(self, ranks: "TimedGroup") -> Cluster:
        """Describe the running ranks as a cluster with half of their free memory.

        A probe that needs more than that is then left out.
        """
        free, on_cpu = min(ranks.gathered(_free_bytes(ranks))) // 2, self.base.device == "cpu"
        if free < _LEAST_BYTES_OF_A_RANK:
            raise InputError(
                f"Calibrating needs {format_size(2 * _LEAST_BYTES_OF_A_RANK)} of free memory for "
                f"each rank, and there is {format_size(2 * free)}. Free some, or use fewer ranks."
            )
        room = {"host_memory": free * ranks.local_world_size} if on_cpu else {"device_memory": free}
        plain = self.base.replace(supported=Supported(), use=None, calibration=None, **room)
        # Hosts can differ in what `auto` reads, and all must draw the same probes.
        return cluster_of(ranks.gathered(plain)[:1], ranks.world_size, ranks.local_world_size)

    def _notes(self, ranks: "TimedGroup", models: int) -> Iterator[str]:
        yield from read_machine().core_warnings(len(ranks.ranks_on_machine), self.base.device)
        if models < probes.ENOUGH:
            yield f"Only {models} models were timed, too few to trust. Calibrate for more seconds."


def _free_bytes(ranks: "TimedGroup") -> int:
    on_host = read_machine().free_host_bytes or 2**33
    return (
        ranks.free_gpu_bytes()
        if ranks.device.type == "cuda"
        else on_host // len(ranks.ranks_on_machine)
    )


def _links(ranks: "TimedGroup", cluster: Cluster, say: Say) -> Links:
    largest = probes.SCALES[cluster.device].message_bytes
    sizes = [size for size in (_SMALLEST_MESSAGE * 4**n for n in range(16)) if size <= largest]
    timings = {}
    for name in COLLECTIVES if cluster.world_size > 1 else ():
        say(f"timing {name}")
        # Take the lower quartile: waiting for a core is not link time, and shows in whole steps.
        timings[name] = {
            size: float(np.percentile(ranks.collective_ms(name, size, _COLLECTIVE_REPEATS), 25))
            for size in sizes
        }
    speeds = cluster.host_speeds[0]
    speed = speeds.inter_host if cluster.hosts > 1 else speeds.intra_host
    return fit_links(timings, speed, cluster.world_size, cluster.hosts)


def _timed(ranks: "TimedGroup", plans: list[Result]) -> list[Timed]:
    """Time the steps and lookups of several plans for one model.

    The plans take turns, so that a change in the machine's speed affects them all alike.
    """
    from planner.runtime.timing.trial import Trial

    trials = [Trial(ranks, plan) for plan in plans]
    warm_ms = min(ms for trial in trials for ms in trial.step_ms(_WARM_UP_STEPS))
    count = min(max(round(_MS_OF_A_TURN / warm_ms), _LEAST_STEPS), _MOST_STEPS)
    turns = [[trial.step_and_lookup_ms(count) for trial in trials] for _ in range(_TURNS)]
    timed = []
    for plan, own in zip(plans, zip(*turns, strict=True), strict=True):
        steps_ms = sorted(ms for steps, _ in own for ms in steps)
        # The mean of the middle half. Of so few steps, a median would be noisier.
        cut = len(steps_ms) // 4
        lookup_ms = np.mean([by_rank for _, by_rank in own], axis=0).tolist()
        timed.append(Timed(plan, float(np.mean(steps_ms[cut:-cut])), lookup_ms))
    return timed


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence torchrec's warnings, which come with nearly every probe and bury the progress."""
    logger = logging.getLogger("torchrec")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)


@contextmanager
def _young_garbage_only() -> Iterator[None]:
    """Make the garbage collector skip all objects that exist already.

    Only the collector frees a probe's tables, and searching all of torch's objects is slow.
    """
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
