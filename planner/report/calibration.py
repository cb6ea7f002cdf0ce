"""What a calibration found, in words."""

from hardware_profiles.calibration import Calibration, FitError


def calibration_lines(calibration: Calibration | None) -> list[str]:
    if calibration is None:
        return []
    lines = []
    if calibration.steps and calibration.steps.error:
        lines.append(f"Training steps: {_in_words(calibration.steps.error, 'plans')}")
    if calibration.steps and calibration.steps.lookup_error:
        lines.append(f"Lookups: {_in_words(calibration.steps.lookup_error, 'ranks of plans')}")
    for links in calibration.links:
        if links.error:
            group = f"{links.world_size} ranks of {links.hosts} host(s)"
            lines.append(f"Collectives on {group}: {_in_words(links.error, 'messages')}")
    return lines


def _in_words(error: FitError, things: str) -> str:
    return (
        f"{error.points} {things}, estimated within {error.median:.0%} as the median and "
        f"{error.ninetieth_percentile:.0%} as the 90th percentile, each by a fit without it"
    )
