"""Times a model's plans in turn, so that a machine's changing speed treats them alike."""

import gc
import logging
import time
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from benchmarks.clock.models import Model
from benchmarks.clock.plans import TWIN, WORLD, plans_of
from planner import Plan, Profile
from planner.measuring.calibrating.probes import probes
from planner.problem.build import cluster_of
from planner.problem.result import Result
from planner.report.progress import Say
from planner.runtime.timing.group import TimedGroup
from planner.runtime.timing.trial import Trial

# The first step of a turn is not counted: it finds another plan's rows in the caches.
_STEPS_OF_A_TURN, _LEAST_ROUNDS = 4, 5
# Plans that the calibration itself timed. Their error now is the machine's change of speed.
CONTROLS = ("control", "second control")


class Timing(NamedTuple):
    plan: Result
    estimated_ms: float
    # By round, then by step.
    steps_ms: list[list[float]]


# By model, then by plan. Equal plans share one `Timing`.
Timings = dict[str, dict[str, Timing]]


@dataclass(frozen=True)
class Race:
    """A task for the ranks."""

    models: list[Model]
    profile: Profile
    seconds_of_each: float

    def __call__(self, ranks: TimedGroup, say: Say) -> Timings:
        logging.disable(logging.WARNING)
        say("planning")
        own = self.models[ranks.rank :: ranks.world_size]
        planned = ranks.gathered({model.name: plans_of(model, self.profile) for model in own})
        plans = {name: found for part in planned for name, found in part.items()}
        timings, models = {}, probes(cluster_of([self.profile], WORLD, WORLD))
        for model in self.models:
            say(f"timing {model.name}")
            seen = {name: next(models)[0] for name in CONTROLS}
            timings[model.name] = self._in_turn(ranks, plans[model.name] | seen)
            gc.collect()
        return timings

    def _in_turn(self, ranks: TimedGroup, plans: dict[str, Result]) -> dict[str, Timing]:
        start, random = time.monotonic(), Random(0)
        keys = {
            name: (plan.problem.entries[0].table, plan.placements, name == TWIN)
            for name, plan in plans.items()
        }
        timings = {keys[n]: Timing(plan, Plan(plan).step_ms, []) for n, plan in plans.items()}
        turns = [(Trial(ranks, timing.plan), timing.steps_ms) for timing in timings.values()]
        for trial, _ in turns:
            trial.step_ms(1)
        while len(turns[0][1]) < _LEAST_ROUNDS or (
            ranks.gathered(time.monotonic() - start)[0] < self.seconds_of_each
        ):
            random.shuffle(turns)
            for trial, rounds in turns:
                rounds.append(trial.step_ms(1 + _STEPS_OF_A_TURN)[1:])
        return {name: timings[key] for name, key in keys.items()}
