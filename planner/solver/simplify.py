"""Breaks ties: at the same cost, fewer offloaded tables, then fewer shards, then fewer types."""

from collections import Counter

from planner.candidates.candidate import Candidate
from planner.solver.caches import fit_caches
from planner.solver.engine import SOLVED
from planner.solver.layout import Layout
from planner.solver.model import Model
from planner.solver.sites import fit
from planner.solver.state import SMALL_MODEL, State

_WHOLE_WORK = 0.03


def simplify(state: State) -> None:
    if state.engine.out_of_time():
        return
    variables = state.prune()
    one_table_at_a_time(state, state.best)
    if variables <= SMALL_MODEL and not state.engine.out_of_time():
        _all_at_once(state)
    fit_caches(state.best, state.everything.tables)
    state.replace({}, {})


def one_table_at_a_time(state: State, layout: Layout, offloading_first: bool = True) -> None:
    """Within the state's best time."""
    space = state.space
    types = Counter(choice.candidate.sharding_type for choice in layout.choices.values())
    needy = any(choice.candidate.needy for choice in layout.choices.values())

    def complexity(candidate: Candidate) -> tuple[bool, int, bool, bool]:
        offloaded, new_type = candidate.offloaded, not types[candidate.sharding_type]
        return offloaded and offloading_first, candidate.shards, new_type, offloaded

    # Tables with an equal choice have equal ways out, which need to fail only once.
    stuck: set[Candidate] = set()
    for table, old in sorted(
        layout.choices.items(),
        key=lambda item: (complexity(item[1].candidate), item[0]),
        reverse=True,
    ):
        if state.engine.out_of_time():
            return
        if old.candidate in stuck and old.candidate.span == space.world:
            continue
        types[old.candidate.sharding_type] -= 1
        simpler = [
            candidate
            for candidate in space.menu_of[table].candidates
            if complexity(candidate) < complexity(old.candidate)
            and not (candidate.needy or candidate in space.set_aside)
        ]
        new = old
        if simpler:
            layout.remove(table)
            if not needy or layout.holds_together():
                fits = (fit(layout, c, state.best_ms) for c in sorted(simpler, key=complexity))
                new = next((choice for choice, over in fits if choice and not over), old)
            layout.add(table, new)
            if needy and new is not old and not layout.holds_together():
                layout.remove(table)
                layout.add(table, new := old)
        if new is old:
            stuck.add(old.candidate)
        types[new.candidate.sharding_type] += 1


def _all_at_once(state: State) -> None:
    model = Model(Layout(state.space), state.everything, state.best_ms, state.best.choices)
    model.minimise_complexity()
    solver, status = state.engine.run(model.cp, _WHOLE_WORK)
    if status in SOLVED and not state.engine.cut_short:
        old = {table: state.best.remove(table) for table in state.everything.tables}
        state.replace(model.variables.read(solver), old)
