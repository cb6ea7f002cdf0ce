"""Initialises each sharded table as the unsharded one would be, whatever the plan and the seeds.

torchrec calls `init_fn` on each rank's shards, under that rank's own generator. The function then
sees the wrong shape, and ranks with one seed draw the same numbers for different parts of a table.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from constraints.errors import some_of
from constraints.warning import warn
from planner.runtime.initialising import init_shards
from planner.runtime.initialising.init_shards import LocalShard, derived_seed, dtype_of
from planner.runtime.initialising.init_trace import Fill, traced_fills
from planner.runtime.ranks.collective import gathered
from planner.verify.real_memory import host_bytes

# A table passes through the device in blocks of 32 MiB.
_BLOCK_ELEMENTS = 2**23
# A larger table is made whole in host memory, unless one shard is all of it.
_MOST_DEVICE_ELEMENTS = 2**26
# An init_fn may well make a second tensor of the table's size.
_COPIES = 2


class ShardedTable(NamedTuple):
    label: str
    config: Any
    # The unsharded weight, which may be on the meta device.
    weight: torch.Tensor
    # The shards on this rank.
    shards: list[LocalShard]
    replicated: bool


class _Offer(NamedTuple):
    """What one rank has that can help to initialise a table."""

    has_weights: bool
    has_whole_shard: bool
    # Whether its host's memory has room for the whole table.
    has_room: bool
    # Only the first rank traces the init_fn.
    fills: list[Fill] | None


def start_tables(tables: Sequence[ShardedTable], group: Any, device: torch.device) -> None:
    """Initialise every shard, drawing one number from torch's generator. Call it on every rank."""
    rank, own_seed = dist.get_rank(group), int(torch.randint(2**62, (), device="cpu"))
    room = min((size for size in host_bytes() if size is not None), default=None)
    with init_shards.kept_generators(device):
        by_rank = gathered(group, (own_seed, [_offer(table, rank, room) for table in tables]))
        seeds = [derived_seed(by_rank[0][0], table.label) for table in tables]
        offers = list(zip(*(own for _, own in by_rank), strict=True))
        senders = list(map(_sender, tables, offers))
        # What needs no collective comes first, so that the ranks do it at the same time.
        for table, own, seed, sender in zip(tables, offers, seeds, senders, strict=True):
            if sender is None:
                _fill_own_shards(table, own[0].fills, seed, device)
        for table, seed, sender in zip(tables, seeds, senders, strict=True):
            if sender is not None:
                whole = _whole(table, seed, device) if rank == sender else None
                _send(whole, table, dist.get_global_rank(group, sender), group, device)
                del whole
            elif table.replicated:
                # Different GPU models draw different numbers from one seed.
                dist.broadcast(table.shards[0][0], src=dist.get_global_rank(group, 0), group=group)
    if by_shards := [
        table.label
        for table, own, sender in zip(tables, offers, senders, strict=True)
        if sender is None and not own[0].fills and not any(one.has_whole_shard for one in own)
    ]:
        warn(
            f"No host has room to make {some_of(by_shards)} whole, so init_fn ran on each shard, "
            "with a seed for each, and saw the shard's shape. If the shape matters, use an init_fn "
            "that only calls in-place operations such as normal_ and uniform_."
        )


def _offer(table: ShardedTable, rank: int, room: int | None) -> _Offer:
    weight, dtype, fills = table.weight, dtype_of(table.config), None
    if rank == 0 and weight.is_meta:
        fills = traced_fills(table.config.init_fn, weight.shape[0], weight.shape[1], dtype)
    return _Offer(
        has_weights=not weight.is_meta,
        has_whole_shard=any(shard.shape == weight.shape for shard, _, _ in table.shards),
        has_room=room is None or _COPIES * weight.numel() * dtype.itemsize <= room,
        fills=fills,
    )


def _sender(table: ShardedTable, offers: Sequence[_Offer]) -> int | None:
    """The rank that sends the whole table to the others, or None if each fills its own shards."""
    if holders := [rank for rank, offer in enumerate(offers) if offer.has_weights]:
        return holders[0]
    if offers[0].fills:
        return None
    if table.weight.numel() <= _MOST_DEVICE_ELEMENTS:
        return 0
    if any(offer.has_whole_shard for offer in offers):
        return None
    return next((rank for rank, offer in enumerate(offers) if offer.has_room), None)


def _fill_own_shards(
    table: ShardedTable, fills: list[Fill] | None, seed: int, device: torch.device
) -> None:
    if fills:
        init_shards.fill_shards(table.shards, table.config, fills, seed, device)
        return
    for shard, top, left in table.shards:
        own_seed = derived_seed(seed, f"{top} {left}") if top or left else seed
        if shard.numel():
            init_shards.run_init_fn(shard, table.config, table.label, own_seed)


def _whole(table: ShardedTable, seed: int, device: torch.device) -> torch.Tensor:
    """The weights that the table has, or else those that its `init_fn` gives."""
    if not table.weight.is_meta:
        return table.weight
    where = device if table.weight.numel() <= _MOST_DEVICE_ELEMENTS else "cpu"
    whole = torch.empty(table.weight.shape, dtype=dtype_of(table.config), device=where)
    init_shards.run_init_fn(whole, table.config, table.label, seed)
    return whole


@torch.no_grad()
def _send(
    whole: torch.Tensor | None, table: ShardedTable, sender: int, group: Any, device: torch.device
) -> None:
    """Broadcast a table in blocks of rows, from which each rank fills its shards.

    `sender` is a global rank, and only that rank has `whole`.
    """
    rows, columns = table.weight.shape
    step = max(1, _BLOCK_ELEMENTS // columns)
    for start in range(0, rows, step):
        end = min(rows, start + step)
        block = torch.empty(end - start, columns, dtype=torch.float32, device=device)
        if whole is not None:
            block.copy_(whole[start:end])
        dist.broadcast(block, src=sender, group=group)
        init_shards.copy_block(block, start, table.shards)
