"""The `shardplan` command."""

import io
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from constraints.errors import InfeasibleError, InputError, PlanningError, TimeLimitError

_EXIT_CODES = {InputError: 2, InfeasibleError: 3, TimeLimitError: 4}

# What describes a job, for any command that takes one. None leaves the file's value.
JobFile = Annotated[
    Path,
    typer.Argument(help="A job (YAML, JSON), or tables (CSV, TSV, Excel, Parquet, JSON, YAML)."),
]
Hardware = Annotated[
    list[str] | None,
    typer.Option(help="A profile such as a100-80gb, its file, or auto. Repeat for each host."),
]
WorldSize = Annotated[int | None, typer.Option(help="The number of ranks.")]
BatchSize = Annotated[int | None, typer.Option(help="Samples per rank. Default: 512.")]
LocalWorldSize = Annotated[int | None, typer.Option(help="Ranks per host. Default: the profile's.")]
Optimizer = Annotated[
    str | None, typer.Option(help="sgd (the default), adagrad, rowwise_adagrad, adam, ...")
]
Reserve = Annotated[
    str | None,
    typer.Option(
        help="Memory kept for all but the tables, as 20% or 12GiB. "
        "Default: 15% and 20 batches of ids."
    ),
]
Use = Annotated[
    list[str] | None,
    typer.Option(help="Allow only these types and kernels, such as row_wise:fused. Repeatable."),
]
Rules = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=SHORTHAND", help="A rule, such as 'user_*=row_wise'. Repeatable."),
]
Policy = Annotated[str | None, typer.Option(help="fastest (the default), headroom or simple.")]
Slowdown = Annotated[
    str | None, typer.Option(help="What headroom or simple may cost, as 0.05 or 5%.")
]
TimeLimit = Annotated[float | None, typer.Option(help="A safety cap, in seconds. Default: 300.")]
Effort = Annotated[float | None, typer.Option(help="Search this many times as long. Default: 1.")]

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
    file: JobFile,
    hardware: Hardware = None,
    world_size: WorldSize = None,
    batch_size: BatchSize = None,
    local_world_size: LocalWorldSize = None,
    optimizer: Optimizer = None,
    reserve: Reserve = None,
    use: Use = None,
    rule: Rules = None,
    policy: Policy = None,
    slowdown: Slowdown = None,
    time_limit: TimeLimit = None,
    effort: Effort = None,
    progress: Annotated[
        bool | None, typer.Option(help="Show the search's progress. Default: in a terminal.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the plan as JSON.")
    ] = None,
) -> None:
    """Plan a job file or a tables file, and print the plan. Flags override the file."""
    from planner.api import plan
    from planner.io.job_flags import check_output, job_with_flags

    job = job_with_flags(
        file,
        hardware=hardware,
        use=use,
        rules=rule,
        options={"time_limit": time_limit, "effort": effort},
        world_size=world_size,
        local_world_size=local_world_size,
        batch_size=batch_size,
        optimizer=optimizer,
        reserve=reserve,
        policy=policy,
        slowdown=slowdown,
    )
    if output is not None:
        check_output(output, job)
    # The file itself, so that its warnings are the plan's.
    job.arguments["tables"] = file
    result = plan(**job.arguments, progress=sys.stderr.isatty() if progress is None else progress)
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
