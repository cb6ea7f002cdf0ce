"""The public `Statistics` class, which delegates its work to other modules."""

import os
import sys
from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from constraints.errors import InputError
from planner.inputs.arguments import entries_of
from planner.io import atomic
from planner.io.statistics_json import dumps, recorded_of
from planner.statistics.collector import collected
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
        cls, batches: Iterable[Any], tables: Any, *, max_batches: int | None = None
    ) -> "Statistics":
        """Measures pooling factors and skew in one pass, keeping about 200 KiB for each table.

        Args:
            batches: `KeyedJaggedTensor`s, or torchrec batches, dicts or tuples that hold them.
            tables: A model or its tables, in any form that `plan()` takes.
            max_batches: Stop after so many, as an endless loader needs.
        """
        from planner.runtime.reading.batches import lookups_of

        if max_batches is not None and (type(max_batches) is not int or max_batches < 1):
            raise InputError(f"max_batches must be a whole number above 0, not {max_batches!r}.")
        entries, most = entries_of(tables), max_batches and min(max_batches, sys.maxsize)
        return cls(collected(islice(lookups_of(batches), most), entries))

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
