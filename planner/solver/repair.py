"""For very tight memory: start from a plan that overfills devices, and have CP-SAT squeeze it."""

import copy
from collections.abc import Iterator

import numpy as np

from planner.solver.greedy import Greedy, Recipe
from planner.solver.layout import Layout, layout_of
from planner.solver.model import Model
from planner.solver.neighbourhoods import Parts
from planner.solver.state import State

_OVERFILLS = (1.01, 1.02, 1.03, 1.04, 1.06, 1.08, 1.1, 1.2, 1.5, 2.0)


def overfill_and_squeeze(
    state: State, recipes: Iterator[Recipe], ceiling_ms: float, work: float
) -> None:
    """Looks for one plan within `ceiling_ms`, and offers it to the search."""
    layout = None if state.space.on_cpu else _overfull(state, recipes, ceiling_ms, work)
    if layout is None:
        return
    parts, room = Parts(state), state.space.device_room
    for _ in state.steps(work):
        excess = layout.device + layout.padding() - room
        if excess.max() <= 0:
            state.offer(layout_of(state.space, layout.choices.items()))
            return
        scope = parts.around_highest(layout, excess)
        old = {table: layout.remove(table) for table in scope.tables}
        model = Model(layout, scope, ceiling_ms, old)
        model.minimise_excess(room.tolist(), int(excess.max()))
        for table, choice in (parts.solve(model) or old).items():
            layout.add(table, choice)


def _overfull(
    state: State, recipes: Iterator[Recipe], ceiling_ms: float, work: float
) -> Layout | None:
    for _, overfill, recipe in zip(state.steps(work), _OVERFILLS, recipes, strict=False):
        roomy = copy.copy(state.space)
        roomy.device_room = (state.space.device_room * overfill).astype(np.int64)
        if layout := Greedy(roomy, recipe).place(state.random, ceiling_ms, state.engine):
            return layout
    return None
