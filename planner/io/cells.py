"""Reads numbers and flags as people and spreadsheets write them, and refuses to guess."""

import re
from decimal import Decimal

# Thousands come in threes, all with the same separator.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,._' \u00a0\u202f\u2019])\d{3}(?:\1\d{3})*", re.ASCII)
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_ZERO_FRACTION = re.compile(r"[.,]0{1,2}$")
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), False),
}


def whole_number(text: str, decimal_mark: str | None) -> int:
    """`decimal_mark` is the file's, or None where its other cells do not tell."""
    digits = _ZERO_FRACTION.sub("", text)
    grouped = _GROUPED.fullmatch(digits)
    if grouped and not _may_be_decimal(digits, grouped[1], decimal_mark):
        return int(digits.replace(grouped[1], ""))
    number = _decimal(text, decimal_mark)
    if number != number.to_integral_value():
        raise ValueError(f"{text!r:.40} is not a whole number.")
    return int(number)


def real_number(text: str, decimal_mark: str | None) -> float:
    grouped = _GROUPED.fullmatch(text)
    if grouped and not _may_be_decimal(text, grouped[1], decimal_mark):
        return float(text.replace(grouped[1], ""))
    return float(_decimal(text, decimal_mark))


def flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ValueError(f"{text!r:.40} is neither true nor false.")
    return _FLAGS[text.lower()]


def decimal_mark_of(text: str) -> str | None:
    """The decimal mark that this number proves its file to use, if any."""
    grouped = _GROUPED.fullmatch(text)
    if grouped:
        return {",": ".", ".": ","}.get(grouped[1]) if text.count(grouped[1]) > 1 else None
    return next((mark for mark in ".," if mark in text and _DECIMAL.fullmatch(text)), None)


def _may_be_decimal(text: str, separator: str, decimal_mark: str | None) -> bool:
    if separator not in ".," or text.count(separator) > 1:
        return False
    if decimal_mark is None:
        raise ValueError(
            f"{text!r} is ambiguous: {separator!r} may mark thousands or decimals. "
            "Write thousands with no separator, and decimals with more or fewer than 3 digits."
        )
    return separator == decimal_mark


def _decimal(text: str, decimal_mark: str | None) -> Decimal:
    if len(text) > 40 or not _DECIMAL.fullmatch(text):
        raise ValueError(
            f"{text!r:.40} is not a number. Write it like 40000000 or 2{decimal_mark or '.'}5."
        )
    return Decimal(text.replace(",", "."))
