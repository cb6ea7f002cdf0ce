"""Trades a stated slowdown for something else, starting from the fastest plan."""

from collections.abc import Sequence
from typing import NamedTuple

from planner.options import PolicyName
from planner.solver.engine import Engine
from planner.solver.layout import layout_of
from planner.solver.policies.headroom import Headroom
from planner.solver.policies.simple import Simple
from planner.solver.space import Choice, Space

_TRADES = {"headroom": Headroom, "simple": Simple}


class Compromise(NamedTuple):
    choices: list[Choice]
    # Lower is better.
    score: tuple[float, ...]


def compromise(
    policy: PolicyName, space: Space, start: Sequence[Choice], ceiling_ms: float, engine: Engine
) -> Compromise:
    trade = _TRADES[policy](layout_of(space, enumerate(start)), ceiling_ms, engine)
    best = trade.run()
    return Compromise(
        [best.choices[t] for t in range(len(start))], (*trade.score(best), best.step_ms)
    )
