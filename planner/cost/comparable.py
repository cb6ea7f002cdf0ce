"""Puts two jobs on the same cost model and prices, so that their estimates can be compared."""

from hardware_profiles.calibration import Calibration
from hardware_profiles.catalogue import load_profile
from hardware_profiles.fitted import with_defaults
from planner.cost.whole_step import same_device
from planner.problem.problem import Cluster, Problem


def comparable(was: Problem, now: Problem) -> tuple[Problem, Problem]:
    """Both jobs, with the cost model of `now` and the built-in figures of one release.

    Each keeps its objective. Under one cost model, each also keeps a user's own calibration, since
    that measures the hardware.
    """
    if was.cost_model != now.cost_model:
        was = estimated_like(was, now)
    todays = _with_todays_figures(was, now.cluster), _with_todays_figures(now, was.cluster)
    # Two plans of one earlier release keep the estimates that they state.
    return (was, now) if todays[0] != was and todays[1] != now else todays


def estimated_like(was: Problem, now: Problem) -> Problem:
    """The job `was`, with the cost model and the calibration of `now`. It keeps its objective."""
    known = {
        "cost_model": now.cost_model,
        "assumed_pooling_factor": now.assumed_pooling_factor,
        "cluster": was.cluster.model_copy(
            update={"calibration": _calibration_like(now.cluster, was.cluster)}
        ),
    }
    # Training and inference have no cost model in common.
    return was.model_copy(update=known) if was.mode == now.mode else was


def _calibration_like(now: Cluster, then: Cluster) -> Calibration | None:
    """The calibration for the hardware `then` whose estimates compare with those for `now`."""
    if now.calibration in (None, then.calibration):
        return now.calibration
    if now.calibration == with_defaults(None, now.device, now.hosts):
        return with_defaults(None, then.device, then.hosts)
    own = now.calibration if same_device(then, now) else then.calibration
    return with_defaults(own, then.device, then.hosts)


def _with_todays_figures(problem: Problem, other: Cluster) -> Problem:
    """The job, with those built-in figures corrected that have changed since plan format 3."""
    cluster, default = problem.cluster, with_defaults(None, "cuda", 1)
    assert default
    assert default.steps
    # That format's default charged nothing for a fused optimizer's state.
    prices = default.steps.ns.model_copy(update={"element_state": 0.0})
    own = cluster.calibration
    if own and own.steps == default.steps.model_copy(update={"ns": prices}):
        own = own.model_copy(update={"steps": default.steps})
    speeds = cluster.host_speeds
    # Its B200 had twice the link to the host. The other job may still use a saved copy of that.
    if cluster.name == "b200" and speeds != other.host_speeds:
        link = {"host_link": load_profile("b200").host_link_bandwidth}
        speeds = tuple(one.model_copy(update=link) for one in speeds)
    cluster = cluster.model_copy(update={"calibration": own, "host_speeds": speeds})
    return problem.model_copy(update={"cluster": cluster})
