"""`shardplan show`, `explain` and `diff`, which look at saved plans."""

from pathlib import Path
from typing import Annotated

import typer

from constraints.errors import InputError
from planner.cli import flags
from planner.cli.failure import exit_code_of
from planner.cli.output import check_outputs, check_plans, print_json, save_plot


def show(
    file: flags.PlanFile,
    html: flags.Html = None,
    plot: flags.Plot = None,
    spreadsheet: flags.Spreadsheet = None,
    frame: Annotated[
        str | None,
        flags.option("NAME", "Only tables, ranks, shards, rules or phases in the spreadsheet."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Print a saved plan, and export it.

    \b
    shardplan show plan.json --html plan.html --plot plan.png
    shardplan show plan.json --spreadsheet shards.csv --frame shards
    """
    from planner.api.plan import Plan

    if frame is not None and spreadsheet is None:
        raise InputError("--frame chooses what --spreadsheet writes. Add --spreadsheet plan.csv.")
    check_plans(file)
    check_outputs([file], html=html, plot=plot, spreadsheet=spreadsheet)
    result = Plan.from_json(file)
    if spreadsheet is not None:
        result.to_spreadsheet(spreadsheet, frame)
    if html is not None:
        result.to_html(html)
    if plot is not None:
        save_plot(plot, result.plot)
    if as_json:
        print_json(result._summary())
    else:
        print(result)


def explain(
    file: flags.PlanFile,
    table: Annotated[str, flags.argument("TABLE", "A table's name, or module.name.")],
    force: Annotated[
        str | None, flags.option("SHORTHAND", "Plan again with this choice for the table.")
    ] = None,
    width: Annotated[int | None, flags.option("N", "With --force: the column width.")] = None,
    output: Annotated[
        Path | None, flags.option("FILE", "With --force: write that plan.", "--output", "-o")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Say why a table lies as it does, and what else would cost.

    \b
    shardplan explain plan.json user_id
    shardplan explain plan.json user_id --force row_wise:fused --output forced.json
    """
    from planner.api.plan import Plan

    if force is None and (output is not None or width is not None):
        raise InputError("--width and --output go with --force. Add one, such as --force row_wise.")
    check_plans(file)
    check_outputs([file], output=output)
    answer = Plan.from_json(file).explain(table, force=force, width=width)
    if output is not None and answer.forced is not None:
        answer.forced.to_json(output)
    if as_json:
        print_json(answer.to_dict())
    else:
        print(answer)
    if answer.forced_error is not None:
        raise typer.Exit(exit_code_of(answer.forced_error))


def diff(
    old: Annotated[Path, flags.argument("OLD", "The saved plan to start from.")],
    new: Annotated[Path, flags.argument("NEW", "The saved plan to change to.")],
    html: Annotated[Path | None, flags.option("FILE", "Write a page to explore both.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Compare two saved plans: tables, moved bytes, time and memory.

    \b
    shardplan diff old.json new.json --html diff.html
    """
    from planner.api.plan import Plan

    check_plans(old, new)
    check_outputs([old, new], html=html)
    change = Plan.from_json(old).diff(Plan.from_json(new))
    if html is not None:
        change.to_html(html)
    if as_json:
        print_json(change.to_dict())
    else:
        print(change)
