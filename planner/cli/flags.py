"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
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

JobFile = Annotated[
    Path,
    argument(
        "FILE",
        "A job (YAML, JSON), tables (CSV, TSV, Excel, Parquet, JSON, YAML), the log of torchrec's "
        "planner, or package.module:factory for a model.",
    ),
]

# The flags that describe a job, in the order of `--help`. An absent one leaves a file's value.
JOB: dict[str, Any] = {
    "hardware": Annotated[
        list[str] | None,
        option(
            "PROFILE", "A name such as a100-80gb, a file, or auto. Repeat for hosts that differ."
        ),
    ],
    "world_size": Annotated[int | None, option("N", "The number of ranks.")],
    "batch_size": Annotated[int | None, option("N", "Samples per rank. Default: 512.")],
    "local_world_size": Annotated[
        int | None, option("N", "Ranks per host. Default: the profile's.")
    ],
    "optimizer": Annotated[
        str | None, option("NAME", "sgd (the default), adagrad, rowwise_adagrad, adam, ...")
    ],
    "reserve": Annotated[
        str | None,
        option(
            "AMOUNT",
            "Memory kept for all but the tables, as 20% or 12GiB. "
            "Default: 15% and 20 batches of ids.",
        ),
    ],
    "pipeline": Annotated[
        str | None,
        option("NAME", "The train pipeline: base (the default), sparse_dist or prefetch."),
    ],
    "variable_batch": Annotated[
        bool | None, typer.Option(help="Whether features have batch sizes of their own.")
    ],
    "cost_model": Annotated[
        str | None, option("NAME", "auto, or torchrec for its formulas alone. Default: auto.")
    ],
    "objective": Annotated[
        str | None,
        option(
            "NAME",
            "How ranks' times make a step: critical_path or slowest_rank. "
            "Default: the first, except with --cost-model torchrec.",
        ),
    ],
    "mode": Annotated[str | None, option("NAME", "training (the default) or inference.")],
    "replicas": Annotated[
        str | None,
        option("N|auto", "2D parallelism: groups that each hold all tables. Default: 1."),
    ],
    "sync_every": Annotated[
        int | None, option("STEPS", "How often replicas are averaged. Default: 1.")
    ],
    "replica_layout": Annotated[
        str | None, option("NAME", "interleaved or blocks. Default: the faster.")
    ],
    "use": Annotated[
        list[str] | None,
        option(
            "SHORTHAND", "Allow only these types and kernels, such as row_wise:fused. Repeatable."
        ),
    ],
    "rule": Annotated[
        list[str] | None, option("KEY=SHORTHAND", "A rule, such as 'user_*=row_wise'. Repeatable.")
    ],
    "policy": Annotated[
        str | None, option("NAME", "fastest (the default), headroom, simple, or stable.")
    ],
    "slowdown": Annotated[
        str | None, option("SHARE", "What a policy other than fastest may cost. Default: 5%.")
    ],
    "previous": Annotated[
        Path | None,
        option(
            "PATH", "A plan, checkpoint folder or log to stay close to. Implies --policy stable."
        ),
    ],
    "keep_optimizer_state": Annotated[
        bool | None,
        typer.Option(
            "--keep-optimizer-state/--drop-optimizer-state",
            help="With --previous: whether its optimizer state must still load. Default: it must.",
        ),
    ],
    "statistics": Annotated[
        Path | None, option("FILE", "Pooling factors and skew, as Statistics.to_json() saves them.")
    ],
    "time_limit": Annotated[
        float | None, option("SECONDS", "A safety cap on planning. Default: 300.")
    ],
    "effort": Annotated[
        float | None, option("TIMES", "Search this many times as long. Default: 1.")
    ],
}


def of_a_job(
    names: Iterable[str] = JOB, **reworded: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags of `JOB`, in place of its parameter `settings`.

    `settings` then holds their values, as the keyword arguments of `job_with_flags`. `reworded`
    has the annotations of flags whose help differs in this command.
    """
    annotations = {name: reworded.get(name, JOB[name]) for name in names}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**given: Any) -> None:
            settings = {name: given.pop(name) for name in annotations}
            settings["rules"] = settings.pop("rule", None)
            settings["options"] = {n: settings.pop(n, None) for n in ("time_limit", "effort")}
            command(**given, settings=settings)

        parameters: list[inspect.Parameter] = []
        for own in inspect.signature(command).parameters.values():
            flags = (
                own.replace(name=n, annotation=a, default=None) for n, a in annotations.items()
            )
            parameters += flags if own.name == "settings" else [own]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return run

    return decorate
