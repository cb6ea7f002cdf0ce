"""Sharding types and kernels as text: `row_wise:fused`, `rw|dp`, `table_*`, `*:fused`."""

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from constraints.errors import InputError, suggestion
from constraints.vocabulary import KERNELS, SHARDING_TYPES

# Users extend this as `Rule.aliases`. A value is names joined by `|`, or a whole shorthand.
ALIASES = {
    "tw": "table_wise",
    "rw": "row_wise",
    "dp": "data_parallel",
    "cw": "column_wise",
    "twrw": "table_row_wise",
    "twcw": "table_column_wise",
    "grid": "grid_shard",
    "quant": "fused",
    "uvm": "fused_uvm",
    "cached": "fused_uvm_caching",
}
_MOST_CHARACTERS = 1000


class Side(NamedTuple):
    """The `names` that one side of the colon allows. `spelt` are those not from a wildcard."""

    names: tuple[str, ...]
    spelt: tuple[str, ...]

    @property
    def unspelt(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name not in self.spelt)


class Shorthand(NamedTuple):
    """A parsed `types:kernels`. A side is None if it is `*` or is left out."""

    types: Side | None
    kernels: Side | None


def parse(text: str) -> Shorthand:
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"a shorthand has at most {_MOST_CHARACTERS} characters. Shorten it.")
    whole = _alias(text.strip().lower())
    text = whole if whole and ":" in whole else text
    types, colon, kernels = text.partition(":")
    if ":" in kernels:
        raise InputError(
            f"in {text!r:.80}, the second ':' at character {text.index(':', len(types) + 1) + 1} "
            "is one too many. Write types:kernels, such as 'row_wise|table_wise:fused'."
        )
    return Shorthand(
        _side(text, 0, types, SHARDING_TYPES),
        _side(text, len(types) + 1, kernels, KERNELS) if colon else None,
    )


def canonical(types: Collection[str] | None, kernels: Collection[str] | None) -> str:
    """The shorthand for these types and kernels: full names, once each, in a fixed order."""
    left = "|".join(name for name in SHARDING_TYPES if name in types) if types else "*"
    return f"{left}:{'|'.join(name for name in KERNELS if name in kernels)}" if kernels else left


def expanded(token: str, known: Sequence[str]) -> list[str]:
    """The names that a name, an alias or a wildcard stands for. Empty if it is unknown."""
    return [name for name, _ in _expand(token.strip().lower(), known, ())]


def wildcard_only(tokens: Sequence[str]) -> tuple[str, ...]:
    """The sharding types that these tokens match only through a wildcard."""
    found = [one for token in tokens for one in _expand(token.strip().lower(), SHARDING_TYPES, ())]
    return tuple(n for n in SHARDING_TYPES if (n, True) in found and (n, False) not in found)


def _side(text: str, offset: int, side: str, known: Sequence[str]) -> Side | None:
    found: list[tuple[str, bool]] = []
    for piece in side.split("|"):
        token = piece.strip().lower()
        names = list(_expand(token, known, ()))
        if not names:
            column = offset + len(piece) - len(piece.lstrip()) + 1
            raise InputError(f"in {text!r:.80}, {_objection(token, column, known)}")
        found += names
        offset += len(piece) + 1
    if side.strip() == "*":
        return None
    spelt = (name for name, wild in found if not wild)
    return Side(tuple(dict.fromkeys(name for name, _ in found)), tuple(dict.fromkeys(spelt)))


def _expand(token: str, known: Sequence[str], via: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Yields each name that the token stands for, and whether a wildcard matched it.

    `via` holds the aliases that are being expanded, to stop a cycle.
    """
    if token in known:
        yield token, False
    elif (value := _alias(token)) and token not in via:
        parts = [list(_expand(p.strip().lower(), known, (*via, token))) for p in value.split("|")]
        if all(parts):
            yield from (found for part in parts for found in part)
    elif re.fullmatch(r"[\w*?]+", token):
        yield from ((name, True) for name in known if fnmatchcase(name, token))


def _alias(token: str) -> str | None:
    if token in (*SHARDING_TYPES, *KERNELS):
        return None
    return next((str(value) for name, value in ALIASES.items() if name.lower() == token), None)


def _objection(token: str, column: int, known: Sequence[str]) -> str:
    """Why the token is not a valid sharding type or kernel, with a remedy."""
    of_types = known is SHARDING_TYPES
    noun = "sharding type" if of_types else "kernel"
    if not token:
        return f"a {noun} is missing at character {column}. Write one, or '*' for any."
    place = f"{token!r:.40} at character {column}"
    if expanded(token, KERNELS if of_types else SHARDING_TYPES):
        remedy = f"Write '*:{token}'." if of_types else "Write it before the ':'."
        return f"{place} is not a {noun}. {remedy}"
    if value := _alias(token):
        return f"{place} is an alias of {value!r:.80}, which names no {noun}s. Correct the alias."
    if re.search(r"[\s,;]", token):
        return f"{place} is not one {noun}. Join names with '|'."
    return f"{place} is not a {noun}. {suggestion(token, known)}"
