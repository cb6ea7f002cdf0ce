"""`shardplan calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from planner.cli import flags
from planner.cli.output import check_outputs, print_json


def calibrate(
    output: Annotated[Path, flags.option("FILE", "Write the profile as YAML.", "--output", "-o")],
    world_size: Annotated[
        int | None, flags.option("N", "Ranks to start. Default: one for each GPU, or else 2.")
    ] = None,
    hardware: Annotated[
        str, flags.option("PROFILE", "The profile to start from, whose device is timed.")
    ] = "auto",
    seconds: Annotated[float, flags.option("SECONDS", "How long to time.")] = 110,
    progress: Annotated[bool, typer.Option(help="Show what is being timed.")] = True,
    as_json: flags.Json = False,
) -> None:
    """Time this machine for two minutes, and fit a profile to it.

    It starts its own ranks, or joins those of torchrun. Keep the machine otherwise idle.

    \b
    shardplan calibrate --world-size 2 --output here.yaml
    torchrun --nproc-per-node 8 -m planner calibrate --output here.yaml
    """
    from hardware_profiles.catalogue import find_profile
    from planner.measuring.calibrating.calibrate import calibrate as run
    from planner.measuring.launching.ranks import is_main_process
    from planner.report.calibration import calibration_lines
    from planner.report.text import as_text
    from planner.report.view import Bullets, View

    files: list[Path] = []
    base, speaks = find_profile(hardware, Path(), files), is_main_process()
    if speaks:
        check_outputs(files, output=output)
    profile = run(base, world_size=world_size, seconds=seconds, output=output, progress=progress)
    if speaks and as_json:
        print_json(profile)
    elif speaks:
        parts = [
            Bullets("Fit", calibration_lines(profile.calibration)),
            Bullets("Warnings", profile.assumptions[len(base.assumptions) :], alarming=True),
        ]
        print(as_text(View(f"Wrote {output}. Plan with --hardware {output}", [], parts)))
