"""Checks the user's CP-SAT parameters by name, type and range."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from ortools.sat import sat_parameters_pb2
from ortools.sat.python import cp_model

from constraints.errors import InputError, bulleted, suggestion

_KEPT_FOR_OURSELVES = {
    "max_time_in_seconds": "time_limit",
    "max_deterministic_time": "effort",
    "num_workers": "workers",
    "num_search_workers": "workers",
    "random_seed": "seed",
    "relative_gap_limit": "gap",
    "absolute_gap_limit": "gap",
}
# Ranges that CP-SAT documents and does not check. The first pattern that matches counts.
_RANGES = {
    "linearization_level": (0, 2),
    "symmetry_level": (0, 4),
    "*_level": (0, math.inf),
    "random_*_ratio": (0, 1),
    "*_probability": (0, 1),
}
_NOUNS = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def checked_as_text(given: Mapping[str, bool | int | float | str]) -> str:
    """Validates the user's CP-SAT parameters, and returns them in protobuf's text format."""
    parameters = sat_parameters_pb2.SatParameters()
    faults = [
        f"SolveOptions.solver[{name!r}]: {objection}"
        for name, value in given.items()
        if (objection := _objection(parameters, name, value))
    ]
    if given and not faults and (objection := _range_objection(str(parameters))):
        faults.append(f"CP-SAT refused SolveOptions.solver: {objection}")
    if faults:
        raise InputError(faults[0] if len(faults) == 1 else bulleted("In the options:", faults))
    return str(parameters)


def _objection(parameters: Any, name: str, value: bool | int | float | str) -> str | None:
    """Sets a CP-SAT parameter. Returns an error message if the name or the value is invalid."""
    known = parameters.DESCRIPTOR.fields_by_name
    if name in _KEPT_FOR_OURSELVES:
        return f"set SolveOptions.{_KEPT_FOR_OURSELVES[name]} instead."
    if name == "fix_variables_to_their_hinted_value" or name.startswith("debug_"):
        return "it would make the proofs false or crash. Leave it out."
    if name not in known:
        return f"CP-SAT has no such parameter. {suggestion(name, known)}"
    wanted, choices = type(getattr(parameters, name)), known[name].enum_type
    if wanted not in _NOUNS:
        return "it takes a list, which cannot be passed. Leave it out."
    try:
        # Protobuf would take True for 1, and any number for True.
        if (value not in (0, 1)) if wanted is bool else isinstance(value, bool):
            raise TypeError
        setattr(parameters, name, value)
    except (TypeError, ValueError) as error:
        remedy = f"Give {_NOUNS[wanted]}."
        if choices is not None:
            remedy = suggestion(str(value), choices.values_by_name)
        elif isinstance(error, ValueError):
            remedy = "It is out of range."
        return f"{value!r:.60} does not suit it. {remedy}"
    low, high = next((r for key, r in _RANGES.items() if fnmatchcase(name, key)), (None, None))
    if low is not None and high is not None and not low <= getattr(parameters, name) <= high:
        return f"{value!r} is out of range. Give a value from {low} to {high}."
    return None


def _range_objection(parameters: str) -> str | None:
    """CP-SAT's error for these parameters, or None. It checks ranges only when it solves."""
    solver = cp_model.CpSolver()
    solver.parameters.merge_text_format(parameters)
    solver.parameters.num_workers = 1
    solver.parameters.catch_sigint_signal = solver.parameters.log_search_progress = False
    invalid = solver.solve(cp_model.CpModel()) == cp_model.MODEL_INVALID
    return solver.solution_info() if invalid else None
