"""Fills the arguments of `plan()` from a planner's log, and says what that leaves open."""

from collections.abc import Iterator, Mapping
from typing import Any

from constraints.files.locations import PlacedMapping
from constraints.matching import as_rule, qualified
from constraints.rule import NO_RULE, fields_set
from hardware_profiles.units import format_size
from planner.inputs.hardware import as_profiles
from planner.io.logged_plan import PlannerLog

# Drivers keep a little of a device, so people state the same one with sizes this far apart.
_SAME_DEVICE = 0.05


def logged_arguments(log: PlannerLog, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `plan()` that come from a log. Settings fill only `given`'s Nones."""
    settings = {name: value for name, value in log.settings().items() if given[name] is None}
    if given["world_size"] not in (None, log.world_size):
        # Another cluster, whose hosts may differ too.
        settings.pop("local_world_size", None)
    # An optimizer that is given replaces the logged ones without a warning.
    logged = given["optimizer"] is None
    return {
        **settings,
        "tables": [(row if logged else row._replace(optimizer=None)).entry() for row in log.rows],
        "constraints": _with_logged_rules(log, given["constraints"]),
        "warnings": (
            *given["warnings"],
            *log.warnings,
            *_assumption_warnings(log, {**given, **settings}),
        ),
    }


def _with_logged_rules(log: PlannerLog, given: Any) -> Any:
    ruled = {qualified(r.table.module, r.table.name): r for r in log.rows if r.rule != NO_RULE}
    if not ruled or not isinstance(given, Mapping | None):
        return given
    places = {label: f"{log.source}, {row.place}" for label, row in ruled.items()}
    rules = {label: row.rule for label, row in ruled.items()}
    for key, rule in (given or {}).items():
        rules[key] = (
            rules[key].model_copy(update=fields_set(as_rule(rule))) if key in ruled else rule
        )
    return PlacedMapping(rules, places | getattr(given, "places", {}))


def _assumption_warnings(log: PlannerLog, known: Mapping[str, Any]) -> Iterator[str]:
    if known["hardware"] is None:
        return
    if known["batch_size"] is None:
        yield "The log holds no batch size, so the default is used. Give batch_size."
    if known["reserve"] is None:
        yield "The log holds no reserve of device memory, so the default is used. Give reserve."
    profile = as_profiles(known["hardware"])
    if not hasattr(profile, "devices_per_host"):
        return
    if known["local_world_size"] is None and known["world_size"] != 1:
        yield (
            "The log does not say how many ranks share a host. Assumed up to "
            f"{profile.devices_per_host}: give local_world_size if that is not so."
        )
    logged = log.device_memory
    if logged is not None and abs(profile.device_memory - logged) > _SAME_DEVICE * logged:
        was, now = (
            f"devices of {format_size(size)}" if size else "CPUs"
            for size in (logged, profile.device_memory)
        )
        planner = "shardplan" if log.by_shardplan else "torchrec"
        yield f"{planner} planned for {was}, and {profile.name!r} has {now}. Check hardware."
