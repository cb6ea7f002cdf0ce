"""Builds a job's exact CP-SAT model in nanoseconds, to export or for `search="cp-sat"`."""

import math
from dataclasses import replace

from ortools.sat.python import cp_model

from constraints.errors import InputError, TimeLimitError, some_of
from planner.candidates.legal import Option
from planner.candidates.menus import MenuCache
from planner.problem.result import Result, column_blocks
from planner.problem.traits import traits_of
from planner.solver.engine import SOLVED, Engine
from planner.solver.model.exact import TO_OPTIMISE
from planner.solver.model.model import Model, variables_of
from planner.solver.parameters import Parameters
from planner.solver.solution import Solution
from planner.solver.variant import Variant

_MS_PER_NS = 1e-6
_HINT_WORK = 10.0


def exported_model(result: Result) -> cp_model.CpModel:
    """The job's model, in which each table has variables of its own, with the plan as its hint."""
    problem = result.problem
    kinds = {table: [one.sharding_type] for table, one in enumerate(result.placements)}
    whole = Variant(problem, traits_of(problem), MenuCache(), twins=True).opening(kinds).by_table()
    options = [
        None
        if one.blocks
        else Option(one.sharding_type, one.compute_kernel, width, one.load_factor)
        for one, entry in zip(result.placements, problem.entries, strict=True)
        for width in [entry.table.embedding_dim // column_blocks(one, problem.cluster)]
    ]
    for variant in (whole, replace(whole, narrow=True)):
        chosen = {
            table: candidate
            for table, menu in enumerate(variant.menus)
            for candidate in menu.candidates
            if candidate.option == options[table]
        }
        if len(chosen) == len(options):
            break
    else:
        odd = [entry.label for table, entry in enumerate(problem.entries) if table not in chosen]
        raise InputError(
            f"The model has no variables for the shards of {some_of(odd)}, which shardplan would "
            "not make. Plan.faults and Plan.explain(table) say why."
        )
    starts = [one.ranks[:: chosen[table].span] for table, one in enumerate(result.placements)]
    hint = Solution(list(chosen.values()), starts, 0, 0, 0)
    cp = _job_model(variant, hint, Parameters(), "Plan.to_cp_model()").cp
    # Only a hint for every variable serves as a first solution. A faulty plan has none.
    solver = cp_model.CpSolver()
    solver.parameters.fix_variables_to_their_hinted_value = True
    solver.parameters.num_workers, solver.parameters.max_deterministic_time = 1, _HINT_WORK
    if solver.solve(cp) in SOLVED:
        cp.clear_hints()  # type: ignore[no-untyped-call]
        for index, value in enumerate(solver.response_proto.solution):
            cp.add_hint(cp.get_int_var_from_proto_index(index), value)
    return cp


def solve_alone(variant: Variant, engine: Engine) -> tuple[Solution | None, float]:
    """Solves with CP-SAT alone. Returns the plan (None if infeasible) and CP-SAT's bound."""
    model = _job_model(variant, None, engine.parameters, "search='cp-sat'")
    work = engine.parameters.cp_sat_alone_work * engine.options.effort
    solver, status = engine.run(
        model.cp, work, relative_gap_limit=engine.options.gap, **TO_OPTIMISE
    )
    if status in SOLVED:
        return model.solution(solver), solver.best_objective_bound * _MS_PER_NS
    if status != cp_model.INFEASIBLE:
        raise TimeLimitError(
            "CP-SAT alone found no plan within its effort and time limit, but one may exist. "
            "Raise both, or leave search out."
        )
    return None, math.inf


def _job_model(variant: Variant, hint: Solution | None, parameters: Parameters, what: str) -> Model:
    space, problem = variant.space, variant.problem
    if (size := variables_of(space) + len(space.menu)) > parameters.largest_model:
        raise InputError(
            f"{what} takes models of up to {parameters.largest_model:,} variables, and this job's "
            f"has about {size:,}. Narrow its choices with use, such as use='tw|rw:fused'."
        )
    labels = [entry.label for entry in problem.entries]
    model = Model(space, space.worst_ms + _MS_PER_NS, hint, tick_ms=_MS_PER_NS, labels=labels)
    if not problem.mixes_types:
        used = zip(space.features.names, model.uses, strict=True)
        types = [(feature.value, uses) for feature, uses in used if feature.name == "type"]
        only = {kind: model.cp.new_bool_var(f"only[{kind}]") for kind in dict(types)}
        model.cp.add_exactly_one(only.values()).with_name("one_sharding_type")
        for kind, uses in types:
            model.cp.add_implication(uses, only[kind]).with_name("one_sharding_type")
    model.minimise_step()
    return model
