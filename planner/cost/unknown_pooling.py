"""What a plan's step may be where pooling factors are unknown.

Each such table is taken to be any one of the 856 tables that Meta published in
facebookresearch/dlrm_datasets, independently of the others.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from planner.cost.usage import Usage, usage_of
from planner.problem.arrays import Floats
from planner.problem.problem import Problem
from planner.problem.result import Placement
from planner.problem.traits import Traits

# Percentiles of those tables' pooling factors, which are raised to 1 at least.
_PERCENTILES = (0, 30, 40, 50, 60, 70, 80, 90, 95, 99, 100)
_FACTORS = (1, 1, 2.5, 4.6, 9.5, 14, 23, 44, 77, 111, 193)
# Shards are priced at these factors, and interpolated between them.
_PRICED_AT = (1, 16, _FACTORS[-1])
# A plan with very many shards gets fewer draws, since each takes long and they differ little.
_MOST_DRAWS, _LEAST_DRAWS, _DRAWN_SHARDS = 200, 10, 2 * 10**6


class DrawnSteps(NamedTuple):
    """A plan's estimated embedding time under seeded draws of the unknown pooling factors."""

    # By draw. Plans of one job get the same draws, though one with more shards may get fewer.
    step_ms: Floats
    # The step if every such table is one-hot.
    one_hot_ms: float
    # By table: what its largest factor adds to its busiest shard.
    at_stake_ms: Floats


def drawn_steps(
    problem: Problem, traits: Sequence[Traits], placements: Sequence[Placement]
) -> DrawnSteps:
    """Prices the plan under each draw. At least one table's factor must be unknown."""
    unknown = np.array([not entry.has_pooling_factors for entry in problem.entries])
    # By factor, activity and kind of shard.
    prices, fixed_ms, steps = [], [], []
    for factor in _PRICED_AT:
        usage = _usage_at(factor, problem, traits, placements)
        prices.append(usage.kind_times.by_activity)
        fixed_ms.append(usage.fixed_ms)
        steps.append(usage.step_ms)
    tables = np.array([kind.table for kind in usage.kinds.kinds])
    bags = [table.ids / table.assumed for table in traits] * unknown

    def step_ms(factors: Floats) -> float:
        weights = [np.interp(factors[tables], _PRICED_AT, one) for one in np.eye(len(prices))]
        times = np.einsum("fk,fak->ak", weights, prices)[:, usage.kind_of]
        fixed = np.interp(np.average(factors, weights=bags), _PRICED_AT, fixed_ms)
        return float(fixed + sum(ms.max() for ms in usage.by_phase(times).values()))

    draws = np.clip(_DRAWN_SHARDS // len(usage.shards), _LEAST_DRAWS, _MOST_DRAWS)
    # By label, so that the order of the tables does not matter.
    place = np.argsort(np.argsort([entry.label for entry in problem.entries]))
    percentiles = np.random.default_rng(0).uniform(0, 100, (draws, len(traits)))[:, place]
    drawn = np.interp(percentiles, _PERCENTILES, _FACTORS)
    at_stake_ms = np.zeros(len(traits))
    np.maximum.at(at_stake_ms, tables, (prices[-1] - prices[0]).sum(axis=0))
    return DrawnSteps(np.array([step_ms(one) for one in drawn]), steps[0], at_stake_ms)


def _usage_at(
    factor: float, problem: Problem, traits: Sequence[Traits], placements: Sequence[Placement]
) -> Usage:
    """The plan's usage if every unknown pooling factor is `factor`."""
    changed = list(traits)
    for index, (entry, table) in enumerate(zip(problem.entries, traits, strict=True)):
        if not entry.has_pooling_factors:
            growth = factor / table.assumed
            outputs = table.outputs * (growth if table.sequence else 1)
            changed[index] = replace(table, ids=table.ids * growth, outputs=outputs, hedged_among=0)
    return usage_of(placements, changed, problem.cluster)
