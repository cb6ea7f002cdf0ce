"""Each table's candidate, from which a local search starts, and ways to choose without CP-SAT."""

from typing import NamedTuple

import numpy as np

from planner.candidates.candidate import DEVICE, TIME
from planner.problem.arrays import Floats, Ints
from planner.solver.pooled import Prices
from planner.solver.space import Space


class Selection(NamedTuple):
    """A candidate for each table, and classes of hosts for its pieces."""

    # Each table's candidate, by its index in the space.
    picks: Ints
    # By table and class of hosts: how many pieces go there. A row of zeros leaves that open.
    classes: Ints
    # Each rank's class.
    host_class: Ints
    # The time of each phase, if the pieces pack well.
    phase_ms: Floats
    # The step that the master model expects. None if the picks are not its choice.
    expected_ms: float | None


def selection_of(space: Space, picks: Ints, step_ms: float) -> Selection:
    """Makes a `Selection` of picks without the master, sharing `step_ms` among the phases."""
    ranks = space.ranks
    shards = (space.pieces * space.span)[picks, None] / ranks.world
    mean, most = space.mean[picks, :, TIME].mean(axis=1), space.most[picks, :, TIME].min(axis=1)
    phase_ms: Floats = np.bincount(
        space.dimensions[picks, TIME].ravel(), (mean * shards).ravel(), space.device
    ).astype(np.float64)
    np.maximum.at(phase_ms, space.dimensions[picks, TIME], most)
    fixed_ms = space.base_ms + space.features.ms @ space.used_by(picks)
    phase_ms *= max(1.0, float((step_ms - fixed_ms) / max(phase_ms.sum(), 1e-300)))
    no_classes = np.zeros((len(picks), 0), dtype=np.int64)
    return Selection(picks, no_classes, ranks.host_class, phase_ms, None)


def easily_packed(space: Space, prices: Prices) -> Ints:
    """For each table, a cheap candidate with small shards. Those give most jobs some plan."""
    share = space.most[:, 0, DEVICE] / max(space.ranks.device_bytes.min(), 1)
    costs = prices.floor_ms * (1 + share**2 * ~space.world_wide)
    # Pinned and grouped tables have few ranks, so they take the least device memory. Among
    # cached shards that is the narrowest, which need no padding.
    padding = np.array([1 + one.cached * one.width / 1024 for one in space.candidates])
    costs = np.where(space.ruled[space.menu], share * space.pieces * padding, costs)
    return space.cheapest_by_menu(costs)[space.menu_of]
