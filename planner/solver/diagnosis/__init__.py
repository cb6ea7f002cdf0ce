"""Explains an infeasible job: the fewest rules that clash, and remedies that were tried."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

from constraints.errors import Conflict, InfeasibleError, TimeLimitError
from hardware_profiles.units import format_size
from planner.candidates.menus import MenuCache
from planner.problem.build import Origins
from planner.problem.problem import Problem
from planner.solver.diagnosis.hardware_fixes import hardware_fixes
from planner.solver.diagnosis.minimal_conflict import minimal_conflict
from planner.solver.diagnosis.restrictions import Restrictions
from planner.solver.diagnosis.rule_fixes import rule_fixes
from planner.solver.diagnosis.trials import Trials
from planner.solver.engine import Engine


def diagnose(
    problem: Problem, limits: Sequence[Conflict], origins: Origins, engine: Engine
) -> InfeasibleError:
    """Builds the error of an infeasible job. `limits` say why the whole problem has no plan."""
    trials, restrictions = Trials(engine, MenuCache()), Restrictions(problem, origins)
    conflict = minimal_conflict(restrictions, limits, trials)
    fixes = [
        *rule_fixes(restrictions, conflict.restrictions, trials),
        *hardware_fixes(problem, origins, trials),
    ]
    conflicts = [
        *_with_full_shortfall(conflict.limits, limits),
        *map(restrictions.as_conflict, conflict.restrictions),
    ]
    return InfeasibleError(conflicts, fixes, conflict.minimal)


def with_remedy(
    error: TimeLimitError, problem: Problem, origins: Origins, engine: Engine
) -> TimeLimitError:
    """Adds to the error a change that gives a plan, if one is found in the time set aside."""
    brief = engine.for_time_set_aside()
    trials = Trials(brief, MenuCache(brief.stop_if_late))
    restrictions = Restrictions(problem, origins)
    with suppress(TimeLimitError):
        fixes = rule_fixes(restrictions, restrictions.all, trials)
        for fix in chain(fixes, hardware_fixes(problem, origins, trials)):
            return TimeLimitError(f"{error} This change gave a plan: {fix}")
    return error


def _with_full_shortfall(limits: Sequence[Conflict], whole: Sequence[Conflict]) -> list[Conflict]:
    """Adds the bytes missing under all rules, if that is more than under the minimal set."""
    first, most = limits[0], whole[0].missing_bytes
    if len(limits) == 1 and first.missing_bytes and most and most > 1.01 * first.missing_bytes:
        text = f"{first} Under all the job's rules, {format_size(most)} are missing."
        return [Conflict(text, **vars(first))]
    return list(limits)
