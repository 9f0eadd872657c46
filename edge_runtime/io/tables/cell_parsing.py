"""Parsing of numbers and angles in hand-typed table cells."""

import math
import re
import unicodedata

MISSING_VALUE_TOKENS = {
    "",
    "na",
    "n/a",
    "nan",
    "null",
    "none",
    "-",
    "--",
    ".",
    "?",
    "#n/a",
    "#div/0!",
    "#value!",
    "-999",
    "-9999",
}

_DASHES = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_NUMBER = r"(\d{1,3}(?:[.,]\d+)?)"
_SEPARATOR = r"[^\w.,+-]+"  # the symbols, quotes and spaces that denote degrees, minutes and seconds
_ANGLE = re.compile(
    rf"([NSEW+-]?) ?{_NUMBER}(?:{_SEPARATOR}{_NUMBER}(?:{_SEPARATOR}{_NUMBER})?)?(?:{_SEPARATOR})?([NSEW]?)"
)


def parse_number(text: str) -> float | None:
    """Return the number in `text`, or None. A comma without a point is a decimal mark, and ``12%`` is 0.12."""
    normalised = re.sub(r"\s", "", unicodedata.normalize("NFKC", text)).translate(_DASHES).lstrip("'")
    if "," in normalised and "." in normalised:
        thousands_separator = "," if normalised.rfind(",") < normalised.rfind(".") else "."
        normalised = normalised.replace(thousands_separator, "")
    try:
        number = float(normalised.replace(",", ".").removesuffix("%"))
    except ValueError:
        return None
    return number / 100 if normalised.endswith("%") else number


def is_number(text: str) -> bool:
    """Return whether `text` is a finite number."""
    number = parse_number(text)
    return number is not None and math.isfinite(number)


def parse_angle(text: str) -> tuple[float, str] | None:
    """Parse an angle such as ``41.5``, ``N 41° 30.2'`` or ``41 30 12.5 S``.

    Return the signed degrees and the hemisphere's letter, which may be empty. Return None if `text` is not an angle.
    """
    normalised = re.sub(r"º|˚|deg|(?<=\d)[dm](?= ?\d)", " ", text.translate(_DASHES).lstrip("'")).upper()
    match = _ANGLE.fullmatch(normalised)
    if not match:
        return None
    prefix, *part_texts, suffix = match.groups()
    if prefix and suffix:
        return None
    parts = [float(part.replace(",", ".")) for part in part_texts if part]  # degrees, minutes and seconds
    if any(part % 1 for part in parts[:-1]) or max(parts[1:], default=0) > 60:
        return None
    sign = prefix or suffix
    degrees = sum(part / 60**i for i, part in enumerate(parts))
    if sign in ("S", "W", "-"):
        degrees = -degrees
    return degrees, sign.strip("+-")
