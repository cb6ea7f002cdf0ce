"""The public `Statistics` class, which delegates its work to other modules."""

import atexit
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from constraints.errors import InputError
from constraints.warning import on_rank_0, warn
from planner.inputs.arguments import entries_of
from planner.io import atomic
from planner.io.statistics_json import dumps, recorded_of
from planner.statistics.collector import Collector, Lookup
from planner.statistics.records import StatisticsRecord

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_PERCENTS = (1, 5, 20)


class Statistics:
    """Each feature's pooling factor and each table's access skew, for `plan(statistics=...)`."""

    def __init__(self, recorded: StatisticsRecord) -> None:
        self._recorded = recorded_of(recorded)

    @classmethod
    def collect(
        cls,
        batches: Any,
        tables: Any,
        *,
        max_batches: int | None = None,
        columns: Mapping[str, str] | None = None,
        separator: str | Mapping[str, str] | None = None,
        progress: bool = False,
    ) -> "Statistics":
        """Measures pooling factors and skew in one pass, keeping about 200 KiB for each table.

        Args:
            batches: A data set with a column for each feature: a Parquet, CSV or Arrow file, a
                folder, a DataFrame, Arrow data, or several of those. That needs no torch. Or
                `KeyedJaggedTensor`s, or torchrec batches, dicts or tuples that hold them.
            tables: A model or its tables, in any form that `plan()` takes.
            max_batches: Stop after so many, as an endless loader needs. A data set is read in
                batches of up to 8,192 samples.
            columns: For a data set, the column of each feature that has another name than it.
            separator: For a data set, what stands between the ids in a cell of text, in all
                columns or by column. "" keeps cells whole. By default, the text tells.
            progress: Show how much has been read.
        """
        from planner.io.dataset import Dataset, recognised
        from planner.report.progress import Progress

        _check_count("max_batches", max_batches)
        entries, most = entries_of(tables), max_batches and min(max_batches, sys.maxsize)
        batches, is_dataset = recognised(batches)
        collector = Collector(entries, raw_ids=is_dataset)
        dataset = Dataset(batches, collector.features, columns, separator) if is_dataset else None
        if dataset:
            lookups: Iterable[Iterable[Lookup]] = dataset.batches()
        elif columns is None and separator is None:
            from planner.runtime.reading.batches import lookups_of

            lookups = lookups_of(batches)
        else:
            raise InputError("columns and separator are for files and frames. Leave them out.")
        with Progress(progress) as line:
            for index, batch in enumerate(islice(lookups, most)):
                collector.add(batch, index)
                line.say(dataset.status() if dataset else f"read {index + 1:,} batches")
        if dataset is None:
            return cls(collector.record())
        for guess in dataset.guesses():
            warn(guess)
        return cls(collector.record([*dataset.guesses(), *dataset.left_out()]))

    @staticmethod
    def watch(model: Any, path: str | os.PathLike[str], *, every: int | None = None) -> ExitStack:
        """Samples the batches that reach a model from now on, and keeps their file current.

        It ends with its `with`, on `close()` or with the process. Only rank 0 samples and writes,
        and no rank waits for another. A later failure, such as a full disk, is only a warning.

        Args:
            model: The model that the training loop or its pipeline calls, sharded or not.
            path: The file for `plan(statistics=...)`. It is replaced atomically.
            every: Sample one batch in so many. By default, as many as cost about 0.4% of the time.
        """
        from planner.runtime.reading.taps import tapped, watched_collections
        from planner.statistics.sampler import Sampler

        _check_count("every", every)
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path must name a file, and cannot be a {type(path).__name__}.")
        collections, file = watched_collections(model), os.path.abspath(path)
        if not on_rank_0():
            return ExitStack()
        sampler = Sampler(
            [one.entries for one in collections],
            lambda recorded: atomic.write_text(file, dumps(recorded)),
            every,
        )
        with ExitStack() as starting:
            starting.enter_context(sampler)
            starting.enter_context(tapped(collections, sampler.offer))
            watching = starting.pop_all()
        atexit.register(watching.close)
        watching.callback(atexit.unregister, watching.close)
        return watching

    @property
    def warnings(self) -> list[str]:
        return list(self._recorded.warnings)

    @property
    def features(self) -> "pd.DataFrame":
        """A row for each feature. `pooling_factor` is its ids per sample of the whole batch."""
        from planner.report.frames import Frame

        return Frame(
            [(f.name, f.ids / f.samples, f.ids, f.samples) for f in self._recorded.features],
            columns=["feature", "pooling_factor", "ids", "samples"],
        )

    @property
    def tables(self) -> "pd.DataFrame":
        """A row for each table, with its skew and its miss rates at three cache sizes.

        A miss rate is NaN where it would be extrapolated: past `known_share` of the rows.
        """
        from planner.report.frames import Frame

        shares, rows = np.array(_SHOWN_PERCENTS) / 100, []
        for table in self._recorded.tables:
            skew = table.skew
            rates = np.where(list(map(skew.is_guess, shares)), np.nan, skew.miss_rate(shares))
            below = skew.share_below(shares) if table.ids else shares * np.nan
            rows.append(
                {
                    "module": table.module,
                    "table": table.name,
                    "ids": table.ids,
                    "ids_in_first_1pct": below[0],
                    "known_share": skew.known_share,
                    **{f"miss_rate_{p}pct": r for p, r in zip(_SHOWN_PERCENTS, rates, strict=True)},
                }
            )
        return Frame(rows)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The statistics as JSON text, also written to `path` if there is one."""
        return atomic.saved(dumps(self._recorded), path)

    @classmethod
    def from_json(cls, text_or_path: str | bytes | os.PathLike[str]) -> "Statistics":
        """Loads statistics that `to_json()` saved. It needs no torch."""
        return cls(recorded_of(text_or_path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistics) and self._recorded == other._recorded

    def __hash__(self) -> int:
        return hash(self._recorded)

    def __repr__(self) -> str:
        recorded = self._recorded
        heading = (
            f"Statistics of {len(recorded.features):,} features and {len(recorded.tables):,} "
            f"tables, from {recorded.batches:,} batches"
        )
        return "\n".join([heading, *(f"Warning: {warning}" for warning in recorded.warnings)])


def _check_count(name: str, value: Any) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise InputError(f"{name} must be a whole number above 0, not {value!r}.")
