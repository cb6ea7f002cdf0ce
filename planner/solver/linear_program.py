"""Solves linear programs with Glop, such as the linear relaxation of a CP-SAT model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ortools.linear_solver.python import model_builder_helper as lp
from ortools.sat.python import cp_model
from scipy import sparse

from planner.problem.arrays import Floats


class Optimum(NamedTuple):
    objective: float
    values: Floats
    duals: Floats


def minimise(
    objective: Floats, bounds: Sequence[Floats], matrix: Any, limits: Sequence[Floats], glop: str
) -> Optimum | None:
    """Minimises within the variables' lower and upper `bounds`, and the rows' `limits`.

    `glop` has the solver's parameters, as text. Returns None unless it finds the optimum.
    """
    model, solver = lp.ModelBuilderHelper(), lp.ModelSolverHelper("glop")
    parts: list[Any] = [*bounds, objective, *limits, sparse.csr_matrix(matrix)]
    model.fill_model_from_sparse_data(*parts)
    solver.set_solver_specific_parameters(glop)
    solver.solve(model)
    if solver.status() != lp.SolveStatus.OPTIMAL:
        return None
    values, duals = np.asarray(solver.variable_values()), np.asarray(solver.dual_values())
    return Optimum(solver.objective_value(), values, duals)


def solve_relaxation(model: cp_model.CpModel, work: float) -> tuple[Floats, float] | None:
    """The variables' values and the objective, under the unconditional linear constraints alone.

    It is None if there are none, or if finding them takes over `work` deterministic seconds.
    """
    proto = model.proto
    rows = [c.linear for c in proto.constraints if c.has_linear() and not c.enforcement_literal]
    weights, variables = [w for r in rows for w in r.coeffs], [v for r in rows for v in r.vars]
    starts = np.cumsum([0, *(len(row.vars) for row in rows)])
    matrix = sparse.csr_matrix(
        (np.array(weights, dtype=float), variables, starts), (len(rows), len(proto.variables))
    )
    objective = np.bincount(proto.objective.vars, proto.objective.coeffs, len(proto.variables))
    scale = np.abs(objective).max()
    glop = f"use_dual_simplex:true change_status_to_imprecise:false max_deterministic_time:{work}"
    found = minimise(objective / scale, _ends(proto.variables), matrix, _ends(rows), glop)
    return (found.values, found.objective * scale) if found else None


def _ends(items: Any) -> list[Floats]:
    """The lower and the upper ends of the items' domains. CP-SAT's widest become infinite."""
    # Indexing CP-SAT's lists is several times faster than iterating over them.
    domains = (one.domain for one in items)
    ends = np.array([(domain[0], domain[len(domain) - 1]) for domain in domains], dtype=float)
    return list(np.where(abs(ends) > 2**60, np.copysign(np.inf, ends), ends).T)
