"""Keeps apart the tables that cannot share one output in a variable batch.

On a GPU, the fused kernels of one sharding type and rank then write into one tensor. torchrec makes
it FP32 or FP16, so they need one output_dtype, and a kernel with BF16 outputs must be alone.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

from constraints.vocabulary import SHARDING_TYPES, ShardingType
from planner.problem.traits import Traits

_FUSED_TYPES = frozenset(SHARDING_TYPES) - {"data_parallel"}


def barred_types(tables: Sequence[Traits]) -> list[frozenset[ShardingType]]:
    """For each table of one pooled collection, the sharding types that it must not use.

    16-bit outputs must reach every rank, so the largest class of them gets row_wise. All other
    types go to the FP32 class, or else to the next largest.
    """
    classes = [_output_class(table, index) for index, table in enumerate(tables)]
    sizes = Counter[Hashable]()
    for one, table in zip(classes, tables, strict=True):
        sizes[one] += table.rows * table.dim
    if len(sizes) == 1:
        return [frozenset()] * len(tables)
    by_rows, *others = sorted(sizes.keys() - {"fp32"}, key=lambda one: (-sizes[one], repr(one)))
    barred = {
        by_rows: _FUSED_TYPES - {"row_wise"},
        "fp32" if "fp32" in sizes else others[0]: frozenset[ShardingType]({"row_wise"}),
    }
    return [barred.get(one, _FUSED_TYPES) for one in classes]


def _output_class(table: Traits, index: int) -> Hashable:
    """A key that is equal for tables that can share an output, and so a sharding type."""
    if table.output_dtype != "bf16":
        return table.output_dtype
    # A prefetched cache gets a kernel for each width of shard.
    return table.kernel_settings, index if table.prefetched else None
