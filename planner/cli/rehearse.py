"""`shardplan rehearse`."""

import sys
from typing import Annotated

import typer

from planner.cli import flags
from planner.cli.failure import DOES_NOT_HOLD


def rehearse(
    file: flags.PlanFile,
    device: Annotated[
        str | None, flags.option("NAME", "cpu or cuda. Default: the planned one, if it is here.")
    ] = None,
    all_tables: Annotated[
        bool, typer.Option("--all-tables", help="Take every table, even of thousands.")
    ] = False,
    progress: Annotated[
        bool | None, typer.Option(help="Show what the ranks do. Default: in a terminal.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Train a small copy of a plan, and compare it with unsharded tables.

    It starts its own ranks, or joins those of torchrun. The exit code is 5 if a table differs or
    the ranks crash.

    \b
    shardplan rehearse plan.json
    torchrun --nproc-per-node 8 -m planner rehearse plan.json
    """
    from planner.cli.output import check_plans, shows_progress
    from planner.io import plan_json
    from planner.measuring.launching.ranks import is_main_process
    from planner.measuring.rehearsing.rehearse import MOST_TABLES
    from planner.measuring.rehearsing.rehearse import rehearse as run

    check_plans(file)
    speaks, most = is_main_process(), None if all_tables else MOST_TABLES
    found = run(
        plan_json.load(file), max_tables=most, device=device, progress=shows_progress(progress)
    )
    if speaks:
        print(found.to_json() if as_json else found, flush=True)
    elif found.crash:
        # torchrun may end the first rank before it has noticed.
        print(found, file=sys.stderr, flush=True)
    if not found.passed:
        raise typer.Exit(DOES_NOT_HOLD)
