"""The moves of the local search, each of which lowers a weighted penalty on overflowing ranks."""

from collections.abc import Sequence

import numpy as np

from planner.problem.arrays import Bools, Floats, Ints
from planner.solver.engine import Engine
from planner.solver.layout import Layout
from planner.solver.sites import Sites

_LEAST_GAIN = 1e-9


class Moves:
    """Moves, swaps and reshapes a layout's pieces. Its arrays match `Layout.load`."""

    def __init__(
        self,
        layout: Layout,
        sites: Sites,
        price: Floats,
        away: Bools | None,
        engine: Engine,
        random: np.random.Generator,
    ) -> None:
        """Sets up the cost: load times `price`, plus `weight` times a penalty over `target`."""
        self.layout, self.sites, self.price = layout, sites, price
        self.weight = engine.parameters.weight_growth * (1 + price)
        self.target, self.over = np.zeros_like(price), np.zeros_like(price)
        self._space, self._engine, self._random = layout.space, engine, random
        self._ranks, self._cells = np.arange(price.shape[1]), engine.parameters.neighbourhood
        self._ranks_differ = len(self._space.ranks.class_size) > 1
        # A policy's costs, in units in which a rank's whole step costs 1.
        self._cost = self._space.cost * len(self._ranks)
        self._move_cost = np.append(self._space.move_cost * len(self._ranks), 0)
        self._away = None if away is None else np.vstack([away, np.zeros_like(away[0])])

    def measure(self) -> Floats:
        """Recomputes `over`, the load above the targets, and returns `Layout.used()`."""
        used = self.layout.used()
        self.over = used - self.target
        self._engine.charge(calls=10, cells=used.size)
        return used

    def place(self, table: int, candidate: int, shares: Sequence[tuple[Bools, int]] = ()) -> None:
        """Puts an unplaced table on its best sites. `shares` are (rank mask, piece count)."""
        space, starts = self._space, list[int]()
        pieces, span = int(space.pieces[candidate]), int(space.span[candidate])
        if span == len(self._ranks):
            self.layout.add(table, candidate, [0] * pieces)
            return
        is_open, window = self.sites.for_placing(table)
        if not (shares and is_open.all() and window == len(self._ranks)):
            shares = [(is_open, pieces)]
        self.measure()
        for allowed, count in shares:
            tables, own = np.array([table]), np.array([candidate])
            depth = min(count, -(-count * span // max(min(allowed.sum(), window), 1)) + 1)
            costs = self._piece_costs(tables, own, self.over[:, None], depth, allowed[None])[0]
            # Of equal sites it takes the emptiest, so that the largest pieces spread.
            size = self.layout.sizes(own, self._ranks, span)
            # Beyond some room, more of it must not outweigh another row's overflow.
            fullness = (size * np.maximum(self.over, -2)).sum(axis=0)
            costs += fullness.reshape(-1, span).sum(axis=1).repeat(span)
            by_window = np.sort(
                costs.reshape(depth, -1, window).transpose(1, 0, 2).reshape(-1, depth * window)
            )
            first = int(by_window[:, :count].sum(axis=1).argmin()) * window
            best = np.argsort(costs[:, first : first + window], axis=None, kind="stable")[:count]
            starts += ((first + best % window) // span * span).tolist()
        self.layout.add(table, candidate, starts)
        self.sites.note_placed(table)

    def swap(self, span: int) -> None:
        """Moves pieces of this span off overflowing sites, or swaps them with other pieces."""
        layout, world = self.layout, len(self._ranks)
        of_span = self._space.span[layout.picks] == span
        crowding = 1 + self._space.pieces[layout.picks[of_span]].sum() * span / world
        cells = self._cells / span
        full = np.flatnonzero((self.over > 0).any(axis=0).reshape(-1, span).any(axis=1)) * span
        full = self._sample(full, 1 + cells**0.5 / 2 / crowding)
        sources, ours = np.nonzero((layout.shards[full] > 0) & of_span)
        if not len(some := self._sample(np.arange(len(ours)), cells**0.5)):
            return
        sources, ours = full[sources[some]], ours[some]
        sites = self._sample(self._ranks[::span], 2 + cells / len(ours) / crowding)
        targets, theirs = np.nonzero((layout.shards[sites] > 0) & of_span)
        # A move is a swap with the empty place, table -1, that every site has.
        targets, theirs = np.append(sites[targets], sites), np.append(theirs, [-1] * len(sites))

        change = self._swap_costs(ours, sources, theirs, targets, span)
        best, gains, busy = change.argmin(axis=1), change.min(axis=1), set[int]()
        for i in np.argsort(gains, kind="stable")[: (gains < -_LEAST_GAIN).sum()].tolist():
            source, target = int(sources[i]), int(targets[best[i]])
            if source not in busy and target not in busy:
                busy |= {source, target}
                layout.move(ours[i], source, target)
                if theirs[best[i]] >= 0:
                    layout.move(theirs[best[i]], target, source)
        self._engine.charge(calls=80 + 10 * len(busy))

    def _swap_costs(
        self, ours: Ints, sources: Ints, theirs: Ints, targets: Ints, span: int
    ) -> Floats:
        """The change in total cost from swapping each of `ours` with each of `theirs`."""
        layout, picks, local = (
            self.layout,
            np.append(self.layout.picks, -1),
            self._space.ranks.local,
        )
        # The axes are a site's ranks, our pieces and their pieces.
        ours, sources, block = ours[None, :, None], sources[:, None], np.arange(span)[:, None, None]
        theirs, targets = theirs[None, None], targets[None]
        change = np.where(sources == targets, np.inf, 0.0)
        for start, leaving, coming in ((sources, ours, theirs), (targets, theirs, ours)):
            ranks = start + block
            gone = layout.padded_sizes(picks[leaving], ranks, span)
            added = layout.padded_sizes(picks[coming], ranks, span)
            over, weight, price = (
                a.take(ranks, axis=1) for a in (self.over, self.weight, self.price)
            )
            change -= (weight * self._penalty(over)).sum(axis=(0, 1))
            if self._ranks_differ:
                change += (price * added).sum(axis=(0, 1)) - (price * gone).sum(axis=(0, 1))
            rest = over - gone
            # One row at a time, and only those that can overflow, is several times faster.
            for row in np.flatnonzero(rest.max(axis=(1, 2, 3)) + added.max(axis=(1, 2, 3)) > 0):
                then = rest[row] + added[row]
                if row == layout.host and layout.has_host:
                    then = np.where(sources // local == targets // local, over[row], then)
                change += np.einsum("rab,rab->ab", self._penalty(then), weight[row])
                self._engine.charge(calls=6, cells=then.size * (1 + layout.has_caches))
            if self.sites.restricts:
                change[~self.sites.is_open(coming, ranks).all(axis=0) | np.isinf(change)] = np.inf
            if self._away is not None:
                for sign, table in ((1, coming), (-1, leaving)):
                    change += sign * (self._move_cost[picks[table]] * self._away[table, ranks]).sum(
                        axis=0
                    )
        return change

    def choose_again(self, allowed: Bools, group: Ints) -> None:
        """Takes out some tables, and puts back each one's best candidate on its best sites.

        A table may take those `allowed` candidates of its menu that share its `group`.
        """
        layout, space, world = self.layout, self._space, len(self._ranks)
        most = 1 + self._cells / 8 / world / max(1, allowed.sum() / len(space.menus))
        full = self._sample(np.flatnonzero((self.over > 0).any(axis=0)), 2)
        tables = self._sample(np.flatnonzero(layout.shards[full].any(axis=0)), most)
        others = self._sample(np.arange(len(layout.picks)), min(most, len(tables) + 1))
        tables = np.union1d(tables, others)
        picks, menus = layout.picks[tables], space.menu_of[tables]
        sizes = np.diff(space.edges)[menus]
        owner = np.repeat(np.arange(len(tables)), sizes)
        offered = np.arange(len(owner)) + (space.edges[menus] - sizes.cumsum() + sizes)[owner]
        kept = (offered == picks[owner]) | allowed[offered] & (
            group[offered] == group[picks][owner]
        )
        owner, offered = owner[kept], offered[kept]

        shards = layout.shards[:, tables].T
        held = layout.padded_sizes(picks[:, None], self._ranks[None], world) * shards
        now = self.over[:, None]
        penalty = self.weight[:, None] * (self._penalty(now) - self._penalty(now - held))
        saved = (penalty + self.price[:, None] * held).sum(axis=(0, 2)) + self._cost[picks]
        if self._away is not None:
            saved += (self._away[tables] * shards).sum(axis=1) * self._move_cost[picks]
        span, pieces = space.span[offered], space.pieces[offered]
        is_open = self.sites.is_open(tables[owner, None], self._ranks[None])
        depth = int(np.minimum(pieces, -(-pieces * span // is_open.sum(axis=1).clip(1)) + 1).max())
        costs = self._piece_costs(tables[owner], offered, (now - held)[:, owner], depth, is_open)
        costs = costs.reshape(len(offered), -1)
        cheapest = np.sort(costs)[:, : pieces.max()].cumsum(axis=1)[range(len(offered)), pieces - 1]
        change = cheapest + self._cost[offered] - saved[owner]

        busy, done = np.zeros(world, dtype=bool), set[int]()
        for i in np.argsort(change, kind="stable")[: (change < -_LEAST_GAIN).sum()].tolist():
            if (table := int(tables[owner[i]])) in done:
                continue
            done.add(table)
            noise = _LEAST_GAIN * self._random.random(costs.shape[1])
            starts = np.argsort(costs[i] + noise, kind="stable")[: pieces[i]] % world
            touched = layout.shards[:, table] > 0
            touched[starts[:, None] + np.arange(span[i])] = True
            if not (busy & touched).any():
                busy |= touched
                layout.remove(table)
                layout.add(table, offered[i], starts.tolist())
        self._engine.charge(calls=120 + 30 * len(done))

    def move_group(self) -> None:
        """Places one group on an overflowing rank anew, and keeps that if the penalty falls."""
        layout, full = self.layout, np.asarray((self.over > 0).any(axis=0))
        groups = [one for _, one in self.sites.groups if full[layout.starts[one[0]][0]]]
        if not groups:
            return
        tables = self._random.permutation(groups[self._random.integers(len(groups))]).tolist()
        before = (self.weight * self._penalty(self.over)).sum()
        old = [layout.remove(table) for table in tables]
        for table, (candidate, _) in zip(tables, old, strict=True):
            self.place(table, candidate)
        self.measure()
        if (self.weight * self._penalty(self.over)).sum() >= before:
            for table, (candidate, starts) in zip(tables, old, strict=True):
                layout.remove(table)
                layout.add(table, candidate, starts)
        for table in tables:
            self.sites.note_placed(table)

    def _piece_costs(
        self, tables: Ints, candidates: Ints, over: Floats, depth: int, is_open: Bools
    ) -> Floats:
        """By candidate, depth and first rank: the cost of a first, second, ... piece there."""
        ranks, span = self._space.ranks, self._space.span[candidates]
        size = self.layout.padded_sizes(candidates[:, None], self._ranks[None], span.max())
        costs, stack = (
            np.zeros((len(candidates), depth, ranks.world)),
            np.arange(depth + 1)[:, None],
        )
        reach = over.max(axis=(1, 2)) + depth * size.max(axis=(1, 2))
        for row in np.flatnonzero(reach > 0):
            penalty = self._penalty(over[row, :, None] + stack * size[row, :, None])
            costs += (penalty[:, 1:] - penalty[:, :-1]) * self.weight[row]
            self._engine.charge(calls=8, cells=2 * penalty.size)
        linear = np.where(is_open, (self.price[:, None] * size).sum(axis=0), np.inf)
        if self._away is not None:
            linear += self._away[tables] * self._move_cost[candidates, None]
        costs += linear[:, None]
        for wide in {ranks.local, ranks.world} - {1}:
            if (own := span == wide).any():
                summed = costs[own].reshape(own.sum(), depth, -1, wide).sum(axis=-1)
                costs[own] = np.inf
                costs[own, :, ::wide] = summed
        self._engine.charge(calls=40, cells=len(size) * linear.size)
        return np.asarray(costs)

    def _penalty(self, over: Floats) -> Floats:
        over = np.maximum(over, 0)
        penalty = over * self._engine.parameters.steepness
        penalty += 1
        penalty *= over
        return penalty

    def _sample(self, items: Ints, most: float) -> Ints:
        return items if len(items) <= most else self._random.permutation(items)[: int(most)]
