"""Tests whether a candidate would fit in the memory of an otherwise empty cluster."""

import operator
from collections.abc import Sequence

import numpy as np

from planner.candidates.candidate import DEVICE, Candidate, Menu, Shortfall
from planner.problem.arrays import Ints
from planner.problem.problem import Cluster


class MemoryFit:
    def __init__(self, cluster: Cluster) -> None:
        self._device = np.array(cluster.usable_device_bytes())
        self._least_device = int(self._device.min())
        self._host = cluster.usable_host_bytes()
        self._all_hosts, self._largest_host = sum(self._host), max(self._host)
        self._local = cluster.local_world_size

    def narrowed(self, menu: Menu) -> Menu:
        """The menu with only the candidates that fit, or with a shortfall if none does."""
        fitting = [candidate for candidate in menu.candidates if self._fits(candidate)]
        if not fitting:
            shortfall = self._shortfall(menu.candidates) if menu.candidates else None
            return Menu(menu.tables, [], menu.reasons, shortfall)
        device = [candidate.device_bytes * candidate.pieces for candidate in fitting]
        host = [candidate.host_bytes * candidate.pieces for candidate in fitting]
        least = (min(device), min(host), min(map(operator.add, device, host)))
        return Menu(menu.tables, fitting, menu.reasons, None, least)

    def _fits(self, candidate: Candidate) -> bool:
        if candidate.host_bytes and self._host_missing(candidate) > 0:
            return False
        return (
            candidate.largest_shard * candidate.pieces <= self._least_device
            or np.sort(self._places(candidate))[-self._most_sites(candidate) :].sum()
            >= candidate.pieces
        )

    def _shortfall(self, candidates: Sequence[Candidate]) -> Shortfall:
        """What the candidate that comes closest to fitting lacks."""
        missing, memory, closest = min(
            (
                max((self._device_missing(c), "device", c), (self._host_missing(c), "host", c))
                for c in candidates
            ),
            key=lambda found: found[0],
        )
        return Shortfall(missing, memory, f"{closest.sharding_type}:{closest.kernel}")

    def _sites(self, candidate: Candidate) -> Ints:
        """The usable bytes on each rank of each site (run of ranks) that a piece may take."""
        room = self._device.reshape(-1, candidate.span)
        rank_rules = candidate.rank_rules
        return room[rank_rules.sites(candidate.span, len(self._device))] if rank_rules else room

    def _most_sites(self, candidate: Candidate) -> int:
        world, rank_rules = len(self._device), candidate.rank_rules
        return (
            rank_rules.most_sites(candidate.span, world) if rank_rules else world // candidate.span
        )

    def _places(self, candidate: Candidate) -> Ints:
        """How many of the candidate's pieces each of its sites can hold."""
        needs = candidate.bytes_by_rank(DEVICE)
        copies = self._sites(candidate) // np.maximum(needs, 1)
        return np.asarray(np.where(needs > 0, copies, candidate.pieces).min(axis=1))

    def _device_missing(self, candidate: Candidate) -> int:
        sites = self._most_sites(candidate)
        stacked = candidate.bytes_by_rank(DEVICE) * -(-candidate.pieces // sites)
        missing = np.sort((stacked - self._sites(candidate)).max(axis=1))
        return int(missing[min(candidate.pieces, sites) - 1])

    def _host_missing(self, candidate: Candidate) -> int:
        missing = candidate.host_bytes * candidate.pieces - self._all_hosts
        if candidate.span <= self._local:
            stacked = (
                -(-candidate.pieces // self._most_sites(candidate)) if candidate.rank_rules else 1
            )
            return max(missing, candidate.host_bytes * stacked - self._largest_host)
        return missing
