"""Calibrates two CPU ranks, and then times plans for models that the calibration never saw."""

import argparse
import json
from pathlib import Path

from benchmarks.clock.models import generated_models, published_models
from benchmarks.clock.plans import WORLD
from benchmarks.clock.report import report
from benchmarks.clock.timing import Race
from planner import calibrate, load_profile
from planner.measuring.launching.ranks import on_local_ranks
from planner.report.calibration import calibration_lines
from planner.report.progress import Progress

# The cost terms were developed on the generated models of the seeds 1, 2, 100 and 200.
_REPORTED_SEED = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all models")
    parser.add_argument("--seed", type=int, default=_REPORTED_SEED, help="of the generated models")
    parser.add_argument("--seconds", type=float, default=33, help="for each model")
    parser.add_argument("--profile", type=Path, help="default: calibrate first")
    parser.add_argument("--output", type=Path, default=Path("build"), help="a folder")
    arguments = parser.parse_args()
    models = {m.name: m for m in (*published_models(), *generated_models(arguments.seed))}
    if unknown := set(arguments.names) - set(models):
        parser.error(f"no such model: {', '.join(sorted(unknown))}. There are {', '.join(models)}")
    folder = arguments.output
    folder.mkdir(parents=True, exist_ok=True)

    if arguments.profile:
        profile = load_profile(arguments.profile)
    else:
        profile = calibrate("cpu", world_size=WORLD, output=folder / "clock.yaml", progress=True)
    race = Race([models[name] for name in arguments.names or models], profile, arguments.seconds)
    with Progress(True) as line:
        say = line.say
        timings = on_local_ranks(race, "cpu", say, WORLD, WORLD)

    raw = {
        model: {
            name: {
                "estimated_ms": one.estimated_ms,
                "steps_ms": one.steps_ms,
                "placements": [(p.sharding_type, p.ranks) for p in one.plan.placements],
            }
            for name, one in by_plan.items()
        }
        for model, by_plan in timings.items()
    }
    (folder / "clock.json").write_text(json.dumps(raw), encoding="utf-8")
    text = report(timings) + "".join(
        f"- {line}.\n" for line in calibration_lines(profile.calibration)
    )
    (folder / "clock.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
