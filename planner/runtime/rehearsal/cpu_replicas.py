"""torchrec's DMPCollection on gloo, which it refuses. Only rehearsals and tests may use this."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.remote_device import _remote_device
from torchrec.distributed.model_parallel import DistributedModelParallel, DMPCollection

from planner.runtime.applying.replicas import COLLECTION

_CPU = torch.device("cpu")


class _OnCpu(DistributedModelParallel):
    def __init__(self, module: Any, env: Any, _: torch.device, *others: Any) -> None:
        super().__init__(module, env, _CPU, *others)


class _CpuCollection(DMPCollection, _OnCpu):
    """A DMPCollection that runs on CPUs. It claims a GPU only for the constructor's assertion."""

    def __init__(self, module: Any, **arguments: Any) -> None:
        super().__init__(module, **{**arguments, "device": torch.device("cuda")})

    def _create_process_groups(self, *arguments: Any, **named: Any) -> Any:
        self._device = _CPU
        return super()._create_process_groups(*arguments, **named)

    def _remap_sharding_plan(self, plan: Any, *arguments: Any, **named: Any) -> None:
        super()._remap_sharding_plan(plan, *arguments, **named)
        for tables in plan.plan.values():
            for sharding in tables.values():
                for shard in getattr(sharding.sharding_spec, "shards", ()):
                    shard.placement = _remote_device(f"rank:{shard.placement.rank()}/cpu")


@contextmanager
def replicas_on_cpus() -> Iterator[None]:
    token = COLLECTION.set(_CpuCollection)
    try:
        yield
    finally:
        COLLECTION.reset(token)
