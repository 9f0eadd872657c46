"""Parsing of each row's date, position, field name and calibration from a sample table's columns."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time

import numpy as np
from dateutil import parser

from edge_runtime.core.errors import InputError
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.io.tables.text_table import TextTable, normalise_label
from edge_runtime.model.applicability import InputConditions
from edge_runtime.model.scope import Position, compute_solar_day
from trainer.samples.settings import TableSettings
from trainer.samples.table import SampleTable

# Written by `extract`. They are columns rather than settings, so that they survive when tables are concatenated.
IMAGE_COLUMNS = ("image_date", "image_longitude", "image_latitude", "image_id", "image_panel")
DAY_COLUMN_NAMES = ("image_date", "date", "day", "sampling date", "flight date")
STAGE_COLUMN_NAMES = ("stage", "growth stage", "period", "campaign", *DAY_COLUMN_NAMES)
FIELD_COLUMN_NAMES = ("field", "site", "farm", "orchard", "vineyard", "location")
_POSITION_COLUMN_NAMES = (
    (("image_longitude",), ("image_latitude",)),
    (("longitude", "lon", "long", "lng"), ("latitude", "lat")),
)
_LATITUDE_LONGITUDE = re.compile(r"(-?\d+\.\d+) ?[;,] ?(-?\d+\.\d+)")  # as Field Book fills `location`
_UTC_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ](?:[01]\d|2[0-3])(?::[0-5]\d){1,2}(?:\.\d+)?(?:Z|\+00:?00)")


def build_image_column_values(conditions: InputConditions, position: tuple[float, float] | None) -> list[object]:
    """Return a row's values for `IMAGE_COLUMNS`. `position` is (longitude, latitude) in degrees."""
    panel = conditions.panel and " ".join(map(str, conditions.panel))
    longitude, latitude = np.round(position, 6).tolist() if position else (None, None)
    return [conditions.day, longitude, latitude, conditions.image_fingerprint, panel]


def read_row_conditions(table: SampleTable, notes: list[str]) -> list[InputConditions]:
    """Read each row's day, position, field name and calibration.

    Each row takes a value from the first column that states one, since pooled tables may name columns differently.
    Dates that cannot be read are reported in `notes`.
    """
    return parse_row_conditions(table.raw_table, table.settings, notes)


def parse_row_conditions(raw_table: TextTable, settings: TableSettings, notes: list[str]) -> list[InputConditions]:
    """Return what `read_row_conditions` does, for a table whose bands have not been parsed."""
    positions = _read_positions(raw_table)
    days = _read_days(raw_table, positions, notes)
    names = _coalesce(
        raw_table,
        ([_parse_field_name(text) for text in texts] for texts in _get_column_texts(raw_table, *FIELD_COLUMN_NAMES)),
    )
    images = _coalesce(raw_table, _get_column_texts(raw_table, "image_id"))
    panels = _coalesce(raw_table, _get_column_texts(raw_table, "image_panel"))
    return [
        InputConditions(
            radiometry=settings.radiometry,
            subject=settings.subject,
            day=day,
            bounds=position and (*position, *position),
            field=name,
            image_fingerprint=image,
            panel=tuple(map(float, re.findall(r"\d*\.?\d+", panel or ""))) or None,
        )
        for day, position, name, image, panel in zip(days, positions, names, images, panels, strict=True)
    ]


def find_non_empty_column(raw_table: TextTable, *column_names: str) -> int | None:
    """Return the index of the first of these columns that has a non-empty cell."""
    columns = (column for column_name in column_names if (column := raw_table.find_column(column_name)) is not None)
    return next((column for column in columns if any(raw_table.get_texts(column))), None)


def _get_column_texts(raw_table: TextTable, *column_names: str) -> list[list[str]]:
    """Return the cells of each of these columns that the table has."""
    return [
        raw_table.get_texts(column)
        for column_name in column_names
        if (column := raw_table.find_column(column_name)) is not None
    ]


def _coalesce[Value](raw_table: TextTable, columns: Iterable[Sequence[Value | None]]) -> list[Value | None]:
    """Return each row's first value that is not empty."""
    values: list[Value | None] = [None] * len(raw_table.rows)
    for column in columns:
        values = [value or candidate or None for value, candidate in zip(values, column, strict=True)]
    return values


def _parse_field_name(text: str) -> str | None:
    return (
        None if text.lower() in MISSING_VALUE_TOKENS or _LATITUDE_LONGITUDE.fullmatch(text) else normalise_label(text)
    )


def _read_positions(raw_table: TextTable) -> list[Position | None]:
    columns = []
    for longitude_names, latitude_names in _POSITION_COLUMN_NAMES:
        # Coordinates that are not in degrees state no position.
        with suppress(InputError):
            degrees = raw_table.parse_degrees(
                find_non_empty_column(raw_table, *longitude_names), find_non_empty_column(raw_table, *latitude_names)
            )
            if degrees is not None:
                columns.append([_make_position(*point) for point in degrees.tolist()])
    for texts in _get_column_texts(raw_table, "location"):
        matches = map(_LATITUDE_LONGITUDE.fullmatch, texts)
        columns.append([_make_position(float(match[2]), float(match[1])) if match else None for match in matches])
    return _coalesce(raw_table, columns)


def _make_position(longitude: float, latitude: float) -> Position | None:
    """Return the position, or None if it is out of range or is the 0, 0 of a receiver with no fix."""
    is_valid = abs(longitude) <= 180 and abs(latitude) <= 90 and (longitude or latitude)
    return (longitude, latitude) if is_valid else None


def _read_days(raw_table: TextTable, positions: Sequence[Position | None], notes: list[str]) -> list[date | None]:
    days: list[date | None] = [None] * len(raw_table.rows)
    for texts in _get_column_texts(raw_table, *DAY_COLUMN_NAMES, "timestamp"):
        if any(text and not day for text, day in zip(texts, days, strict=True)):
            days_by_text = _parse_day_column(texts, notes)
            column = [
                _parse_utc_timestamp(text, position) or days_by_text.get(text)
                for text, position in zip(texts, positions, strict=True)
            ]
            days = _coalesce(raw_table, [days, column])
    return days


def _parse_utc_timestamp(text: str, position: Position | None) -> date | None:
    """Return the local day of a time in UTC, as a map computes it. Midnight stands for a date with no time."""
    if position and _UTC_TIMESTAMP.fullmatch(text):
        with suppress(ValueError, OverflowError):
            timestamp = datetime.fromisoformat(text)
            return None if timestamp.time() == time() else compute_solar_day(timestamp, position[0])
    return None


def _parse_day_column(texts: Sequence[str], notes: list[str]) -> dict[str, date | None]:
    """Parse a column with the day first or with the month first, whichever is valid for all of its cells."""
    distinct_texts = [text for text in dict.fromkeys(texts) if text.lower() not in MISSING_VALUE_TOKENS]
    parses = {tuple(_parse_day(text, day_first) for text in distinct_texts) for day_first in (False, True)}
    valid_parses = [days for days in parses if None not in days]
    if len(valid_parses) == 1:
        return dict(zip(distinct_texts, valid_parses[0], strict=True))
    problem = "could have the day or the month first" if valid_parses else "are not all whole dates"
    notes.append(
        f"the dates, such as {distinct_texts[0]!r}, {problem}, so they were not used; write them as 2026-06-15"
    )
    return {}


def _parse_day(text: str, day_first: bool) -> date | None:
    numeric_match = re.match(r"(\d{1,2})([./-])(\d{1,2})\2\d", text)
    day_first = bool(numeric_match and (day_first or numeric_match[2] == "."))
    # Two different defaults give two different dates if the year, month or day is missing.
    defaults = [datetime(number, number, number, tzinfo=UTC) for number in (1, 2)]
    try:
        days = {parser.parse(text, dayfirst=day_first, default=day, ignoretz=True).date() for day in defaults}
    except ValueError, OverflowError:
        return None
    day = days.pop()
    if days:
        return None
    # The parser swaps the day and the month where the requested order is impossible.
    is_swapped = numeric_match and int(numeric_match[1]) != (day.day if day_first else day.month)
    return None if is_swapped else day
