"""Coefficients that were fitted to a clock. docs/calibration.md describes them."""

from typing import Annotated, Final, Literal, get_args

from pydantic import Field

from constraints.schema import Count, Frozen, NoBool

Collective = Literal["all_to_all", "reduce_scatter", "all_gather", "all_reduce"]
COLLECTIVES: Final[tuple[Collective, ...]] = get_args(Collective)

Amount = Annotated[float, Field(ge=0, le=1e9), NoBool]


class FitError(Frozen):
    """Relative errors, on points that the fit had not seen."""

    points: Count
    median: Amount
    ninetieth_percentile: Amount


class Link(Frozen):
    """A collective takes its latency, plus its bytes at this share of the link's speed."""

    latency_us: Amount = 0.0
    efficiency: Annotated[float, Field(ge=1e-6, le=1e6), NoBool] = 1.0


class Links(Frozen):
    """The collectives of one group of ranks: over the network if it has several hosts."""

    world_size: Count
    hosts: Count = 1
    all_to_all: Link = Link()
    reduce_scatter: Link = Link()
    all_gather: Link = Link()
    all_reduce: Link = Link()
    error: FitError | None = None


class Calibration(Frozen):
    # What each sharding type that a collection uses costs every rank, beside all the rest.
    type_ms: Amount = 0.0
    links: tuple[Links, ...] = ()

    def links_for(self, world_size: int, hosts: int) -> Links:
        """Those of the most similar group, or else ideal ones."""

        def distance(links: Links) -> tuple[bool, float]:
            ratio = links.world_size / world_size
            return (links.hosts > 1) != (hosts > 1), max(ratio, 1 / ratio)

        return min(self.links, key=distance, default=Links(world_size=world_size, hosts=hosts))


def traffic_share(collective: Collective, ranks: int) -> float:
    """The bytes that leave a rank, for each byte of its whole buffer."""
    return (ranks - 1) / ranks * (2 if collective == "all_reduce" else 1)
