"""Each argument of `plan()` is also one of the swap, a key of a job file and a flag."""

import inspect

import pytest

from planner import CpSatPlanner, InputError, Table, plan, sweep
from planner.cli import flags
from planner.inputs.arguments import PUBLIC_ARGUMENTS
from planner.io.job import JOB_KEYS

ARGUMENTS = set(PUBLIC_ARGUMENTS)


def test_plan_takes_every_argument():
    assert set(inspect.signature(plan).parameters) == ARGUMENTS | {"process_group", "progress"}


def test_the_swap_takes_all_that_torchrec_has_no_object_for():
    by_torchrec = {"tables", "sharders", "optimizer", "reserve"}
    by_topology = {"hardware", "world_size", "local_world_size"}
    assert ARGUMENTS - set(inspect.signature(CpSatPlanner).parameters) == by_torchrec | by_topology


def test_a_job_file_has_all_but_objects_and_what_belongs_to_one_replan():
    assert ARGUMENTS - {"tables", *JOB_KEYS} == {"sharders", "previous", "keep_optimizer_state"}


def test_the_flags_are_all_that_can_be_typed():
    assert ARGUMENTS - set(flags.JOB) == {"tables", "sharders", "constraints", "options"}
    assert set(flags.JOB) - ARGUMENTS == {"rule", "time_limit", "effort"}


@pytest.mark.parametrize("name", ["warnings", "drop_in", "exact_partition"])
def test_a_sweep_takes_no_private_argument(name):
    with pytest.raises(InputError, match=f"takes no '{name}'"):
        sweep([Table("t", 9, 8)], "h100", over={"world_size": [1]}, **{name: True})
