"""For very tight memory: start from a plan that overfills devices, and have CP-SAT squeeze it."""

import copy

import numpy as np

from planner.cost.batch import Ints
from planner.solver.greedy import Greedy, Recipe
from planner.solver.layout import Layout, layout_of
from planner.solver.model import Model
from planner.solver.neighbourhoods import Parts
from planner.solver.state import State

_OVERFILLS = (1.01, 1.03, 1.1, 1.5)


class Repair:
    def __init__(self, state: State, ceiling_ms: float) -> None:
        self._state, self._ceiling_ms = state, ceiling_ms
        self._parts = Parts(state)
        self._layout: Layout | None = None

    def restart(self, recipe: Recipe) -> None:
        state = self._state
        for overfill in _OVERFILLS:
            roomy = copy.copy(state.space)
            roomy.device_room = (state.space.device_room * overfill).astype(np.int64)
            self._layout = Greedy(roomy, recipe).place(state.random, np.inf, state.engine)
            if self._layout is not None:
                return

    def squeeze(self, work: float) -> None:
        """Offers the plan to the search once it fits."""
        state, layout = self._state, self._layout
        if layout is None:
            return
        for _ in state.steps(work):
            if (excess := self._excess(layout)).max() <= 0:
                state.offer(layout_of(state.space, layout.choices.items()))
                return
            scope = self._parts.around_highest(layout, excess)
            old = {table: layout.remove(table) for table in scope.tables}
            model = Model(layout, scope, self._ceiling_ms, old)
            model.minimise_excess(state.space.device_room.tolist(), int(excess.max()))
            for table, choice in (self._parts.solve(model) or old).items():
                layout.add(table, choice)

    def _excess(self, layout: Layout) -> Ints:
        return layout.device + layout.padding() - self._state.space.device_room
