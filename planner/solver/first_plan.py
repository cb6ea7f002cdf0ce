"""Finds any valid plan, or proves that there is none."""

from dataclasses import replace
from itertools import count, islice

from ortools.sat.python import cp_model

from planner.solver.crowding import too_many_shards
from planner.solver.engine import LIGHT, SOLVED
from planner.solver.hardest import place_hardest
from planner.solver.layout import Layout, layout_of
from planner.solver.model import Model
from planner.solver.pooled_model import MOST_POOLED_CANDIDATES, PooledModel
from planner.solver.repair import overfill_and_squeeze
from planner.solver.seeds import Seeds
from planner.solver.state import TINY_MODEL, State

_SEED_WORK = 0.08
_FIRST_WORK = 0.05
_IMPATIENT_CYCLES = 3
_HARDEST, _TRIES_AROUND_HARDEST = 12, 3
_TRIES_BEFORE_DOUBT = 2
_NEARLY_AS_FAST = 1.1
# Past this many variables, the whole model would take gigabytes.
_LARGEST_MODEL = 200_000


class GaveUpError(Exception):
    """An impatient search found no plan, and no proof that there is none."""


def find_first_plan(state: State, seeds: Seeds, patient: bool) -> bool:
    space, engine = state.space, state.engine
    worst_ms = sum(max(max(c.ms) * c.pieces for c in menu.candidates) for menu in space.menu_of)
    if state.bound_ms > worst_ms:
        return False
    tries = 0
    for may_offload in (False, True) if _offloading_is_optional(state) else (True,):
        state.may_offload = may_offload
        end = engine.work + _SEED_WORK * state.scale
        for recipe in seeds.spread():
            seeds.attempt(recipe)
            tries += 1
            if (
                tries == _TRIES_BEFORE_DOUBT
                and not state.found
                and _is_overcrowded(state, worst_ms)
            ):
                return False
            if state.settled() or (state.found and engine.work >= end):
                break
        if state.found:
            state.may_offload = True
            return True

    if engine.out_of_time():
        raise engine.time_limit_error()
    if tries < _TRIES_BEFORE_DOUBT and too_many_shards(space, state.relaxation):
        return False
    variables = state.prune()
    if state.promising.sum() <= MOST_POOLED_CANDIDATES:
        pooled = PooledModel(space, state.relaxation, state.promising, worst_ms * 2)
        if engine.run(pooled.cp, _FIRST_WORK, **LIGHT)[1] == cp_model.INFEASIBLE:
            return False
    bonded = any(menu.bonds for menu in space.menus)
    whole, recipes = None, seeds.frugal()
    for cycle in count():
        work = _FIRST_WORK * 2**cycle
        for _, recipe in zip(state.steps(work * state.scale), recipes, strict=False):
            seeds.attempt(recipe)
            if state.found:
                return True
        if variables > TINY_MODEL and (cycle or bonded):
            hardest = place_hardest(state, _HARDEST * cycle, worst_ms, work)
            if hardest is None:
                return False
            for recipe in islice(recipes, _TRIES_AROUND_HARDEST if hardest else 0):
                seeds.attempt(replace(recipe, fixed=hardest))
                if state.found:
                    return True
        if variables > TINY_MODEL:
            overfill_and_squeeze(state, recipes, 2 * worst_ms, 4 * work * state.scale)
        if state.found:
            return True
        if variables <= _LARGEST_MODEL and not engine.out_of_time():
            whole = whole or Model(Layout(space), state.everything, worst_ms, {})
            solver, status = engine.run(whole.cp, work)
            if status in SOLVED:
                state.offer(layout_of(space, whole.variables.read(solver).items()))
            if status != cp_model.UNKNOWN:
                return state.found
        if engine.out_of_time():
            break
        if cycle + 1 == _IMPATIENT_CYCLES and not patient:
            raise GaveUpError
    raise engine.time_limit_error()


def _is_overcrowded(state: State, ceiling_ms: float) -> bool:
    return (
        too_many_shards(state.space, state.relaxation)
        or place_hardest(state, 0, ceiling_ms, _FIRST_WORK) is None
    )


def _offloading_is_optional(state: State) -> bool:
    relaxation = state.relaxation
    if state.regions.must_offload:
        return False
    resident = relaxation.solve(relaxation.offered & ~relaxation.offloaded)
    return resident is not None and resident.bound_ms <= state.bound_ms * _NEARLY_AS_FAST
