"""Rechecks any plan against its inputs and against what torchrec gets wrong.

The rules are stated here a second time, on finished shards, so that a slip in the candidates or
in the solver cannot pass unseen. docs/safety.md gives the evidence for each.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Literal, NamedTuple

from constraints import vocabulary as words
from constraints.errors import some_of
from hardware_profiles.units import format_size
from planner.cost.usage import Usage, usage_of
from planner.problem.hardware_limits import limit_faults
from planner.problem.pods import by_hosts
from planner.problem.problem import Cluster, Problem, overflowing_reserves
from planner.problem.result import Placement, Shard, shard_array
from planner.problem.traits import traits_of
from planner.verify.collection import collection_faults, shared_output_faults
from planner.verify.layout import layout_faults
from planner.verify.tables import (
    Placed,
    codec_checks,
    group_faults,
    hazard_checks,
    inference_checks,
    kernel_checks,
    optimizer_checks,
    release_checks,
    replica_checks,
    rule_checks,
)

# "layout": the placements describe no valid shards. "unsafe": wrong numbers or a crash. "rule": a
# rule or a limit is broken. "memory": an overflow.
FaultKind = Literal["layout", "unsafe", "rule", "memory"]
# The last row block of a table is a little shorter than the others.
_UNEVEN_BLOCKS = 1.001


class Fault(NamedTuple):
    kind: FaultKind
    text: str
    # The first plan format whose files were held to this check.
    since_format: int = 1
    # The label of the table whose choice causes it, if it is one table's.
    table: str | None = None


def fault_messages(
    problem: Problem, placements: Sequence[Placement], runs_on: words.Device | None = None
) -> list[str]:
    """Every reason why the plan must not run. `runs_on` defaults to the planned device."""
    return [fault.text for fault in find_faults(problem, placements, runs_on)]


def find_faults(
    problem: Problem,
    placements: Sequence[Placement],
    runs_on: words.Device | None = None,
    usage: Usage | None = None,
) -> list[Fault]:
    cluster, traits = problem.cluster, traits_of(problem)
    device = runs_on or cluster.device
    if faults := [Fault("layout", text) for text in layout_faults(problem, placements)]:
        return faults

    faults += _job_faults(problem, placements)
    by_use = words.SHARDING_TYPES if problem.use_names_types else problem.named_types
    variable_batch = problem.has_variable_batch
    used = problem.use.allowed() if problem.use else words.PAIRS
    permits = {"the hardware does not support": cluster.supported_pairs(), "`use` leaves out": used}
    collections: dict[Hashable, list[Placed]] = defaultdict(list)
    for entry, table, placement in zip(problem.entries, traits, placements, strict=True):
        first = shard_array(placement, table.rows, table.dim, cluster)[0]
        placed = Placed(entry, table, placement, Shard(*first.tolist()))
        collections[table.collection].append(placed)
        pair = (placement.sharding_type, placement.compute_kernel)
        ruled = (pair[0], words.as_ruled(pair[1]))
        barred = {
            f"{who} this choice": ruled in words.PAIRS and ruled not in pairs
            for who, pairs in permits.items()
        }
        checks: dict[tuple[FaultKind, int], dict[str, bool]] = {
            ("rule", 1): rule_checks(problem, placed, pair[0] in by_use) | barred,
        }
        if table.inference:
            checks["unsafe", 3] = inference_checks(placed, cluster, device)
        else:
            checks["unsafe", 1] = kernel_checks(placed, cluster, device == "cpu")
            checks["unsafe", 3] = release_checks(problem, placed, device, variable_batch)
            checks["unsafe", 3] |= replica_checks(problem, placed)
            checks["unsafe", 4] = codec_checks(placed, cluster) | hazard_checks(problem, placed)
            checks["unsafe", 4] |= optimizer_checks(placed, device)
        faults += [
            Fault(kind, f"{entry.label!r} ({':'.join(pair)}): {why}.", since, entry.label)
            for (kind, since), broken in checks.items()
            for why, fails in broken.items()
            if fails
        ]
    for tables in collections.values():
        faults += [
            Fault("unsafe", text, table=label)
            for label, text in collection_faults(tables, cluster, device == "cpu")
        ]
        if variable_batch and device != "cpu":
            faults += [Fault("unsafe", text, 4) for text in shared_output_faults(tables)]
    usage = usage or usage_of(placements, traits, cluster)
    return [*faults, *_memory_faults(usage, cluster)]


def _job_faults(problem: Problem, placements: Sequence[Placement]) -> Iterator[Fault]:
    yield from (Fault("rule", text) for text in limit_faults(problem))
    for unit, text in group_faults(problem, placements):
        # Only towers are tied to a host, and torchrec crashes on one that is not.
        yield Fault("unsafe" if unit == "host" else "rule", text)
    kinds = list(dict.fromkeys(placement.sharding_type for placement in placements))
    if len(kinds) > 1 and not problem.mixes_types:
        yield Fault("rule", f"The job must keep to one sharding type, and has {some_of(kinds)}.")


def _memory_faults(usage: Usage, cluster: Cluster) -> Iterator[Fault]:
    for unit, size, held in overflowing_reserves(cluster):
        text = f"The reserve alone takes {format_size(held)} of a {unit} with {format_size(size)}."
        yield Fault("memory", text, 3)
    memory = usage.memory
    if cluster.pod_size > 1 and cluster.device != "cpu" and not cluster.replication:
        yield from _pod_faults(usage, by_hosts(cluster))
    on_hosts = memory.buffers if cluster.device == "cpu" else memory.start_up
    for unit, name, by_shard, transient, usable in (
        ("Rank", "device", memory.device, memory.buffers - on_hosts, cluster.usable_device_bytes()),
        (
            "Pod" if cluster.pod_size > 1 else "Host",
            "host",
            memory.host,
            on_hosts,
            cluster.usable_host_bytes(),
        ),
    ):
        used, buffers = (
            usage.by_rank(sizes).reshape(len(usable), -1).sum(axis=1)
            for sizes in (by_shard, transient)
        )
        for index, (need, have) in enumerate(zip(used, usable, strict=True)):
            if need > have:
                text = (
                    f"{unit} {index} needs {format_size(need)} of {name} memory and has "
                    f"{format_size(have)} after the reserve: {format_size(need - have)} short."
                )
                # Format 3 counts more buffers.
                yield Fault("memory", text, 3 if need - buffers[index] <= have else 1)


def _pod_faults(usage: Usage, hosts: Cluster) -> Iterator[Fault]:
    """A fault for each real host that overflows, even if its pod as a whole has room."""
    used = usage.by_rank(usage.memory.host).reshape(hosts.hosts, -1).sum(axis=1)
    for index, (need, have) in enumerate(zip(used, hosts.usable_host_bytes(), strict=True)):
        if need > have * _UNEVEN_BLOCKS:
            text = (
                f"Host {index} needs {format_size(need)} of host memory and has "
                f"{format_size(have)} after the reserve. It cannot use the rest of its pod's."
            )
            yield Fault("memory", text, 3)
