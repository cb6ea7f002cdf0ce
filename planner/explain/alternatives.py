"""Every way to shard one table of a plan, with its cost or what excludes it."""

from typing import Any, NamedTuple

from constraints.rule import fields_set
from constraints.vocabulary import INFERENCE_TYPES, PAIRS, Kernel, ShardingType
from planner.candidates.legal import planned_kernel
from planner.candidates.menus import requests_of
from planner.candidates.pricing import priced
from planner.cost.usage import Usage
from planner.explain.estimates import Estimate, OtherTables
from planner.explain.exclusions import Exclusion, Exclusions, unruled
from planner.explain.neighbours import width_of
from planner.problem.result import Result
from planner.problem.traits import traits_of
from planner.verify import Fault
from planner.verify.imported import imported_faults


class Alternative(NamedTuple):
    sharding_type: ShardingType
    kernel: Kernel
    # `width` and `estimate` are None if the type and kernel cannot run at any width.
    width: int | None
    estimate: Estimate | None
    exclusion: Exclusion | None = None
    # The cache's load factor, if the solver chooses it.
    load_factor: float | None = None

    @property
    def choice(self) -> str:
        return f"{self.sharding_type}:{self.kernel}"


class Setting(NamedTuple):
    """One field of a table's rule, with the key and the file location of the rule that set it."""

    field: str
    value: Any
    set_by: str | None = None
    place: str | None = None


class TableAnalysis(NamedTuple):
    """One table's chosen sharding and all its alternatives. `table` is its index in the plan."""

    result: Result
    table: int
    settings: list[Setting]
    chosen: Alternative
    planned: Estimate
    # Allowed before excluded. Within each, those without an obstacle come first, fastest first.
    others: list[Alternative]
    # The faults of the whole plan, and not only of this table.
    faults: list[Fault]


def analysis_of(result: Result, usage: Usage, index: int) -> TableAnalysis:
    problem, placement = result.problem, result.placements[index]
    requests = requests_of(problem, traits_of(problem))
    request, other_tables = requests[index], OtherTables(result, usage, requests, index)
    exclusions, planned = Exclusions(problem, index, request), other_tables.as_planned()
    width = width_of(placement, request.traits.dim, problem.cluster)
    taken = (placement.sharding_type, placement.compute_kernel, width, placement.load_factor)
    chosen = Alternative(*taken[:3], planned, load_factor=placement.load_factor)

    others = []
    served = [
        (kind, kernel) for kind, kernel in PAIRS if kind in INFERENCE_TYPES and kernel == "fused"
    ]
    for ruled in served if request.traits.inference else PAIRS:
        options, against = exclusions.of_pair(ruled)
        pair = (ruled[0], planned_kernel(request.traits, ruled[1]))
        if not options:
            others.append(Alternative(*pair, None, None, against))
        (candidates,) = priced([unruled(request)], [options], problem.cluster)
        for option, candidate in zip(options, candidates, strict=True):
            if placement.blocks or option != taken:
                exclusion = against or exclusions.of_option(option, candidate)
                estimate = other_tables.with_candidate(candidate)
                others.append(
                    Alternative(*pair, option.width, estimate, exclusion, option.load_factor)
                )
    rule = problem.entries[index].rule
    values = rule.model_dump(mode="json", exclude_none=True)
    origins = {name: (one.key, one.place or None) for name, one in exclusions.sources.items()}
    settings = [Setting(name, values[name], *origins.get(name, ())) for name in fields_set(rule)]
    others.sort(key=_order)
    return TableAnalysis(
        result, index, settings, chosen, planned, others, imported_faults(result, usage)
    )


def _order(one: Alternative) -> tuple[bool, bool, float]:
    # Rounded, so that of equivalent types the simpler stays first.
    step_ms = float(f"{one.estimate.step_ms:.9g}") if one.estimate else float("inf")
    return one.exclusion is not None, bool(one.estimate and one.estimate.obstacle), step_ms
