"""Names, counts and times, written the same way in every view."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, groupby, takewhile

from wcwidth import wcswidth

from constraints.use import spelt_out
from constraints.vocabulary import KERNEL, PAIRS, Objective, Pair
from planner.problem.result import Placement

_MOST_LISTED = 8
_DOTS = "..."
# The characters that are kept before the one in which two names differ.
_CONTEXT = 2
_SHARDED_TYPES, _FUSED_KERNELS = spelt_out([p for p in PAIRS if KERNEL[p[1]].fused])[0].split(":")


def printable(text: str) -> str:
    """Escapes control characters, so that a name cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def width_of(text: str) -> int:
    """The terminal columns that printable text takes."""
    return len(text) if text.isascii() else wcswidth(text)


def shortened(text: str, width: int) -> str:
    """Escapes text and cuts it to `width` columns, keeping more of its end than its start."""
    return shortened_apart([text], width)[0]


def shortened_apart(
    texts: Sequence[str], width: int, spelt: Callable[[str], str] = printable
) -> list[str]:
    """Cuts each text to `width` columns, in such a way that different texts stay different.

    `spelt` writes out one character, and what it returns is kept or dropped whole.
    """
    chars = {text: list(map(spelt, text)) for text in texts}
    cut = {text: _cut(one, width) for text, one in chars.items()}
    for group in _clashes(cut):
        start = sum(1 for _ in takewhile(lambda at: len(set(at)) == 1, zip(*group, strict=False)))
        cut |= {text: _cut(chars[text], width, start) for text in group}
    for group in _clashes(cut):
        for number, text in enumerate(group, 1):
            cut[text] = f"{_cut(chars[text], width - len(f' #{number}'))} #{number}"
    return [cut[text] for text in texts]


def _clashes(cut: dict[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for text, label in cut.items():
        groups[label].append(text)
    return [group for group in groups.values() if len(group) > 1]


def _cut(chars: list[str], width: int, start: int = 0) -> str:
    """Cuts text to `width`, keeping its end and, in a third of the room, the part at `start`."""
    if width_of("".join(chars)) <= width:
        return "".join(chars)
    start = max(0, start - _CONTEXT)
    lead = _DOTS * bool(start)
    if width_of(rest := lead + "".join(chars[start:])) <= width:
        return rest
    room = width - len(lead) - len(_DOTS)
    head = "".join(_fitting(chars[start:], max(room // 3, min(room, _CONTEXT + 1))))
    tail = _fitting(chars[::-1], room - width_of(head))
    return lead + head + _DOTS + "".join(reversed(tail))


def _fitting(chars: list[str], width: int) -> list[str]:
    # A variation selector has no width alone, and widens the character before it.
    used = accumulate(2 if char == "\ufe0f" else width_of(char) for char in chars)
    return chars[: sum(1 for _ in takewhile(lambda total: total <= width, used))]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_ms(ms: float, largest: float = 0.0) -> str:
    """Four significant digits and no exponent. In a column, the decimals are `largest`'s."""
    size = largest or abs(ms)
    decimals = 3 - math.floor(math.log10(size)) if size else 0
    return f"{ms:,.{min(6, max(0, decimals))}f}"


def objective_in_words(objective: Objective) -> str:
    return "the critical path" if objective == "critical_path" else "the slowest rank"


def choice_of(placement: Placement) -> str:
    return f"{placement.sharding_type}:{placement.compute_kernel}"


def in_shorthand(pairs: Collection[Pair]) -> Iterator[str]:
    """Writes the pairs in their shortest shorthand, as the full form can overflow a line."""
    for text in spelt_out(pairs):
        types, kernels = text.split(":")
        if types == _SHARDED_TYPES:
            yield f"*:{kernels}"
        else:
            yield types if kernels == _FUSED_KERNELS else text


def ranges(ranks: Sequence[int], width: float = math.inf) -> str:
    """Writes ranks as `0-3,8`, or as their count if that would be wider than `width`."""
    if len(ranks) > 1 and tuple(ranks) == tuple(range(ranks[0], ranks[0] + len(ranks))):
        return f"{ranks[0]}-{ranks[-1]}"
    runs = [
        [rank for _, rank in run]
        for _, run in groupby(enumerate(ranks), key=lambda item: item[1] - item[0])
    ]
    if len(set(ranks)) < len(ranks) <= _MOST_LISTED:
        # Easier to read than 0,0-1,1.
        runs = [[rank] for rank in ranks]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return text if len(text) <= width else counted(len(set(ranks)), "rank")


def first_few(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"... and {len(items) - most:,} more"]
