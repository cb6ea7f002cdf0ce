"""Groups alike tables, and gives each group the candidates that are worth a search."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

from constraints.rule import named_types
from constraints.vocabulary import OFFLOADED_KERNELS, ShardingType
from planner.candidates.candidate import Candidate, Menu
from planner.candidates.legal import Option, Request, allowed_pairs_of, opened_by, options_of
from planner.candidates.memory_fit import MemoryFit
from planner.candidates.pricing import needs_companion, priced
from planner.candidates.rank_rules import rank_rules_of
from planner.candidates.shared_output import barred_types
from planner.problem.hazards import demands_data_parallel
from planner.problem.problem import Cluster, Problem
from planner.problem.traits import Traits, feature_names

_TABLES_AT_ONCE = 128
# Only so many of the largest tables are offered caches of several sizes.
_MOST_SIZED_CACHES = 200
_Alike = dict[Request, list[int]]
# By table: the types whose opt-in choices it may take, beyond those that the user named.
Opened = Mapping[int, frozenset[ShardingType]]


class MenuCache:
    """Caches each table's candidates across problems that differ in rules, memory or ranks."""

    def __init__(self, pause: Callable[[], None] = lambda: None) -> None:
        """`pause` is called between batches of tables, and may raise to stop the work."""
        self._pause = pause
        self._prices: dict[Hashable, dict[Option, Candidate]] = defaultdict(dict)
        self._legal: dict[Hashable, dict[Request, Menu]] = defaultdict(dict)
        self._fitting: dict[Hashable, dict[Request, Menu]] = defaultdict(dict)
        self._last: tuple[Problem | None, Opened, _Alike, dict[tuple[bool, bool], list[Menu]]]
        self._last = (None, {}, {}, {})
        # How many candidates were priced, listed as legal and tested for fit: a measure of work.
        self.priced = self.listed = self.fitted = 0

    def menus_of(
        self,
        problem: Problem,
        traits: Sequence[Traits],
        narrow_columns: bool,
        opened: Opened,
        offloads: bool,
    ) -> list[Menu]:
        """The problem's menus. With `offloads` False, they have no offloaded kernels.

        The last problem's menus are kept, since a search asks for them with each set of types.
        """
        if self._last[0] is not problem or self._last[1] != opened:
            self._last = (problem, opened, _alike(problem, traits, opened), {})
        _, _, alike, known = self._last
        if (narrow_columns, offloads) not in known:
            known[narrow_columns, offloads] = self.menus(problem, alike, narrow_columns, offloads)
        return known[narrow_columns, offloads]

    def menus(
        self, problem: Problem, alike: _Alike, narrow_columns: bool, offloads: bool = True
    ) -> list[Menu]:
        cluster, allowed_pairs = problem.cluster, allowed_pairs_of(problem)
        if not offloads:
            resident = tuple(
                pair for pair in allowed_pairs.used if pair[1] not in OFFLOADED_KERNELS
            )
            allowed_pairs = replace(allowed_pairs, used=resident)
        legal = self._legal[
            allowed_pairs, narrow_columns, cluster.world_size, cluster.local_world_size
        ]
        unknown = [request for request in alike if request not in legal]
        for first in range(0, len(unknown), _TABLES_AT_ONCE):
            if first:
                self._pause()
            new = {
                request: options_of(
                    request,
                    problem.sharder_of(problem.entries[alike[request][0]].table),
                    allowed_pairs,
                    cluster,
                    narrow_columns,
                )
                for request in unknown[first : first + _TABLES_AT_ONCE]
            }
            wanted = {request: options for request, (options, _) in new.items()}
            prices = self._with_prices(wanted, alike, cluster)
            for (request, (options, reasons)), known in zip(new.items(), prices, strict=True):
                legal[request] = Menu([], [known[option] for option in options], reasons)
                self.listed += len(options)

        fitting, room = self._fitting[allowed_pairs, narrow_columns, cluster], MemoryFit(cluster)
        menus = []
        for request, tables in alike.items():
            if (menu := fitting.get(request)) is None:
                menu = fitting[request] = room.narrowed(legal[request])
                self.fitted += len(legal[request].candidates)
            menus.append(replace(menu, tables=tables))
        return menus

    def _with_prices(
        self, wanted: dict[Request, list[Option]], alike: _Alike, cluster: Cluster
    ) -> list[dict[Option, Candidate]]:
        ranks = (cluster.world_size, cluster.local_world_size)
        # The key has the menu's first table, so that no two menus of a problem share candidates.
        prices = [
            self._prices[alike[r][0], r.traits, r.position, r.beside_mean, r.rank_rules, ranks]
            for r in wanted
        ]
        missing = [
            [option for option in options if option not in known]
            for options, known in zip(wanted.values(), prices, strict=True)
        ]
        for known, options, candidates in zip(
            prices, missing, priced(list(wanted), missing, cluster), strict=True
        ):
            known.update(zip(options, candidates, strict=True))
            self.priced += len(options)
        return prices


def menus_of(problem: Problem, traits: Sequence[Traits], narrow_columns: bool) -> list[Menu]:
    """The problem's menus. `narrow_columns` adds column shards narrower than `USUAL_NARROWEST`."""
    return MenuCache().menus(problem, _alike(problem, traits, {}), narrow_columns)


def _alike(problem: Problem, traits: Sequence[Traits], opened: Opened) -> _Alike:
    alike: _Alike = defaultdict(list)
    for index, request in enumerate(requests_of(problem, traits, opened)):
        alike[request].append(index)
    return alike


def requests_of(
    problem: Problem, traits: Sequence[Traits], opened: Opened | None = None
) -> list[Request]:
    named, variable_batch = problem.named_types, problem.has_variable_batch
    cluster, rank_rules = problem.cluster, rank_rules_of(problem)
    collections: dict[Hashable, list[int]] = defaultdict(list)
    for index, table in enumerate(traits):
        collections[table.collection].append(index)
    sizes = sorted((table.rows * table.dim for table in traits), reverse=True)
    least_sized = sizes[_MOST_SIZED_CACHES] + 1 if len(sizes) > _MOST_SIZED_CACHES else 0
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
        barred = {}
        if variable_batch and cluster.device != "cpu" and not traits[members[0]].sequence:
            barred = dict(zip(members, barred_types([traits[i] for i in members]), strict=True))
        position, previous = 0, None
        for index in members:
            table, entry = traits[index], problem.entries[index]
            rule, module = entry.rule, entry.table.module
            spans = (cluster.world_size, cluster.local_world_size)
            gaps = [needs_companion(table.rows, span, cluster) for span in spans]
            position += gaps != previous
            previous = gaps
            by_rule, harm = opened_by(rule, problem), table.hazards.data_parallel
            requests[index] = Request(
                traits=table,
                sharding_types=rule.sharding_types,
                compute_kernels=rule.compute_kernels,
                min_partition=rule.min_partition,
                opened=named | by_rule | (opened or {}).get(index, frozenset()),
                opened_as_stock=named_types(rule) - by_rule,
                against_data_parallel=None
                if harm and demands_data_parallel(problem, entry)
                else harm,
                release=problem.release,
                variable_batch=variable_batch,
                exact_partition=problem.exact_partition,
                sharding_group=problem.is_sharding_group,
                rank_rules=rank_rules[index],
                wrapper=entry.wrapper,
                own_sharder=module if module in problem.module_sharders else None,
                beside_mean=beside_mean,
                awkward_feature=awkward_feature,
                mixed_output_dtypes=mixed_output_dtypes,
                left_to_others=barred.get(index, frozenset()),
                position=position,
                is_large=table.rows * table.dim >= min(least_sized, sizes[0]),
            )
    return [requests[index] for index in range(len(traits))]
