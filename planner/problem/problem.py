"""Everything that a plan depends on, as frozen data. Plan files store it whole."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, TypeVar

from pydantic import Field, model_validator

from constraints.matching import KeyedRule, Matcher, qualified
from constraints.rule import NO_RULE, Rule
from constraints.schema import ByName, Count, DeviceName, Frozen, NoBool, PerSample
from constraints.use import Use, allowed_by
from constraints.vocabulary import (
    HOST_WIDE_TYPES,
    KERNELS,
    PAIRS,
    SHARDING_TYPES,
    VARIABLE_BATCH_OPTIMIZERS,
    WORLD_WIDE_TYPES,
    Kernel,
    Mode,
    Objective,
    Optimizer,
    Pair,
    Pipeline,
    ReplicaLayout,
    ShardingType,
)
from hardware_profiles.calibration import Calibration
from hardware_profiles.flops import PeakTflops
from hardware_profiles.profile import Price, Size, Speed
from hardware_profiles.supported import Supported
from planner.problem.dense import Dense
from planner.problem.release import Release
from planner.problem.skew import Skew
from planner.problem.table import Table, states_pooling_factors
from planner.problem.wrapper import Wrapper

MOST_RANKS = 16384
RESERVED_SHARE = 0.15

_STOCK = Supported()
_Item = TypeVar("_Item")
Ranks = Annotated[int, Field(gt=0, le=MOST_RANKS), NoBool]
StepMs = Annotated[float, Field(gt=0, le=1e9), NoBool]
# FBGEMM's arguments, with enums as their lower-case names.
FusedParams = dict[str, bool | int | float | str | None]
Collective = Literal["all_to_all", "reduce_scatter"]
WireBytes = tuple[Annotated[int, Field(ge=1, le=8)], Annotated[int, Field(ge=1, le=8)]]


class Speeds(Frozen):
    """The bandwidths of each device of a host, in bytes a second."""

    memory: Speed
    host_link: Speed
    intra_host: Speed
    inter_host: Speed


class Replication(Frozen):
    """2D parallelism: the job is `count` sharding groups, each with a copy of every table."""

    count: Annotated[Ranks, Field(gt=1)]
    layout: ReplicaLayout
    sync_every: Count = 1
    # How many sharding groups share one host, or one pod.
    per_host: Ranks = 1


class Cluster(Frozen):
    """The ranks and their links. Each list has one item for all ranks or hosts, or one for each.

    With a `pod_size` above 1, a "host" here is a pod of so many real ones, as it is to torchrec's
    `table_row_wise` and `grid_shard`. With `replication`, this is one sharding group, with its
    share of each host that it spans.

    So `world_size`, `local_world_size` and `hosts` are what the solver sees. What the user sees is
    `job_world_size`, `host_ranks`, `job_hosts` and `all_groups()`.
    """

    name: str
    device: DeviceName
    world_size: Ranks
    local_world_size: Ranks
    pod_size: Count = 1
    replication: Replication | None = None
    device_memory: tuple[Size, ...]
    host_memory: tuple[Size, ...]
    reserved_device_memory: tuple[Size, ...] = (0,)
    reserved_host_memory: tuple[Size, ...] = (0,)
    host_speeds: tuple[Speeds, ...]
    backward_multiplier: float = Field(default=2.0, ge=0, le=1000)
    weighted_backward_multiplier: float = Field(default=1.0, ge=0, le=1000)
    # Also leave room for what torchrec's storage estimator counts and FBGEMM never allocates.
    torchrec_margin: bool = False
    # The `supported` of each profile that differs from stock torchrec. All of them apply.
    supported: tuple[Supported, ...] = ()
    default_use: Use | None = None
    calibration: Calibration | None = None
    # Those of the slowest device, and the mean price of a device. No placement depends on them.
    peak_tflops: PeakTflops | None = None
    price_per_hour: Price | None = None

    @model_validator(mode="after")
    def _sizes_agree(self) -> "Cluster":
        if self.world_size % self.local_world_size:
            raise ValueError(
                f"world_size {self.world_size} is not a multiple of local_world_size "
                f"{self.local_world_size}. torchrec needs the same number of ranks on every host."
            )
        if self.replicas % self._groups_per_host:
            raise ValueError("the replicas do not divide into hosts of per_host each.")
        if self.local_world_size * self._groups_per_host % self.pod_size:
            raise ValueError(f"a pod's ranks do not divide among its {self.pod_size} hosts.")
        counts = {
            "device_memory": self.world_size,
            "reserved_device_memory": self.world_size,
            "host_memory": self.hosts,
            "reserved_host_memory": self.hosts,
            "host_speeds": self.hosts,
        }
        for field, count in counts.items():
            if len(getattr(self, field)) not in (1, count):
                raise ValueError(f"{field} needs one item for all, or {count}.")
        return self

    @property
    def hosts(self) -> int:
        return self.world_size // self.local_world_size

    @property
    def host_ranks(self) -> int:
        """The number of ranks on one real host, whatever the pods and sharding groups."""
        return self.local_world_size * self._groups_per_host // self.pod_size

    @property
    def replicas(self) -> int:
        return self.replication.count if self.replication else 1

    @property
    def job_world_size(self) -> int:
        """The ranks of all sharding groups together. `world_size` is that of one."""
        return self.world_size * self.replicas

    @property
    def job_hosts(self) -> int:
        """The real hosts of all sharding groups together."""
        return self.job_world_size // self.host_ranks

    def all_groups(self) -> "Cluster":
        """The cluster of all sharding groups together. It undoes `of_one_group`."""
        if self.replication is None:
            return self
        shared = self.replication.per_host
        fields = {
            "replication": None,
            "world_size": self.job_world_size,
            "local_world_size": self.local_world_size * shared,
            "host_memory": (min(self.host_memory) * shared,),
            "reserved_host_memory": (max(self.reserved_host_memory) * shared,),
        }
        return self.model_copy(update=fields)

    def ranks_by_group(self) -> list[range]:
        """The job's ranks in each sharding group, in the order of the plan's ranks."""
        size, count = self.world_size, self.replicas
        if self.replication and self.replication.layout == "interleaved":
            return [range(group, size * count, count) for group in range(count)]
        return [range(group * size, (group + 1) * size) for group in range(count)]

    def real_hosts(self) -> list[int]:
        """The real host of each of the plan's ranks. With replicas, in the first group."""
        return [rank // self.host_ranks for rank in self.ranks_by_group()[0]]

    @property
    def _groups_per_host(self) -> int:
        return self.replication.per_host if self.replication else 1

    def usable_device_bytes(self) -> list[int]:
        return _less(self.device_memory, self.reserved_device_memory, self.world_size)

    def usable_host_bytes(self) -> list[int]:
        return _less(self.host_memory, self.reserved_host_memory, self.hosts)

    def supported_pairs(self) -> tuple[Pair, ...]:
        lists = [allowed_by(one.pairs) for one in self.supported]
        return tuple(pair for pair in PAIRS if all(pair in pairs for pairs in lists))

    def allows_rule_field(self, name: str) -> bool:
        return all(one.rule_fields is None or name in one.rule_fields for one in self.supported)

    @property
    def widest_fused_shard(self) -> int:
        return min(one.widest_fused_shard for one in self.supported or (_STOCK,))

    def span(self, sharding_type: ShardingType) -> int:
        """How many consecutive ranks one block of a table's columns occupies."""
        if sharding_type in WORLD_WIDE_TYPES:
            return self.world_size
        return self.local_world_size if sharding_type in HOST_WIDE_TYPES else 1


class Reserve(Frozen):
    """Memory that is held back from the tables.

    `share` and `per_rank` (bytes) apply where ranks compute: on devices, or on hosts for CPUs.
    """

    share: float = Field(default=0.0, ge=0, le=1)
    per_rank: int = Field(default=0, ge=0)
    # The share of an accelerator's host kept for the system, the ranks' processes and data loaders.
    host_share: float = Field(default=RESERVED_SHARE, ge=0, le=1)
    # The dense model's part of `per_rank`, whose rest grows with the batch. Only the default
    # reserve sets it.
    dense_bytes: int | None = Field(default=None, ge=0)


class Baseline(Frozen):
    """The job whose whole step was measured, and the estimated embedding time of its plan."""

    cluster: Cluster
    batch_size: Count
    step_ms: float = Field(ge=0)


class Anchor(Frozen):
    """A measured whole step, from which those of other plans, batches and clusters follow."""

    step_ms: StepMs
    # From a trace: its job's ranks, its GPU's built-in profile, and the times of two parts.
    traced_ranks: Count | None = None
    traced_gpu: str | None = None
    embeddings_ms: float | None = Field(default=None, ge=0)
    dense_ms: float | None = Field(default=None, ge=0)
    trace_lacks_embeddings: bool = False
    # None means the plan that holds this anchor.
    baseline: Baseline | None = None


class Sharder(Frozen):
    """What a torchrec sharder says about the tables that it shards."""

    offered: dict[ShardingType, tuple[Kernel, ...]] | None = None
    # Types that run, but that the sharder does not offer: used only where a rule names them.
    on_request: tuple[ShardingType, ...] = ()
    fused_params: FusedParams = Field(default_factory=dict)
    # Bytes per element under quantised communication, forward and backward.
    all_to_all_bytes: WireBytes | None = None
    reduce_scatter_bytes: WireBytes | None = None
    # The all-to-all's codecs take only multiples of so many numbers, forward and backward.
    all_to_all_blocks: tuple[Count, Count] = (1, 1)
    # Whether the forward codec pads to such a multiple. It cannot in a variable batch.
    pads_blocks: bool = False
    # The collectives that its codecs cannot run at all, on the device that was planned for.
    broken_collectives: tuple[Collective, ...] = ()
    # False when these fields are not enough to build the sharder again.
    rebuildable: bool = True


class Entry(Frozen):
    """A table with its merged rule and its optimizer."""

    table: Table
    rule: Rule = NO_RULE
    # None when nothing names one, so that torchrec's default, SGD, applies.
    optimizer: Optimizer | None = None
    # The arguments of an optimizer that was applied to this table in the backward pass.
    backward_params: FusedParams = Field(default_factory=dict)
    # Its weight has requires_grad=False. It is sharded under SGD with a learning rate of 0.
    frozen: bool = False
    # Its init_fn may depend on the shape of the tensor that it fills.
    own_init: bool = False
    wrapper: Wrapper | None = None
    # From statistics. Without it, every row counts as equally likely.
    skew: Skew | None = None
    # The job's `pooling_factor`, which applies unless the table or its rule states its own.
    default_pooling_factor: PerSample | None = None

    @property
    def label(self) -> str:
        return qualified(self.table.module, self.table.name)

    @property
    def has_pooling_factors(self) -> bool:
        stated = bool(self.rule.pooling_factors) or states_pooling_factors(self.table)
        return stated or self.default_pooling_factor is not None

    @property
    def pooling_factors(self) -> tuple[float, ...]:
        """The rule's pooling factors, or else the table's, or else the job's. 1 if unknown."""
        if self.default_pooling_factor is None or states_pooling_factors(self.table):
            return self.rule.pooling_factors or self.table.pooling_factors
        return self.rule.pooling_factors or (self.default_pooling_factor,)


class Problem(Frozen):
    # The batch of one rank in training. In inference, that of the process that drives every device.
    batch_size: Count
    mode: Mode = "training"
    cluster: Cluster
    pooled_sharder: Sharder = Sharder()
    sequence_sharder: Sharder = Sharder()
    # By module path, for the tables of modules that have a sharder of their own.
    module_sharders: dict[str, Sharder] = Field(default_factory=dict)
    # True when the tables came from a model, so that an empty module path means its root.
    from_model: bool = False
    release: Release = Release()
    # None is "prefetch" where a table sets prefetch_pipeline, and else "base".
    pipeline: Annotated[Pipeline, ByName] | None = None
    # Whether features have batch sizes of their own. None leaves it to the rules' batch_sizes.
    variable_batch: bool | None = None
    # If True, min_partition is the width of column shards, as in torchrec's planner, and not a
    # minimum.
    exact_partition: bool = False
    # Whether the job's own DistributedModelParallel and optimizers run the plan, not Plan.shard().
    drop_in: bool = False
    # Whether the cluster is only some of the job's ranks, and so is taken for a sharding group of a
    # DMPCollection.
    part_of_job: bool = False
    # "calibration" uses the cluster's calibration, if any, and torchrec's formulas for all that it
    # lacks. Plans of formats 1 and 2 have that. "auto" fills the gaps with the device's defaults.
    cost_model: Literal["auto", "torchrec", "calibration"] = "calibration"
    # How ranks' times make a step. Plans of formats 1 to 3 have the default.
    objective: Objective = "slowest_rank"
    # The ids per sample of each table that states none, as the user gave it. Entries carry a copy.
    pooling_factor: PerSample | None = None
    # The ids per sample that time estimates assume for a table whose pooling factor is unknown.
    assumed_pooling_factor: float = Field(default=1.0, ge=1, le=1e6)
    # The reserve as given, so that it can be applied to other hardware. `cluster` has the bytes.
    reserve: Reserve | None = None
    dense: Dense | None = None
    anchor: Anchor | None = None
    use: Use | None = None
    # The user's own rules, in order. Each entry holds the merged rule for its table.
    rules: tuple[KeyedRule, ...] = ()
    entries: tuple[Entry, ...] = Field(min_length=1)

    @property
    def inference(self) -> bool:
        return self.mode == "inference"

    @property
    def activation_bytes(self) -> int:
        """What the dense model saves on each rank for the backward pass of one batch."""
        if self.dense is None or self.inference:
            return 0
        return round(self.dense.activation_bytes_per_sample * self.batch_size)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels that a plan in this mode can have."""
        return ("quant",) if self.inference else KERNELS

    @property
    def mixes_types(self) -> bool:
        return all(one.mix_types for one in self.cluster.supported) and (
            self.use is None or self.use.mix_types
        )

    @property
    def has_variable_batch(self) -> bool:
        """Whether features have batch sizes of their own.

        Unless `variable_batch` says, that is so if a table's rule gives it other batch sizes and
        its optimizer can train on them.
        """
        if self.variable_batch is None:
            return any(
                self.has_own_batch_sizes(entry)
                and (entry.optimizer or "sgd") in VARIABLE_BATCH_OPTIMIZERS
                for entry in self.entries
            )
        return self.variable_batch

    def has_own_batch_sizes(self, entry: Entry) -> bool:
        return any(size != self.batch_size for size in entry.rule.batch_sizes or ())

    @property
    def is_sharding_group(self) -> bool:
        return self.part_of_job or self.cluster.replication is not None

    @property
    def use_names_types(self) -> bool:
        """Whether the job leaves out some sharding type, or must keep to a single one."""
        types = {kind for kind, _ in (self.use.allowed() if self.use else PAIRS)}
        return len(types) < len(SHARDING_TYPES) or not self.mixes_types

    @property
    def named_types(self) -> frozenset[ShardingType]:
        return self.use.named_types() if self.use else frozenset()

    def with_objective(self, objective: Objective) -> "Problem":
        return self.model_copy(update={"objective": objective})

    def rule_sources(self) -> list[dict[str, KeyedRule]]:
        return matcher_of(self.entries).sources(self.rules)

    def sharder_of(self, table: Table) -> Sharder:
        by_kind = self.sequence_sharder if table.sequence else self.pooled_sharder
        return self.module_sharders.get(table.module, by_kind)


def matcher_of(entries: Sequence[Entry]) -> Matcher:
    return Matcher([(entry.table.module, entry.table.name) for entry in entries])


def overflowing_reserves(cluster: Cluster) -> Iterator[tuple[str, int, int]]:
    """Finds the device and the host whose reserves most exceed their memory, if any do.

    Yields "device" or "host", its bytes of memory, and its reserved bytes.
    """
    for unit, count in (("device", cluster.world_size), ("host", cluster.hosts)):
        names = (f"{unit}_memory", f"reserved_{unit}_memory")
        pairs = zip(*(for_each(getattr(cluster, name), count) for name in names), strict=True)
        size, held = max(pairs, key=lambda pair: pair[1] - pair[0])
        if held > size:
            yield unit, size, held


def one_if_equal(items: Sequence[_Item]) -> tuple[_Item, ...]:
    """The items as a tuple, shortened to one item if all are equal. `for_each` undoes it."""
    return (items[0],) if len(set(items)) == 1 else tuple(items)


def for_each(items: Sequence[_Item], count: int) -> list[_Item]:
    """Expands one item for all, or one for each, to a list of `count` items."""
    return list(items) * (count // len(items))


def _less(sizes: Sequence[int], reserved: Sequence[int], count: int) -> list[int]:
    pairs = zip(for_each(sizes, count), for_each(reserved, count), strict=True)
    return [max(0, size - held) for size, held in pairs]
