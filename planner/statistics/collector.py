"""Tallies batches, feature by feature and table by table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from constraints.errors import InputError, some_of, suggestion
from planner.problem.arrays import Ints
from planner.problem.problem import Entry
from planner.problem.skew import Skew
from planner.problem.traits import DEFAULT_LOAD_FACTOR, feature_names
from planner.statistics.positions import Positions
from planner.statistics.records import FORMAT_VERSION, FeatureRecord, StatisticsRecord, TableRecord
from planner.statistics.reuse import Reuse


class Lookup(NamedTuple):
    """One feature of one batch."""

    feature: str
    ids: Ints
    bags: int
    samples: int


class _Tally:
    def __init__(self, entry: Entry) -> None:
        self.entry, self.rows = entry, entry.table.num_embeddings
        # torchrec names a table's feature after the table, unless told otherwise.
        self.features = feature_names(entry) or (entry.table.name,)
        # A managed-collision module remaps raw ids, so they say nothing about rows.
        self.remapped = bool(entry.wrapper and entry.wrapper.kind == "managed_collision")
        self.positions, self.reuse = Positions(self.rows), Reuse(self.rows)

    def add(self, lookup: Lookup, batch: int) -> None:
        ids = lookup.ids
        if self.remapped or not len(ids):
            return
        if ids.min() < 0 or ids.max() >= self.rows:
            raise InputError(
                f"Batch {batch}: the feature {lookup.feature!r} has the id "
                f"{ids.min() if ids.min() < 0 else ids.max()}, and {self.entry.label!r} has rows "
                f"0 to {self.rows - 1}. Hash the ids as training does, or correct num_embeddings."
            )
        self.positions.add(ids)
        self.reuse.add(ids)

    def record(self) -> TableRecord:
        return TableRecord(
            module=self.entry.table.module,
            name=self.entry.table.name,
            num_embeddings=self.rows,
            feature_names=self.features,
            ids=self.reuse.ids,
            skew=Skew(ids_below=self.positions.curve(), miss_rates=self.reuse.curve()),
        )


def collected(batches: Iterable[Iterable[Lookup]], entries: Sequence[Entry]) -> StatisticsRecord:
    tallies = [_Tally(entry) for entry in entries]
    readers: dict[str, list[_Tally]] = defaultdict(list)
    for tally in tallies:
        for feature in tally.features:
            readers[feature].append(tally)
    totals = {feature: np.zeros(3, dtype=np.int64) for feature in readers}
    unknown: dict[str, None] = {}
    count = 0
    for batch in batches:
        for lookup in batch:
            if lookup.feature not in readers:
                unknown[lookup.feature] = None
                continue
            totals[lookup.feature] += (len(lookup.ids), lookup.bags, lookup.samples)
            for tally in readers[lookup.feature]:
                tally.add(lookup, count)
        count += 1
    features = {
        name: FeatureRecord(name=name, ids=int(ids), bags=int(bags), samples=int(samples))
        for name, (ids, bags, samples) in totals.items()
        if samples
    }
    if not features:
        raise InputError(_nothing_found(count, list(readers), list(unknown)))
    tables = tuple(tally.record() for tally in tallies)
    doubts = {
        "These features never appear, so they keep their tables' pooling factors": [
            name for name in readers if name not in features
        ],
        "No table reads these features, so they are left out": list(unknown),
        f"The sample is too short to tell the miss rate of a {DEFAULT_LOAD_FACTOR:.0%} cache. "
        "Collect more batches if you offload": [
            table.label
            for table, tally in zip(tables, tallies, strict=True)
            if table.ids and table.skew.is_guess(DEFAULT_LOAD_FACTOR)
        ],
    }
    return StatisticsRecord(
        format="shardplan-statistics",
        format_version=FORMAT_VERSION,
        batches=count,
        warnings=tuple(f"{doubt}: {some_of(names)}." for doubt, names in doubts.items() if names),
        features=tuple(features.values()),
        tables=tables,
    )


def _nothing_found(batches: int, wanted: Sequence[str], unknown: Sequence[str]) -> str:
    if not unknown:
        return f"There are no samples in the {batches} batches. Was the iterator already used up?"
    return (
        f"No table reads a feature of the batches, such as {unknown[0]!r}. "
        f"{suggestion(unknown[0], wanted)} Give each table its feature_names."
    )
