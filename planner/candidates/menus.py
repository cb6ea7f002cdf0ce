"""Groups alike tables, and gives each group the candidates that are worth a search."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from hardware_profiles.units import format_size
from planner.candidates.candidate import Candidate, Menu
from planner.candidates.legal import Option, Request, options_of
from planner.candidates.pricing import leaves_empty, priced
from planner.cost.batch import Ints
from planner.problem import Cluster, Problem
from planner.traits import Traits, feature_names


def menus_of(problem: Problem, traits: Sequence[Traits], last_resort: bool) -> list[Menu]:
    """`last_resort` adds candidates that are used only when no plan exists without them."""
    cluster = problem.cluster
    alike: dict[Request, list[int]] = defaultdict(list)
    for index, request in enumerate(_requests(problem, traits)):
        alike[request].append(index)
    options, reasons = [], []
    for request, tables in alike.items():
        sharder = problem.sharder_of(problem.entries[tables[0]].table)
        legal, against = options_of(request, sharder, cluster, last_resort)
        options.append(legal)
        reasons.append(against)

    room = _Room(cluster)
    menus = []
    for tables, candidates, against in zip(
        alike.values(), priced(list(alike), options, cluster), reasons, strict=True
    ):
        fitting = [candidate for candidate in candidates if room.fits(candidate)]
        if len(fitting) < len(candidates):
            against.insert(0, room.shortfall([c for c in candidates if c not in fitting]))
        menus.append(Menu(tables, fitting, against))
    _drop_twins(menus, cluster, ruled=any(request.sharding_types for request in alike))
    return menus


def _requests(problem: Problem, traits: Sequence[Traits]) -> list[Request]:
    cluster = problem.cluster
    collections: dict[Hashable, list[int]] = defaultdict(list)
    for index, table in enumerate(traits):
        collections[table.collection].append(index)
    requests = {}
    for members in collections.values():
        features = [
            (name, traits[i].mean) for i in members for name in feature_names(problem.entries[i])
        ]
        uses = Counter(name for name, _ in features)
        awkward = (name for name, mean in features if "@" in name or (uses[name] > 1 and not mean))
        awkward_feature = next(awkward, None)
        beside_mean = any(traits[index].mean for index in members)
        mixed_output_dtypes = len({traits[index].output_dtype for index in members}) > 1
        position, previous = 0, None
        for index in members:
            table, rule = traits[index], problem.entries[index].rule
            gaps = [
                leaves_empty(table.rows, n) for n in (cluster.world_size, cluster.local_world_size)
            ]
            position += gaps != previous
            previous = gaps
            requests[index] = Request(
                traits=table,
                sharding_types=rule.sharding_types,
                compute_kernels=rule.compute_kernels,
                min_partition=rule.min_partition,
                wrapper=problem.entries[index].wrapper,
                beside_mean=beside_mean,
                awkward_feature=awkward_feature,
                mixed_output_dtypes=mixed_output_dtypes,
                position=position,
            )
    return [requests[index] for index in range(len(traits))]


class _Room:
    """Tests a candidate against an otherwise empty cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self._device = np.array(cluster.usable_device_bytes())
        self._least_device = int(self._device.min())
        self._host = cluster.usable_host_bytes()
        self._all_hosts, self._largest_host = sum(self._host), max(self._host)
        self._local = cluster.local_world_size

    def fits(self, candidate: Candidate) -> bool:
        return self._host_missing(candidate) <= 0 and (
            candidate.device.full * candidate.pieces <= self._least_device
            or self._places(candidate).sum() >= candidate.pieces
        )

    def shortfall(self, candidates: Sequence[Candidate]) -> str:
        """What the candidate that comes closest to fitting lacks."""
        missing, memory, closest = min(
            (
                max((self._device_missing(c), "device", c), (self._host_missing(c), "host", c))
                for c in candidates
            ),
            key=lambda found: found[0],
        )
        return (
            f"it does not fit: at best, as {closest.sharding_type}:{closest.kernel}, it lacks "
            f"{format_size(missing)} of {memory} memory after the reserve"
        )

    def _places(self, candidate: Candidate) -> Ints:
        """How many pieces each rank, host or world can hold."""
        needs = candidate.device.by_rank()
        copies = self._device.reshape(-1, candidate.span) // np.maximum(needs, 1)
        return np.asarray(np.where(needs > 0, copies, candidate.pieces).min(axis=1))

    def _device_missing(self, candidate: Candidate) -> int:
        room = self._device.reshape(-1, candidate.span)
        stacked = -(-candidate.pieces // len(room))
        missing = np.sort((candidate.device.by_rank() * stacked - room).max(axis=1))
        return int(missing[min(candidate.pieces, len(room)) - 1])

    def _host_missing(self, candidate: Candidate) -> int:
        missing = candidate.host.total * candidate.pieces - self._all_hosts
        if candidate.span <= self._local:
            return max(missing, candidate.host.total - self._largest_host)
        return missing


def _drop_twins(menus: Sequence[Menu], cluster: Cluster, ruled: bool) -> None:
    """Drops a candidate when a simpler type gives the same shards, or plainly better ones."""
    # A needy candidate may want others to join it in its type, and then twins are not equal.
    # Where no rule limits types, a table with empty shards can usually take one that needs nobody.
    wanted = {
        candidate.sharding_type
        for menu in menus
        for candidate in menu.candidates
        if candidate.exchange or (candidate.leaves_empty and (ruled or _only_needy(menu)))
    }
    for menu in menus:
        offered = {Option(c.sharding_type, c.kernel, c.width) for c in menu.candidates}
        menu.candidates = [
            candidate
            for candidate in menu.candidates
            if candidate.sharding_type in wanted or offered.isdisjoint(_simpler(candidate, cluster))
        ]


def _only_needy(menu: Menu) -> bool:
    return all(candidate.needy for candidate in menu.candidates)


def _simpler(candidate: Candidate, cluster: Cluster) -> list[Option]:
    kind, kernel, width = candidate.sharding_type, candidate.kernel, candidate.width
    simpler = []
    if kind in ("column_wise", "table_column_wise"):
        simpler.append(Option("table_wise", kernel, width))
    if kind == "table_column_wise":
        simpler.append(Option("column_wise", kernel, width))
    if kind == "grid_shard":
        simpler.append(Option("table_row_wise", kernel, width))
    if kind in ("table_row_wise", "grid_shard") and cluster.hosts == 1:
        simpler.append(Option("row_wise", kernel, width * candidate.pieces))
    return simpler
