"""CP-SAT on only the tables that are hardest to place: the grouped, the pinned and the largest.

If these alone cannot be placed, no plan exists. If they can, the others may fit around them.
"""

from ortools.sat.python import cp_model

from planner.solver.engine import SOLVED
from planner.solver.layout import Layout
from planner.solver.model import Model
from planner.solver.space import Choice
from planner.solver.state import State
from planner.solver.variables import Scope

_LARGEST_MODEL = 60_000


def place_hardest(
    state: State, largest: int, ceiling_ms: float, work: float
) -> dict[int, Choice] | None:
    """The bonded tables and the `largest` others. None if that is impossible; empty if unknown."""
    space, whole = state.space, state.everything
    size = {menu: min(c.device.full for c in menu.candidates) for menu in space.menus}
    by_size = sorted(whole.tables, key=lambda table: -size[space.menu_of[table]])
    bonded = [table for table in by_size if space.menu_of[table].bonds]
    tables = bonded + [table for table in by_size if not space.menu_of[table].bonds][:largest]
    menus = {space.menu_of[table] for table in tables}
    variables = sum(
        (len(menu.bonds.ranks) if menu.bonds and menu.bonds.ranks else space.world) // c.span
        for menu in menus
        for c in menu.candidates
    )
    if not 0 < len(tables) < len(whole.tables) or variables > _LARGEST_MODEL:
        return {}
    scope = Scope(tables, whole.ranks, whole.hosts, True)
    model = Model(Layout(space), scope, ceiling_ms, {}, others_to_come=True)
    room = space.host_room if space.on_cpu else space.device_room
    model.minimise_excess(room.tolist(), 0)
    solver, status = state.engine.run(model.cp, work)
    if status == cp_model.INFEASIBLE:
        return None
    return model.variables.read(solver) if status in SOLVED else {}
