import pickle

import pytest

from planner import InputError, SolveOptions, Table
from support.jobs import quick_plan


def planned_with(**parameters):
    return quick_plan([Table("t", 99, 8)], options=SolveOptions(solver=parameters))


def test_each_kind_of_value_reaches_cp_sat_and_the_plan_file():
    parameters = {
        "cp_model_presolve": False,
        "symmetry_level": 0,
        "random_polarity_ratio": 0.5,
        "search_branching": "FIXED_SEARCH",
    }
    result = planned_with(**parameters)
    assert type(result).from_json(result.to_json())._result.options.solver == parameters


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"symmetry_level": True}, "Give a whole number"),
        ({"symmetry_level": 1.5}, "Give a whole number"),
        ({"symmetry_level": 2**40}, "out of range"),
        ({"cp_model_presolve": 7}, "Give True or False"),
        ({"search_branching": "FIXED"}, "Did you mean 'FIXED_SEARCH'"),
        ({"random_polarity_ratio": 2.0}, "from 0 to 1"),
        ({"linearization_level": -1}, "from 0 to 2"),
        ({"mip_max_bound": -1.0}, "CP-SAT refused.*mip_max_bound"),
        ({"subsolvers": "core"}, "takes a list"),
        ({"symmetry_level": [1]}, "must be a bool, a number or text"),
    ],
)
def test_a_bad_value_is_refused_even_by_a_job_that_needs_no_search(parameters, message):
    with pytest.raises(InputError, match=message):
        planned_with(**parameters)


def test_options_are_frozen_all_the_way_down():
    options = SolveOptions(solver={"symmetry_level": 0})
    with pytest.raises(TypeError, match="frozen"):
        options.solver["symmetry_level"] = 1
    assert {options, pickle.loads(pickle.dumps(options))} == {options}


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ({"slowdown": "10%"}, "no effect without a policy"),
        ({"policy": "simple", "slowdown": 5}, "allows 500%. Did you mean '5%'?"),
        ({"policy": "simple", "slowdown": "500%"}, None),
        ({"policy": "fastest", "slowdown": 5}, None),
    ],
)
def test_a_slowdown_that_was_hardly_meant_gets_a_warning(arguments, warning):
    result = quick_plan([Table("t", 1000, 8)], **arguments)
    found = [text for text in result.warnings if "slowdown" in text]
    assert [warning in text for text in found] == ([True] if warning else [])
