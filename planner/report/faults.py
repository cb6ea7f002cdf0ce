"""How every view says that a plan is faulty."""

from planner.report.view import Bullets
from planner.verify import Fault
from planner.verify.imported import verdict_of

_MOST_FAULTS = 10


def audit_in_words(faults: list[Fault]) -> str:
    return f"FAULTY: it {verdict_of(faults)}" if faults else "no faults found"


def faults_part(faults: list[Fault], heading: str = "Faults", most: int = _MOST_FAULTS) -> Bullets:
    items = [fault.text for fault in faults[:most]]
    if len(faults) > most:
        items.append(f"... and {len(faults) - most:,} more: see Plan.faults")
    return Bullets(heading, items, alarming=True)
