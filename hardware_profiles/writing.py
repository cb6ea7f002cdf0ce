"""Writes a profile as a self-contained YAML file."""

import io
from typing import Any

from ruamel.yaml import YAML

from hardware_profiles.profile import Profile
from hardware_profiles.units import parse_size, parse_speed


def profile_text(profile: Profile) -> str:
    """The profile as YAML. Its name is left out, since a profile is named after its file."""
    fields = profile.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
    return yaml_text({"device": profile.device} | {k: _with_unit(k, v) for k, v in fields.items()})


def yaml_text(fields: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(fields, text)
    return text.getvalue()


def _with_unit(field: str, value: Any) -> Any:
    """A size or speed as text with a unit, if that is exact. Otherwise the value unchanged."""
    if field.endswith("_memory") and parse_size(text := f"{value // 2**30}GiB") == value:
        return text
    if field.endswith("_bandwidth"):
        texts = (
            f"{round(value / 1e9, 4):.4f}".rstrip("0").rstrip(".") + "GB/s",
            f"{value // 2**30:.0f}GiB/s",
        )
        return next((text for text in texts if parse_speed(text) == value), value)
    return value
