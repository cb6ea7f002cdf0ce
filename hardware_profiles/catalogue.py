"""Finds a profile by name or path, and reads it on top of those that it extends."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from constraints.errors import InputError, suggestion
from constraints.files.document import read_document
from constraints.files.error_list import ErrorList
from constraints.files.node import Node
from hardware_profiles.detect import DATA, this_machine
from hardware_profiles.profile import Profile

AUTO = "auto"

_MOST_MIB = 1 / 16
_MOST_EXTENDED = 16
_NOTES = ("sources", "assumptions")
_TEXT_FIELDS = ("name", "device", *_NOTES)


def profile_names() -> list[str]:
    return sorted(path.stem for path in DATA.glob("*.yaml"))


def load_profile(name_or_path: str | os.PathLike[str]) -> Profile:
    """Loads a built-in profile such as `"a100-80gb"`, a file, or `"auto"` for this machine."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise InputError(
            f"A {type(name_or_path).__name__} is not hardware. Give a profile's name or file, "
            "a Profile such as load_profile('h100').replace(...), or a torchrec Topology."
        )
    return find_profile(os.fspath(name_or_path), Path(), [])


def find_profile(given: str, folder: Path, files: list[Path]) -> Profile:
    """Loads a profile by name, or by a path relative to `folder`. Adds files read to `files`."""
    path = _file_of(given, folder)
    if path is None:
        fields = _detected()
        if "memory_bandwidth" not in fields:
            raise InputError(
                f"Hardware 'auto': no built-in profile has the speeds of {fields['name']!r}. "
                "Write a profile with 'extends: auto', memory_bandwidth, intra_host_bandwidth "
                "and inter_host_bandwidth."
            )
        return Profile(**fields)
    errors = ErrorList(str(path))
    files.append(path)
    profile = profile_of(read_document(path, errors, _MOST_MIB), path.stem, errors, files)
    if errors or profile is None:
        raise errors.error()
    return profile


def profile_of(node: Node, name: str, errors: ErrorList, files: list[Path]) -> Profile | None:
    """Builds a profile from a document's mapping, or adds to `errors` and returns None.

    `name` is used if the mapping has none.
    """
    before = len(errors)
    layers, fields = _chain(node, errors, files)
    placed: dict[str, Node] = {}
    for layer in reversed(layers):
        placed = _merged_nodes(placed, layer.mapping)
        fields = _merged(fields, layer.data(_TEXT_FIELDS))
    fields.pop("extends", None)
    fields["name"] = node.mapping["name"].data(as_written=True) if "name" in node.mapping else name
    if len(errors) > before and (not layers or "extends" in layers[-1].mapping):
        # The extended profile could not be read. A stand-in lets the written fields be checked.
        stand_in = load_profile("cpu" if fields.get("device") == "cpu" else "h100")
        fields = _merged(dict(stand_in), fields)
    profile = errors.build(Profile, replace(node, value=placed), fields)
    return profile if len(errors) == before else None


def _chain(node: Node, errors: ErrorList, files: list[Path]) -> tuple[list[Node], dict[str, Any]]:
    """The mapping and those that it extends, and this machine's fields if one extends `auto`."""
    layers: list[Node] = []
    while isinstance(node.value, dict):
        layers.append(node)
        extends = node.value.get("extends")
        if extends is None:
            return layers, {}
        try:
            if extends.text is None:
                raise InputError("give one built-in profile's name, or one file's path.")
            path = _file_of(extends.text, Path(node.source).parent)
            if path is None:
                return layers, _detected()
            _refuse_cycle([*(layer.source for layer in layers), str(path)])
            files.append(path)
            node = read_document(path, errors, _MOST_MIB)
        except InputError as error:
            errors.add(extends, str(error), "extends")
            return layers, {}
    errors.add(node, "expected fields such as 'device_memory: 80GiB', one on each line.")
    return layers, {}


def _refuse_cycle(chain: list[str]) -> None:
    if os.path.realpath(chain[-1]) in map(os.path.realpath, chain[:-1]):
        raise InputError(f"a cycle, {' -> '.join(chain)}. End it at a built-in profile.")
    if len(chain) > _MOST_EXTENDED + 1:
        raise InputError(f"a chain of over {_MOST_EXTENDED} profiles. Merge some.")


def _file_of(given: str, folder: Path) -> Path | None:
    """The file of a built-in profile's name or of a path. None for `auto`."""
    if given.lower() in profile_names():
        return DATA / f"{given.lower()}.yaml"
    path = path_from(folder, given)
    if os.path.isfile(path):
        return path
    if given.lower() == AUTO:
        return None
    raise InputError(
        f"Hardware {given!r:.200} is neither a built-in profile nor a file"
        f"{'' if folder == Path() else f' in {folder}'}. "
        f"{suggestion(given[:200], [*profile_names(), AUTO])}"
    )


def path_from(folder: Path, given: str) -> Path:
    """Resolves a path relative to `folder`. It may have `~/` or Windows' backslashes."""
    if os.path.exists(folder / given):
        return folder / given
    path = given.replace("\\", "/")
    return Path.home() / path[2:] if path.startswith("~/") else folder / path


def _detected() -> dict[str, Any]:
    base, fields = this_machine()
    return _merged(dict(load_profile(base)) if base else {}, fields)


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    fields = dict(base)
    for key, value in over.items():
        old = base.get(key)
        old = dict(old) if isinstance(old, BaseModel) else old
        if key in _NOTES and isinstance(value, list | str):
            value = [*(old or ()), *(value if isinstance(value, list) else [value])]
        # `use` has several spellings, which cannot be merged by key.
        elif key != "use" and isinstance(old, dict) and isinstance(value, dict):
            value = _merged(old, value)
        fields[key] = value
    return fields


def _merged_nodes(base: dict[str, Node], over: dict[str, Node]) -> dict[str, Node]:
    """Merges nodes as `_merged` merges values, so that errors can point to each field."""
    nested = {
        key: replace(node, value=_merged_nodes(base[key].mapping, node.mapping))
        for key, node in over.items()
        if key in base and node.mapping
    }
    return base | over | nested
