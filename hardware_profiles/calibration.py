"""Coefficients that were fitted to measured times. docs/calibration.md describes them."""

from typing import Annotated, Final, Literal, get_args

from pydantic import Field

from constraints.schema import Count, DeviceName, Frozen, NoBool

Collective = Literal["all_to_all", "reduce_scatter", "all_gather", "all_reduce"]
COLLECTIVES: Final[tuple[Collective, ...]] = get_args(Collective)

Amount = Annotated[float, Field(ge=0, le=1e9), NoBool]
Efficiency = Annotated[float, Field(ge=1e-6, le=1e6), NoBool]


class FitError(Frozen):
    """The relative errors of a fit, on measurements that were held out of it."""

    points: Count
    median: Amount
    ninetieth_percentile: Amount


class Link(Frozen):
    """The cost of one collective: a latency, plus its bytes at a share of the link's speed."""

    latency_us: Amount = 0.0
    efficiency: Efficiency = 1.0


class Links(Frozen):
    """The cost of each collective in one group of ranks, over the network if it spans hosts."""

    world_size: Count
    hosts: Count = 1
    all_to_all: Link = Link()
    reduce_scatter: Link = Link()
    all_gather: Link = Link()
    all_reduce: Link = Link()
    # If set, the efficiencies are shares of this speed and not of the profile's. Within a host,
    # gloo is limited by the processors and not by a link.
    bandwidth: Annotated[float, Field(gt=0), NoBool] | None = None
    error: FitError | None = None


class Network(Frozen):
    """The cost of traffic between hosts.

    If a calibration has one, its `Links` describe traffic within a host, and only the bytes that
    leave a host cross the network.
    """

    # An all-to-all's latency: a fixed part, and a part for each host.
    latency_us: Amount = 0.0
    latency_us_per_host: Amount = 0.0
    efficiency: Efficiency = 1.0


class Terms(Frozen):
    """Nanoseconds for each thing that `planner/cost/terms.py` counts in a training step."""

    # On every rank, whatever the plan.
    step: Amount = 0.0
    collection: Amount = 0.0
    table: Amount = 0.0
    batch_id: Amount = 0.0
    batch_output: Amount = 0.0
    # On every rank, for each sharding type that a collection uses.
    exchanged_type: Amount = 0.0
    replicated_type: Amount = 0.0
    column_type: Amount = 0.0
    row_type: Amount = 0.0
    host_type: Amount = 0.0
    sequence_type: Amount = 0.0
    # A shard's time in FBGEMM's kernels.
    shard: Amount = 0.0
    bag: Amount = 0.0
    id: Amount = 0.0
    weighted_id: Amount = 0.0
    read: Amount = 0.0
    weighted_read: Amount = 0.0
    write: Amount = 0.0
    sequence_write: Amount = 0.0
    cold_page: Amount = 0.0
    cold_row: Amount = 0.0
    cold_read: Amount = 0.0
    update: Amount = 0.0
    stateful_row: Amount = 0.0
    element_state: Amount = 0.0
    row_state: Amount = 0.0
    half_update: Amount = 0.0
    dense_gradient: Amount = 0.0
    # A shard's communication, apart from the time on the links.
    sent_shard: Amount = 0.0
    sent_bag: Amount = 0.0
    sent_id: Amount = 0.0
    column_id: Amount = 0.0
    row_id: Amount = 0.0
    output: Amount = 0.0
    column_output: Amount = 0.0
    row_output: Amount = 0.0
    host_output: Amount = 0.0
    column_sequence: Amount = 0.0
    row_sequence: Amount = 0.0
    replica_shard: Amount = 0.0
    replica: Amount = 0.0
    replica_element_state: Amount = 0.0
    replica_row_state: Amount = 0.0


class Steps(Frozen):
    """A time model fitted to training steps, which replaces torchrec's formulas for a device."""

    ns: Terms
    # The memory bandwidth at which the terms hold. They are scaled to that of each shard's device.
    memory_bandwidth: Annotated[float, Field(gt=0), NoBool] | None = None
    # If set, an offloaded shard pays for the distinct rows that cross the link to its host.
    host_link_efficiency: Efficiency | None = None
    # Ranks that share processors slow each other: each pays this share of the mean rank's time.
    contention: Annotated[float, Field(ge=0, le=100), NoBool] = 0.0
    # The share of the step that one more sharding type must save. Defaults to half the median
    # error, up to 10%.
    margin: Annotated[float, Field(ge=0, le=1), NoBool] | None = None
    error: FitError | None = None
    lookup_error: FitError | None = None


class Calibration(Frozen):
    # The kind of device that was timed, so that a profile for another kind cannot inherit this.
    device: DeviceName | None = None
    # Set by hand: an extra time that every rank pays for each sharding type in use.
    type_ms: Amount = 0.0
    links: tuple[Links, ...] = ()
    network: Network | None = None
    steps: Steps | None = None

    def links_for(self, world_size: int, hosts: int) -> Links:
        """The `Links` of the most similar group of ranks, or ideal ones if there are none."""

        def distance(links: Links) -> tuple[bool, float]:
            ratio = links.world_size / world_size
            return (links.hosts > 1) != (hosts > 1), max(ratio, 1 / ratio)

        return min(self.links, key=distance, default=Links(world_size=world_size, hosts=hosts))


def traffic_share(collective: Collective, ranks: int) -> float:
    """The bytes that leave a rank, for each byte of its whole buffer."""
    return (ranks - 1) / ranks * (2 if collective == "all_reduce" else 1)
