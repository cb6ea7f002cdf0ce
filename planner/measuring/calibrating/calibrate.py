"""`calibrate()`: checks its arguments, finds ranks, and writes the profile."""

import os
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

from constraints.errors import InputError
from hardware_profiles.catalogue import AUTO, load_profile
from hardware_profiles.profile import Profile
from hardware_profiles.writing import profile_text
from planner.io import atomic
from planner.io.job import Job
from planner.io.job_flags import check_output
from planner.measuring.calibrating.calibration_run import CalibrationRun
from planner.measuring.launching.machine import read_machine
from planner.measuring.launching.ranks import launched, on_launched_ranks, on_local_ranks
from planner.report.progress import Progress, Say

if TYPE_CHECKING:
    from planner.runtime.timing.group import TimedGroup

_MOST_SECONDS = 24 * 3600


def calibrate(
    hardware: str | os.PathLike[str] | Profile = AUTO,
    *,
    world_size: int | None = None,
    seconds: float = 110,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
) -> Profile:
    """A copy of a profile whose estimates are fitted to this machine's clock.

    It starts local ranks of its own. Under torchrun, or with a process group running, it uses
    those ranks: call it on each, and each gets the same profile.

    Args:
        hardware: The profile to start from. Its device, `cpu` or `cuda`, is the one timed.
        world_size: Defaults to the running ranks, then to the machine's GPUs, then to 2.
        seconds: How long to time. Starting the ranks takes some more.
        output: A YAML file for the profile. Of running ranks, the first writes it.
        progress: Show what is being timed.
    """
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, Real)
        or not 0 < seconds <= _MOST_SECONDS
    ):
        raise InputError(f"seconds must be above 0 and at most {_MOST_SECONDS}, not {seconds!r}.")
    if world_size is not None and (type(world_size) is not int or world_size < 1):
        raise InputError(f"world_size must be a whole number from 1, not {world_size!r}.")
    base = hardware if isinstance(hardware, Profile) else load_profile(hardware)
    if base.device not in ("cpu", "cuda"):
        raise InputError(
            f"Stock torchrec cannot run on {base.device!r}, so only cpu and cuda can be "
            "calibrated. Write the profile's calibration by hand."
        )
    running, machine = launched(), read_machine()
    if running and world_size not in (None, running[1]):
        raise InputError(f"world_size is {world_size}, and {running[1]} ranks run. Leave it out.")
    if output is not None and not isinstance(output, str | os.PathLike):
        raise InputError(f"output must be a file's path, not a {type(output).__name__}.")
    path = None if output is None else Path(output)
    task = CalibrationRun(
        base.replace(name=path.stem) if path and path.stem else base, float(seconds)
    )

    def check() -> None:
        if path:
            check_output(path, Job(), "output")

    def written(profile: Profile) -> Profile:
        if path:
            atomic.write_text(path, profile_text(profile))
        return profile

    def on_each_rank(ranks: "TimedGroup", say: Say) -> Profile:
        ranks.from_first(check)
        return ranks.from_first(partial(written, task(ranks, say)))

    with Progress(progress) as line:
        say = line.say
        if running:
            return on_launched_ranks(on_each_rank, base.device, say, None)
        count = world_size or (base.device == "cuda" and machine.gpus) or 2
        machine.check_ranks(count, base.device)
        check()
        return written(on_local_ranks(task, base.device, say, count, count))
