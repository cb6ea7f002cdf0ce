"""Says in the user's terms why a problem has no plan."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from constraints.errors import some_of
from hardware_profiles.units import format_size
from planner.candidates.candidate import Candidate, Menu
from planner.candidates.pricing import BY_ROWS_WITH_MEAN
from planner.problem import Problem


def evident_conflicts(problem: Problem, menus: Sequence[Menu], in_order: bool) -> list[str]:
    """Conflicts that need no search. Each alone proves that there is no plan."""
    return list(_tables_without_candidates(problem, menus)) or [
        *_switch_conflicts(problem, menus),
        *_unsheltered_tables(problem, menus, in_order),
        *_memory_shortfall(problem, menus),
    ]


def packing_conflicts(problem: Problem, menus: Sequence[Menu]) -> list[str]:
    """What to say when only the search could show that there is no plan."""
    largest = sorted(
        menus, key=lambda menu: -min(c.device.full + c.host.full for c in menu.candidates)
    )
    conflicts = [
        f"The allowed shards cannot be arranged within memory and the rules. The largest are "
        f"those of {_names(problem, largest)}. {_MEMORY_REMEDY}"
    ]
    candidates = [candidate for menu in menus for candidate in menu.candidates]
    for applies, limit in (
        (any(c.switch and not _is_sequence(c) for c in candidates), _MEAN_LIMIT),
        (any(c.switch and _is_sequence(c) for c in candidates), _WIDTH_LIMIT),
        (any(c.leaves_empty for c in candidates), _EMPTY_LIMIT),
        (any(c.exchange for c in candidates), _OUTPUT_LIMIT),
    ):
        if applies:
            conflicts.append(f"This limit may take part: {limit}.")
    return conflicts


_MEMORY_REMEDY = "Allow more sharding types or kernels, lower the reserve, or add memory."
_MEAN_LIMIT = (
    "a mean-pooled table that is split by rows makes torchrec compute wrong outputs for every "
    "table of its collection that is not row_wise or table_row_wise"
)
_WIDTH_LIMIT = "the column_wise shards of an EmbeddingCollection must all have one width"
_EMPTY_LIMIT = (
    "an empty row shard crashes FBGEMM unless a larger table with the same sharding type, dtype, "
    "pooling and settings has rows on that rank (on a CPU it must come later in the "
    "collection, and all such later tables must have the empty shard's width)"
)
_OUTPUT_LIMIT = (
    "with a 16-bit output_dtype and no quantised communication, each sharding type in use needs "
    "a shard on every rank, as row_wise and data_parallel always have"
)


def _tables_without_candidates(problem: Problem, menus: Sequence[Menu]) -> Iterator[str]:
    for menu in menus:
        if menu.candidates:
            continue
        rule = problem.entries[menu.tables[0]].rule
        limits = [
            f"{field}={list(value) if isinstance(value, tuple) else value}"
            for field in ("sharding_types", "compute_kernels", "min_partition", "enforce_hbm")
            if (value := getattr(rule, field))
        ]
        remedy = f" Relax its rule: {', '.join(limits)}." if limits else ""
        yield f"{_names(problem, [menu])} cannot be placed: {'; '.join(menu.reasons)}.{remedy}"


def _switch_conflicts(problem: Problem, menus: Sequence[Menu]) -> Iterator[str]:
    bound: dict[Hashable, list[tuple[Menu, set[int]]]] = defaultdict(list)
    for menu in menus:
        switches = [candidate.switch for candidate in menu.candidates if candidate.switch]
        if len(switches) == len(menu.candidates):
            bound[switches[0][0]].append((menu, {value for _, value in switches}))
    for members in bound.values():
        if set.intersection(*(values for _, values in members)):
            continue
        if _is_sequence(members[0][0].candidates[0]):
            yield (
                f"{_names(problem, [menu for menu, _ in members])} must be column_wise with no "
                f"width in common, but {_WIDTH_LIMIT}. Relax their sharding_types or min_partition."
            )
            continue
        by_rows = [menu for menu, values in members if values == {BY_ROWS_WITH_MEAN}]
        others = [menu for menu, values in members if BY_ROWS_WITH_MEAN not in values]
        yield (
            f"{_names(problem, by_rows)} must be split by rows and {_names(problem, others)} "
            f"cannot be, but {_MEAN_LIMIT}. Relax their sharding_types, or move the mean-pooled "
            "tables to a collection of their own."
        )


def _unsheltered_tables(problem: Problem, menus: Sequence[Menu], in_order: bool) -> Iterator[str]:
    for menu in menus:
        if all(candidate.leaves_empty for candidate in menu.candidates) and not any(
            companion.shelters(candidate, in_order)
            for other in reversed(menus)
            for companion in other.candidates
            for candidate in menu.candidates
        ):
            yield (
                f"{_names(problem, [menu])} has too few rows to give some to every rank, and "
                f"{_EMPTY_LIMIT}. Allow it data_parallel or table_wise."
            )


def _memory_shortfall(problem: Problem, menus: Sequence[Menu]) -> Iterator[str]:
    device = sum(problem.cluster.usable_device_bytes())
    host = sum(problem.cluster.usable_host_bytes())
    for memory, on_device, on_host in (("device", 1, 0), ("host", 0, 1), ("device and host", 1, 1)):
        least = {
            menu: min(
                (c.device.total * on_device + c.host.total * on_host) * c.pieces
                for c in menu.candidates
            )
            for menu in menus
        }
        need = sum(size * len(menu.tables) for menu, size in least.items())
        have = device * on_device + host * on_host
        if need > have:
            yield (
                f"The tables need at least {format_size(need)} of {memory} memory, and there is "
                f"{format_size(have)} after the reserve: {format_size(need - have)} short. The "
                f"largest are {_names(problem, sorted(menus, key=lambda menu: -least[menu]))}. "
                f"{_MEMORY_REMEDY}"
            )
            return


def _is_sequence(candidate: Candidate) -> bool:
    """Only a sequence table's switch holds a width."""
    return candidate.switch is not None and candidate.switch[1] == candidate.width > 1


def _names(problem: Problem, menus: Sequence[Menu]) -> str:
    return some_of([problem.entries[table].label for menu in menus for table in menu.tables])
