"""The parameters of the search. They decide how good a plan is, and never whether it is valid.

Work is counted in CP-SAT's deterministic seconds, so that a search repeats exactly.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Round(NamedTuple):
    """How the master model is set up in one round of the search."""

    # The share by which it enlarges a piece that fills a rank, since large pieces pack badly.
    inflation: float
    # Whether it must choose a set of sharding types that no earlier round chose.
    new_types: bool = False
    by_host: bool = False


@dataclass(frozen=True)
class Parameters:
    # The search.
    # Its rounds, which repeat until the work is spent.
    rounds: tuple[Round, ...] = (
        Round(0.03),
        Round(0.1),
        Round(0.0, by_host=True),
        Round(0.03, new_types=True),
        Round(0.25),
        Round(0.05, by_host=True),
        Round(0.03, new_types=True),
    )
    # Its work at an effort of 1, for up to 100 tables and ranks together.
    work: float = 3.0
    policy_gain: float = 0.05
    lost_gap: float = 0.15
    stack_sizes: int = 60
    bound_work: float = 0.25
    named_hosts: int = 4
    host_variables: int = 1000
    idle_turns: int = 1
    present: float = 0.2
    ratio: float = 1.2
    # For larger jobs, the work grows with this power of their tables and ranks.
    work_growth: float = 0.25
    # The share of that work for a policy's second search, and for trying out opt-in choices.
    side_effort: float = 0.2
    # Offloading is searched only if the bound leaves room for this gain, or for its own margin.
    least_gain: float = 0.01
    # What opt-in choices would gain is worked out for up to so many distinct tables.
    opt_in_tables: int = 500

    # The master model.
    # The work of one solve.
    master_work: float = 0.12
    # How many candidates it is offered, beyond each table's cheapest of every sharding type.
    shortlist: int = 400
    # So many of the largest tables are chosen for one by one, and the others in bundles.
    unbundled_tables: int = 80
    # It is asked for a bound only if it has at most so many variables.
    bound_variables: int = 2000
    # A shard below this share of a step, or of a device, counts only towards the mean load.
    small_shard: float = 0.02
    # Among equal steps it prefers less total time, which counts with this weight.
    total_time_weight: float = 0.002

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
    # Until it has a plan, the time that it allows grows by this share in each iteration.
    patience: float = 0.003
    # The share of the step that one iteration may move from one phase's target to another's.
    phase_shift: float = 0.001
    # An overflow of x, as a share of the step or the memory, costs weight * x * (1 + steepness * x).
    steepness: float = 100.0
    # A rank's weight grows by the first factor while it overflows, and else shrinks by the second.
    weight_growth: float = 2.5
    weight_decay: float = 0.9
    most_weight: float = 1000.0
    # It may change a table's type or kernel once a turn ends this far above the master's step.
    repair_shortfall: float = 0.01

    # The model with named ranks, by its number of variables.
    # Up to the first size it settles a job. Beyond the second it would take gigabytes.
    small_model: int = 250
    quick_model: int = 3000
    largest_model: int = 200_000
    # The work of one solve. `SolveOptions(search="cp-sat")` gets the second.
    model_work: float = 0.1
    cp_sat_alone_work: float = 10.0


DEFAULT_PARAMETERS = Parameters()
