"""Tells whether a checkpoint of a previous plan still loads under each new choice."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from constraints.errors import some_of
from constraints.vocabulary import ShardingType
from planner.cost.moved_bytes import matching_tables
from planner.problem.arrays import Ints
from planner.problem.previous import Checkpointed
from planner.problem.problem import Problem
from planner.problem.result import Placement, Result, column_blocks, shard_array
from planner.problem.traits import Traits, traits_of

_NONE_IN_COMMON = (
    "No table has the module and name of one in the previous plan, so nothing was kept from it."
)
_RESHAPED = (
    "These tables changed shape, so neither their weights nor their optimizer state will load "
    "from an old checkpoint as they are"
)
_OTHER_OPTIMIZER = "These tables have another optimizer, so their old state will not load"
_OTHER_FORM = (
    "The optimizer state of these tables will not load from an old checkpoint, as they changed to "
    "or from data_parallel, or their row-wise state now has another number of column blocks"
)
_REORDERED = (
    "The columns of KeyedTensor.values() follow the plan, so a dense layer that takes them in that "
    "order is wrong after loading a checkpoint. Read pooled embeddings by name. These tables may "
    "change their position"
)


class OldPlacement(NamedTuple):
    """One table as the previous plan sharded it."""

    traits: Traits
    placement: Placement
    shards: Ints
    column_blocks: int
    span: int

    @property
    def starts(self) -> tuple[int, ...]:
        """The first rank of each column block."""
        return self.placement.ranks[:: self.span]


class StateLoss(NamedTuple):
    """A table whose state will not load."""

    label: str
    # The warning for all such tables, and what changed for this one.
    cause: str
    change: str


class Resumption:
    """A job that goes on from a checkpoint, which was saved under the plan `previous`."""

    def __init__(self, problem: Problem, traits: Sequence[Traits], previous: Result) -> None:
        self._problem, self._traits = problem, traits
        cluster, old_traits = previous.problem.cluster, traits_of(previous.problem)
        self.old_placements: dict[int, OldPlacement] = {}
        for table, old in matching_tables(previous.problem, problem).items():
            was, placement = old_traits[old], previous.placements[old]
            span = cluster.span(placement.sharding_type)
            shards = shard_array(placement, was.rows, was.dim, cluster)
            self.old_placements[table] = OldPlacement(
                was, placement, shards, column_blocks(placement, cluster), span
            )
        self._has_state = not problem.inference
        # A job's dense optimizer may have state for data_parallel tables, even under fused SGD.
        self._dense_state = problem.drop_in or previous.problem.drop_in
        if isinstance(previous, Checkpointed):
            held = any(one.compute_kernel == "dense" for one in previous.placements)
            self._has_state &= previous.saved_state != "none"
            self._dense_state = previous.saved_state == "dense" and (problem.drop_in or held)

    def loses_state(self, table: int, kind: ShardingType, column_blocks: int) -> bool:
        """Whether the old optimizer state fails to load under this type and column split."""
        before, optimizer = self.old_placements.get(table), self._problem.entries[table].optimizer
        # An optimizer that nobody has named may well be the old one.
        if (
            before is None
            or not self._has_state
            or optimizer not in (None, before.traits.optimizer)
        ):
            return False
        was_dense = before.placement.compute_kernel == "dense"
        old_form = self._state_form(before.traits, was_dense, before.column_blocks)
        return self._state_form(before.traits, kind == "data_parallel", column_blocks) != old_form

    def is_reshaped(self, table: int) -> bool:
        now, was = self._traits[table], self.old_placements[table].traits
        return (now.rows, now.dim) != (was.rows, was.dim)

    def losses(self, placements: Sequence[Placement]) -> Iterator[StateLoss]:
        for table, before in self.old_placements.items():
            now, was, new = self._traits[table], before.traits, placements[table]
            label, blocks = (
                self._problem.entries[table].label,
                column_blocks(new, self._problem.cluster),
            )
            if self.is_reshaped(table):
                change = f"was {was.rows} x {was.dim}, and is {now.rows} x {now.dim}"
                yield StateLoss(label, _RESHAPED, change)
            elif now.optimizer != was.optimizer and self._has_state:
                change = f"was trained by {was.optimizer}, and is by {now.optimizer}"
                yield StateLoss(label, _OTHER_OPTIMIZER, change)
            elif self.loses_state(table, new.sharding_type, blocks):
                change = f"was {_in_words(before.placement, before.column_blocks)}"
                yield StateLoss(label, _OTHER_FORM, f"{change}, and is {_in_words(new, blocks)}")

    def order_warnings(self, placements: Sequence[Placement]) -> Iterator[str]:
        pooled = Counter(table.collection for table in self._traits if not table.sequence)
        if moved := [
            self._problem.entries[table].label
            for table, before in self.old_placements.items()
            if pooled[self._traits[table].collection] > 1 and _moves(before, placements[table])
        ]:
            yield f"{_REORDERED}: {some_of(moved)}."

    def warnings(self, placements: Sequence[Placement]) -> Iterator[str]:
        if not self.old_placements:
            yield _NONE_IN_COMMON
        found: dict[str, list[str]] = defaultdict(list)
        for loss in self.losses(placements):
            found[loss.cause].append(loss.label)
        yield from (f"{cause}: {some_of(labels, len(labels))}." for cause, labels in found.items())
        yield from self.order_warnings(placements)

    def _state_form(self, table: Traits, dense_kernel: bool, column_blocks: int) -> Hashable:
        """A key that is equal for placements that can load each other's optimizer state.

        The dense kernel's state has other keys, and each column block has its own row state.
        """
        if dense_kernel and (table.element_states or table.row_states or self._dense_state):
            return "dense"
        return column_blocks if table.row_states else None


def _in_words(placement: Placement, column_blocks: int) -> str:
    kind, dense = placement.sharding_type, placement.compute_kernel == "dense"
    choice = f"{kind}:dense" if dense and kind != "data_parallel" else kind
    return f"{choice} in {column_blocks} column blocks" if column_blocks > 1 else choice


def _moves(before: OldPlacement, new: Placement) -> bool:
    """Whether the table's columns may change position in its collection's output.

    torchrec joins outputs by sharding type, then by rank, then by kernel.
    """
    old = before.placement
    return (old.sharding_type, old.ranks[0], old.compute_kernel) != (
        new.sharding_type,
        new.ranks[0],
        new.compute_kernel,
    )
