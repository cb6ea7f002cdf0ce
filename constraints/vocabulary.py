"""torchrec's names for sharding types, kernels and number formats."""

from typing import Final, Literal, NamedTuple, get_args

ShardingType = Literal[
    "table_wise",
    "row_wise",
    "data_parallel",
    "column_wise",
    "table_row_wise",
    "table_column_wise",
    "grid_shard",
]
Kernel = Literal["fused", "dense", "fused_uvm", "fused_uvm_caching", "quant"]
DType = Literal["fp32", "fp16", "bf16"]
# The integer types are for inference only.
WeightType = Literal["fp32", "fp16", "bf16", "int8", "int4", "int2"]
Mode = Literal["training", "inference"]
MODES: Final[tuple[Mode, ...]] = get_args(Mode)
Pair = tuple[ShardingType, Kernel]
# PyTorch's name for a kind of device. Only "cpu" is special: its ranks have no memory of their own.
Device = str
Optimizer = Literal[
    "sgd",
    "adagrad",
    "rowwise_adagrad",
    "adam",
    "partial_rowwise_adam",
    "lamb",
    "partial_rowwise_lamb",
    "lars_sgd",
]
# TrainPipelineBase or none, TrainPipelineSparseDist, and PrefetchTrainPipelineSparseDist.
Pipeline = Literal["base", "sparse_dist", "prefetch"]
# Under 2D parallelism, "interleaved" puts a shard's replicas on neighbouring ranks, and "blocks"
# gives each sharding group consecutive ranks.
ReplicaLayout = Literal["interleaved", "blocks"]
REPLICA_LAYOUTS: Final[tuple[ReplicaLayout, ...]] = get_args(ReplicaLayout)
CostModel = Literal["auto", "torchrec"]
Objective = Literal["critical_path", "slowest_rank"]
PolicyName = Literal["fastest", "headroom", "simple", "stable"]

COST_MODELS: Final[tuple[CostModel, ...]] = get_args(CostModel)
OBJECTIVES: Final[tuple[Objective, ...]] = get_args(Objective)
SHARDING_TYPES: Final[tuple[ShardingType, ...]] = get_args(ShardingType)
# The kernels that rules, `use` and profiles choose among. They treat `quant` as `fused`.
KERNELS: Final[tuple[Kernel, ...]] = tuple(one for one in get_args(Kernel) if one != "quant")
INFERENCE_TYPES: Final = ("table_wise", "row_wise", "column_wise")
_SHARDED_TYPES = tuple(kind for kind in SHARDING_TYPES if kind != "data_parallel")


class KernelFacts(NamedTuple):
    """What a compute kernel does, and which sharding types and widths it can run.

    docs/architecture.md lists what a new kernel needs.
    """

    sharding_types: tuple[ShardingType, ...] = _SHARDED_TYPES
    # Whether it updates the weights in its backward pass. If not, it returns a whole gradient.
    fused: bool = True
    # Whether the weights live in host memory, and whether the device then caches some rows.
    offloaded: bool = False
    cached: bool = False
    # A shard's width is a multiple of this. None where it does not run.
    width_step: int = 4
    width_step_on_cpu: int | None = 4


KERNEL: Final[dict[Kernel, KernelFacts]] = {
    "fused": KernelFacts(),
    "dense": KernelFacts(("data_parallel",), fused=False, width_step_on_cpu=1),
    "fused_uvm": KernelFacts(offloaded=True, width_step_on_cpu=None),
    "fused_uvm_caching": KernelFacts(offloaded=True, cached=True, width_step_on_cpu=None),
    "quant": KernelFacts(INFERENCE_TYPES),
}
PAIRS: Final[tuple[Pair, ...]] = tuple(
    (kind, kernel)
    for kind in SHARDING_TYPES
    for kernel in KERNELS
    if kind in KERNEL[kernel].sharding_types
)
OPTIMIZERS: Final[tuple[Optimizer, ...]] = get_args(Optimizer)

WORLD_WIDE_TYPES: Final = ("row_wise", "data_parallel")
HOST_WIDE_TYPES: Final = ("table_row_wise", "grid_shard")
ROW_SPLIT_TYPES: Final = ("row_wise", "table_row_wise", "grid_shard")
COLUMN_SPLIT_TYPES: Final = ("column_wise", "table_column_wise", "grid_shard")
SEQUENCE_TYPES: Final = ("table_wise", "row_wise", "data_parallel", "column_wise")
OFFLOADED_KERNELS: Final = tuple(kernel for kernel in KERNELS if KERNEL[kernel].offloaded)
# The other kernels of torchrec. A rule's list may hold them beside one that is planned.
UNPLANNED_KERNELS: Final = (
    "key_value",
    "ssd_virtual_table",
    "dram_virtual_table",
    "dram_ssd_virtual_table",
    "customized_kernel",
    "fused_triton",
    "quant_uvm",
    "quant_uvm_caching",
)

# Descriptions of the key-value kernels, for errors. None of these kernels can be built without CUDA
# and stores that FBGEMM's wheels lack.
STORE_KERNELS: Final = {
    "key_value": "a key-value table on SSD",
    "ssd_virtual_table": "a virtual table on SSD",
    "dram_virtual_table": "a virtual table in a DRAM key-value store",
    "dram_ssd_virtual_table": "a virtual table in DRAM and on SSD",
}
# Optimizers whose updates use a mean or a norm over a row, which each column shard computes over
# its own columns only.
ROW_COUPLED_OPTIMIZERS: Final = (
    "rowwise_adagrad",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "lamb",
    "lars_sgd",
)
# Optimizers whose fused kernels can run a different batch size for each feature.
VARIABLE_BATCH_OPTIMIZERS: Final = ("sgd", "rowwise_adagrad", "adam")
# Optimizers that `make_optimizer` can also apply to data_parallel tables.
DATA_PARALLEL_OPTIMIZERS: Final = ("sgd", "adagrad", "rowwise_adagrad", "adam")

DTYPE_BYTES: Final = {"fp32": 4, "fp16": 2, "bf16": 2}
WEIGHT_BITS: Final = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4, "int2": 2}
INTEGER_TYPES: Final = ("int8", "int4", "int2")


def as_ruled(kernel: Kernel) -> Kernel:
    """The kernel's name in rules, which treat `quant` as `fused`."""
    return "fused" if kernel == "quant" else kernel


def quant_width_step(dtype: str, device: Device) -> int:
    """The number that a quantised shard's width must be a multiple of.

    A row must be whole bytes on a CPU, and whole 32-bit words on a GPU.
    """
    return max(1, (8 if device == "cpu" else 32) // WEIGHT_BITS[dtype])


def runs_on(kernel: Kernel, device: Device) -> bool:
    return device != "cpu" or KERNEL[kernel].width_step_on_cpu is not None


def plain_kernel(sharding_type: ShardingType) -> Kernel:
    """The kernel that runs this sharding type without offloading: `fused` or `dense`."""
    return next(kernel for kind, kernel in PAIRS if kind == sharding_type)


def described_kernel(name: str) -> str:
    """The kernel as errors name it, such as `'key_value', a key-value table on SSD`."""
    return f"{name!r}, {STORE_KERNELS[name]}" if name in STORE_KERNELS else repr(name)
