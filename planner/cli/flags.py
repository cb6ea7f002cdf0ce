"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON, also for an error.")]
Progress = Annotated[
    bool | None, typer.Option(help="Show the search's progress. Default: in a terminal.")
]
PlanFile = Annotated[Path, typer.Argument(help="A plan, as `plan --output` saves it.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write the plan as JSON.")]
Html = Annotated[Path | None, typer.Option(help="Write the plan as one self-contained page.")]
Plot = Annotated[Path | None, typer.Option(help="Draw to a .png, .svg or .pdf file.")]
Spreadsheet = Annotated[Path | None, typer.Option(help="Write to an .xlsx or .csv file.")]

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
