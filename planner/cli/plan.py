"""`shardplan plan`."""

import warnings

from constraints.errors import InputError, PlanningWarning
from planner.cli import flags
from planner.cli.output import check_outputs, print_json, shows_progress


def plan(
    file: flags.JobFile,
    hardware: flags.Hardware = None,
    world_size: flags.WorldSize = None,
    batch_size: flags.BatchSize = None,
    local_world_size: flags.LocalWorldSize = None,
    optimizer: flags.Optimizer = None,
    reserve: flags.Reserve = None,
    pipeline: flags.Pipeline = None,
    variable_batch: flags.VariableBatch = None,
    cost_model: flags.CostModel = None,
    objective: flags.Objective = None,
    mode: flags.Mode = None,
    replicas: flags.Replicas = None,
    sync_every: flags.SyncEvery = None,
    replica_layout: flags.ReplicaLayout = None,
    use: flags.Use = None,
    rule: flags.Rules = None,
    policy: flags.Policy = None,
    slowdown: flags.Slowdown = None,
    previous: flags.Previous = None,
    keep_optimizer_state: flags.KeepOptimizerState = None,
    statistics: flags.Statistics = None,
    time_limit: flags.TimeLimit = None,
    effort: flags.Effort = None,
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
        pipeline=pipeline,
        variable_batch=variable_batch,
        mode=mode,
        replicas=replicas,
        sync_every=sync_every,
        replica_layout=replica_layout,
        cost_model=cost_model,
        objective=objective,
        policy=policy,
        slowdown=slowdown,
        previous=previous,
        keep_optimizer_state=keep_optimizer_state,
        statistics=statistics,
    )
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
