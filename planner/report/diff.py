"""What changes from one plan to another."""

import os
from typing import Any, NamedTuple

import pandas as pd

from constraints.vocabulary import Objective
from planner.cost.comparable import comparable
from planner.cost.usage import Usage, usage_of
from planner.io import atomic
from planner.problem.problem import Problem
from planner.problem.result import Result
from planner.problem.traits import traits_of
from planner.report.changes import changes_of
from planner.report.diff_view import diff_view
from planner.report.explorer.markup import explorer_of, page_of
from planner.report.frames import Frame, records_of, tables_frame
from planner.report.phases import phases_compared
from planner.report.replicas import replica_listings
from planner.report.summary import audit_in_words
from planner.report.text import as_text
from planner.report.view import View
from planner.report.wording import format_ms, objective_in_words
from planner.verify import Fault
from planner.verify.imported import imported_faults

_COMPARED = (
    "num_embeddings",
    "embedding_dim",
    "sharding_type",
    "compute_kernel",
    "num_shards",
    "ranks",
    "total_ms",
    "device_bytes",
    "host_bytes",
)


class Priced(NamedTuple):
    result: Result
    usage: Usage

    @classmethod
    def of(cls, result: Result) -> "Priced":
        problem = result.problem
        return cls(result, usage_of(result.placements, traits_of(problem), problem.cluster))

    def under(self, problem: Problem) -> "Priced":
        """The same placements, priced for a job that differs only in how it is estimated."""
        if problem == self.result.problem:
            return self
        return Priced.of(self.result.model_copy(update={"problem": problem, "lower_bound_ms": 0.0}))


class Diff:
    """What changes between two plans, from `old.diff(new)`.

    Times and memory are estimates, and changes are new minus old. Both plans are priced by the new
    one's cost model, and by the critical path if they were made for different objectives.
    """

    def __init__(self, old: Priced, new: Priced) -> None:
        self._as_made = {"old": old, "new": new}
        was, now = comparable(old.result.problem, new.result.problem)
        if was.objective != now.objective:
            was, now = was.with_objective("critical_path"), now.with_objective("critical_path")
        old, new = old.under(was), new.under(now)
        self._old, self._new = old, new
        self._sides = {"old": old, "new": new}
        self._before, self._after = _figures(*old), _figures(*new)
        changes = changes_of(old.result, new.result)
        self._changes = sorted(changes, key=lambda change: -change.moved_bytes)

    @property
    def objective(self) -> Objective:
        """The objective by which both plans' steps are estimated."""
        return self._new.result.problem.objective

    @property
    def moved_bytes(self) -> int:
        """The weights that ranks must receive from other ranks, without optimizer state."""
        return sum(change.moved_bytes for change in self._changes)

    @property
    def step_change_ms(self) -> float:
        return self._after["step_ms"] - self._before["step_ms"]

    @property
    def device_change_bytes(self) -> int:
        return int(self._after["device_bytes"] - self._before["device_bytes"])

    @property
    def host_change_bytes(self) -> int:
        return int(self._after["host_bytes"] - self._before["host_bytes"])

    @property
    def tables(self) -> pd.DataFrame:
        """The changed tables, those that move the most bytes first."""
        old = _rows(self._old, [change.old for change in self._changes])
        new = _rows(self._new, [change.new for change in self._changes])
        names = ["module", "table"]
        sides = {"old": old, "new": new}
        return Frame(
            new[names]
            .fillna(old[names])
            .assign(
                change=pd.Series([change.kind for change in self._changes], dtype=str),
                moved_bytes=pd.Series([c.moved_bytes for c in self._changes], dtype="int64"),
                **{f"{side}_{name}": sides[side][name] for name in _COMPARED for side in sides},
            )
        )

    def to_dict(self) -> dict[str, Any]:
        """The whole diff, ready for JSON."""
        return {
            "moved_bytes": self.moved_bytes,
            "objective": self.objective,
            "step_change_ms": self.step_change_ms,
            "device_change_bytes": self.device_change_bytes,
            "host_change_bytes": self.host_change_bytes,
            "old": dict(self._before),
            "new": dict(self._after),
            **{f"{side}_faults": [one.text for one in found] for side, found in self._faults()},
            "tables": records_of(self.tables),
        }

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns a self-contained page to explore both plans, also written to `path` if given."""
        return atomic.saved(page_of(self._view().title, self._repr_html_()), path)

    def __repr__(self) -> str:
        return as_text(self._view())

    def _repr_html_(self) -> str:
        view = self._view()
        estimates, *listings = view.parts
        groupings = [
            one._replace(heading=f"{one.heading}, for the {side} plan")
            for side, plan in self._sides.items()
            for one in replica_listings(plan.result)
        ]
        return explorer_of(view._replace(parts=[estimates, *groupings]), listings, self._sides)

    def _view(self) -> View:
        results = self._old.result, self._new.result
        view = diff_view(*results, self._changes, self._before, self._after)
        faulty = [(f"The {side} plan", audit_in_words(f)) for side, f in self._faults() if f]
        facts = [*faulty, *view.facts, ("Embedding times", self._sum_in_words())]
        estimates, tables = view.parts
        return View(view.title, facts, [estimates, phases_compared(self._sides), tables])

    def _sum_in_words(self) -> str:
        text = f"both are estimated on {objective_in_words(self.objective)}"
        for side, (result, usage) in self._as_made.items():
            own, ways = result.problem, []
            if own.objective != self.objective:
                ways.append(f"for {objective_in_words(own.objective)}")
            if own.with_objective(self.objective) != self._sides[side].result.problem:
                ways.append("with another cost model")
            if ways:
                text += (
                    f". The {side} plan was made {' and '.join(ways)}, "
                    f"by which it states {format_ms(usage.step_ms)} ms"
                )
        return text

    def _faults(self) -> list[tuple[str, list[Fault]]]:
        return [(side, imported_faults(*plan)) for side, plan in self._as_made.items()]


def _figures(result: Result, usage: Usage) -> dict[str, float]:
    """The time and memory figures that a diff compares, with totals over all replicas."""
    cluster = result.problem.cluster
    return {
        "world_size": cluster.job_world_size,
        "step_ms": usage.step_ms,
        "waiting_ms": float(usage.waiting_ms.mean()),
        "fullest_device_bytes": int(usage.by_rank(usage.memory.device).max()),
        "device_bytes": int(usage.memory.device.sum()) * cluster.replicas,
        "host_bytes": int(usage.memory.host.sum()) * cluster.replicas,
    }


def _rows(plan: Priced, indices: list[int | None]) -> pd.DataFrame:
    """Rows of the plan's tables, with missing values for None."""
    frame = tables_frame(*plan)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("integer"), "Int64"))
    return frame.reindex([-1 if i is None else i for i in indices]).reset_index(drop=True)
