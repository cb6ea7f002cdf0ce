"""Places given picks, largest first, to give CP-SAT a valid plan to start from."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

from planner.candidates.candidate import Candidate
from planner.cost.batch import Floats
from planner.solver.engine import Engine
from planner.solver.layout import Layout, layout_of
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
    # Tables that are already placed.
    fixed: Mapping[int, Choice] = field(default_factory=dict)


class Greedy:
    def __init__(self, space: Space, recipe: Recipe, within_target: bool = False) -> None:
        """`within_target` takes any candidate that keeps to the target over one that does not."""
        self._overshoot_price = 1e12 if within_target else 1.0
        self._space, self._recipe = space, recipe
        self._layout = layout_of(space, recipe.fixed.items())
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

        order = sorted((t for t in range(len(picks)) if t not in recipe.fixed), key=urgency)
        for table in _bonded_first(order, picks, recipe.ms_per_byte, space.world):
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
        # The first table of a group chooses for all, so it must not squeeze into a gap.
        target_ms = None if candidate.bonds and candidate.bonds.windows else self._target_ms
        choice, overshoot = fit(self._layout, candidate, target_ms, self._recipe.ms_per_byte)
        return choice, overshoot * self._overshoot_price


def _bonded_first(
    order: list[int], picks: Sequence[Candidate], ms_per_byte: float, world: int
) -> list[int]:
    """Those with the fewest ranks to choose from lead, then each group in a row, largest first."""
    bonded = {t: bonds for t in order if (bonds := picks[t].bonds) and not picks[t].leaves_empty}
    sizes: dict[Hashable, float] = defaultdict(float)
    groups = {
        table: bonds.windows[-1] if bonds.windows else table for table, bonds in bonded.items()
    }
    for table, group in groups.items():
        pick = picks[table]
        sizes[group] += (min(pick.ms) + ms_per_byte * pick.device.full) * pick.pieces
    places = {group: place for place, group in enumerate(sorted(sizes, key=lambda g: -sizes[g]))}
    first = sorted(bonded, key=lambda t: (len(bonded[t].ranks or range(world)), places[groups[t]]))
    return first + [table for table in order if table not in bonded]
