"""Shrinks the user's rules to a minimal set that still has no plan."""

from collections.abc import Sequence
from typing import NamedTuple

from constraints.errors import Conflict
from planner.solver.diagnosis.restrictions import Restriction, Restrictions
from planner.solver.diagnosis.trials import Trials

_SHRINKING_WORK, _PROVING_WORK = 0.25, 0.3


class MinimalConflict(NamedTuple):
    limits: list[Conflict]
    restrictions: list[Restriction]
    # Whether a plan was found without each of the restrictions in turn.
    minimal: bool


def minimal_conflict(
    restrictions: Restrictions, limits: Sequence[Conflict], trials: Trials
) -> MinimalConflict:
    evident = bool(trials.evident(restrictions.problem))
    found = list(limits)

    def conflict(kept: list[Restriction]) -> bool:
        problem = restrictions.keeping(kept)
        reasons = trials.evident(problem) if evident else trials.proven(problem)
        found[:] = reasons or found
        return bool(reasons)

    trials.allow(_SHRINKING_WORK if evident else 2 * _SHRINKING_WORK)
    kept = trials.fewest(likeliest_first(restrictions, restrictions.all, limits), conflict)

    trials.allow(_PROVING_WORK)
    minimal = True
    for restriction in kept[::-1]:
        others = [other for other in kept if other is not restriction]
        reasons = None if trials.exhausted else trials.proven(restrictions.keeping(others))
        if reasons:
            kept, found = others, reasons
        minimal &= reasons is not None
    return MinimalConflict(found, kept, minimal)


def likeliest_first(
    restrictions: Restrictions, some: Sequence[Restriction], limits: Sequence[Conflict]
) -> list[Restriction]:
    """Sorts restrictions by their tables' order in `limits`, which name the worst first."""
    named = dict.fromkeys(table for limit in limits for table in limit.tables)
    places = {table: place for place, table in enumerate(named)}
    blame = [places.get(entry.label, len(places)) for entry in restrictions.problem.entries]
    return sorted(some, key=lambda restriction: min(blame[table] for table in restriction.tables))
