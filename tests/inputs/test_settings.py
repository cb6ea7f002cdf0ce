"""Each argument of `plan()` is also one of the swap, a key of a job file and a flag."""

import inspect

import pytest

from planner import CpSatPlanner, InputError, Plan, Table, plan, sweep
from planner.cli import flags
from planner.io.job import JOB_KEYS
from planner.problem.settings import SETTINGS

ARGUMENTS = {"tables", *SETTINGS}


def test_plan_takes_every_argument():
    assert set(inspect.signature(plan).parameters) == ARGUMENTS | {"process_group", "progress"}


def test_the_swap_takes_all_that_torchrec_has_no_object_for():
    by_torchrec = {"tables", "sharders", "optimizer", "reserve"}
    by_topology = {"hardware", "world_size", "local_world_size"}
    assert ARGUMENTS - set(inspect.signature(CpSatPlanner).parameters) == by_torchrec | by_topology


def test_an_imported_plan_takes_all_but_what_steers_a_search_or_its_model_says():
    lacking = ARGUMENTS - set(inspect.signature(Plan.from_torchrec).parameters)
    assert lacking == {"tables", "mode", "options", *flags.OF_POLICIES}


def test_a_job_file_has_all_but_objects_and_what_belongs_to_one_replan():
    assert ARGUMENTS - {"tables", *JOB_KEYS} == {"sharders", "previous", "keep_optimizer_state"}


def test_the_flags_are_all_that_can_be_typed():
    assert ARGUMENTS - set(flags.JOB) == {"tables", "sharders", "constraints", "options"}
    assert set(flags.JOB) - ARGUMENTS == {"rule", "time_limit", "effort"}


@pytest.mark.parametrize("name", ["warnings", "drop_in", "exact_partition", "part_of_job"])
def test_a_sweep_takes_no_private_argument(name):
    with pytest.raises(InputError, match=f"takes no '{name}'"):
        sweep([Table("t", 9, 8)], "h100", over={"world_size": [1]}, **{name: True})
