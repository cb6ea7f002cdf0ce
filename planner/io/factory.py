"""Calls `package.module:factory` for a model, so that its tables are written down only once."""

import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from constraints.errors import InputError, suggestion
from constraints.files.locations import PlacedMapping
from planner.io.job import JOB_KEYS, Job

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_KEYS = ("tables", "sharders", *(key for key in JOB_KEYS if key not in ("format_version", "rules")))


def is_factory(path: Path) -> bool:
    named_so = re.fullmatch(rf"({_DOTTED}|.*\.py):{_DOTTED}", str(path))
    return bool(named_so) and not os.path.exists(path)


def read_factory(name: str) -> Job:
    """Imports and calls `module:factory`, and returns the job that it describes.

    The factory returns what `plan()` takes as tables, or a mapping of its arguments.
    """
    module, _, attribute = name.rpartition(":")
    if module.endswith(".py") and (os.path.isfile(module) or "/" in module):
        dotted = ".".join(Path(module).with_suffix("").parts)
        raise InputError(f"{name}: name the module, and not its file: {dotted}:{attribute}.")
    # `python -m` puts the working folder on the path, and the installed command does not.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    # What the user's code prints must not end up in our JSON.
    with redirect_stdout(sys.stderr):
        made = _made(name, module, attribute)
    arguments = dict(made) if isinstance(made, Mapping) else {"tables": made}
    for key in arguments:
        if key not in _KEYS:
            hint = suggestion(str(key), _KEYS)
            raise InputError(f"{name} returned the key {key!r:.60}, which is unknown. {hint}")
    arguments = {key: value for key, value in arguments.items() if value is not None}
    if "tables" not in arguments:
        raise InputError(f"{name} returned no tables. Return the model, or {{'tables': model}}.")
    if isinstance(rules := arguments.get("constraints"), Mapping):
        arguments["constraints"] = PlacedMapping(rules, dict.fromkeys(rules, name))
    source = getattr(sys.modules.get(module), "__file__", None)
    return Job(arguments, files=[Path(source)] if source else [])


def _made(name: str, module: str, attribute: str) -> Any:
    try:
        found = pkgutil.resolve_name(f"{module}:")
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise InputError(
                f"{name}: there is no such file, and no module {error.name!r}. Run the command "
                "in the folder that holds it, or add that folder to PYTHONPATH."
            ) from None
        remedy = "It must import without a job's arguments, devices or process group."
        raise InputError(f"{name}: importing {module} {_raised(error)} {remedy}") from error
    for part in attribute.split("."):
        if not hasattr(found, part):
            public = [one for one in dir(found) if not one.startswith("_")]
            raise InputError(f"{name}: there is no {part!r}. {suggestion(part, public)}")
        found = getattr(found, part)
    # A model is callable too.
    if not callable(found) or (hasattr(found, "named_modules") and not isinstance(found, type)):
        return found
    try:
        return found()
    except (Exception, SystemExit) as error:
        remedy = "It must take no arguments, and should build the model on the meta device."
        raise InputError(f"{name} {_raised(error)} {remedy}") from error


def _raised(error: BaseException) -> str:
    """Describes an exception, with the first line of the user's own code in its traceback.

    The command shows no traceback.
    """
    frames = traceback.extract_tb(error.__traceback__)
    machinery = (__file__, pkgutil.__file__)
    own = (f for f in frames if f.filename not in machinery and "importlib" not in f.filename)
    place = next((f" at {frame.filename}, line {frame.lineno}" for frame in own), "")
    return f"raised {type(error).__name__}{place}: {str(error).rstrip('.')}."
