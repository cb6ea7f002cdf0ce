"""`shardplan measure`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from planner.cli import flags


def measure(
    file: flags.PlanFile,
    batches: Annotated[
        Path | None,
        flags.option("FILE", "KeyedJaggedTensors from torch.save. Default: generated ids."),
    ] = None,
    steps: Annotated[int, flags.option("N", "Steps to time.")] = 30,
    device: Annotated[
        str | None, flags.option("NAME", "cpu or cuda. Default: the planned one, if it is here.")
    ] = None,
    progress: Annotated[
        bool | None, typer.Option(help="Show what the ranks do. Default: in a terminal.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Run a plan, and measure its step time and memory.

    It starts its own ranks, or joins those of torchrun.

    \b
    shardplan measure plan.json
    torchrun --nproc-per-node 8 -m planner measure plan.json --batches batches.pt
    """
    from planner.cli.output import check_plans, shows_progress
    from planner.io import plan_json
    from planner.measuring.launching.ranks import is_main_process, launched
    from planner.measuring.measure import measure as run

    check_plans(file)
    result, running = plan_json.load(file), launched()
    given: Any = None
    if batches is not None:
        from planner.runtime.reading.batches_file import load_batches

        given = load_batches(batches)
        # Running ranks all read the one file, so each takes its own share.
        given = (running and given[running[0] :: running[1]]) or given
    speaks, shown = is_main_process(), shows_progress(progress)
    measured = run(result, None, given, steps=steps, device=device, progress=shown)
    if speaks:
        print(measured.to_json() if as_json else measured)
