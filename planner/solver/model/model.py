"""The exact CP-SAT model of a job, which gives every piece its ranks.

It settles small jobs, proves that there is no plan, and is what `Plan.to_cp_model()` exports.
Memory is in exact bytes. Time is rounded down to ticks, so a bound in ticks is a true bound.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from ortools.sat.python import cp_model
from ortools.sat.python.cp_model import LinearExpr

from planner.candidates.rank_rules import Window
from planner.cost.phases import Phase
from planner.solver.layout import layout_of
from planner.solver.model.loads import Loads
from planner.solver.model.variables import CandidateCount, PieceCount, Variables, total
from planner.solver.solution import FLOAT_SLACK, Solution
from planner.solver.space import LEVEL, Feature, Space

_TICKS = 10**8
# Shares, such as margins, are whole multiples of one over this.
_SHARES = 10**5


def variables_of(space: Space) -> int:
    """About how many variables the model of this space has."""
    return int((space.ranks.world // space.span).sum())


class Model:
    """The exact CP-SAT model: each table's candidate, and the ranks of its pieces."""

    def __init__(
        self,
        space: Space,
        cutoff_ms: float,
        hint: Solution | None,
        *,
        tick_ms: float | None = None,
        labels: Sequence[str] = (),
    ) -> None:
        """Builds the model for steps up to `cutoff_ms`, without tables that lack candidates."""
        self.cp, self.space = cp_model.CpModel(), space
        cutoff_ms = cutoff_ms * FLOAT_SLACK + 1e-12
        self.tick_ms = tick_ms or cutoff_ms / _TICKS
        self._most_ticks = most = round(cutoff_ms / self.tick_ms)
        self._collections = list(
            dict.fromkeys(one.collection for one in space.features.names if one.name == "type")
        )

        self.variables = Variables(self.cp, space, cutoff_ms, hint, labels)
        self.loads = Loads(self.variables, self.tick_ms, most)
        self.slowest_rank = [self.cp.new_int_var(0, most, self._name(one)) for one in space.phases]
        self.uses = [self.cp.new_bool_var(self._name(one)) for one in space.features.names]
        self.step = self.cp.new_int_var(0, most, "step_ns" if tick_ms else "step")

        constraints = [
            self._one_candidate_for_each_table,
            self._every_piece_is_placed,
            self._no_rank_is_slower,
            self._features_in_use,
            self._step_time,
            self._device_memory,
            self._host_memory,
            self._shared_settings,
            self._together_and_apart,
        ]
        # The tables that are left out might meet these needs.
        if not space.has_empty_menu:
            constraints += [self._empty_shards_are_covered, self._exchanges_reach_every_rank]
        for add in constraints:
            first = len(self.cp.proto.constraints)
            add()
            for index in range(first, len(self.cp.proto.constraints)) if labels else ():
                self.cp.proto.constraints[index].name = add.__name__.lstrip("_")

    def _one_candidate_for_each_table(self) -> None:
        """For each menu, the sum of `take` is the number of its tables."""
        for menu, counts in self.variables.by_menu.items():
            self.cp.add(total(counts) == int(self.space.counts[menu]))

    def _every_piece_is_placed(self) -> None:
        """For each candidate, the sum of `place` is its pieces times `take`."""
        for _, candidate, number, pieces in self.variables.taken:
            if pieces[0].number is not number:
                self.cp.add(total(pieces) == number * candidate.pieces)

    def _no_rank_is_slower(self) -> None:
        """In each phase, the time of each rank's shards is at most that phase's `slowest_rank`."""
        for slowest, by_rank in zip(self.slowest_rank, self.loads.ticks, strict=True):
            for ticks in by_rank:
                self.cp.add(ticks <= slowest)

    def _features_in_use(self) -> None:
        """A candidate is taken only if `uses` is true for its type and its other features."""
        needs = self.space.features.of_kind[self.space.kind]
        for menu, counts in self.variables.by_menu.items():
            for feature, used in enumerate(self.uses):
                if own := [one for one in counts if needs[one.position, feature]]:
                    self.cp.add(total(own) <= int(self.space.counts[menu]) * used)

    def _step_time(self) -> None:
        """The step covers its phases, the fixed costs and, on CPUs, a share of the mean rank."""
        space = self.space
        types = LinearExpr.weighted_sum(
            self.uses, (space.features.ms // self.tick_ms).astype(int).tolist()
        )
        rest = self.step - sum(self.slowest_rank) - types - int(space.base_ms / self.tick_ms)
        if share := int(1000 * space.contention):
            all_ranks = LinearExpr.sum([ticks for own in self.loads.ticks for ticks in own])
            self.cp.add(rest * 1000 * space.ranks.world >= share * all_ranks)
        else:
            self.cp.add(rest >= 0)

    def _device_memory(self) -> None:
        """For each rank, its shards and their caches' padding fit its device after the reserve."""
        for used, room in zip(self.loads.device_bytes, self.space.ranks.device_bytes, strict=True):
            self.cp.add(used <= int(room))

    def _host_memory(self) -> None:
        """For each host, what its ranks keep there fits it after the reserve."""
        for used, room in zip(self.loads.host_bytes, self.space.ranks.host_bytes, strict=True):
            self.cp.add(used <= int(room))

    def _shared_settings(self) -> None:
        """A collection uses one value of its setting at most."""
        for exclusive in self.space.features.exclusive:
            self.cp.add_at_most_one(self.uses[feature] for feature in exclusive)

    def _together_and_apart(self) -> None:
        """A group lies on one rank or host, and no rank holds two tables of an `apart` label."""
        # A group's possible places exclude each other, as do a label's tables on one rank.
        exclusive: dict[Window | tuple[str, int], dict[int | None, list[PieceCount]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for piece in self.variables.pieces:
            if rules := piece.candidate.rank_rules:
                for window in rules.windows:
                    exclusive[window][piece.start // window.size].append(piece)
                for label, _ in rules.apart:
                    for rank in range(piece.start, piece.start + piece.candidate.span):
                        exclusive[label, rank][rules.identity].append(piece)
        for key, sides in exclusive.items():
            if len(sides) > 1:
                self.cp.add_at_most_one(
                    self.variables.presence(pieces, f"present[{tuple(key)},{side}]")
                    for side, pieces in sides.items()
                )

    def _empty_shards_are_covered(self) -> None:
        """On CPUs, each empty shard has a piece that covers it, and none that it corrupts."""
        neighbours: dict[Hashable, list[PieceCount]] = defaultdict(list)
        for piece in self.variables.pieces:
            neighbours[piece.candidate.group, piece.start].append(piece)
        for beside in neighbours.values():
            for own in (piece for piece in beside if piece.candidate.leaves_empty):
                covering = [p for p in beside if p.candidate.covers_empty_shard(own.candidate)]
                harmed = [p for p in beside if p.candidate.corrupts_empty_shard(own.candidate)]
                placed = self.variables.presence([own], f"has[{own.number}]")
                self.cp.add(total(covering) >= 1).only_enforce_if(placed)
                self.cp.add(total(harmed) == 0).only_enforce_if(placed)

    def _exchanges_reach_every_rank(self) -> None:
        """A type that sends 16-bit outputs has a piece on every rank, or on none."""
        members: dict[Hashable, list[PieceCount]] = defaultdict(list)
        for piece in self.variables.pieces:
            if piece.candidate.exchange is not None:
                members[piece.candidate.exchange].append(piece)
        for key, pieces in members.items():
            in_use = self.variables.presence(pieces, f"exchange[{key}]")
            by_start: dict[int, list[PieceCount]] = defaultdict(list)
            for piece in pieces:
                by_start[piece.start].append(piece)
            for start in range(0, self.space.ranks.world, pieces[0].candidate.span):
                self.cp.add(total(by_start[start]) >= in_use)

    def minimise_step(self) -> None:
        self.cp.minimize(self.step)

    def minimise_step_with_margins(self) -> None:
        """Each feature in use multiplies the step by one plus its margin."""
        value, most = self.step, self._most_ticks
        for used, margin in zip(self.uses, self.space.features.margin.tolist(), strict=True):
            most = min(int(most * (1 + margin)) + 1, 2**40)
            raised = self.cp.new_int_var(0, most, f"with_margin[{used}]")
            self.cp.add(raised >= value)
            factor = round(_SHARES * (1 + margin))
            self.cp.add(_SHARES * raised >= factor * value).only_enforce_if(used)
            value = raised
        self.cp.minimize(value)

    def maximise_spare_memory(self) -> None:
        """Maximises the free bytes on the fullest device, or the fullest host of CPU ranks."""
        ranks, loads = self.space.ranks, self.loads
        pools = (
            (loads.host_bytes, ranks.host_bytes)
            if ranks.on_cpu
            else (loads.device_bytes, ranks.device_bytes)
        )
        spare = self.cp.new_int_var(0, int(pools[1].min()), "spare")
        for used, room in zip(*pools, strict=True):
            self.cp.add(used + spare <= int(room))
        self.cp.maximize(spare)

    def minimise_complexity(self, offloading_first: bool) -> None:
        """Minimises shards, then sharding types. Offloaded tables count first or last."""
        taken, tables = self.variables.taken, len(self.space.menu_of)
        by_type: dict[str, list[CandidateCount]] = defaultdict(list)
        for one in taken:
            by_type[one.candidate.sharding_type].append(one)
        per_type = 1 if offloading_first else tables + 1
        per_shard = per_type * (len(by_type) + 1)
        most_shards = int(np.max(self.space.pieces * self.space.span)) * tables
        per_offload = per_shard * (most_shards + 1) if offloading_first else 1
        weights = [per_shard * c.shards + per_offload * c.offloaded for _, c, _, _ in taken]
        types = sum(self.variables.presence(own, f"type[{kind}]") for kind, own in by_type.items())
        counts = [one.number for one in taken]
        self.cp.minimize(LinearExpr.weighted_sum(counts, weights) + per_type * types)

    def solution(self, solver: cp_model.CpSolver) -> Solution:
        layout = layout_of(self.space, *self.variables.read(solver), self.tick_ms)
        return layout.solution(layout.used())

    def _name(self, part: Phase | Feature) -> str:
        """The name of a phase's `slowest_rank`, or of a feature's `uses`."""
        what, collection, value = part
        where = "" if collection is None else f"collection={self._collections.index(collection)},"
        if isinstance(part, Feature):
            if what == "setting":
                return f"setting[{collection},{value}]"
            return f"uses[{where}{value or what}]"
        if what == "all":
            return "slowest_rank"
        return (
            f"slowest_rank[{'level' if part == LEVEL else what}{f',{where}{value}' * bool(value)}]"
        )
