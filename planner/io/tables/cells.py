"""Reads numbers and flags as people and spreadsheets write them, and refuses to guess."""

import re
from decimal import Decimal

# Thousands come in threes, all with the same separator, or in India's twos before the last three.
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<separator>[,._' \u00a0\u2009\u202f\u2019])"
    r"(?:\d{3}(?:(?P=separator)\d{3})*|(?<=,)(?:\d\d,)+\d{3}))"
    r"(?:(?!(?P=separator))(?P<mark>[.,])(?P<fraction>\d+))?",
    re.ASCII,
)
_DECIMAL = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_SCALED = re.compile(r"(.*\d)[ \u00a0\u202f]?(k|m|b|bn|g|t)", re.ASCII | re.IGNORECASE)
_POWERS = {"k": 3, "m": 6, "b": 9, "bn": 9, "g": 9, "t": 12}
_ZERO_FRACTION = re.compile(r"[.,]0{1,2}$")
# Maps the full-width characters of East Asian keyboards to ASCII. Unicode's NFKC would also turn 10
# to the 6th into 106.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_LONGEST_NUMBER = 40
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0"), False),
}


def whole_number(text: str, decimal_mark: str | None) -> int:
    """Parses a whole number such as `40000000`, `40,000,000` or `40M`.

    `decimal_mark` is the file's, or None where its other cells do not tell.
    """
    if text.isascii() and text.isdecimal() and len(text) <= _LONGEST_NUMBER:
        return int(text)
    shorter = _ZERO_FRACTION.sub("", text)
    number = _number(shorter if _GROUPED.fullmatch(shorter) else text, decimal_mark)
    if number != number.to_integral_value():
        raise ValueError(f"{text!r:.40} is not a whole number.")
    return int(number)


def real_number(text: str, decimal_mark: str | None) -> float:
    return float(_number(text, decimal_mark))


def flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ValueError(f"{text!r:.40} is neither true nor false.")
    return _FLAGS[text.lower()]


def parts(text: str) -> list[str]:
    """The values of `1|10`, or of a list as pandas writes it into a cell: `[1, 10]`."""
    text = text.strip()
    if text[:1] + text[-1:] not in ("[]", "()") or "|" in text:
        return [part.strip() for part in text.split("|")]
    # numpy prints an array with no commas.
    items = text[1:-1].split("," if "," in text else None)
    return [item.strip().strip("'\"") for item in items if item.strip()]


def decimal_mark_of(text: str) -> str | None:
    """The decimal mark that this number proves its file to use, if any."""
    if text.isdecimal():
        return None
    digits, _ = _unscaled(text)
    grouped = _GROUPED.fullmatch(digits)
    if grouped:
        separator = grouped["separator"]
        other = {",": ".", ".": ","}.get(separator) if digits.count(separator) > 1 else None
        return grouped["mark"] or other
    return next((mark for mark in ".," if mark in digits and _DECIMAL.fullmatch(digits)), None)


def _number(text: str, decimal_mark: str | None) -> Decimal:
    digits, power = _unscaled(text)
    grouped = _GROUPED.fullmatch(digits)
    if grouped and (grouped["mark"] or not _may_be_decimal(text, grouped, decimal_mark)):
        digits = re.sub(r"\D", "", grouped["whole"]) + "." + (grouped["fraction"] or "")
    if len(text) > _LONGEST_NUMBER or not _DECIMAL.fullmatch(digits):
        raise ValueError(
            f"{text!r:.40} is not a number. Write it like 40000000, 40M or 2{decimal_mark or '.'}5."
        )
    return Decimal(digits.replace(",", ".")).scaleb(power)


def _unscaled(text: str) -> tuple[str, int]:
    """`40M` as its digits and a power of ten."""
    text = text.translate(_FULL_WIDTH)
    scaled = _SCALED.fullmatch(text)
    return (scaled[1], _POWERS[scaled[2].lower()]) if scaled else (text, 0)


def _may_be_decimal(text: str, grouped: re.Match[str], decimal_mark: str | None) -> bool:
    separator = grouped["separator"]
    if separator not in ".," or len(re.findall(r"\D", grouped["whole"])) > 1:
        return False
    if decimal_mark is None:
        raise ValueError(
            f"{text!r} is ambiguous: {separator!r} may mark thousands or decimals. "
            "Write thousands with no separator, and decimals with more or fewer than 3 digits."
        )
    return separator == decimal_mark
