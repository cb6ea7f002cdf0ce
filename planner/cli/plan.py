"""`shardplan plan`."""

import warnings
from typing import Any

from constraints.errors import InputError, PlanningWarning
from planner.cli import flags
from planner.cli.output import check_outputs, print_json, shows_progress


@flags.of_a_job()
def plan(
    file: flags.JobFile,
    *,
    settings: dict[str, Any],
    progress: flags.Progress = None,
    output: flags.Output = None,
    html: flags.Html = None,
    as_json: flags.Json = False,
) -> None:
    """Plan a job, tables, a job's log or a model, and print the plan. Flags override the file.

    \b
    shardplan plan tables.csv --hardware a100-80gb --world-size 8 --batch-size 8192 -o plan.json
    shardplan plan train.log --hardware a100-80gb --optimizer adagrad
    shardplan plan package.module:factory --hardware h100 --world-size 8
    shardplan plan job.yaml --rule 'user_*=row_wise' --policy headroom --html plan.html
    shardplan plan job.yaml --world-size 16 --previous plan.json -o grown.json
    """
    from planner.api import solve
    from planner.io.factory import is_factory
    from planner.io.job_flags import is_plan_file, job_with_flags

    if is_plan_file(file):
        raise InputError(f"{file} is a plan. Give a job or tables, or use `show` or `sweep`.")
    job = job_with_flags(file, **settings)
    check_outputs(job.files, output=output, html=html)
    if not is_factory(file):
        # The file itself, so that its warnings are the plan's.
        job.arguments["tables"] = file
    with warnings.catch_warnings():
        # They are printed with the plan.
        warnings.simplefilter("ignore", PlanningWarning)
        result = solve.plan(**job.arguments, progress=shows_progress(progress))
    if output is not None:
        result.to_json(output)
    if html is not None:
        result.to_html(html)
    if as_json:
        print_json(result._summary())
    else:
        print(result)
