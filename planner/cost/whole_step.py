"""The whole step: a plan's embedding time and the rest. docs/cost-model.md has the method."""

from typing import NamedTuple

from hardware_profiles.calibration import traffic_share
from hardware_profiles.flops import PeakTflops
from planner.cost.usage import usage_of
from planner.problem.build import stock_profile
from planner.problem.dense import PARAMETER_BYTES
from planner.problem.problem import Anchor, Baseline, Cluster, Problem
from planner.problem.result import Result
from planner.problem.traits import traits_of

# The shares of their peaks that real layers are assumed to reach. They only divide a measured step
# into the part that grows with the batch and the part that does not.
_TENSOR_CORE_SHARE, _FP32_SHARE = 1 / 3, 0.8
_MS_PER_HOUR = 3_600_000
# So that a job without any work still has a rate.
_LEAST_MS = 1e-9


class Rest(NamedTuple):
    """What makes a whole step of a plan's embedding time: `ms + scale * step_ms`."""

    ms: float
    # Differs from 1 where a measurement shows that the embedding estimates are off.
    scale: float = 1.0


class WholeStep(NamedTuple):
    """The estimated whole step of a plan, and what follows from it."""

    ms: float
    # Whether nothing was measured, so that `ms` is a floor and the rate is a ceiling.
    is_floor: bool
    embedding_share: float
    samples_per_s: float
    # In the currency of the profile's price, or None without one.
    price_per_billion_samples: float | None


def whole_step_of(problem: Problem, step_ms: float) -> WholeStep | None:
    """The whole step under a plan with this embedding time, or None if the rest is unknown."""
    rest = rest_of(problem, step_ms)
    if rest is None:
        return None
    embeddings_ms, samples, price = rest.scale * step_ms, samples_of(problem), price_of(problem)
    ms = max(rest.ms + embeddings_ms, _LEAST_MS)
    return WholeStep(
        ms,
        problem.anchor is None,
        embeddings_ms / ms,
        1000 * samples / ms,
        None if price is None else price * ms / _MS_PER_HOUR * 1e9 / samples,
    )


def samples_of(problem: Problem) -> int:
    """The samples of one step of the whole job."""
    return problem.batch_size * (1 if problem.inference else problem.cluster.job_world_size)


def price_of(problem: Problem) -> float | None:
    """The price of an hour on all of the job's devices, if the profile has one."""
    each = problem.cluster.price_per_hour
    return None if each is None else each * problem.cluster.job_world_size


def rest_of(problem: Problem, step_ms: float = 0.0) -> Rest | None:
    """The rest of the job's step, or None if it is unknown.

    `step_ms` is the plan's embedding time. It matters only while the anchor has no baseline.
    """
    if anchor := problem.anchor:
        return _anchored(problem, anchor, anchor.baseline or baseline_of(problem, step_ms))
    dense_ms = _dense_ms(problem, problem.cluster, problem.batch_size, at_peak=True)
    if dense_ms is None:
        return None
    return Rest(max(dense_ms, _all_reduce_ms(problem, problem.cluster)))


def why_unknown(problem: Problem) -> str:
    """What a job lacks for its whole step to be known, where `rest_of` gives None."""
    if problem.dense:
        return (
            "the hardware has no peak_tflops to time the dense model by. Give a profile that has "
            f"them{'' if problem.anchor else ', or measured_step_ms'}"
        )
    if problem.anchor:
        return "it was measured with another batch size or device. Give dense, to scale it"
    return "the rest of the model is not counted. Give measured_step_ms, or dense"


def baseline_of(problem: Problem, step_ms: float) -> Baseline:
    cluster = problem.cluster.all_groups().model_copy(update={"calibration": None})
    return Baseline(cluster=cluster, batch_size=problem.batch_size, step_ms=step_ms)


def anchored_on(result: Result, today: Result | None) -> Result:
    """The result with its measured step taken to be that of `today`, unless it has a baseline."""
    anchor = result.problem.anchor
    if anchor is None or anchor.baseline or today is None:
        return result
    problem = today.problem
    step_ms = usage_of(today.placements, traits_of(problem), problem.cluster).step_ms
    anchor = anchor.model_copy(update={"baseline": baseline_of(problem, step_ms)})
    anchored = result.problem.model_copy(update={"anchor": anchor})
    return result.model_copy(update={"problem": anchored})


def _anchored(problem: Problem, anchor: Anchor, then: Baseline) -> Rest | None:
    """Divides the measured step into embeddings, dense work and a fixed part, and scales each."""
    embeddings = then.step_ms if anchor.embeddings_ms is None else anchor.embeddings_ms
    embeddings = min(embeddings, anchor.step_ms)
    left = anchor.step_ms - embeddings
    scale = embeddings / then.step_ms if then.step_ms else 1.0

    dense_then = _dense_ms(problem, then.cluster, then.batch_size)
    dense_now = _dense_ms(problem, problem.cluster, problem.batch_size)
    if dense_then is not None and dense_now is not None:
        growth = dense_now / dense_then if dense_then else 1.0
    elif same_device(then.cluster, problem.cluster):
        growth = problem.batch_size / then.batch_size
    else:
        return None
    dense = dense_then if anchor.dense_ms is None else anchor.dense_ms
    if dense is None and growth != 1:
        return None
    dense = min(dense or 0.0, left)

    # The all-reduce runs beside the dense work, so only the longer of the two counts.
    reduce_then, reduce_now = (_all_reduce_ms(problem, c) for c in (then.cluster, problem.cluster))
    if reduce_then > left:
        reduce_then, reduce_now = left, reduce_now * left / reduce_then
    return Rest(left - max(dense, reduce_then) + max(dense * growth, reduce_now), scale)


def same_device(one: Cluster, other: Cluster) -> bool:
    """Whether two clusters have one profile, or devices with the same peak speeds."""
    figures = {(_peaks(c), _memory_speed(c)) for c in (one, other)}
    return one.name == other.name or len(figures) == 1


def _peaks(cluster: Cluster) -> PeakTflops | None:
    # Plans of formats 1 to 3, and the profiles saved beside them, hold no peaks.
    stock = stock_profile(cluster.name)
    return cluster.peak_tflops or (stock.peak_tflops if stock else None)


def _memory_speed(cluster: Cluster) -> float:
    return min(speeds.memory for speeds in cluster.host_speeds)


def _dense_ms(
    problem: Problem, cluster: Cluster, batch_size: int, at_peak: bool = False
) -> float | None:
    """One rank's time in the dense model: that of its FLOPs, or of its activations if longer."""
    dense, peak = problem.dense, _peaks(cluster)
    if dense is None or peak is None:
        return None
    tensor_share, fp32_share = (1, 1) if at_peak else (_TENSOR_CORE_SHARE, _FP32_SHARE)
    tflops = max((peak.tensor_cores(dense.precision) or 0) * tensor_share, peak.fp32 * fp32_share)
    # The backward pass takes twice the FLOPs, and reads what the forward pass wrote.
    passes, crossings = (1, 0) if problem.inference else (3, 2)
    computing = passes * dense.flops_per_sample / (tflops * 1e12)
    moving = crossings * dense.activation_bytes_per_sample / (_memory_speed(cluster) * tensor_share)
    return 1000 * batch_size * max(computing, moving)


def _all_reduce_ms(problem: Problem, cluster: Cluster) -> float:
    """The time of adding up the dense gradients of all ranks, in a ring at the links' peaks."""
    dense = problem.dense
    if dense is None or problem.inference:
        return 0.0
    cluster = cluster.all_groups()
    within = min(speeds.intra_host for speeds in cluster.host_speeds)
    # A host's ranks pool their network links.
    across = min(speeds.inter_host for speeds in cluster.host_speeds) * cluster.local_world_size
    per_byte = max(
        traffic_share("all_reduce", cluster.local_world_size) / within,
        traffic_share("all_reduce", cluster.hosts) / across,
    )
    return 1000 * dense.parameters * PARAMETER_BYTES * per_byte
