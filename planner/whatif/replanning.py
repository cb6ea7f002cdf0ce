"""What a replan found: whether to switch, what that gains, and what it costs."""

from dataclasses import dataclass, replace
from typing import Any

from constraints.errors import some_of
from hardware_profiles.units import format_size
from planner.audit.verdict import Verdict
from planner.cost.gain import Advice, Gain
from planner.problem.result import PolicyOutcome
from planner.report.html import as_html
from planner.report.text import as_text
from planner.report.view import Bullets, View
from planner.report.wording import counted, first_few, format_ms

_MOST_SHOWN = 30
_NOTABLE = 0.01


@dataclass(frozen=True, repr=False)
class Replanning:
    """Why `Plan.replan()` returned the plan that it did. Times are estimates of embedding time.

    advice: "switch", "keep", or "measure" where the cost model's error or unknown pooling factors
        could undo the gain.
    faults: Why the old plan cannot run today's job, if it cannot.
    planned_step_ms, old_step_ms: The old plan's time for its own job, and for today's.
    gain_ms: The time saved in a step. It is scaled to the measured step, if there is one.
    new_step_ms, changed_tables, moved_bytes, loses_state: Of the new plan, even if it is not taken.
    """

    advice: Advice
    faults: list[str]
    planned_step_ms: float
    new_step_ms: float
    # These two are None if the old plan has faults.
    old_step_ms: float | None
    verdict: Verdict | None
    # Those of the old plan, and of the new one.
    replicas: tuple[int, int]
    policy: PolicyOutcome | None
    changed_tables: int
    moved_bytes: int
    # What changed about each table whose weights or optimizer state would not load, by its name.
    loses_state: dict[str, str]
    # False where no optimizer was named.
    state_is_known: bool
    warnings: list[str]

    @property
    def gain(self) -> Gain | None:
        return self.verdict.gain if self.verdict else None

    @property
    def gain_ms(self) -> float | None:
        return self.gain.ms if self.gain else None

    def to_dict(self) -> dict[str, Any]:
        """The findings, ready for JSON."""
        steps = ("planned_step_ms", "old_step_ms", "new_step_ms", "gain_ms")
        range_ms = self.verdict and self.verdict.range_ms
        return {
            "advice": self.advice,
            "faults": self.faults,
            **{name: getattr(self, name) for name in steps},
            "gain_range_ms": range_ms and list(range_ms),
            "changed_tables": self.changed_tables,
            "moved_bytes": self.moved_bytes,
            "loses_state": list(self.loses_state),
            "warnings": self.warnings,
        }

    def __repr__(self) -> str:
        return as_text(self.view())

    def _repr_html_(self) -> str:
        return as_html(self.view())

    def heading(self) -> View:
        """The view without its warnings, to stand above a plan that lists them."""
        return replace(self, warnings=[]).view()

    def view(self) -> View:
        then = f"{format_ms(self.planned_step_ms)} ms for the job that it was made for"
        now = "" if self.old_step_ms is None else f"{format_ms(self.old_step_ms)} ms now, and "
        facts = [("Old plan", f"estimated embedding time {now}{then}")]
        if self._differs or self.faults:
            moved = f"{format_size(self.moved_bytes)} of weights move"
            facts += [
                ("New plan", f"{format_ms(self.new_step_ms)} ms"),
                *self._gain_facts(),
                ("Switching", f"changes {counted(self.changed_tables, 'table')}, and {moved}"),
                ("Checkpoint", self._state()),
            ]
        if self.replicas[0] != self.replicas[1]:
            facts.append(("Replicas", "{} before, and {} in the new plan".format(*self.replicas)))
        if self.policy and self.policy.fastest_ms < self.new_step_ms * (1 - _NOTABLE):
            fastest = format_ms(self.policy.fastest_ms)
            facts.append(("Fastest plan", f"{fastest} ms, but it may move more and lose state"))
        alike: dict[str, list[str]] = {}
        for label, change in self.loses_state.items():
            alike.setdefault(change, []).append(label)
        lost = [
            f"{some_of(labels, _MOST_SHOWN)}{': each' * (len(labels) > 1)} {change}."
            for change, labels in alike.items()
        ]
        faults = first_few(self.faults, _MOST_SHOWN)
        parts = [
            Bullets("The old plan cannot run, because:", faults, alarming=True),
            Bullets("State that would not load:", first_few(lost, _MOST_SHOWN), alarming=True),
            Bullets("Warnings", self.warnings),
        ]
        return View(self._title(), facts, parts)

    @property
    def _differs(self) -> bool:
        return bool(self.changed_tables) or self.replicas[0] != self.replicas[1]

    def _title(self) -> str:
        if self.verdict is None or self.gain is None:
            return "Switch: the old plan cannot run today's job."
        on_guesses = self.verdict.cause == "pooling_factors"
        if self.advice == "keep":
            if on_guesses:
                return (
                    "Keep your plan for now: only the true pooling factors can show a faster one."
                )
            if self._differs:
                return "Keep your plan: a new one would gain too little to repay the switch."
            return "Keep your plan: the search found none that is worth a switch."
        if self.advice == "switch" and self.policy and self.policy.name != "stable":
            return f"Switch: the new plan follows the policy {self.policy.name}."
        saving = f"a new plan takes an estimated {self.gain.share:.0%} less embedding time"
        if self.advice == "switch":
            return f"Switch: {saving}."
        doubt = "the unknown pooling factors" if on_guesses else "the cost model's error"
        return f"Measure first: {saving}, but {doubt} could undo that."

    def _gain_facts(self) -> list[tuple[str, str]]:
        if self.verdict is None or (gain := self.gain) is None:
            return []
        least, most = (format_ms(ms, gain.today_ms) for ms in self.verdict.range_ms or ())
        scaled = ", scaled to the measurement" * (gain.today_ms != self.old_step_ms)
        share = "" if gain.step_share is None else f", or {gain.step_share:.1%} of the whole step"
        drawn = " and likely pooling factors" * bool(self.verdict.draws)
        said = (
            f"{format_ms(gain.ms, gain.today_ms)} ms a step{scaled}{share}. With the cost model's "
            f"error of {gain.error:.0%}{drawn}, from {least} to {most} ms."
        )
        return [("Gain", said)]

    def _state(self) -> str:
        if self.loses_state:
            return f"the state of {counted(len(self.loses_state), 'table')} would not load"
        if self.state_is_known:
            return "all of it loads"
        return "its weights load. Name the optimizer to learn whether its state does"
