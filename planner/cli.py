"""The `shardplan` command."""

import io
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from constraints.errors import InfeasibleError, InputError, PlanningError, TimeLimitError

_EXIT_CODES = {InputError: 2, InfeasibleError: 3, TimeLimitError: 4}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardplan {version('shardplan')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Decide how torchrec embedding tables are spread over devices.

    Exit codes: 2 for bad input, 3 when no plan exists, 4 when time ran out before any plan.
    """


@app.command("plan")
def _plan(
    tables: Annotated[
        Path,
        typer.Argument(help="A CSV file: name, num_embeddings, embedding_dim, pooling_factor."),
    ],
    hardware: Annotated[str, typer.Option(help="A profile, such as a100-80gb, or its YAML file.")],
    world_size: Annotated[int, typer.Option(help="The number of ranks.")],
    batch_size: Annotated[int, typer.Option(help="Samples per rank.")] = 512,
    local_world_size: Annotated[
        int | None, typer.Option(help="Ranks per host. Default: the profile's.")
    ] = None,
    optimizer: Annotated[
        str | None, typer.Option(help="sgd (the default), adagrad, rowwise_adagrad, adam, ...")
    ] = None,
    reserve: Annotated[
        str | None,
        typer.Option(
            help="Memory kept for all but the tables, as 20% or 12GiB. "
            "Default: 15% and 20 batches of ids."
        ),
    ] = None,
    time_limit: Annotated[float, typer.Option(help="A safety cap, in seconds.")] = 300.0,
    effort: Annotated[float, typer.Option(help="Search this many times as long.")] = 1.0,
    progress: Annotated[
        bool | None, typer.Option(help="Show the search's progress. Default: in a terminal.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the plan as JSON.")
    ] = None,
) -> None:
    """Plan the tables of a CSV file, and print the plan."""
    from planner.api import plan
    from planner.options import SolveOptions

    if output is not None and output.resolve() in (tables.resolve(), Path(hardware).resolve()):
        raise InputError(f"--output {str(output)!r} is an input file. Choose another name.")
    if output is not None and not output.resolve().parent.is_dir():
        raise InputError(f"--output: there is no folder {str(output.parent)!r}. Create it first.")
    result = plan(
        tables,
        hardware,
        world_size=world_size,
        local_world_size=local_world_size,
        batch_size=batch_size,
        optimizer=optimizer,
        reserve=reserve,
        options=SolveOptions(time_limit=time_limit, effort=effort),
        progress=sys.stderr.isatty() if progress is None else progress,
    )
    if output is not None:
        result.to_json(output)
    print(result)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="shardplan")
    except PlanningError as error:
        from planner.report.text import printable

        print("\n".join(map(printable, f"Error: {error}".split("\n"))), file=sys.stderr)
        sys.exit(_EXIT_CODES.get(type(error), 1))
