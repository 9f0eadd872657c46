"""Recognises a column of dates or timestamps by its content, and numbers its days."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np
from dateutil import parser

from edge_runtime.field.meter_columns import parse_numbers
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS

TIME_OF_DAY_PATTERN = re.compile(r"\d{1,2}:\d\d")
_DAY_SECONDS = 86_400
_MIN_NIGHT_SECONDS = 4 * 3600  # a shorter pause across midnight is one visit, logged in another time zone
_MIN_DATE_FRACTION = 0.8  # of the non-missing cells; the rest may be typing errors
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(?<!\d)(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2(?:\d{4}|\d\d)(?!\d))"
    rf"|^20\d\d[01]\d[0-3]\d(?:[T_ ]?\d{{6}})?$|\d[ .-]*{_MONTH}|\b{_MONTH}[ .-]+\d",
    re.IGNORECASE,
)
# Numeric timestamps from 2009 to 2036: (minimum, maximum, seconds per unit). They are a spreadsheet's serial days,
# and Unix time in seconds and in milliseconds.
_NUMERIC_FORMATS = ((40_000, 50_000, _DAY_SECONDS), (1.25e9, 2.1e9, 1), (1.25e12, 2.1e12, 0.001))
_MAX_NUMERIC_SPAN_SECONDS = 400 * _DAY_SECONDS  # numbers that span more than a season are not taken for timestamps


def parse_day_ordinals(texts: Sequence[str]) -> list[int | None] | None:
    """Return each cell's day as an ordinal, with None for a cell that has none. Return None if these are no dates."""
    distinct_texts = sorted({text for text in texts if text.lower() not in MISSING_VALUE_TOKENS})
    seconds = _parse_numeric_timestamps(distinct_texts)
    if seconds is None:
        seconds = np.array([_parse_timestamp(text) for text in distinct_texts])
    seconds_by_text = {
        text: value for text, value in zip(distinct_texts, seconds.tolist(), strict=True) if np.isfinite(value)
    }
    filled_texts = [text for text in texts if text.lower() not in MISSING_VALUE_TOKENS]
    if not filled_texts or np.mean([text in seconds_by_text for text in filled_texts]) < _MIN_DATE_FRACTION:
        return None
    instants = np.unique(list(seconds_by_text.values()))
    starts_day = (np.diff(instants // _DAY_SECONDS) > 0) & (np.diff(instants) > _MIN_NIGHT_SECONDS)
    day_starts = instants[1:][starts_day]
    days = {text: int(np.searchsorted(day_starts, value, "right")) for text, value in seconds_by_text.items()}
    # An unparsed text may be another day, so it gets an ordinal of its own.
    days |= {text: -index for index, text in enumerate(distinct_texts, 1) if text not in days}
    return [days.get(text) for text in texts]


def _parse_numeric_timestamps(texts: Sequence[str]) -> np.ndarray | None:
    numbers = parse_numbers(texts)
    for minimum, maximum, unit_seconds in _NUMERIC_FORMATS:
        is_in_range = len(numbers) and ((numbers >= minimum) & (numbers <= maximum)).all()
        if is_in_range and np.ptp(numbers) * unit_seconds < _MAX_NUMERIC_SPAN_SECONDS:
            return numbers * unit_seconds
    return None


def _parse_timestamp(text: str) -> float:
    """Return the local clock time in seconds, or NaN. The order of day and month does not affect equality."""
    if not _DATE.search(text):
        return np.nan
    try:
        timestamp = parser.parse(text.replace("_", " "), default=datetime(2000, 1, 1, tzinfo=UTC), ignoretz=True)
    except ValueError, OverflowError:
        return np.nan
    return timestamp.replace(tzinfo=UTC).timestamp()
