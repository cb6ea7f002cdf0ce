"""The time and the bytes that the model's variables put on each rank and host."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
from ortools.sat.python import cp_model
from ortools.sat.python.cp_model import LinearExpr

from planner.candidates.candidate import CACHE_COLUMN
from planner.problem.arrays import Ints
from planner.solver.model.variables import Variables

_Terms = list[tuple[cp_model.IntVar, int]]


class Loads:
    """Linear expressions: ticks by phase and rank, bytes by rank, and bytes by host."""

    def __init__(self, variables: Variables, tick_ms: float, most_ticks: int) -> None:
        space, self._cp = variables.space, variables.cp
        ranks, device = space.ranks, space.device
        # By dimension, and by rank or host.
        self._terms: dict[tuple[int, int], _Terms] = defaultdict(list)
        world_wide: dict[int, list[tuple[cp_model.IntVar, Ints]]] = defaultdict(list)
        for position, candidate, _, pieces in variables.taken:
            costs = candidate.costs_by_rank(ranks.speed)[:, :CACHE_COLUMN]
            for dimension in np.unique(space.dimensions[position]).tolist():
                own = costs[:, space.dimensions[position] == dimension].sum(axis=1)
                sizes = (own / tick_ms if dimension < device else own).astype(np.int64)
                if candidate.span == ranks.world and dimension <= device:
                    world_wide[dimension].append((pieces[0].number, sizes))
                    continue
                per, listed = ranks.local if dimension > device else 1, sizes.tolist()
                for _, start, number in pieces if sizes.any() else ():
                    for rank in range(start, start + candidate.span):
                        self._terms[dimension, rank // per].append((number, listed[rank]))
        for dimension, wide in world_wide.items():
            most = most_ticks if dimension < device else int(ranks.device_bytes.max())
            self._add_world_wide(dimension, wide, most)
        for rank, padding in _cache_padding(variables):
            self._terms[device, rank].append((padding, 1))

        self.ticks = [self._sums(phase, ranks.world) for phase in range(device)]
        self.device_bytes = self._sums(device, ranks.world)
        self.host_bytes = self._sums(device + 1, len(ranks.host_bytes))

    def _sums(self, dimension: int, count: int) -> list[LinearExpr]:
        terms = (self._terms[dimension, index] for index in range(count))
        return [LinearExpr.weighted_sum([v for v, _ in own], [n for _, n in own]) for own in terms]

    def _add_world_wide(
        self, dimension: int, pieces: list[tuple[cp_model.IntVar, Ints]], most: int
    ) -> None:
        """Sums these pieces once for all ranks that they load alike, to keep the model small."""
        numbers, sizes = zip(*pieces, strict=True)
        distinct, of_rank = np.unique(sizes, axis=1, return_inverse=True)
        sums = []
        for index, column in enumerate(distinct.T.tolist()):
            sums.append(self._cp.new_int_var(0, most, f"world_wide[{dimension},{index}]"))
            self._cp.add(sums[-1] == LinearExpr.weighted_sum(numbers, column))
        for rank, index in enumerate(of_rank.ravel().tolist()):
            self._terms[dimension, rank].append((sums[index], 1))


def _cache_padding(variables: Variables) -> list[tuple[int, cp_model.IntVar]]:
    """For each rank and kernel: the bytes that widen its cached rows to the widest of them."""
    cp, room = variables.cp, variables.space.ranks.device_bytes
    # By kernel and rank, then by width: the terms of the cache's bytes a column.
    caches: dict[tuple[Hashable, int], dict[int, list[LinearExpr]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for candidate, start, count in variables.pieces:
        if candidate.cached:
            for rank, size in enumerate(candidate.bytes_by_rank(CACHE_COLUMN).tolist(), start):
                if size:
                    caches[candidate.group, rank][candidate.width].append(count * size)

    padding = []
    for number, ((_, rank), terms) in enumerate(caches.items()):
        if len(terms) == 1:
            continue
        columns = {width: LinearExpr.sum(terms[width]) for width in sorted(terms)}
        name = f"cache={number},rank={rank}"
        padded = cp.new_int_var(0, int(room[rank]), f"padding[{name}]")
        padding.append((rank, padded))
        for widest in list(columns)[1:]:
            present = cp.new_bool_var(f"cached[{name},width={widest}]")
            cp.add(columns[widest] == 0).only_enforce_if(~present)
            needed = [(widest - width) * columns[width] for width in columns if width < widest]
            cp.add(padded >= LinearExpr.sum(needed)).only_enforce_if(present)
    return padding
