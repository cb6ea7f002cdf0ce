"""Explains an infeasible job: the fewest rules that clash, and remedies that were tried."""

from collections.abc import Sequence

from constraints.errors import Conflict, InfeasibleError
from planner.diagnosis.clash import smallest_clash
from planner.diagnosis.demands import Demands, Origins
from planner.diagnosis.hardware_fixes import hardware_fixes
from planner.diagnosis.rule_fixes import rule_fixes
from planner.diagnosis.trials import Trials
from planner.problem import Problem
from planner.solver.engine import Engine

__all__ = ["Origins", "diagnose"]


def diagnose(
    problem: Problem, limits: Sequence[Conflict], origins: Origins, engine: Engine
) -> InfeasibleError:
    """`limits` are what the whole problem was proven to run into."""
    trials, demands = Trials(engine), Demands(problem, origins)
    clash = smallest_clash(demands, limits, trials)
    fixes = [*rule_fixes(demands, clash.demands, trials), *hardware_fixes(problem, origins, trials)]
    conflicts = [*clash.limits, *map(demands.as_conflict, clash.demands)]
    return InfeasibleError(conflicts, fixes, clash.minimal)
