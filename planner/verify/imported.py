"""The faults of an imported or outdated plan. All other plans have passed the verifier."""

from constraints.errors import InputError, bulleted
from constraints.warning import warn
from planner.cost.usage import Usage
from planner.problem.result import Result
from planner.verify import Fault, FaultKind, find_faults

# The gravest first.
_VERDICTS: dict[FaultKind, str] = {
    "layout": "is no valid layout",
    "unsafe": "computes wrong numbers or crashes",
    "memory": "overflows memory",
    "rule": "breaks a rule or a limit",
}


def imported_faults(result: Result, usage: Usage | None = None) -> list[Fault]:
    if not (result.imported or result.outdated):
        return []
    faults = find_faults(result.problem, result.placements, usage=usage)
    return sorted(faults, key=lambda fault: list(_VERDICTS).index(fault.kind))


def verdict_of(faults: list[Fault]) -> str:
    """The kinds of these faults as a phrase, such as `overflows memory`."""
    return ", and ".join(dict.fromkeys(_VERDICTS[fault.kind] for fault in faults))


def origin_of(result: Result) -> str:
    """Why a plan can have faults: "Imported" or "Outdated"."""
    return "Imported" if result.imported else "Outdated"


def refuse_faulty(result: Result) -> None:
    """Raises `InputError` if an imported or outdated plan has faults.

    An outdated plan that only overflows memory may well be running today, so it gets a warning.
    """
    if faults := imported_faults(result):
        heading = (
            f"This {origin_of(result).lower()} plan {verdict_of(faults)}. "
            "Pass it to plan() as previous for a sound one that stays close to it:"
        )
        message = bulleted(heading, [fault.text for fault in faults])
        if result.imported or any(fault.kind != "memory" for fault in faults):
            raise InputError(message)
        warn(message)
