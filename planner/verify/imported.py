"""The faults of an imported plan. Any other was verified when it was made or loaded."""

from constraints.errors import InputError, bulleted
from planner.cost.usage import Usage
from planner.result import Result
from planner.verify import Fault, FaultKind, classed_faults

# The gravest first.
_VERDICTS: dict[FaultKind, str] = {
    "layout": "is no valid layout",
    "unsafe": "computes wrong numbers or crashes",
    "memory": "overflows memory",
    "rule": "breaks a rule or a limit",
}


def faults_in(result: Result, usage: Usage | None = None) -> list[Fault]:
    if not result.imported:
        return []
    faults = classed_faults(result.problem, result.placements, usage=usage)
    return sorted(faults, key=lambda fault: list(_VERDICTS).index(fault.kind))


def verdict_of(faults: list[Fault]) -> str:
    """Such as `overflows memory`."""
    return ", and ".join(dict.fromkeys(_VERDICTS[fault.kind] for fault in faults))


def refuse_faulty(result: Result) -> None:
    if faults := faults_in(result):
        heading = (
            f"This imported plan {verdict_of(faults)}. "
            "Pass it to plan() as previous for a sound one that stays close to it:"
        )
        raise InputError(bulleted(heading, [fault.text for fault in faults]))
