"""Detects a user's module that hides our packages `constraints` or `hardware_profiles`."""

from importlib.util import find_spec
from pathlib import Path


def refuse_hidden_packages() -> None:
    root = Path(__file__).resolve().parent.parent
    for package in ("constraints", "hardware_profiles"):
        spec = find_spec(package)
        if spec is None:
            continue
        found = spec.origin or next(iter(spec.submodule_search_locations or ()), "another module")
        if Path(found).resolve() != (root / package / "__init__.py").resolve():
            raise ImportError(
                f"{found} hides shardplan's own package {package!r}. "
                f"Rename yours, for example to my_{package}."
            )
