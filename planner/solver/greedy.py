"""Places given picks, largest first, to give CP-SAT a valid plan to start from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from planner.candidates.candidate import Candidate
from planner.cost.batch import Floats
from planner.solver.engine import Engine
from planner.solver.layout import Layout
from planner.solver.sites import fit
from planner.solver.space import Choice, Space

_WORK_PER_PIECE = 1.2e-5
_WORK_PER_ATTEMPT = 2e-4


@dataclass(frozen=True)
class Recipe:
    # By table: the index of the candidate to try first.
    picks: Sequence[int]
    # By menu and candidate: what it adds to the mean rank, infinite where not allowed.
    costs: Floats
    # What a byte counts for beside a millisecond, in sorting pieces and in spreading them.
    ms_per_byte: float
    # Fill ranks tightly up to this time. Without it, spread the load evenly.
    target_ms: float | None = None
    # Sizes are sorted as if they were off by up to this share.
    noise: float = 0.0


class Greedy:
    def __init__(self, space: Space, recipe: Recipe) -> None:
        self._space, self._recipe = space, recipe
        self._layout = Layout(space)
        self._target_ms = recipe.target_ms
        self._pieces_tried = 0

    def place(self, random: Random, give_up_ms: float, engine: Engine) -> Layout | None:
        """None when a table finds no room, a rank reaches `give_up_ms`, or time runs out."""
        layout = self._place(random, give_up_ms, engine)
        engine.work += _WORK_PER_ATTEMPT + _WORK_PER_PIECE * self._pieces_tried
        return layout

    def _place(self, random: Random, give_up_ms: float, engine: Engine) -> Layout | None:
        space, layout, recipe = self._space, self._layout, self._recipe
        picks = [menu.candidates[i] for menu, i in zip(space.menu_of, recipe.picks, strict=True)]
        blur = {pick: 1 + recipe.noise * random.uniform(-1, 1) for pick in dict.fromkeys(picks)}

        def urgency(table: int) -> tuple[bool, int, float]:
            pick = picks[table]
            if pick.leaves_empty:
                # After their companions, and from the last, so that none upsets one before it.
                return True, -pick.position, 0.0
            ms, memory = min(pick.ms), recipe.ms_per_byte * pick.device.full
            if recipe.target_ms is None:
                return False, -pick.span, -(ms + memory) * blur[pick]
            return False, pick.span < space.world, -max(ms, memory) * blur[pick]

        for table in sorted(range(len(picks)), key=urgency):
            choice = self._choose(table, picks[table])
            if choice is None or engine.out_of_time():
                return None
            layout.add(table, choice)
            if (step_ms := layout.step_ms) >= give_up_ms:
                return None
            if self._target_ms is not None:
                self._target_ms = max(self._target_ms, step_ms)
        return layout if layout.holds_together() else None

    def _choose(self, table: int, pick: Candidate) -> Choice | None:
        """The pick if it fits, or else the candidate whose cost and overshoot are least."""
        best, overshoot = self._fit(pick)
        if not overshoot:
            return best
        menu = self._space.menu_of[table]
        costs = self._recipe.costs[self._space.row_of[menu]]
        least = overshoot + costs[self._recipe.picks[table]] if best else math.inf
        for index in costs.argsort(kind="stable").tolist():
            if costs[index] >= least:
                break
            if menu.candidates[index] is not pick:
                choice, overshoot = self._fit(menu.candidates[index])
                if costs[index] + overshoot < least:
                    best, least = choice, costs[index] + overshoot
        return best

    def _fit(self, candidate: Candidate) -> tuple[Choice | None, float]:
        self._pieces_tried += candidate.pieces * (1 + len(self._layout.caches))
        return fit(self._layout, candidate, self._target_ms, self._recipe.ms_per_byte)
