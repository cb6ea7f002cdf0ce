"""What reports say of the whole step: its time, the samples a second, and their price."""

from typing import Any

from hardware_profiles.catalogue import profile_names
from hardware_profiles.units import format_size
from planner.cost.whole_step import WholeStep, price_of, whole_step_of, why_unknown
from planner.problem.problem import Problem
from planner.report.wording import counted, format_ms


def whole_step_figures(problem: Problem, step_ms: float) -> dict[str, Any]:
    """The figures of the whole job for frames and JSON, with None for those that are unknown."""
    whole = whole_step_of(problem, step_ms)
    return {
        "whole_step_ms": whole and whole.ms,
        "samples_per_s": whole and whole.samples_per_s,
        "price_per_hour": price_of(problem),
        "price_per_billion_samples": whole and whole.price_per_billion_samples,
    }


def whole_step_facts(problem: Problem, step_ms: float) -> list[tuple[str, str]]:
    whole, price = whole_step_of(problem, step_ms), price_of(problem)
    label = "Whole forward pass" if problem.inference else "Whole step"
    if whole is None:
        facts = [(label, f"unknown: {why_unknown(problem)}")]
    else:
        rate = f"{'at most' if whole.is_floor else 'about'} {format_rate(whole.samples_per_s)}"
        facts = [(label, _in_words(problem, whole)), ("Throughput", f"{rate} samples a second")]
        facts += cautions(problem)
    if price is not None:
        text = f"{format_price(price)} an hour"
        if whole and whole.price_per_billion_samples is not None:
            each = format_price(whole.price_per_billion_samples)
            text += f", and {'at least' if whole.is_floor else 'about'} {each} a billion samples"
        facts.append(("Price", text))
    if problem.activation_bytes:
        size = format_size(problem.activation_bytes)
        facts.append(("Activations", f"{size} on each rank, counted in the reserve below"))
    return facts


def basis_in_words(problem: Problem) -> str:
    """What the whole step of this job rests on."""
    if problem.anchor is None:
        return "with the dense model at the device's peak. Real steps are often several times that"
    measured = f"from a measured {format_ms(problem.anchor.step_ms)} ms"
    if then := problem.anchor.baseline:
        ranks = f"{then.cluster.world_size} x {then.cluster.name}"
        return f"{measured} on {ranks} with batch {then.batch_size}"
    return f"{measured}, taken to be this plan's"


def cautions(problem: Problem) -> list[tuple[str, str]]:
    """Facts on why the job's anchored step may be far off."""
    if (anchor := problem.anchor) is None:
        return []
    then, texts = anchor.baseline.cluster if anchor.baseline else problem.cluster, []
    if anchor.trace_lacks_embeddings:
        texts.append(
            "the trace gives only the step's length, so the embeddings' share is estimated. It may "
            "be cut off: `shardplan trace` says what it lacks."
        )
    if anchor.traced_ranks not in (None, then.job_world_size):
        texts.append(
            f"the trace is of {counted(anchor.traced_ranks or 0, 'rank')}, and is taken for a job "
            f"of {then.job_world_size}. Give the world_size that was traced."
        )
    if then.name in profile_names() and not then.name.startswith(anchor.traced_gpu or ""):
        texts.append(
            f"the trace is of {anchor.traced_gpu!r}, and is taken for a job on {then.name!r}. Give "
            "the hardware that was traced, and sweep over others."
        )
    if problem.cluster.job_hosts > then.job_hosts:
        texts.append(
            "on more hosts than were measured, the whole step can be far longer. Two published "
            "runs took 1.7 and 10 times what one host's step predicted."
        )
    return [("Caution", text) for text in texts]


def format_rate(samples_per_s: float) -> str:
    """Three significant digits, since no estimate of a whole step is good to more."""
    return f"{float(f'{samples_per_s:.3g}'):,.10g}"


def format_price(price: float) -> str:
    return f"{price:,.2f}" if price >= 1 else f"{price:.3g}"


def _in_words(problem: Problem, whole: WholeStep) -> str:
    ms, basis = format_ms(whole.ms), basis_in_words(problem)
    if whole.is_floor:
        return f"at least {ms} ms, {basis}: give measured_step_ms"
    return f"an estimated {ms} ms, {basis}. Embeddings are {whole.embedding_share:.0%} of it."
