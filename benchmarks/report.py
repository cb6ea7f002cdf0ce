"""The comparison with torchrec as a Markdown table and a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks.contestants import Outcome
from benchmarks.jobs import Job, job_problem
from constraints.vocabulary import Objective
from planner import Plan, SolveOptions
from planner.problem.result import Placement, Result

_BLUE, _ORANGE = "#0072B2", "#D55E00"
_MODELS = {"auto": "our default model", "torchrec": "torchrec's formulas"}


@dataclass(frozen=True)
class Row:
    job: Job
    # Ours and then torchrec's, by whether they were told the pooling factors.
    outcomes: dict[bool, tuple[Outcome, Outcome]]
    # The sum by which both plans are priced, under either cost model.
    objective: Objective = "critical_path"
    # What `plan()` makes of the job. Unlike the swap, it splits columns without being asked.
    by_plan: tuple[Placement, ...] = ()

    def gain(self, told: bool, cost_model: str) -> float | None:
        """torchrec's estimated step over the swap's, both at the true pooling factors."""
        if told not in self.outcomes:
            return None
        return self._ratio(cost_model, *(one.placements for one in self.outcomes[told]))

    def gain_by_plan(self) -> float | None:
        return self._ratio("auto", self.by_plan, self.outcomes[True][1].placements)

    def _ratio(self, cost_model: str, *both: tuple[Placement, ...]) -> float | None:
        if not all(both):
            return None
        problem, options = job_problem(self.job, cost_model, self.objective), SolveOptions()
        ours, theirs = (
            Plan(Result(problem=problem, options=options, placements=one, lower_bound_ms=0))
            for one in both
        )
        return theirs.step_ms / ours.step_ms


def table(rows: Sequence[Row]) -> str:
    lines = [
        "| Job | Tables | Ranks | Ours, ms | Gap | Gain | By formulas | Untold | By formulas "
        "| By `plan()` | Ours, s | torchrec, s |",
        "|---|" + "--:|" * 11,
    ]
    for row in rows:
        ours, theirs = row.outcomes[True]
        gains = [row.gain(told, model) for told, model in product((True, False), _MODELS)]
        cells = [
            row.job.name,
            len(row.job.tables),
            row.job.world,
            f"{ours.step_ms:.4g}" if ours.step_ms else "no plan",
            "" if ours.gap is None else f"{ours.gap:.1%}",
            *(f"{gain:.2f}" if gain else "" for gain in (*gains, row.gain_by_plan())),
            *(f"{one.seconds:.1f}" + "†" * one.at_limit for one in (ours, theirs)),
        ]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def summary(rows: Sequence[Row]) -> str:
    """Only over jobs that torchrec finished: cut short, it returns far worse plans."""
    finished = [row for row in rows if not row.outcomes[True][1].at_limit]
    gains = {
        f"{'With' if told else 'Without'} pooling factors, under {_MODELS[model]}": [
            row.gain(told, model) for row in finished
        ]
        for told, model in product((True, False), _MODELS)
    }
    gains["By `plan()`"] = [row.gain_by_plan() for row in finished]
    return "\n".join(
        f"- {label}: {geometric_mean(known):.2f} (geometric mean of {len(known)} jobs; "
        f"least {min(known):.2f})."
        for label, own in gains.items()
        if (known := [gain for gain in own if gain])
    )


def chart(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(10, 1.8 + 0.28 * len(rows)), layout="constrained")
    cost, seconds = figure.subplots(1, 2, sharey=True)
    for line, row in enumerate(rows):
        ours, theirs = row.outcomes[True]
        fill = "white" if theirs.at_limit else _ORANGE
        if gain := row.gain(True, "auto"):
            cost.hlines(line, 1, gain, color=_ORANGE)
            cost.plot(gain, line, "o", color=_ORANGE, markerfacecolor=fill)
            cost.annotate(f"{gain:.2f}", (gain, line), (7, -3), textcoords="offset points")
        else:
            cost.annotate("torchrec: no plan", (1, line), (7, -3), textcoords="offset points")
        seconds.plot(ours.seconds, line, "s", color=_BLUE)
        seconds.plot(theirs.seconds, line, "o", color=_ORANGE, markerfacecolor=fill)
    cost.axvline(1, color=_BLUE)
    cost.margins(x=0.12)
    cost.set_yticks(range(len(rows)), [f"{row.job.name} ({len(row.job.tables)})" for row in rows])
    cost.invert_yaxis()
    cost.set(xlabel="Estimated step time: torchrec's / ours", ylabel="Job (tables)")
    seconds.set(xscale="log", xlabel="Measured planning time, s")
    seconds.grid(alpha=0.3)
    seconds.plot([], [], "s", color=_BLUE, label="shardplan")
    seconds.plot([], [], "o", color=_ORANGE, label="torchrec")
    seconds.plot([], [], "o", color=_ORANGE, mfc="white", label="torchrec, stopped at its limit")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
