"""Builds a `Problem` from a user's tables, hardware and rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from constraints.errors import InputError, bulleted, some_of
from constraints.matching import rules_by_table
from constraints.schema import describe
from constraints.vocabulary import Optimizer
from hardware_profiles.profile import MOST_BYTES, Profile
from hardware_profiles.units import parse_size
from planner.problem import Cluster, Entry, Problem, Sharder, Speeds, for_each, one_if_equal
from planner.traits import traits_of

# A table can have a shard on every rank, and each shard takes about 250 bytes to verify.
_MOST_TABLES, _MOST_TABLE_RANKS = 50_000, 20_000_000

# The default reserve is that of torchrec's HeuristicalStorageReservation.
RESERVED_SHARE = 0.15
DENSE_PARAMETER_COPIES = 6
_INPUT_COPIES = 20
_ID_BYTES = 8


@dataclass
class Inventory:
    """The tables, and what their model and sharders say about them."""

    entries: list[Entry]
    pooled_sharder: Sharder = field(default_factory=Sharder)
    sequence_sharder: Sharder = field(default_factory=Sharder)
    module_sharders: dict[str, Sharder] = field(default_factory=dict)
    from_model: bool = False
    dense_bytes: int = 0
    notes: list[str] = field(default_factory=list)


def cluster_of(profiles: Sequence[Profile], world_size: int, local_world_size: int) -> Cluster:
    """`profiles` has one item for all hosts, or one for each."""
    if len({profile.device for profile in profiles}) > 1:
        raise InputError("hardware mixes CPUs and GPUs, which one torchrec job cannot do.")
    device_memory = [p.device_memory for p in profiles for _ in range(local_world_size)]
    speeds = [
        Speeds(
            memory=profile.memory_bandwidth,
            host_link=profile.host_link_bandwidth,
            intra_host=profile.intra_host_bandwidth,
            inter_host=profile.inter_host_bandwidth,
        )
        for profile in profiles
    ]
    return checked_cluster(
        name="+".join(dict.fromkeys(profile.name for profile in profiles)),
        device=profiles[0].device,
        world_size=world_size,
        local_world_size=local_world_size,
        device_memory=one_if_equal(device_memory),
        host_memory=one_if_equal([profile.host_memory for profile in profiles]),
        host_speeds=one_if_equal(speeds),
    )


def checked_cluster(**fields: Any) -> Cluster:
    try:
        return Cluster(**fields)
    except ValidationError as error:
        raise InputError(bulleted("In the hardware:", describe(error, Cluster))) from None


def problem_of(
    inventory: Inventory,
    cluster: Cluster,
    batch_size: int,
    optimizer: Optimizer | None,
    constraints: Mapping[str, Any] | None,
) -> Problem:
    entries = inventory.entries
    if not entries:
        raise InputError(
            "There are no tables to plan. A model needs an EmbeddingBagCollection or an "
            "EmbeddingCollection."
        )
    if len(entries) > min(_MOST_TABLES, _MOST_TABLE_RANKS // cluster.world_size):
        raise InputError(
            f"{len(entries):,} tables on {cluster.world_size:,} ranks are too many: shardplan "
            f"plans at most {_MOST_TABLES:,} tables, and {_MOST_TABLE_RANKS:,} tables times ranks. "
            "Merge small tables, or plan for a smaller group of ranks."
        )
    rules = rules_by_table(constraints, [(e.table.module, e.table.name) for e in entries])
    overruled = [e.label for e in entries if optimizer and e.optimizer not in (None, optimizer)]
    if overruled:
        inventory.notes.append(
            f"Planned for {optimizer}, but the model or its sharders set another optimizer, and "
            f"must be changed before this plan can run: {some_of(overruled)}."
        )
    try:
        return Problem(
            batch_size=batch_size,
            cluster=cluster,
            pooled_sharder=inventory.pooled_sharder,
            sequence_sharder=inventory.sequence_sharder,
            module_sharders=inventory.module_sharders,
            from_model=inventory.from_model,
            entries=tuple(
                entry.model_copy(update={"rule": rule, "optimizer": optimizer or entry.optimizer})
                for entry, rule in zip(entries, rules, strict=True)
            ),
        )
    except ValidationError as error:
        raise InputError(" ".join(describe(error, Problem))) from None


def with_reserve(problem: Problem, reserve: float | str | None, dense_bytes: int) -> Problem:
    """Holds back memory where the ranks compute: on each device, or on each host for CPUs."""
    if reserve is None:
        ids = sum(table.ids for table in traits_of(problem))
        share, per_rank = RESERVED_SHARE, dense_bytes + int(ids * _ID_BYTES * _INPUT_COPIES)
    else:
        share, per_rank = _share_or_bytes(reserve)
    cluster = problem.cluster
    if cluster.device == "cpu":
        name, sizes = "reserved_host_memory", for_each(cluster.host_memory, cluster.hosts)
        per_rank *= cluster.local_world_size
    else:
        name, sizes = "reserved_device_memory", for_each(cluster.device_memory, cluster.world_size)
    held = [min(MOST_BYTES, size - int((1 - share) * size) + per_rank) for size in sizes]
    reserved = cluster.model_copy(update={name: one_if_equal(held)})
    return problem.model_copy(update={"cluster": reserved})


def _share_or_bytes(reserve: Any) -> tuple[float, int]:
    try:
        if isinstance(reserve, str) and reserve.strip().endswith("%"):
            reserve = float(reserve.strip()[:-1]) / 100
        elif isinstance(reserve, str) and reserve.strip().endswith("B"):
            return 0.0, parse_size(reserve)
        if not isinstance(reserve, bool) and 0 <= float(reserve) < 1:
            return float(reserve), 0
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"reserve must be a share of memory below 1, such as 0.15 or '15%', or a size for each "
        f"rank, such as '12GiB', not {reserve!r}."
    )
