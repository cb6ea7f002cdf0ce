"""How a job was sharded before, as far as a checkpoint, a log or a `ShardingPlan` tells."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from constraints.vocabulary import Optimizer
from planner.problem.result import Placement, Result

# A table's module path and name.
Key = tuple[str, str]
# The optimizer state that a checkpoint holds: none at all, only that of the tables' own optimizers,
# or also that of a dense optimizer.
SavedState = Literal["none", "tables", "dense"]


class PreviousTable(NamedTuple):
    """How one table was sharded and trained before."""

    # Its `blocks` may be set even where its ranks imply them.
    placement: Placement
    shape: tuple[int, int] | None
    # The optimizers that it may have trained under. Empty if that is unknown.
    optimizers: tuple[Optimizer, ...] = ()
    # For a table with the dense kernel: whether `Plan.make_optimizer()` wrote its state, and not
    # a dense optimizer of the job's own. None if that is unknown.
    by_make_optimizer: bool | None = None


class PreviousSharding(NamedTuple):
    """A job's earlier sharding, as read from a checkpoint, a log or a `ShardingPlan`."""

    # A string in place of a table says why that table cannot be read.
    tables: Mapping[Key, PreviousTable | str]
    # The name by which errors refer to it.
    source: str = "previous"
    world_size: int | None = None
    local_world_size: int | None = None
    # None unless it is a checkpoint.
    saved_state: SavedState | None = None
    warnings: tuple[str, ...] = ()


class Checkpointed(Result):
    """The plan that a checkpoint was saved under, with what its metadata says of the state."""

    saved_state: SavedState


def paired(old: Iterable[Key], new: Sequence[Key]) -> dict[int, Key]:
    """Matches new tables to old ones. Returns the old key for each matched index of `new`.

    Wrappers and checkpoints put names around a module path, so tables of one name match where one
    path contains the other, the longest first. They also match by a name that each side has only
    once.
    """
    olds: dict[str, list[Key]] = {}
    news: dict[str, list[int]] = {}
    for key in old:
        olds.setdefault(key[1], []).append(key)
    for index, (_, name) in enumerate(new):
        news.setdefault(name, []).append(index)
    found: dict[int, Key] = {}
    for name, indices in news.items():
        keys = olds.get(name, [])
        pairs = [(_likeness(key[0], new[i][0]), i, key) for i in indices for key in keys]
        taken = set()
        for likeness, index, key in sorted(pairs, key=lambda pair: pair[0], reverse=True):
            if (likeness or len(pairs) == 1) and index not in found and key not in taken:
                found[index] = key
                taken.add(key)
    return found


def _likeness(one: str, other: str) -> tuple[int, ...]:
    """A sort key that is higher for more similar paths. Empty unless one contains the other."""
    # torchrec's wrappers keep their collection under a private name.
    short, long = sorted(
        ([part for part in path.split(".") if part[:1] not in ("", "_")] for path in (one, other)),
        key=len,
    )
    extra = len(long) - len(short)
    for behind in range(extra + 1):
        if long[extra - behind : len(long) - behind] == short:
            return one == other, len(short), -behind, -extra
    return ()
