"""Small jobs, and hand-made placements for them."""

from planner import SolveOptions, Table, load_profile, plan
from planner.inputs.hardware import read_hardware
from planner.problem.build import Inventory, problem_of
from planner.problem.problem import Entry
from planner.problem.result import Placement, Result

GIB = 2**30
QUICK = SolveOptions(effort=0.05)


def gpu(gib=16, **fields):
    return load_profile("a100-80gb").replace(device_memory=int(gib * GIB), **fields)


def sized(name, gib, dim=64, **fields):
    element = 2 if fields.get("dtype") == "fp16" else 4
    return Table(name, int(gib * GIB) // (dim * element), dim, **fields)


def quick_plan(tables, hardware="a100-80gb", world_size=2, **arguments):
    """Under torchrec's formulas unless told otherwise, since a refit does not move those."""
    defaults = {"reserve": 0, "options": QUICK, "cost_model": "torchrec"}
    return plan(tables, hardware, world_size=world_size, **{**defaults, **arguments})


def problem_for(
    tables, hardware, world=2, local=None, optimizer="sgd", rules=None, batch=512, use=None, **more
):
    cluster = read_hardware(hardware, world, local or world, [])
    inventory = Inventory([Entry(table=table) for table in tables])
    return problem_of(inventory, cluster, batch, optimizer, rules, use, **more)


def placed(table, choice, ranks):
    kind, _, kernel = choice.partition(":")
    return Placement(
        module=table.module,
        table=table.name,
        sharding_type=kind,
        compute_kernel=kernel or ("dense" if kind == "data_parallel" else "fused"),
        ranks=tuple(ranks),
    )


def unverified(problem, placements):
    return Result(problem=problem, options=QUICK, placements=placements, lower_bound_ms=0)


def choices(result):
    frame = result.tables
    return dict(zip(frame.table, frame.sharding_type + ":" + frame.compute_kernel, strict=True))
