"""The model's variables: how many alike tables take each candidate, and where their pieces lie."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from ortools.sat.python import cp_model

from planner.candidates.candidate import DEVICE, TIME, Candidate
from planner.problem.arrays import Ints
from planner.solver.solution import Solution, Starts
from planner.solver.space import Space


class PieceCount(NamedTuple):
    """`place[...]`: how many pieces of a candidate start at one rank."""

    candidate: Candidate
    start: int
    number: cp_model.IntVar


class CandidateCount(NamedTuple):
    """`take[...]`: how many of a menu's tables take a candidate, and the pieces that follow."""

    # The candidate's index in the space.
    position: int
    candidate: Candidate
    number: cp_model.IntVar
    pieces: list[PieceCount]


class Variables:
    """The `take` and `place` variables. A piece gets none where it is too slow or too large."""

    def __init__(
        self,
        cp: cp_model.CpModel,
        space: Space,
        cutoff_ms: float,
        hint: Solution | None,
        labels: Sequence[str],
    ) -> None:
        """Makes the variables, named by the tables' `labels` or else by their indices."""
        self.cp, self.space, self._cutoff_ms, self._hint = cp, space, cutoff_ms, hint
        self.by_menu: dict[int, list[CandidateCount]] = {}
        for position, menu in enumerate(space.menu.tolist()):
            tables = space.menus[menu].tables
            label = labels[tables[0]] if labels else str(tables[0])
            self.by_menu.setdefault(menu, []).extend(self._counts_of(position, tables, label))
        self.taken = [taken for counts in self.by_menu.values() for taken in counts]
        self.pieces = [piece for taken in self.taken for piece in taken.pieces]

    def read(self, solver: cp_model.CpSolver) -> tuple[Ints, list[Starts]]:
        """Reads from a solution each table's candidate, and the first ranks of its pieces."""
        picks = np.zeros(len(self.space.menu_of), dtype=np.int64)
        starts = list[Starts]([()] * len(picks))
        for menu, counts in self.by_menu.items():
            tables = iter(self.space.menus[menu].tables)
            for position, _, number, pieces in counts:
                taking = list(islice(tables, solver.value(number)))
                own = [p.start for p in pieces for _ in range(solver.value(p.number))]
                for index, table in enumerate(taking):
                    # Dealt in turn, so that one table's pieces spread over the ranks.
                    picks[table], starts[table] = position, tuple(own[index :: len(taking)])
        return picks, starts

    def presence(self, counts: Sequence[PieceCount | CandidateCount], name: str) -> cp_model.IntVar:
        """A Boolean that must be true for any of the counts to be above 0."""
        present = self.cp.new_bool_var(name)
        self.cp.add(total(counts) == 0).only_enforce_if(~present)
        return present

    def _counts_of(self, position: int, tables: list[int], label: str) -> Iterator[CandidateCount]:
        candidate, hint = self.space.candidates[position], self._hint
        name = f"{label},{candidate.sharding_type}:{candidate.kernel},width={candidate.width}"
        name += f",cache={candidate.load_factor}" if candidate.load_factor else ""
        same = (
            [hint.starts[t] for t in tables if hint.candidates[t].option == candidate.option]
            if hint
            else []
        )
        # A candidate that must stay on one host is a separate decision for each host.
        areas: dict[int, dict[int, int]] = defaultdict(dict)
        for start, most in self._sites(candidate, len(tables)).items():
            areas[start // self.space.ranks.local if candidate.one_host else 0][start] = most
        for host, sites in areas.items():
            most_tables = min(len(tables), sum(sites.values()) // candidate.pieces)
            if not most_tables:
                continue
            hinted = [starts for starts in same if starts[0] in sites]
            where = f",host={host}" if candidate.one_host else ""
            count = self._new(most_tables, len(hinted), f"take[{name}{where}]")
            at = Counter(start for starts in hinted for start in starts)
            if len(sites) == 1 and candidate.pieces == 1 and candidate.span > 1:
                numbers = dict.fromkeys(sites, count)
            else:
                numbers = {
                    start: self._new(most, at[start], f"place[{name},rank={start}]")
                    for start, most in sites.items()
                }
            pieces = [PieceCount(candidate, start, number) for start, number in numbers.items()]
            yield CandidateCount(position, candidate, count, pieces)

    def _sites(self, candidate: Candidate, tables: int) -> dict[int, int]:
        """The ranks at which a piece can start, and the most pieces that fit there."""
        ranks, span = self.space.ranks, candidate.span
        costs = candidate.costs_by_rank(ranks.speed)
        by_time = self._cutoff_ms / np.maximum(costs[:, TIME].sum(axis=1), 1e-300)
        needs = costs[:, DEVICE]
        by_memory = np.where(needs > 0, ranks.device_bytes // np.maximum(needs, 1), np.inf)
        most = np.minimum(by_time, by_memory).reshape(-1, span)
        most = most.min(axis=1, initial=tables * candidate.pieces)
        if candidate.rank_rules:
            most *= candidate.rank_rules.sites(span, ranks.world)
        return {site * span: int(n) for site, n in enumerate(most.tolist()) if n >= 1}

    def _new(self, most: int, hint: int, name: str) -> cp_model.IntVar:
        variable = self.cp.new_int_var(0, most, name)
        if self._hint:
            self.cp.add_hint(variable, hint)
        return variable


def total(counts: Sequence[PieceCount | CandidateCount]) -> cp_model.LinearExpr:
    return cp_model.LinearExpr.sum([count.number for count in counts])
