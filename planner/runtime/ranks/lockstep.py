"""Turns one rank's failure, in the middle of code that runs collectives, into an error on all.

torchrec allocates shards between collectives of its own. A rank that runs out of memory there
would leave the others waiting in the next one. So the ranks vote before each.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_object_coll_device

from planner.runtime.ranks.collective import on_every_rank

_Value = TypeVar("_Value")
# What torchrec, ShardedTensor and DistributedDataParallel call while a model is sharded.
_COLLECTIVES = (
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "barrier",
    "broadcast",
    "broadcast_object_list",
    "new_group",
    "_broadcast_coalesced",
    "_verify_params_across_processes",
)


class _Vote(IntEnum):
    """What a rank is about to do. The highest wins a round, and the other ranks vote again."""

    DONE = 0
    ALL_RANKS = 1
    # Only the ranks of its host build a tower.
    SOME_RANKS = 2
    FAILED = 3


class _AbandonedError(Exception):
    """Another rank has failed."""


class _Ballot:
    def __init__(self, group: Any) -> None:
        self.failed = False
        self._group, self._all_reduce = group, dist.all_reduce
        # Made now, while there is memory for it.
        self._box = torch.zeros(1, dtype=torch.int32, device=_get_object_coll_device(group))

    def wait_for(self, vote: _Vote) -> None:
        while not self.failed:
            self._all_reduce(self._box.fill_(vote), dist.ReduceOp.MAX, self._group)
            winner = int(self._box.item())
            self.failed = winner == _Vote.FAILED
            if winner == vote:
                return
        raise _AbandonedError

    def before(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Vote, and then run the collective. Raises `_AbandonedError` if a rank has failed."""
        groups = [one for one in (*args, *kwargs.values()) if isinstance(one, dist.ProcessGroup)]
        partial = bool(groups) and groups[0].size() < self._group.size()
        self.wait_for(_Vote.SOME_RANKS if partial else _Vote.ALL_RANKS)
        return collective(*args, **kwargs)


def in_lockstep(group: Any, work: Callable[[], _Value]) -> _Value:
    """Runs `work` everywhere. Raises everywhere if it fails anywhere, and the group lives on."""
    ballot = _Ballot(group)

    def guarded() -> Any:
        try:
            with ExitStack() as stack:
                for name in _COLLECTIVES:
                    stack.enter_context(intercepted(name, ballot.before))
                value = work()
            ballot.wait_for(_Vote.DONE)
        except Exception:
            if ballot.failed:
                return None  # The rank that failed has the cause.
            ballot.wait_for(_Vote.FAILED)
            raise
        return value

    done: _Value = on_every_rank(group, "", guarded)
    return done


@contextmanager
def intercepted(name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Temporarily send this thread's calls of `torch.distributed.<name>` to `around`.

    `around` gets the real function, and then the call's arguments.
    """
    real, thread = getattr(dist, name), threading.current_thread()
    active = True

    def call(*args: Any, **kwargs: Any) -> Any:
        # A module that was first imported meanwhile may keep this function for good.
        if active and threading.current_thread() is thread:
            return around(real, *args, **kwargs)
        return real(*args, **kwargs)

    setattr(dist, name, call)
    try:
        yield
    finally:
        active = False
        setattr(dist, name, real)
