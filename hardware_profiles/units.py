"""Sizes and speeds with units. Links are quoted in bits, so `Gb` and `GB` must differ."""

import re
from decimal import Decimal
from typing import Any

_QUANTITY = re.compile(
    r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kKMGTP])(i?))?([Bb])(?:(?<=b)it)?(/s|ps)?", re.ASCII
)
_PREFIXES = "KMGTP"


def parse_size(value: Any) -> Any:
    """Bytes, from text such as `80GiB`. Anything but text is left for the caller to check."""
    if not isinstance(value, str):
        return value
    match = _QUANTITY.fullmatch(value.strip())
    if not match or match[5] or match[4] == "b":
        raise ValueError(f"{value!r:.60} is not a size. Write it like '80GiB' or '512MB'.")
    return int(_in_bytes(match))


def parse_speed(value: Any) -> Any:
    """Bytes a second, from text such as `300GB/s` or `400Gb/s`."""
    if not isinstance(value, str):
        return value
    match = _QUANTITY.fullmatch(value.strip())
    if not match or not match[5]:
        raise ValueError(f"{value!r:.60} is not a speed. Write it like '300GB/s' or '400Gb/s'.")
    return float(_in_bytes(match))


def format_size(size: float) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.2f} {_PREFIXES[power - 1]}iB"
    return f"{size:.0f} B"


def _in_bytes(match: re.Match[str]) -> Decimal:
    number, prefix, binary, unit, _ = match.groups()
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return Decimal(number) * Decimal(1024 if binary else 1000) ** power / (8 if unit == "b" else 1)
