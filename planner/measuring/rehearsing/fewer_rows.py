"""Shrinks a table to a few rows, and keeps the pattern of its row blocks."""

from planner.problem.result import Placement


def rows_like(rows: int, planned_span: int, span: int, least: int) -> int:
    """Return a small row count that keeps a table's pattern of full, partial and empty blocks.

    A span is the number of ranks over which the rows are split. On the planned span, this is the
    fewest rows from `least` (or all `rows`, if fewer) with as many blocks of each kind. On another,
    it keeps only an empty block, or else a partial one, if the table had that.
    """
    full, partial = _pattern(rows, planned_span)
    if span == planned_span:
        counts = range(min(least, rows), rows + 1)
        return next(count for count in counts if _pattern(count, span) == (full, partial))
    if full + partial < planned_span:
        # On other ranks the counts cannot stay, so one block is left empty.
        return max(1, span - 1)
    return -(-least // span) * span - partial


def with_rows(placement: Placement, planned_rows: int, rows: int, span: int) -> Placement:
    """Scale an imported placement's explicit row blocks from `planned_rows` down to `rows`.

    torchrec routes ids by blocks of `ceil(rows / span)`. A cut that is off such a block's edge, if
    only by one row, stays off it.
    """
    if not placement.blocks:
        return placement
    planned_block, block = -(-planned_rows // span), -(-rows // span)
    cuts = sorted({top for top, *_ in placement.blocks} - {planned_rows})
    moved, previous = {planned_rows: rows}, -1
    for index, cut in enumerate(cuts):
        whole, rest = divmod(cut, planned_block)
        place = whole * block + (rest and max(1, rest * block // planned_block))
        # No block may vanish.
        previous = moved[cut] = min(max(place, previous + 1), rows - len(cuts) + index)
    blocks = [
        (moved[top], moved[top + height] - moved[top], left, width)
        for top, height, left, width in placement.blocks
    ]
    return placement.model_copy(update={"blocks": tuple(blocks)})


def has_empty_block(rows: int, span: int) -> bool:
    return sum(_pattern(rows, span)) < span


def _pattern(rows: int, span: int) -> tuple[int, bool]:
    """How many blocks are full, and whether a partial one follows. The rest are empty."""
    full, rest = divmod(rows, -(-rows // span))
    return full, rest > 0
