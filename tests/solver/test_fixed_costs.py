"""Each sharding type that a collection uses has a cost of its own."""

import pytest

from support.brute_force import BATCH, THEMES, assert_solver_agrees, batches, cases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("batch", batches(THEMES["mixed"]))
def test_the_optimum_and_the_bound_agree_with_brute_force(batch):
    for label, oracle in cases("mixed", batch):
        assert_solver_agrees(label, oracle)


def test_the_fixed_costs_decide_many_of_those_problems():
    def is_decided(oracle):
        blind = next(oracle.plans(oracle.step_ms - oracle.types_ms), None)
        return bool(blind) and blind.usage.step_ms > 1.01 * oracle.least_ms

    assert sum(is_decided(one) for _, one in cases("mixed", 0, THEMES["mixed"] * BATCH)) >= 5
