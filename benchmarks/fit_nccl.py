"""Fits the `*-nccl` profiles to timings of nccl-tests, and prints their errors.

The file has the columns system, nccl_version, op, num_gpus, size_bytes and time_us. It is not
part of this project: docs/calibration.md names its source.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import hardware_profiles
from hardware_profiles.calibration import COLLECTIVES, Calibration, traffic_share
from hardware_profiles.writing import yaml_text
from planner import load_profile
from planner.measuring.calibrating.fitting import fit_links

PROFILES = {
    "a100_sxm": "a100-80gb",
    "h100_sxm": "h100",
    "h200_sxm": "h200",
    "b200_sxm": "b200",
    "l40s": "l40s",
}
_SOURCE = (
    "Links are fitted to NVIDIA's timings of nccl-tests with NCCL {}, from aiconfigurator, "
    "https://github.com/ai-dynamo/aiconfigurator (Apache-2.0)"
)
_ASSUMPTION = "Only collectives within one host were timed. Lookups and the network are as before."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    data = Path(hardware_profiles.__file__).parent / "data"
    parser.add_argument("--output", type=Path, default=data, help="a folder")
    arguments = parser.parse_args()
    frame = pd.read_csv(arguments.timings, dtype={"nccl_version": str})
    frame["op"] = frame["op"].replace("alltoall", "all_to_all")

    print("| Profile | GPUs | Latency, µs | Efficiency | Median | 90th | Median at peak speed |")
    print("|---|" + "--:|" * 6)
    for system, name in PROFILES.items():
        own = frame[frame["system"] == system]
        version = max(own["nccl_version"], key=lambda text: list(map(int, text.split("."))))
        speed, fitted = load_profile(name).intra_host_bandwidth, []
        groups: Any = own[own["nccl_version"] == version].groupby("num_gpus")
        for gpus, rows in groups:
            ms = rows.groupby(["op", "size_bytes"])["time_us"].median() / 1000
            links = fit_links({op: ms[op].to_dict() for op in COLLECTIVES}, speed, int(gpus), 1)
            fitted.append(links)
            at_peak = [size * traffic_share(op, gpus) / speed * 1000 for op, size in ms.index]
            assert links.error
            print(
                f"| `{name}-nccl` | {gpus} | {links.all_to_all.latency_us:.1f} "
                f"| {links.all_to_all.efficiency:.0%} | {links.error.median:.0%} "
                f"| {links.error.ninetieth_percentile:.0%} "
                f"| {np.median(np.abs(at_peak / ms - 1)):.0%} |"
            )
        calibration = Calibration(links=tuple(fitted))
        fields = {
            "extends": name,
            "calibration": calibration.model_dump(mode="json", exclude_defaults=True),
            "sources": [_SOURCE.format(version)],
            "assumptions": [_ASSUMPTION],
        }
        text = "# Written by benchmarks/fit_nccl.py.\n" + yaml_text(fields)
        (arguments.output / f"{name}-nccl.yaml").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
