"""The master model, in which CP-SAT picks every table's sharding type and kernel.

It counts pieces by class of hosts and names no rank. Sizes are rounded down, and every valid plan
of its candidates satisfies it, so its bound is a proof. docs/solver.md states it in words.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ortools.sat.python import cp_model
from ortools.sat.python.cp_model import LinearExpr

from planner.candidates.rank_rules import regions_of
from planner.cost.phases import ACTIVITIES, Phase
from planner.problem.arrays import Bools, Floats, Ints
from planner.solver.cuts import COARSE_FUNCTIONS, Cut, rescaled
from planner.solver.parameters import Parameters
from planner.solver.pooled import open_classes, shards_by_class
from planner.solver.selection import Selection
from planner.solver.shortlist import Bundles
from planner.solver.space import Space

# The integer units in a step and in the largest memory. Sums over all ranks get `_FINE` times more.
_UNITS, _FINE = 10**5, 16
# The step is a multiple of so many units, or CP-SAT would shorten it by one unit at a time.
_COARSE = 50
# A bundle spreads over the classes of hosts in so many parts.
_PARTS = 16
# `large_shards_stack` rounds sizes down to powers of this.
_SIZE_RATIO = 1.2
# With several classes, `largest_piece_fits` spends a Boolean only on a piece of this share or more.
_NOTABLE_PIECE = 0.2
# What an objective minimises outweighs its tie-break by this factor.
_OVER_TIE_BREAK = 500
# Ratios of two times are whole multiples of one over this, and no larger than it.
_RATE = 1024


class Master:
    """The CP-SAT model that picks candidates and classes of hosts, but no ranks."""

    def __init__(
        self,
        space: Space,
        bundles: Bundles,
        unit_ms: float,
        cutoff_ms: float,
        cuts: Iterable[Cut],
        parameters: Parameters,
    ) -> None:
        """Builds the model. `unit_ms` is about the expected step, and `cutoff_ms` its limit."""
        self.cp, self.space, self._parameters = cp_model.CpModel(), space, parameters
        self._bundles, self._cuts, self.ms = bundles, cuts, unit_ms / _UNITS
        self.cutoff_ms = cutoff_ms
        self._dimensions = [*space.phases, None]
        self._measure()
        self._make_variables(int(cutoff_ms / self.ms) + 1)
        for constraint in (
            self._one_candidate_for_each_table,
            self._features_are_paid_for,
            self._every_piece_has_a_class,
            self._mean_load_fits,
            self._room_is_what_wide_pieces_leave,
            self._hot_row_blocks_fit,
            self._largest_piece_fits,
            self._mean_piece_fits,
            self._large_shards_stack,
            self._shards_pack,
            self._busy_shards_displace_outputs,
            self._pins_and_groups_fit,
            self._exchanges_reach_every_rank,
        ):
            constraint()

    def _measure(self) -> None:
        """Puts the sizes into units, and works out what one unit of each variable stands for."""
        space, (variable, single), ranks = self.space, self._bundles, self.space.ranks
        self._classes = range(len(ranks.class_size))
        self._sizes = ranks.class_size.tolist()
        self._first_rank = np.unique(ranks.host_class, return_index=True)[1].tolist()
        memory = np.maximum([ranks.device_bytes.max(), ranks.host_bytes.max()], 1) / _UNITS
        self._unit = np.append(np.full(space.device, self.ms), memory)
        # By dimension, candidate and class.
        self._least, self._mean, self._most = (
            np.array([space.sizes(costs, d) / unit for d, unit in enumerate(self._unit)])
            for costs in (space.least, space.mean, space.most)
        )
        self._wide, self._shards = space.world_wide, shards_by_class(space)
        # By candidate and class: whether a piece lies on all of its ranks.
        self._covers = self._wide[:, None] | (space.span[:, None] == ranks.class_size)
        self._large = (self._most >= self._parameters.small_shard * _UNITS) & ~self._covers
        # By candidate: the tables in one unit of `take`. By variable: one of its candidates.
        self._tables = np.where(single, 1, space.counts)[space.menu]
        self._example = first = np.unique(variable, return_index=True)[1]
        self._count = np.where(single, space.counts, 1)[space.menu[first]]
        self._is_single = single[space.menu[first]]
        spread = np.where(self._is_single, space.pieces[first], _PARTS)
        self._parts = np.where(self._wide[first] | (len(self._classes) == 1), 1, spread)
        # The variables of each menu that is in no bundle, and of each bundle.
        own = (sorted(variable[a:b].tolist()) for a, b in pairwise(space.edges.tolist()))
        self._choices = [np.array(one) for one in dict.fromkeys(map(tuple, own))]

    def _make_variables(self, most_step: int) -> None:
        cp, space, ranks = self.cp, self.space, self.space.ranks
        self.uses = np.array([cp.new_bool_var(f"uses[{one}]") for one in space.features.names])
        # A bundle goes by its first menu.
        names = [
            f"{menu},{one.sharding_type}:{one.kernel},width={one.width}"
            for menu, one in zip(
                space.menu[self._example], space.candidates[self._example], strict=True
            )
        ]
        self.take: NDArray[Any] = np.empty(len(self._count), dtype=object)
        self._piece_size = self._largest(self._most.max(axis=(0, 2)) * ~self._wide)
        # CP-SAT branches in this order, so the largest pieces come first. numpy's default sort
        # would order equal ones differently on each kind of processor.
        for v in np.argsort(-self._piece_size, kind="stable").tolist():
            self.take[v] = cp.new_int_var(0, int(self._count[v]), f"take[{names[v]}]")
        self.put = np.repeat(self.take[:, None], len(self._classes), axis=1)
        if len(self._classes) > 1:
            is_open = np.array([self._largest(one) for one in open_classes(space).T]).T > 0
            for v, k in product(np.flatnonzero(~self._wide[self._example]), self._classes):
                most = int(self._count[v] * self._parts[v] * is_open[v, k])
                self.put[v, k] = cp.new_int_var(0, most, f"put[{names[v]},{k}]")
        self.phase_time = [cp.new_int_var(0, most_step, f"time[{one}]") for one in space.phases]
        # The memory that every device, or every host of CPU ranks, keeps free.
        self.spare = cp.new_int_var(0, 0, "spare")
        self._device = np.ceil(ranks.largest_device / self._unit[space.device]).astype(int).tolist()
        self.room = {
            (d, k): cp.new_int_var(
                0,
                _UNITS if d == space.device else most_step,
                f"room[{self._dimensions[d] or 'memory'},{k}]",
            )
            for d, k in product(range(space.device + 1), self._classes)
            if self._mean[d, ~self._covers[:, k], k].any()
        }
        time = self._mean[: space.device].sum(axis=0) * self._shards / ranks.world
        self._mean_time = [time[:, k] for k in self._classes]
        contention = sum(self._total(time[:, k] * space.contention, k) for k in self._classes)
        self.step = _COARSE * cp.new_int_var(0, most_step // _COARSE, "step")
        fixed = _dot(space.features.ms / self.ms, self.uses) + int(space.base_ms / self.ms)
        # A phase's whole units can exceed its true time by one, and the step is rounded down.
        exact = sum(self.phase_time) - len(space.phases) + fixed + contention
        cp.add(exact < self.step + _COARSE)

    def _one_candidate_for_each_table(self) -> None:
        for choices in self._choices:
            self.cp.add(LinearExpr.sum(list(self.take[choices])) == int(self._count[choices[0]]))

    def _features_are_paid_for(self) -> None:
        """A candidate needs its type and its other features. Some features exclude each other."""
        features = self.space.features
        self._needs = np.zeros((len(self.take), len(self.uses)), dtype=bool)
        np.logical_or.at(self._needs, self._bundles.variable, features.of_kind[self.space.kind])
        for choices in self._choices:
            for feature in np.flatnonzero(self._needs[choices].any(axis=0)):
                taken = LinearExpr.sum(list(self.take[choices[self._needs[choices, feature]]]))
                self.cp.add(taken <= int(self._count[choices[0]]) * self.uses[feature])
        for exclusive in features.exclusive:
            self.cp.add_at_most_one(self.uses[exclusive])

    def _every_piece_has_a_class(self) -> None:
        """A world-wide piece lies on all classes. Any other goes to one."""
        for v in np.flatnonzero(~self._wide[self._example]) if len(self._classes) > 1 else ():
            self.cp.add(LinearExpr.sum(list(self.put[v])) == int(self._parts[v]) * self.take[v])

    def _mean_load_fits(self) -> None:
        """A class's mean rank is within each phase's time, and the class within its memory."""
        space, ranks = self.space, self.space.ranks
        for d, k in product(range(space.device + 2), self._classes):
            size, limit = self._sizes[k], self._limit(d, k)
            if d >= space.device:
                memory = int(np.ceil(ranks.class_memory[d - space.device, k] / self._unit[d]))
                pools = size // ranks.local * ranks.on_cpu if d > space.device else size
                limit, size = memory - pools * self.spare * (ranks.on_cpu == (d > space.device)), 1
            load = self._total(_FINE * self._mean[d, :, k] * self._shards[:, k], k)
            self.cp.add(load <= _FINE * size * limit)

    def _room_is_what_wide_pieces_leave(self) -> None:
        """Pieces that cover a whole class leave no rank more than `room` for the others."""
        self._left = {}
        for (d, k), room in self.room.items():
            taken = self._total(
                _FINE * self._least[d, :, k] * self.space.pieces * self._covers[:, k], k
            )
            self._left[d, k] = _FINE * self._limit(d, k) - taken
            self.cp.add(_FINE * room <= self._left[d, k] + _FINE - 1)

    def _hot_row_blocks_fit(self) -> None:
        """Under skew, rank 0's row blocks and each table's hottest fit each phase's time."""
        space, k = self.space, self.space.ranks.host_class[0]
        margin = self._parameters.small_shard * _UNITS / len(space.menus)
        for d, time in enumerate(self.phase_time):
            if (hot := self._wide & (self._most[d, :, k] > self._mean[d, :, k] + margin)).any():
                first = space.sizes(space.first, d)[:, k] / self.ms
                self.cp.add(self._taken(first * space.pieces * self._wide) <= time)
                peaks = self._largest(self._most[d].min(axis=1) * space.pieces * hot)
                for choices in self._choices:
                    self.cp.add(
                        _dot(peaks[choices] / self._count[choices], self.take[choices]) <= time
                    )

    def _largest_piece_fits(self) -> None:
        """A taken piece fits `room`, as do those of its table that must share its rank."""
        stacked = -(-self.space.pieces // self.space.sites) if len(self._classes) == 1 else 1
        present: dict[tuple[int, int], cp_model.IntVar] = {}
        only_one = self._count * self._parts == 1
        for (d, k), room in self.room.items():
            need = self._largest(self._most[d, :, k] * self._large[d, :, k] * stacked)
            notable = self._is_single & (need >= _NOTABLE_PIECE * _UNITS * (len(self._classes) > 1))
            for choices in self._choices:
                if not len(large := choices[need[choices] > 0]):
                    continue
                if len(whole := large[only_one[large]]):
                    self.cp.add(_dot(need[whole], self.put[whole, k]) <= room)
                for v in large[notable[large] & ~only_one[large]].tolist():
                    if (v, k) not in present:
                        present[v, k] = self.cp.new_bool_var(f"present[{v},{k}]")
                        most = int(self._count[v] * self._parts[v])
                        self.cp.add(self.put[v, k] <= most * present[v, k])
                    self.cp.add(int(need[v]) * present[v, k] <= room)

    def _mean_piece_fits(self) -> None:
        """A phase lasts as long as a table's mean piece, however its pieces spread over classes."""
        for d, time in enumerate(self.phase_time) if len(self._classes) > 1 else ():
            sizes = self._most[d] * self._large[d]
            if not sizes.any():
                continue
            rest = self.cp.new_int_var(0, time.domain.max(), f"rest[{d}]")
            wide = self._least[d].min(axis=1) * self.space.pieces * self._wide
            self.cp.add(rest + self._taken(wide) <= time)
            shares = np.transpose([self._largest(one) for one in sizes.T])
            shares *= (self._is_single / self._count / self._parts)[:, None]
            for choices in self._choices:
                if shares[choices].any():
                    self.cp.add(_dot(shares[choices].ravel(), self.put[choices].ravel()) <= rest)

    def _large_shards_stack(self) -> None:
        """Of the n shards that have some size or more, one of r ranks gets ceil(n / r)."""
        rungs = np.floor(np.log(np.maximum(self._least, 1)) / np.log(_SIZE_RATIO))
        large = self._large & (self._least >= self._parameters.small_shard * _UNITS)
        stacks = [
            (rung, d, k) for d, k in self.room for rung in set(rungs[d, large[d, :, k], k].tolist())
        ]
        larger: dict[tuple[int, int], LinearExpr] = {}
        most = self._parameters.stack_sizes // len(self._classes)
        for rung, d, k in sorted(stacks, reverse=True)[:most]:
            own, name = large[d, :, k] & (rungs[d, :, k] == rung), f"[{d},{k},{rung:g}]"
            ranks = self._sizes[k]
            shards = self.cp.new_int_var(0, _UNITS * ranks, f"shards{name}")
            depth = self.cp.new_int_var(0, _UNITS, f"depth{name}")
            self.cp.add(shards == larger.get((d, k), 0) + self._total(self._shards[:, k] * own, k))
            self.cp.add(shards <= ranks * depth)
            self.cp.add(int(self._least[d, own, k].min()) * depth <= self.room[d, k])
            larger[d, k] = shards

    def _shards_pack(self) -> None:
        """Large shards pack into the devices, and into the room of each cut."""
        space, resolution = self.space, 1200
        devices = [
            Cut(None, self._first_rank[k], self._sizes[k], room, function)
            for k, room in enumerate(space.ranks.largest_device.tolist())
            for function in range(COARSE_FUNCTIONS)
        ]
        for name, rank, size, room, function in (*devices, *self._cuts):
            k = int(space.ranks.host_class[rank])
            if name not in self._dimensions or size != self._sizes[k]:
                continue
            d = self._dimensions.index(name)
            most = int(np.ceil(room / self._unit[d]))
            shares = rescaled(self._least[d, :, k] / max(most, 1))[function]
            shares *= self._shards[:, k] * self._large[d, :, k]
            if shares @ space.counts[space.menu] > size:
                tight = self.cp.new_bool_var(f"tight[{d},{k},{most},{function}]")
                self.cp.add(self.room[d, k] > most).only_enforce_if(~tight)
                packed = self._total(resolution * shares, k)
                self.cp.add(packed <= resolution * size).only_enforce_if(tight)

    def _busy_shards_displace_outputs(self) -> None:
        """A rank whose lookups a busy shard fills has no time for its share of the outputs.

        Outputs bring lookups with them, at no less than some rate. A shard's other lookups are its
        excess. A rank with a full share of outputs has `slack` left for that, and any excess beyond
        the slack displaces outputs to the other ranks.
        """
        space, parameters = self.space, self._parameters
        sent_in = space.dimensions[:, ACTIVITIES.index("outputs")]
        for (d, k), room in self.room.items():
            if self._dimensions[d] != Phase("lookups"):
                continue
            lookups = self._least[d, :, k] * ~self._covers[:, k]
            outputs = self._least[sent_in, range(len(lookups)), k] * (lookups > 0)
            rates = np.zeros(space.device, dtype=np.int64)
            for phase in np.unique(sent_in[outputs > 0]).tolist():
                own = (sent_in == phase) & (outputs > 0)
                rates[phase] = _RATE * (lookups[own] / outputs[own]).min(initial=_RATE)
            brought = outputs * rates[sent_in] / _RATE
            excess = self._largest(lookups - brought) * self._is_single
            excess[excess < parameters.small_shard * _UNITS / 2] = 0
            busiest = sorted(self._choices, key=lambda choices: -excess[choices].max())
            busiest = [one for one in busiest[: parameters.largest_tables] if excess[one].any()]
            if not busiest:
                continue
            slack = self.cp.new_int_var(0, room.domain.max(), f"slack[{k}]")
            with_outputs = sum(
                rate * self.room[j, k] for j, rate in enumerate(rates.tolist()) if rate
            )
            self.cp.add(_RATE * (room - slack - 1) <= with_outputs)
            displaced = sum(self._beyond(slack, excess, choices, k) for choices in busiest)
            load = self._total(brought * self._shards[:, k], k) + displaced
            self.cp.add(load <= self._sizes[k] * (room - slack))

    def _beyond(
        self, slack: cp_model.IntVar, sizes: Floats, choices: Ints, host_class: int
    ) -> cp_model.IntVar:
        """A variable for the total by which one menu's shards in a class each exceed `slack`.

        It is at least the size of any n shards of each table, less n times the slack.
        """
        most = self._sizes[host_class] * slack.domain.max()
        beyond = self.cp.new_int_var(0, most, f"beyond[{choices[0]},{host_class}]")
        choices = choices[sizes[choices] > 0]
        shards, tables = self._shards[self._example[choices], host_class], self._count[choices[0]]
        for n in np.unique(shards).tolist():
            first_n = sizes[choices] * np.minimum(shards, n) / self._parts[choices]
            total = _dot(first_n, self.put[choices, host_class])
            self.cp.add(total - n * int(tables) * slack <= beyond)
        return beyond

    def _pins_and_groups_fit(self) -> None:
        """Pinned and grouped tables fit their few ranks, and tables apart have enough of them."""
        space, ranks = self.space, self.space.ranks
        for menus, pins, size in regions_of([menu.rank_rules for menu in space.menus]):
            members = np.isin(space.menu, menus)
            there = np.bincount(ranks.host_class[sorted(pins)] if pins else ranks.host_class)
            for (d, k), room in self.room.items():
                own = members & ~self._covers[:, k]
                load = self._total(self._mean[d, :, k] * self._shards[:, k] * own, k)
                self.cp.add(load <= min(size, int(there[k : k + 1].sum())) * room)
        apart: dict[str, list[int]] = defaultdict(list)
        for index, menu in enumerate(space.menus):
            for label, _ in menu.rank_rules.apart if menu.rank_rules else ():
                apart[label].append(index)
        for menus in apart.values():
            self.cp.add(self._taken(space.span * np.isin(space.menu, menus)) <= ranks.world)

    def _exchanges_reach_every_rank(self) -> None:
        """A type that sends 16-bit outputs has at least as many shards as there are ranks."""
        space, members = self.space, defaultdict[Hashable, list[int]](list)
        for index, candidate in enumerate(space.candidates):
            if candidate.exchange is not None:
                members[candidate.exchange].append(index)
        for key, own in members.items():
            shards = self._taken(space.pieces * space.span * np.isin(range(len(space.menu)), own))
            used = self.cp.new_bool_var(f"exchange[{key}]")
            self.cp.add(shards >= space.ranks.world).only_enforce_if(used)
            self.cp.add(shards == 0).only_enforce_if(~used)

    def near(self, values: Floats) -> cp_model.CpModel:
        """A copy without the features and the smaller tables' choices whose `values` are 0."""
        by_size = sorted(self._choices, key=lambda choices: -self._piece_size[choices].max())
        smaller = (self.put[one].ravel() for one in by_size[self._parameters.largest_tables :])
        model = self.cp.clone()
        for variable in chain(self.uses, *smaller):
            if values[variable.index] < 1e-6:
                model.get_int_var_from_proto_index(variable.index).domain = cp_model.Domain(0, 0)
        return model

    def types_are_new(self, tried: Iterable[Bools]) -> None:
        """Requires the set of features in use to differ from each set in `tried`."""
        for features in tried:
            pairs = zip(self.uses, features.tolist(), strict=True)
            self.cp.add_bool_or([~used if before else used for used, before in pairs])
        for feature, used in enumerate(self.uses):
            self.cp.add(_dot(self._needs[:, feature], self.take) >= used)

    def minimise_step(self) -> None:
        self.cp.minimize(self.step)

    def minimise_step_with_margins(self) -> None:
        """Minimises step plus margins. Less total time breaks ties, as it is easier to place."""
        margins = _dot(self.space.features.margin * _UNITS, self.uses)
        total = sum(self._total(time, k) for k, time in enumerate(self._mean_time))
        self.cp.minimize(_OVER_TIE_BREAK * (self.step + margins) + total)

    def minimise_cost(self, of_type: float) -> None:
        """Minimises `Space.cost`, plus `of_type` for each type in use. The step breaks ties."""
        is_type = np.array([feature.name == "type" for feature in self.space.features.names])
        scale = _UNITS * _OVER_TIE_BREAK
        types = _dot(is_type * of_type * scale, self.uses)
        self.cp.minimize(self._taken(self.space.cost * scale) + types + self.step)

    def maximise_spare_memory(self) -> None:
        self.spare.domain = cp_model.Domain(0, _UNITS)
        self.cp.minimize(self.step - _OVER_TIE_BREAK * self.spare)

    def selection(self, solver: cp_model.CpSolver) -> Selection:
        space, (variable, single) = self.space, self._bundles
        value = np.vectorize(solver.value, otypes=[np.int64])
        taken, put = value(self.take)[variable] * self._tables, value(self.put)
        by_menu = np.repeat(np.arange(len(taken)), taken)
        classes = np.zeros((len(by_menu), len(self._classes)), dtype=np.int64)
        if len(self._classes) > 1:
            for c in np.flatnonzero((taken > 0) & single[space.menu] & ~self._wide).tolist():
                # Dealt in turn, so that alike tables get alike shares.
                of_piece = np.repeat(self._classes, put[variable[c]])
                rows = np.searchsorted(by_menu, c) + np.arange(len(of_piece)) % taken[c]
                np.add.at(classes, (rows, of_piece), 1)
        order = np.argsort(np.argsort(space.menu_of, kind="stable"))
        phase_ms = np.array([solver.value(time) for time in self.phase_time]) * self.ms
        return Selection(
            by_menu[order],
            classes[order],
            space.ranks.host_class,
            phase_ms,
            solver.value(self.step) * self.ms,
        )

    def broken_cuts(self, solver: cp_model.CpSolver) -> Iterator[Cut]:
        """Cuts that the solution breaks, each with a room at which its shards do not pack."""
        variable = self._bundles.variable
        put = np.vectorize(solver.value, otypes=[np.int64])(self.put)
        tables = put[variable] * (self._tables / self._parts[variable])[:, None]
        for (d, k), left in self._left.items():
            large = np.flatnonzero(self._large[d, :, k] & (tables[:, k] > 0))
            rooms = max(1, solver.value(left) / _FINE) * np.geomspace(1.005, 1.5, 40)
            shares = rescaled(self._least[d, large, k] / rooms[:, None])
            fullness = shares @ (self._shards * tables)[large, k] / self._sizes[k]
            if len(broken := np.flatnonzero(fullness.max(axis=0) > 1.001)):
                for i in np.unique(broken[[0, len(broken) // 2, -1]]).tolist():
                    yield Cut(
                        self._dimensions[d],
                        self._first_rank[k],
                        self._sizes[k],
                        rooms[i] * self._unit[d],
                        int(fullness[:, i].argmax()),
                    )

    def _limit(self, dimension: int, host_class: int) -> LinearExpr:
        """The most that one rank may take in a phase, or on its device."""
        if dimension < self.space.device:
            return self.phase_time[dimension]
        return LinearExpr.affine(self.spare, self.space.ranks.on_cpu - 1, self._device[host_class])

    def _total(self, of_table: Floats | Ints, host_class: int) -> LinearExpr:
        """The sum over one class of `of_table`: by candidate, what a whole table adds."""
        weights = np.bincount(self._bundles.variable, of_table * self._tables) / self._parts
        return _dot(weights, self.put[:, host_class])

    def _taken(self, of_table: Floats | Ints) -> LinearExpr:
        """The sum over all tables of `of_table`: by candidate, what one table adds."""
        return _dot(np.bincount(self._bundles.variable, of_table * self._tables), self.take)

    def _largest(self, of_candidate: Floats | Bools) -> Floats:
        """For each variable, the largest value among its candidates."""
        largest = np.zeros(len(self._count))
        np.maximum.at(largest, self._bundles.variable, of_candidate)
        return largest


def _dot(weights: Floats | Ints | Bools, variables: NDArray[Any]) -> LinearExpr:
    """A weighted sum, with the weights rounded down."""
    whole = np.minimum(weights, 2.0**40).astype(np.int64)
    some = np.flatnonzero(whole)
    return LinearExpr.weighted_sum(variables[some].tolist(), whole[some].tolist())
