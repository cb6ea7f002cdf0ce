"""The default calibration of each kind of device. `benchmarks/fit_*.py` write them."""

import json
from functools import cache
from pathlib import Path

from constraints.vocabulary import Device
from hardware_profiles.calibration import Calibration

_FOLDER = Path(__file__).parent


def with_defaults(own: Calibration | None, device: Device, hosts: int) -> Calibration | None:
    """A profile's own calibration, with its missing parts taken from the device's defaults."""
    default = _fitted(device) if device in ("cuda", "cpu") else None
    if default is None or own is None:
        return own or default
    assert default.steps
    steps = own.steps or default.steps
    if steps.host_link_efficiency is None:
        efficiency = default.steps.host_link_efficiency
        steps = steps.model_copy(update={"host_link_efficiency": efficiency})
    links = own.links or default.links
    covered = own.links and (hosts == 1 or any(one.hosts > 1 for one in links))
    network = own.network or (None if covered else default.network)
    return own.model_copy(update={"steps": steps, "links": links, "network": network})


def save_fitted(device: Device, calibration: Calibration) -> None:
    text = calibration.model_dump_json(exclude_defaults=True)
    short = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
    (_FOLDER / f"{device}.json").write_text(json.dumps(short, indent=2) + "\n", encoding="utf-8")


@cache
def _fitted(device: Device) -> Calibration:
    return Calibration.model_validate_json((_FOLDER / f"{device}.json").read_bytes())
