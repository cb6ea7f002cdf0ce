"""The fit, on timings whose true coefficients are known."""

from itertools import islice
from random import Random

import numpy as np
import pytest

from hardware_profiles.catalogue import profile_names
from hardware_profiles.writing import profile_text
from planner import load_profile
from planner.assemble import cluster_of
from planner.cost.usage import usage_of
from planner.measuring.fitting import Timed, fit_links, fit_steps
from planner.measuring.probes import ONE_ROUND, probes
from planner.traits import traits_of
from support.calibrations import LINKS, calibrated


def simulated(plan, profile):
    usage = usage_of(plan.placements, traits_of(plan.problem), cluster_of([profile], 2, 2))
    return Timed(plan, usage.step_ms, usage.by_rank(usage.times.lookup))


@pytest.fixture(scope="module")
def timings():
    plans = islice(probes(cluster_of([load_profile("cpu")], 2, 2)), 110)
    return [simulated(plan, calibrated()) for plan in plans]


def test_the_fit_predicts_plans_that_it_has_not_seen(timings):
    steps = fit_steps(timings[:90], LINKS)
    fitted = calibrated(terms=steps.ns)
    errors = [simulated(one.plan, fitted).ms / one.ms - 1 for one in timings[90:]]
    assert np.abs(errors).max() < 0.02
    assert steps.error.median < 0.01
    assert steps.ns.exchanged_type == pytest.approx(3e6, rel=0.02)


def test_noise_shows_in_the_error_and_a_few_stalls_do_not_move_the_fit(timings):
    random = Random(0)
    noisy = [one._replace(ms=one.ms * random.uniform(0.8, 1.2)) for one in timings]
    noisy[::20] = [one._replace(ms=one.ms * 10) for one in noisy[::20]]
    steps = fit_steps(noisy, LINKS)
    fitted = calibrated(terms=steps.ns)
    assert 0.07 < steps.error.median < 0.2
    assert np.median([abs(simulated(one.plan, fitted).ms / one.ms - 1) for one in timings]) < 0.06


def test_latency_and_efficiency_are_recovered():
    sizes = [4**power for power in range(4, 14)]
    by_size = {size: 0.02 + size * (2 * 3 / 4) / (100e9 * 0.6) * 1000 for size in sizes}
    links = fit_links({"all_reduce": by_size}, 100e9, 4, 1)
    assert links.all_reduce.latency_us == pytest.approx(20)
    assert links.all_reduce.efficiency == pytest.approx(0.6)


@pytest.mark.parametrize(("name", "world", "local"), [("cpu", 1, 1), ("h100", 64, 8)])
def test_probes_show_every_type_on_any_cluster(name, world, local):
    plans = islice(probes(cluster_of([load_profile(name)], world, local)), ONE_ROUND)
    assert len({one.sharding_type for plan in plans for one in plan.placements}) == 6


@pytest.mark.parametrize("name", ["cpu", "ascend-910b", "l40s-nccl"])
def test_a_written_profile_reads_back_equal(name, tmp_path):
    assert name in profile_names()
    (tmp_path / "here.yaml").write_text(profile_text(calibrated(name)))
    assert load_profile(tmp_path / "here.yaml") == calibrated(name).replace(name="here")
