"""What a rehearsal found."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from constraints.errors import PlanningError, some_of
from planner.report.html import as_html
from planner.report.text import as_text
from planner.report.view import Bullets, Listing, View
from planner.report.wording import counted, first_few

if TYPE_CHECKING:
    import pandas as pd

# "explained" differs only in a way that the plan is known to cause.
Verdict = Literal["differs", "explained", "matches", "not run"]

_MOST_ROWS, _MOST_FAULTS = 30, 10


class TableVerdict(NamedTuple):
    table: str
    # The type, kernel and rows of the scaled-down copy, which can differ from the plan's.
    sharding_type: str
    compute_kernel: str
    rows: int
    verdict: Verdict
    # The largest differences from the unsharded table, as shares of its largest output and of its
    # largest change of a weight.
    output_difference: float = math.nan
    weight_difference: float = math.nan
    tolerance: float = math.nan
    # What explains the difference. With the verdict "differs", what was wrong with the initial
    # weights.
    cause: str = ""

    def differing(self) -> str:
        sizes = {"outputs": self.output_difference, "weights": self.weight_difference}
        start = ["start"] if self.verdict == "differs" and self.cause else []
        return " and ".join([*start, *(name for name in sizes if sizes[name] > self.tolerance)])


@dataclass(frozen=True, repr=False)
class Rehearsal:
    """The findings that `Plan.rehearse()` returns. It is truthy if the rehearsal passed."""

    device: str
    world_size: int
    local_world_size: int
    steps: int
    seconds: float
    verdicts: tuple[TableVerdict, ...]
    # The ranks' error message, if they crashed.
    crash: str | None
    # What the verifier knows to be unsafe in the plan, whether or not the copy showed it.
    faults: tuple[str, ...]
    # How the copy differed from the plan, apart from its size.
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not (self.crash or self.faults or self._with("differs"))

    @property
    def tables(self) -> "pd.DataFrame":
        from planner.report.frames import Frame

        return Frame(self.verdicts, columns=list(TableVerdict._fields))

    @property
    def explanations(self) -> list[str]:
        """Why the plan makes some tables train differently from unsharded ones."""
        return self._causes("explained")

    def to_dict(self) -> dict[str, Any]:
        """The findings as a dict for JSON. An unmeasured or non-finite difference is None."""
        tables = [
            {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields}
            for fields in (one._asdict().items() for one in self.verdicts)
        ]
        plain = ("passed", "device", "world_size", "local_world_size", "steps", "seconds", "crash")
        return {
            **{name: getattr(self, name) for name in plain},
            "faults": list(self.faults),
            "notes": list(self.notes),
            "tables": tables,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return as_text(self._view())

    def _repr_html_(self) -> str:
        return as_html(self._view())

    def _with(self, verdict: Verdict) -> list[TableVerdict]:
        return [one for one in self.verdicts if one.verdict == verdict]

    def _causes(self, verdict: Verdict) -> list[str]:
        by_cause = defaultdict(list)
        for one in self._with(verdict):
            by_cause[one.cause].append(one.table)
        return [f"{cause}: {some_of(tables)}." for cause, tables in by_cause.items() if cause]

    def _title(self) -> str:
        if self.crash:
            return "Rehearsal FAILED: the ranks crashed"
        if differing := [one.table for one in self._with("differs")]:
            verb = "answer" if self.verdicts[0].compute_kernel == "quant" else "train"
            verb = "start" if all(one.cause for one in self._with("differs")) else verb
            return f"Rehearsal FAILED: {some_of(differing)} did not {verb} as unsharded tables do"
        if self.faults:
            return "Rehearsal FAILED: the copy showed nothing, but the plan is known to be unsafe"
        explained = len(self._with("explained"))
        but = f", but the plan changes the updates of {counted(explained, 'table')}"
        return f"Rehearsal passed on {self.device}{but if explained else ''}"

    def _view(self) -> View:
        hosts = self.world_size // self.local_world_size
        ran = (
            f"{'' if self.crash else counted(self.steps, 'step') + ' of '}a scaled-down copy on "
            f"{self.world_size} x {self.device}, as {counted(hosts, 'host')}, "
            f"in {self.seconds:.0f} s"
        )
        counts = Counter(one.verdict for one in self.verdicts)
        words = {"differs": "different", "explained": "different by design", "matches": "matching"}
        tally = ", ".join(f"{n:,} {words.get(name, name)}" for name, n in sorted(counts.items()))
        facts = [("Ran", ran), ("Tables", tally)]
        if matching := self._with("matches"):
            gaps = [(max(m.output_difference, m.weight_difference), m.tolerance) for m in matching]
            size, tolerance = max(gaps, key=lambda gap: gap[0] / gap[1])
            facts.append(("Closest call", f"{_share(size)}, where {_share(tolerance)} is allowed"))
        crash = [line.strip() for line in (self.crash or "").splitlines() if line.strip(" ^~")]
        parts: list[Bullets | Listing] = [
            self._listing("Tables that differ from the unsharded ones", self._with("differs")),
            Bullets("Wrong starts", self._causes("differs"), alarming=True),
            Bullets("Crash", crash, alarming=True),
            Bullets("Known faults", first_few(list(self.faults), _MOST_FAULTS), alarming=True),
            self._listing("Tables that differ by design", self._with("explained")),
            Bullets("Why", self.explanations),
            Bullets("Not as planned", self.notes),
        ]
        return View(self._title(), facts, parts)

    def _listing(self, heading: str, verdicts: list[TableVerdict]) -> Listing:
        rest = len(verdicts) - _MOST_ROWS
        rows = [
            (
                one.table,
                f"{one.sharding_type}:{one.compute_kernel}",
                one.differing(),
                *map(_share, (one.output_difference, one.weight_difference, one.tolerance)),
            )
            for one in verdicts[:_MOST_ROWS]
        ]
        more = f"... and {counted(rest, 'more table')}: see Rehearsal.tables. " if rest > 0 else ""
        return Listing(
            heading,
            ("table", "choice", "differs in", "outputs", "weights", "allowed"),
            "<<<>>>",
            rows,
            f"{more}Differences are shares of the largest output, and of the largest update.",
            spare=("differs in",),
        )


class RehearsalError(PlanningError):
    """A rehearsal failed. `rehearsal` has the findings."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__(rehearsal)
        self.rehearsal = rehearsal


def _share(share: float) -> str:
    if not math.isfinite(share):
        return "not finite"
    return f"{share:.0%}" if 0.1 <= share < 100 else f"{100 * share:.2g}%"
