"""The parameters of the search. They decide how good a plan is, and never whether it is valid.

Work is counted in CP-SAT's deterministic seconds, so that a search repeats exactly.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Round(NamedTuple):
    """How the master model is set up in one round of the search."""

    # The share by which it enlarges a piece that fills a rank, since large pieces pack badly.
    inflation: float
    # Whether it must choose a set of sharding types that no earlier round chose.
    new_types: bool = False
    # Whether it also gives each piece its host, where the job has few.
    by_host: bool = False
    # Whether it avoids the wider half of cached shards, since a cache pads all to its widest.
    narrow_caches: bool = False


@dataclass(frozen=True)
class Parameters:
    # The search.
    # Its rounds, which repeat until the work is spent.
    rounds: tuple[Round, ...] = (
        Round(0.03),
        Round(0.1, narrow_caches=True),
        Round(0.0, by_host=True),
        Round(0.03, new_types=True),
        Round(0.25),
        Round(0.03, new_types=True),
        Round(0.05, by_host=True),
    )
    # Its budget is work * effort * (the share of the step that it could gain + least_gain).
    work: float = 8.0
    least_gain: float = 0.03
    # Beyond 100 tables and ranks together, the search grows with this power of their number.
    growth: float = 0.25
    # A policy gets the work of a search that could gain this share.
    policy_gain: float = 0.05
    # The share of the effort for a policy's second search, and for trying out opt-in choices.
    side_effort: float = 0.2
    # What opt-in choices would gain is worked out for up to so many distinct tables.
    opt_in_tables: int = 500

    # The master model.
    # The work of one solve for a selection, and of all solves for a bound.
    master_work: float = 0.12
    bound_work: float = 0.25
    # A solve that ends with a wider gap than this has failed. The next gets an easier model.
    failed_gap: float = 0.15
    # How many candidates it is offered, beyond each table's cheapest of every sharding type.
    shortlist: int = 400
    # So many of the largest tables are chosen for one by one, and the others in bundles.
    unbundled_tables: int = 80
    # It tells up to so many hosts apart, if it then has half of `bound_variables` at most.
    named_hosts: int = 4
    # With more variables than this it is asked for a bound only while it finds no selection.
    bound_variables: int = 2000
    # A shard below this share of a step, or of a device, counts only towards the mean load.
    small_shard: float = 0.02
    # For so many of the largest sizes, it counts how many shards one rank must stack.
    stack_sizes: int = 60

    # The local search.
    # The iterations of one turn.
    turn: int = 60
    # About how many pairs of a piece and a place one iteration compares.
    neighbourhood: int = 6000
    # It leaves out candidates that cost this share of a rank's step more than the master's choice.
    widest_regret: float = 0.1
    # It first aims this share below its best plan, and that share shrinks by `aim_decay`.
    aim: float = 0.01
    aim_decay: float = 0.95
    # Until it has a plan, the time that it allows grows by this share in each iteration, and
    # later by up to ten times as much.
    patience: float = 0.003
    # The share of the step that one iteration may move from one phase's target to another's.
    phase_shift: float = 0.001
    # An overflow by the share x of the step or the memory costs weight * x * (1 + steepness * x).
    steepness: float = 100.0
    # A rank's weight grows by the first factor while it overflows, and else shrinks by the second.
    weight_growth: float = 2.5
    weight_decay: float = 0.9

    # The exact model's most variables: to solve a job outright, to help a search that finds no
    # plan, and to help the last such search, be exported or run alone.
    small_model: int = 250
    quick_model: int = 3000
    largest_model: int = 200_000
    # The work of one solve. `SolveOptions(search="cp-sat")` gets the second.
    model_work: float = 0.1
    cp_sat_alone_work: float = 10.0

    def for_job(self, tables: int, ranks: int) -> "Parameters":
        """A copy with more work, longer turns and a longer shortlist if the job is large."""
        scale = max(1.0, (tables + ranks) / 100) ** self.growth
        return replace(
            self,
            work=self.work * scale,
            master_work=self.master_work * scale,
            shortlist=int(self.shortlist * scale),
            turn=int(self.turn * scale),
        )


DEFAULT_PARAMETERS = Parameters()
