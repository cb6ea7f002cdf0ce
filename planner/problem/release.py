"""The limits of one release of torchrec and FBGEMM."""

from constraints.schema import Count, Frozen
from constraints.vocabulary import ShardingType


class Release(Frozen):
    """What one release of torchrec and FBGEMM cannot run.

    The defaults are those of torchrec 1.8, which a job without a model is planned for.
    """

    # For messages, such as "torchrec 1.5 with FBGEMM 1.5".
    name: str = "torchrec 1.8"
    # Types that it cannot run at all.
    lacks: tuple[ShardingType, ...] = ()
    # Types whose pooled tables it cannot run with a batch size for each feature, on any device.
    variable_batch_lacks: tuple[ShardingType, ...] = ("grid_shard",)
    # On CUDA, wider pooled shards return zeros. None leaves only the hardware's limit.
    widest_pooled_shard: Count | None = None
