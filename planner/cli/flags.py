"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(metavar: str, text: str, *names: str) -> Any:
    """A typer option with a metavar, without which `--help` would show a Python type."""
    return typer.Option(*names, metavar=metavar, help=text)


def argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


Json = Annotated[bool, typer.Option("--json", help="Print JSON, also for an error.")]
Progress = Annotated[
    bool | None, typer.Option(help="Show the search's progress. Default: in a terminal.")
]
PlanFile = Annotated[Path, argument("PLAN", "A plan, as `plan --output` saves it.")]
Output = Annotated[Path | None, option("FILE", "Write the plan as JSON.", "--output", "-o")]
Html = Annotated[Path | None, option("FILE", "Write the plan as one self-contained page.")]
Plot = Annotated[Path | None, option("FILE", "Draw to a .png, .svg or .pdf file.")]
Spreadsheet = Annotated[Path | None, option("FILE", "Write to an .xlsx or .csv file.")]

# What describes a job, for any command that takes one. None leaves the file's value.
JobFile = Annotated[
    Path,
    argument(
        "FILE",
        "A job (YAML, JSON), tables (CSV, TSV, Excel, Parquet, JSON, YAML), the log of torchrec's "
        "planner, or package.module:factory for a model.",
    ),
]
Hardware = Annotated[
    list[str] | None,
    option("PROFILE", "A name such as a100-80gb, a file, or auto. Repeat for hosts that differ."),
]
WorldSize = Annotated[int | None, option("N", "The number of ranks.")]
BatchSize = Annotated[int | None, option("N", "Samples per rank. Default: 512.")]
LocalWorldSize = Annotated[int | None, option("N", "Ranks per host. Default: the profile's.")]
Optimizer = Annotated[
    str | None, option("NAME", "sgd (the default), adagrad, rowwise_adagrad, adam, ...")
]
Reserve = Annotated[
    str | None,
    option(
        "AMOUNT",
        "Memory kept for all but the tables, as 20% or 12GiB. Default: 15% and 20 batches of ids.",
    ),
]
Pipeline = Annotated[
    str | None, option("NAME", "The train pipeline: base (the default), sparse_dist or prefetch.")
]
CostModel = Annotated[
    str | None, option("NAME", "auto, or torchrec for its formulas alone. Default: auto.")
]
Objective = Annotated[
    str | None,
    option(
        "NAME",
        "How ranks' times make a step: critical_path or slowest_rank. "
        "Default: the first, except with --cost-model torchrec.",
    ),
]
Mode = Annotated[str | None, option("NAME", "training (the default) or inference.")]
Replicas = Annotated[
    str | None, option("N|auto", "2D parallelism: groups that each hold all tables. Default: 1.")
]
SyncEvery = Annotated[int | None, option("STEPS", "How often replicas are averaged. Default: 1.")]
ReplicaLayout = Annotated[str | None, option("NAME", "interleaved or blocks. Default: the faster.")]
VariableBatch = Annotated[
    bool | None, typer.Option(help="Whether features have batch sizes of their own.")
]
Use = Annotated[
    list[str] | None,
    option("SHORTHAND", "Allow only these types and kernels, such as row_wise:fused. Repeatable."),
]
Rules = Annotated[
    list[str] | None, option("KEY=SHORTHAND", "A rule, such as 'user_*=row_wise'. Repeatable.")
]
Policy = Annotated[
    str | None, option("NAME", "fastest (the default), headroom, simple, or stable.")
]
Slowdown = Annotated[
    str | None, option("SHARE", "What a policy other than fastest may cost. Default: 5%.")
]
Previous = Annotated[
    Path | None,
    option("PATH", "A plan, checkpoint folder or log to stay close to. Implies --policy stable."),
]
KeepOptimizerState = Annotated[
    bool | None,
    typer.Option(
        "--keep-optimizer-state/--drop-optimizer-state",
        help="With --previous: whether its optimizer state must still load. Default: it must.",
    ),
]
Statistics = Annotated[
    Path | None, option("FILE", "Pooling factors and skew, as Statistics.to_json() saves them.")
]
TimeLimit = Annotated[float | None, option("SECONDS", "A safety cap on planning. Default: 300.")]
Effort = Annotated[float | None, option("TIMES", "Search this many times as long. Default: 1.")]
