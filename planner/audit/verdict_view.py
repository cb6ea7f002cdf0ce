"""A verdict in words: the advice, the gain with its range, and what to do next."""

from pathlib import Path
from shlex import quote
from typing import Any, NamedTuple

from planner.audit.verdict import Verdict
from planner.cost.gain import LEAST_EMBEDDING_SHARE, Gain
from planner.problem.problem import Problem
from planner.report.diff import Priced
from planner.report.whole_step import cautions
from planner.report.wording import counted, format_ms
from planner.verify import Fault
from planner.verify.imported import verdict_of


class Files(NamedTuple):
    """The files of an audit on the command line, with None for a plan that is not saved."""

    log: Path
    theirs: Path | None
    ours: Path | None


def headline(verdict: Verdict, faults: list[Fault], is_unchanged: bool) -> str:
    gain, cause = verdict.gain, verdict.cause
    if gain is None:
        return "Switch: only shardplan finds a plan for this job."
    if cause == "faults":
        return f"Your plan is faulty: it {verdict_of(faults)}."
    if cause == "dtypes":
        return "Check first: your plan overflows memory if its tables are fp32, and fits in fp16."
    if cause == "our_faults":
        return "Keep your plan: shardplan's was made by an older release, and has faults."
    if cause == "pooling_factors":
        return "Measure first: the gain depends on pooling factors that are unknown."
    if cause == "model_error":
        return "Measure first: the estimated gain is smaller than the cost model's error."
    if verdict.advice == "switch":
        return "Switch: the estimated gain is larger than the cost model's error."
    if is_unchanged or gain.ms <= 0:
        return "Keep your plan: shardplan found none that is faster."
    if gain.share < LEAST_EMBEDDING_SHARE:
        return "Keep your plan: the estimated gain is too small to be worth a change."
    return "Keep your plan: the estimated gain is too small a share of your whole step."


def gain_facts(verdict: Verdict, today: Priced, is_unchanged: bool) -> list[tuple[str, str]]:
    gain, problem = verdict.gain, today.result.problem
    if gain is None:
        return []
    scaled = "" if gain.today_ms == today.usage.step_ms else ", scaled to the measurement"
    time = f"{_ms(gain.today_ms, gain)} ms of embedding time{scaled}"
    label = "Gain on a guess" if verdict.draws else "Gain"
    if is_unchanged:
        return [(label, f"none, on an estimated {time}")]
    facts = [
        (label, f"an estimated {_ms(gain.ms, gain)} ms of {time} ({_change(gain)})"),
        ("Range", _range(verdict, gain, problem)),
    ]
    if one_hot := verdict.one_hot:
        saved = f"{_ms(one_hot.ms, gain)} ms of {_ms(one_hot.today_ms, gain)} ms"
        facts.append(("Gain if those tables are one-hot", f"{saved} ({_change(one_hot)})"))
    return [*facts, ("Share of the whole step", _share(gain, problem)), *cautions(problem)]


def _change(gain: Gain) -> str:
    return f"{abs(gain.share):.1%} {'longer' if gain.ms < 0 else 'shorter'} with shardplan"


def _range(verdict: Verdict, gain: Gain, problem: Problem) -> str:
    def span(ends: tuple[float, float] | None) -> str:
        return " to ".join(_ms(ms, gain) for ms in ends or ()) + " ms"

    error = f"the cost model's median error of {gain.error:.0%}"
    if not verdict.draws:
        return f"{span(verdict.range_ms)}, with {error}"
    unknown = counted(sum(not entry.has_pooling_factors for entry in problem.entries), "table")
    return (
        f"{span(verdict.pooling_range_ms)} over likely pooling factors of {unknown}, "
        f"and {span(verdict.range_ms)} with {error} too"
    )


def _share(gain: Gain, problem: Problem) -> str:
    if gain.whole_step_ms is None:
        return "unknown without a measured step"
    share, whole = f"{gain.step_share:.1%}", format_ms(gain.whole_step_ms)
    if problem.anchor:
        return f"{share} of {whole} ms"
    return f"{'at most ' * (gain.ms > 0)}{share}, as the step takes at least {whole} ms"


def _ms(ms: float, gain: Gain) -> str:
    """The time with the decimals that give today's three digits. More would be noise."""
    return format_ms(ms, 10 * gain.today_ms)


def next_steps(
    verdict: Verdict, problem: Problem, files: Files | None, loses_state: bool
) -> list[str]:
    """What to do next, in order: commands for an audit with `files`, and otherwise Python."""
    if verdict.cause == "our_faults":
        return ["Plan the job again, and compare that plan."]
    if verdict.cause == "dtypes":
        return [
            "If your tables are fp32, the plan is faulty: switch.",
            "Otherwise audit from the model, with Plan.compare_with_torchrec().",
        ]
    if verdict.advice == "keep":
        return ["See where your step goes, from a profiler's trace: `shardplan trace FOLDER`"]
    if verdict.cause == "pooling_factors":
        steps = ["one_hot", "statistics"]
    else:
        steps = ["checkpoint"] * loses_state
        steps += ["whole_step"] * (verdict.cause in ("gain", "model_error") and not problem.anchor)
        if verdict.advice != "measure":
            steps.append("rehearse")
        else:
            steps.append("serve" if problem.inference else "measure")
    ways = _IN_PYTHON if files is None else _commands(files)
    return [line for step in steps for line in ways[step]]


_IN_PYTHON = {
    "one_hot": ["If every table is one-hot, plan again with pooling_factor=1."],
    "statistics": [
        "Otherwise measure them: Statistics.collect(data, model) reads files or batches, and "
        "Statistics.watch(model, path) the running job. Then plan again with statistics."
    ],
    "checkpoint": ["If you have a checkpoint to keep, plan again with previous=.theirs."],
    "whole_step": ["For the share of your whole step, plan again with measured_step_ms."],
    "rehearse": ["Try shardplan's plan on your devices: .ours.rehearse()"],
    "measure": ["Time both plans on your devices: .theirs.measure() and .ours.measure()"],
    "serve": ["Time both plans in your server."],
}


def _commands(files: Files) -> dict[str, list[str]]:
    """The lines of each step. Each is short, so that a terminal does not wrap its command."""
    log, theirs = quote(str(files.log)), quote(str(files.theirs or "today.json"))
    ours = quote(str(files.ours or "plan.json"))
    output = [f"--output {ours}"] * (files.ours is None)

    def saving(flags: list[str]) -> list[str]:
        return [f"Save the plan{'s' * (len(flags) > 1)}: add `{' '.join(flags)}`."] * bool(flags)

    return _IN_PYTHON | {
        "one_hot": ["If every table is one-hot, audit again with `--pooling-factor 1`."],
        "statistics": [
            f"Otherwise run `shardplan statistics DATA {log} -o statistics.json`",
            "Then audit again with `--statistics statistics.json`.",
        ],
        "checkpoint": ["If you have a checkpoint to keep, add `--keep-optimizer-state`."],
        "whole_step": [
            "For the share of your whole step, add `--measured-step-ms MS` or `--trace PATH`."
        ],
        "rehearse": [
            *saving(output),
            f"Try shardplan's on your devices: `shardplan rehearse {ours}`",
        ],
        "measure": [
            *saving([f"--theirs {theirs}"] * (files.theirs is None) + output),
            f"Time your plan on your devices: `shardplan measure {theirs}`",
            f"Time shardplan's: `shardplan measure {ours}`",
        ],
    }


def verdict_figures(verdict: Verdict) -> dict[str, Any]:
    """The verdict's figures for JSON, with None for those that are unknown."""
    gain = verdict.gain
    ranges = {"range_ms": verdict.range_ms, "pooling_range_ms": verdict.pooling_range_ms}
    return {
        "advice": verdict.advice,
        "cause": verdict.cause,
        "gain_ms": gain and gain.ms,
        **{name: ends and list(ends) for name, ends in ranges.items()},
        "one_hot_gain_ms": verdict.one_hot and verdict.one_hot.ms,
        "model_error": gain and gain.error,
        "whole_step_ms": gain and gain.whole_step_ms,
        "step_share": gain and gain.step_share,
    }
