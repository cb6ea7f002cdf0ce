"""The fit, on timings whose true coefficients are known."""

from itertools import islice
from random import Random

import numpy as np
import pytest

from hardware_profiles.catalogue import profile_names
from hardware_profiles.writing import profile_text
from planner import load_profile
from planner.cost.usage import usage_of
from planner.measuring.calibrating.fitting import Timed, fit_links, fit_steps
from planner.measuring.calibrating.probes import ONE_ROUND, probes
from planner.problem.build import cluster_of
from planner.problem.traits import traits_of
from support.calibrations import LINKS, calibrated


def simulated(plan, profile):
    usage = usage_of(plan.placements, traits_of(plan.problem), cluster_of([profile], 2, 2))
    # A clock on the lookups also sees how much the other ranks slow them.
    slowed = 1 + profile.calibration.steps.contention
    return Timed(plan, usage.step_ms, slowed * usage.by_rank(usage.times.lookup))


@pytest.fixture(scope="module")
def timings():
    models = islice(probes(cluster_of([load_profile("cpu")], 2, 2)), 48)
    return [[simulated(plan, calibrated()) for plan in plans] for plans in models]


def errors_of(steps, timings):
    fitted = calibrated(terms=steps.ns)
    return np.abs([simulated(one.plan, fitted).ms / one.ms - 1 for own in timings for one in own])


def test_the_fit_predicts_models_that_it_has_not_seen(timings):
    steps = fit_steps(timings[:40], LINKS)
    assert errors_of(steps, timings[40:]).max() < 0.02
    assert steps.error.median < 0.01
    assert steps.ns.exchanged_type == pytest.approx(3e6, rel=0.02)


def test_the_fit_adds_up_the_phases_as_a_plan_does():
    truth = calibrated()
    steps = truth.calibration.steps.model_copy(update={"contention": 0.5})
    truth = truth.replace(calibration=truth.calibration.model_copy(update={"steps": steps}))
    models = islice(probes(cluster_of([load_profile("cpu")], 2, 2)), 40)
    phased = [[simulated(plan, truth) for plan in plans] for plans in models]
    fitted = fit_steps(phased, LINKS)
    assert fitted.contention == 0.5
    assert fitted.error.ninetieth_percentile < 0.01

    def in_total(one):
        problem = one.plan.problem.with_objective("slowest_rank")
        return one._replace(plan=one.plan.model_copy(update={"problem": problem}))

    mistaken = fit_steps([list(map(in_total, own)) for own in phased], LINKS)
    assert mistaken.error.ninetieth_percentile > fitted.error.ninetieth_percentile


def test_changes_of_speed_show_in_the_error_and_do_not_move_the_fit(timings):
    random = Random(0)
    speeds = [random.uniform(0.8, 1.2) for _ in timings]
    noisy = [
        [t._replace(ms=t.ms * by) for t in own] for by, own in zip(speeds, timings, strict=True)
    ]
    for own in noisy[::12]:
        own[1] = own[1]._replace(ms=own[1].ms * 10)
    steps = fit_steps(noisy, LINKS)
    assert 0.07 < steps.error.median < 0.2
    assert np.median(errors_of(steps, timings)) < 0.06


def test_latency_and_efficiency_are_recovered():
    sizes = [4**power for power in range(4, 14)]
    by_size = {size: 0.02 + size * (2 * 3 / 4) / (100e9 * 0.6) * 1000 for size in sizes}
    links = fit_links({"all_reduce": by_size}, 100e9, 4, 1)
    assert links.all_reduce.latency_us == pytest.approx(20)
    assert links.all_reduce.efficiency == pytest.approx(0.6)


@pytest.mark.parametrize(("name", "world", "local"), [("cpu", 1, 1), ("h100", 64, 8)])
def test_probes_show_every_type_on_any_cluster(name, world, local):
    models = islice(probes(cluster_of([load_profile(name)], world, local)), ONE_ROUND)
    plans = [plan for own in models for plan in own]
    assert len({one.sharding_type for plan in plans for one in plan.placements}) == 6


@pytest.mark.parametrize("name", ["cpu", "ascend-910b", "l40s-nccl"])
def test_a_written_profile_reads_back_equal(name, tmp_path):
    assert name in profile_names()
    (tmp_path / "here.yaml").write_text(profile_text(calibrated(name)))
    assert load_profile(tmp_path / "here.yaml") == calibrated(name).replace(name="here")
