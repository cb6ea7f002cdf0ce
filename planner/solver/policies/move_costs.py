"""The cost of moving away from a previous plan: for a plan, the local search and CP-SAT."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from ortools.sat.python.cp_model import LinearExpr

from constraints.vocabulary import SHARDING_TYPES
from planner.candidates.candidate import Candidate
from planner.problem.arrays import Floats, Ints
from planner.solver.model.model import Model
from planner.solver.policies.previous_plan import PreviousPlan
from planner.solver.solution import Starts
from planner.solver.space import Space

# A moved byte outweighs the tie-breaks: no change of type or kernel, and else a plain type.
_PER_BYTE = 16


def best_assignment(gains: Floats | Ints) -> list[int]:
    """For each row of a square matrix, a column of its own, such that they gain the most."""
    # Importing it takes 0.3 s, which only a replan has to pay.
    from scipy.optimize import linear_sum_assignment

    return list(linear_sum_assignment(gains, maximize=True)[1].tolist())


class MoveCosts:
    def __init__(self, previous: PreviousPlan, keeps_state: bool) -> None:
        self.previous, self._keeps_state = previous, keeps_state
        self._kept: dict[tuple[int, Candidate], Ints] = {}
        self._costs: dict[tuple[int, Candidate, Starts], int] = {}

    def loses_state(self, table: int, candidate: Candidate) -> bool:
        kind, blocks = candidate.sharding_type, candidate.pieces
        return self._keeps_state and self.previous.loses_state(table, kind, blocks)

    def cost(self, table: int, candidate: Candidate, starts: Starts) -> int:
        if (key := (table, candidate, starts)) not in self._costs:
            sites = np.array(self.in_best_order(*key)) // candidate.span
            kept = self._kept_bytes(table, candidate)[sites, np.arange(len(sites))].sum()
            self._costs[key] = self.most(table, candidate) - _PER_BYTE * int(kept)
        return self._costs[key]

    def charged(self, space: Space) -> Space:
        """Sets each candidate's `cost` on its best sites, and a shard's `move_cost` on any other.

        The space must have a menu for each table. Moving everything costs about 1.
        """
        pairs = list(zip(space.menu.tolist(), space.candidates, strict=True))
        most = np.array([self.most(*pair) for pair in pairs], dtype=np.float64)
        kept = _PER_BYTE * np.array([self.previous.kept_bytes(*p).max(axis=0).sum() for p in pairs])
        everything = max(space.least_by_menu(most).sum(), 1)
        cost = (most - kept) / everything + [self.loses_state(*pair) for pair in pairs]
        return replace(space, cost=cost, move_cost=kept / everything / (space.pieces * space.span))

    def most(self, table: int, candidate: Candidate) -> int:
        """A candidate's cost if none of the table's weights are already on its ranks."""
        previous = self.previous
        change, order = 0, SHARDING_TYPES.index(candidate.sharding_type)
        if table not in previous.old_placements:
            # A new table avoids only the types that are tied to hosts.
            change = max(0, order - SHARDING_TYPES.index("column_wise"))
        elif not previous.is_as_before(table, candidate):
            # A cache of another size is the least of changes.
            change = 1 + order * (not previous.has_old_shape(table, candidate))
        return _PER_BYTE * previous.needed_bytes(table, candidate) + change

    def in_best_order(self, table: int, candidate: Candidate, starts: Starts) -> Starts:
        """Orders a table's pieces so that each block of columns finds the most of its weights."""
        kept = self._kept_bytes(table, candidate)[np.array(starts) // candidate.span]
        if len(starts) == 1 or not kept.any():
            return starts
        return tuple(starts[piece] for piece in best_assignment(kept.T))

    def minimise(self, model: Model) -> None:
        """Sets the objective of a model, which must have a menu for each table."""
        terms, weights, lost = [], [], []
        for table, uses in model.variables.by_menu.items():
            for _, candidate, number, pieces in uses:
                terms.append(number)
                weights.append(self.most(table, candidate))
                lost += [number] * self.loses_state(table, candidate)
                kept = self._kept_bytes(table, candidate)
                # Blocks that find the same on every site need not be told apart.
                kinds, counts = np.unique(kept, axis=1, return_counts=True)
                of_kind = defaultdict(list)
                for _, start, here in pieces:
                    found = kinds[start // candidate.span]
                    taken = [
                        model.cp.new_int_var(0, int(counts[kind]), "kept")
                        for kind in found.nonzero()[0]
                    ]
                    for kind, variable in zip(found.nonzero()[0].tolist(), taken, strict=True):
                        of_kind[kind].append(variable)
                        terms.append(variable)
                        weights.append(-_PER_BYTE * int(found[kind]))
                    if taken:
                        model.cp.add(LinearExpr.sum(taken) <= here)
                for kind, variables in of_kind.items():
                    model.cp.add(LinearExpr.sum(variables) <= int(counts[kind]) * number)
        per_loss = min(sum(weight for weight in weights if weight > 0), 2**60 // (len(lost) + 1))
        model.cp.minimize(LinearExpr.weighted_sum(terms, weights) + per_loss * sum(lost))

    def _kept_bytes(self, table: int, candidate: Candidate) -> Ints:
        if (table, candidate) not in self._kept:
            self._kept[table, candidate] = self.previous.kept_bytes(table, candidate)
        return self._kept[table, candidate]
