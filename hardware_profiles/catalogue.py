"""Finds a profile by name or path, and reads it."""

import os
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent

from constraints.errors import InputError, suggestion
from hardware_profiles.profile import Profile

_DATA = Path(__file__).parent / "data"
_MOST_FILE_BYTES = 64 * 1024


def profile_names() -> list[str]:
    return sorted(path.stem for path in _DATA.glob("*.yaml"))


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """A built-in profile such as `"a100-80gb"`, or the one in a YAML file."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(
            f"A {type(name_or_path).__name__} is not hardware. Give a profile's name or file, "
            "a Profile, or a torchrec Topology."
        )
    given = os.fspath(name_or_path)
    if given.lower() in profile_names():
        return _read(_DATA / f"{given.lower()}.yaml")
    if os.path.isfile(given):
        return _read(Path(given))
    raise InputError(
        f"Hardware {given!r} is neither a built-in profile nor a file. "
        f"{suggestion(given, profile_names())}"
    )


def _read(path: Path) -> Profile:
    try:
        if path.stat().st_size > _MOST_FILE_BYTES:
            raise InputError("over 64 KiB, too large for a profile. Check the path.")
        content = path.read_bytes()
        # Aliases can expand without bound, and a flat profile has no use for them.
        if any(isinstance(event, AliasEvent) for event in _yaml().parse(content)):
            raise InputError("YAML aliases are not allowed in a profile. Write the value out.")
        fields = _yaml().load(content)
        if not isinstance(fields, dict):
            raise InputError("expected fields such as 'device_memory: 80GiB', one on each line.")
        return Profile(**{"name": path.stem, **{str(key): fields[key] for key in fields}})
    except (OSError, ValueError, YAMLError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)
