"""The comparison with torchrec as a Markdown table and a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from matplotlib.figure import Figure

from benchmarks.contestants import Outcome
from benchmarks.jobs import Job

_BLUE, _ORANGE = "#0072B2", "#D55E00"


@dataclass(frozen=True)
class Row:
    job: Job
    ours: Outcome
    default: Outcome
    tuned: list[Outcome]

    @property
    def best(self) -> Outcome:
        """torchrec's cheapest plan, by preference one that it finished."""
        planned = [outcome for outcome in (self.default, *self.tuned) if outcome.step_ms]
        return min(planned, key=lambda o: (o.step_ms, o.at_limit), default=self.default)

    def gain_over(self, rival: Outcome) -> float | None:
        return rival.step_ms / self.ours.step_ms if rival.step_ms and self.ours.step_ms else None


def table(rows: Sequence[Row]) -> str:
    lines = [
        "| Job | Tables | Ranks | Ours, ms | Gap | Default, ms | Best of three, ms | Best / ours "
        "| Ours, s | Default, s |",
        "|---|" + "--:|" * 9,
    ]
    for row in rows:
        gain = row.gain_over(row.best)
        cells = [
            row.job.name,
            len(row.job.tables),
            row.job.world,
            _cost(row.ours),
            "" if row.ours.gap is None else f"{row.ours.gap:.1%}",
            _cost(row.default),
            _cost(row.best),
            f"{gain:.3f}" if gain else "",
            _seconds(row.ours),
            _seconds(row.default),
        ]
        lines.append("| " + " | ".join(map(str, cells)) + " |")
    return "\n".join(lines)


def summary(rows: Sequence[Row]) -> str:
    lines = []
    for rival, gains in (
        ("torchrec's best of three", [row.gain_over(row.best) for row in rows]),
        ("its default", [row.gain_over(row.default) for row in rows]),
        (
            "its best, where no setting reached the limit",
            [
                row.gain_over(row.best)
                for row in rows
                if not any(outcome.at_limit for outcome in (row.default, *row.tuned))
            ],
        ),
    ):
        if known := [gain for gain in gains if gain]:
            lines.append(
                f"- Estimated cost of {rival}, over ours: {geometric_mean(known):.2f} "
                f"(geometric mean of {len(known)} jobs; least {min(known):.3f})."
            )
    return "\n".join(lines)


def chart(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(10, 1.8 + 0.28 * len(rows)), layout="constrained")
    cost, seconds = figure.subplots(1, 2, sharey=True)
    for line, row in enumerate(rows):
        if gain := row.gain_over(row.best):
            fill = "white" if row.best.at_limit else _ORANGE
            cost.hlines(line, 1, gain, color=_ORANGE)
            cost.plot(gain, line, "o", color=_ORANGE, markerfacecolor=fill)
            cost.annotate(f"{gain:.2f}", (gain, line), (7, -3), textcoords="offset points")
        else:
            cost.annotate("torchrec: no plan", (1, line), (7, -3), textcoords="offset points")
        fill = "white" if row.default.at_limit else _ORANGE
        seconds.plot(row.ours.seconds, line, "s", color=_BLUE)
        seconds.plot(row.default.seconds, line, "o", color=_ORANGE, markerfacecolor=fill)
    cost.axvline(1, color=_BLUE)
    cost.margins(x=0.12)
    cost.set_yticks(range(len(rows)), [f"{row.job.name} ({len(row.job.tables)})" for row in rows])
    cost.invert_yaxis()
    cost.set(xlabel="Estimated step time: torchrec's best of three / ours", ylabel="Job (tables)")
    seconds.set(xscale="log", xlabel="Measured planning time, s (torchrec: default setting)")
    seconds.grid(alpha=0.3)
    seconds.plot([], [], "s", color=_BLUE, label="shardplan")
    seconds.plot([], [], "o", color=_ORANGE, label="torchrec")
    seconds.plot([], [], "o", color=_ORANGE, mfc="white", label="torchrec, stopped at its limit")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _cost(outcome: Outcome) -> str:
    return (f"{outcome.step_ms:.4g}" if outcome.step_ms else "no plan") + "†" * outcome.at_limit


def _seconds(outcome: Outcome) -> str:
    return f"{outcome.seconds:.1f}" + "†" * outcome.at_limit
