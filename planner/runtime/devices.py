"""Which device a plan is applied on. Stock torchrec knows only cuda and the CPU."""

from typing import Any

import torch.distributed as dist

from constraints.errors import InputError
from constraints.vocabulary import Device

STOCK_DEVICES: tuple[Device, ...] = ("cuda", "cpu")


def device_type(given: Any, planned: Device, group: Any, has_gpu: bool) -> Device:
    """The given kind, or else the planned one, or the CPU in a running job that lacks that."""
    if given:
        kind = str(given).partition(":")[0]
    elif not dist.is_initialized():
        kind = planned
    elif planned in STOCK_DEVICES:
        kind = planned if has_gpu else "cpu"
    else:
        backends = dist.get_backend_config(group).split(",")
        kind = "cpu" if all(backend.endswith("gloo") for backend in backends) else planned
    for stock in STOCK_DEVICES:
        if kind == stock:
            return stock
    if kind == planned:
        raise InputError(
            f"Stock torchrec rejects the device {planned!r}. Give Plan.to_parameter_constraints() "
            "to that device's own planner, or pass device='cpu' to try the plan out."
        )
    raise InputError(f"device must be a cuda or cpu device, not {given!r}.")
