"""Miss rates once FBGEMM has pooled the caches of each kernel.

The cached shards of one kernel on one rank get a single LRU cache, as large as theirs together.
It evicts any row that has gone unused for some number of steps, the same for all of them (Che et
al., 2002). So each holds what its own curve says at that age, and not what it was sized for.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from planner.cost.batch import ShardBatch
from planner.cost.memory import kernel_group
from planner.cost.time import Times, shard_times
from planner.cost.usage import Usage
from planner.problem.arrays import Floats, Ints
from planner.problem.skew import Skew

_STEPS = np.geomspace(1e-4, 1e9, 256)
_SHARES = np.concatenate([[0], np.geomspace(1e-7, 0.5, 120), 1 - np.geomspace(0.47, 1e-5, 60), [1]])


def pool_numbers(usage: Usage) -> Ints:
    """For each shard, the number of the cache that it shares, or -1 if it has no cache."""
    numbers: dict[Hashable, int] = {}
    batch = usage.kinds
    groups = [
        kernel_group(batch.traits[kind.table], kind.sharding_type, kind.kernel, kind.width)
        for kind in batch.kinds
    ]
    group_of = np.array([numbers.setdefault(group, len(numbers)) for group in groups])
    keys = group_of[usage.kind_of] * usage.world_size + usage.ranks
    cached, pools = batch.cached[usage.kind_of], np.full(len(keys), -1)
    pools[cached] = np.unique(keys[cached], return_inverse=True)[1]
    return pools


def pooled_miss_rates(usage: Usage) -> Floats:
    """Each shard's miss rate in its shared cache. NaN without a cache or a miss-rate curve."""
    batch, pools = usage.kinds, pool_numbers(usage)
    rates = np.full(len(pools), np.nan)
    for pool in range(pools.max() + 1):
        members = np.flatnonzero(pools == pool)
        kinds = usage.kind_of[members]
        rates[members] = batch.miss_rate[kinds]
        if len(set(kinds.tolist())) == 1:
            continue
        held, misses = zip(*(_by_age(batch, kind) for kind in kinds.tolist()), strict=True)
        slots = batch.rows[kinds] @ batch.load_factor[kinds]
        age = np.interp(slots, np.sum(held, axis=0), _STEPS)
        shared = [np.interp(age, _STEPS, curve) for curve in misses]
        rates[members] = np.where(np.isnan(rates[members]), np.nan, shared)
    return rates


def step_ms_at(usage: Usage, miss_rates: Floats) -> float:
    """The plan's step with these miss rates, one per shard. NaN leaves a shard's time as is."""
    changed, batch = np.flatnonzero(~np.isnan(miss_rates)), usage.kinds
    if not len(changed):
        return usage.step_ms
    # Each changed shard becomes a kind of its own.
    own = [batch.kinds[kind] for kind in usage.kind_of[changed].tolist()]
    kind_of = usage.kind_of.copy()
    kind_of[changed] = len(batch.kinds) + np.arange(len(own))
    repriced = ShardBatch(own, batch.traits, batch.cluster)
    repriced.miss_rate = miss_rates[changed]
    added = vars(shard_times(repriced, usage.ranks[changed] // batch.cluster.local_world_size))
    times = Times(
        **{name: np.append(ms, added[name]) for name, ms in vars(usage.kind_times).items()}
    )
    kinds = ShardBatch([*batch.kinds, *own], batch.traits, batch.cluster)
    return replace(usage, kinds=kinds, kind_times=times, kind_of=kind_of).step_ms


def _by_age(batch: ShardBatch, index: int) -> tuple[Floats, Floats]:
    """A shard's cached rows and its miss rate, for each eviction age in `_STEPS`."""
    kind = batch.kinds[index]
    skew = batch.traits[kind.table].skew or Skew()
    misses = skew.miss_rate(_SHARES, kind.heat)
    # A cache gains a row with each miss.
    lookups = np.diff(_SHARES) * kind.rows / np.maximum((misses[1:] + misses[:-1]) / 2, 1e-12)
    filled_after = np.concatenate([[0], lookups.cumsum()])
    shares = np.interp(_STEPS * batch.ids[index], filled_after, _SHARES)
    return shares * kind.rows, np.interp(shares, _SHARES, misses)
