"""Meter readings, and readings.csv, which users may also edit by hand or save from a spreadsheet."""

import datetime
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.strict_model import StrictModel, validate_model
from edge_runtime.io.tables.cell_parsing import parse_number
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.io.tables.files import read_sheets
from edge_runtime.model.traits import is_spad
from spadmap.project.digests import compute_digest
from spadmap.project.layout import write_atomically

# The SPAD-502's accuracy is specified from 0 to 99.9. A larger value has usually lost its decimal point.
MIN_SPAD = 0.0
MAX_SPAD = 99.9
MAX_VALUE_COUNT = 100  # of one reading

_TEXT_COLUMNS = ("id", "survey", "plot", "note")
_NUMBER_COLUMNS = ("point", "leaf", "longitude", "latitude", "radius")
_LEADING_COLUMNS = ("id", "survey", "point", "plot", "leaf", "longitude", "latitude", "radius")
_DATE_FORMATS = tuple(
    separator.join(order).replace("%Y", year)
    for order in (("%d", "%m", "%Y"), ("%m", "%d", "%Y"), ("%Y", "%m", "%d"))
    for separator in "/.-"
    for year in ("%Y", "%y")
)
_ESCAPED_FORMULA = re.compile(r"^'(?=[=+@\t\r-])")  # as `write_csv` stores text that starts like a formula


class Reading(StrictModel):
    """The meter's values at one plant or leaf.

    Attributes
    ----------
    id : str
        Chosen by whoever takes the reading, so that sending it twice stores it once.
    survey : str
        The id of the survey that it belongs to.
    values : tuple of float
        One for each leaf that was read. They are averaged.
    plot : str
        The id of its tree, row segment or plot.
    leaf : int or None
        Its leaf's number in a scan.
    longitude, latitude, radius : float or None
        Its position in degrees, and the radius in metres within which plants were read.
    point : int or None
        Its point of the survey's plan.
    note : str
        Free text.
    other_columns : dict of str to str
        The cells of the columns that a user has added to readings.csv.
    """

    id: str = Field(min_length=1, max_length=100, pattern=r"^\S(.*\S)?$")
    survey: str = Field(min_length=1)
    values: tuple[float, ...] = Field(min_length=1, max_length=MAX_VALUE_COUNT)
    plot: str = Field("", max_length=200)
    leaf: PositiveInt | None = None
    longitude: float | None = Field(None, ge=-360, le=360)
    latitude: float | None = Field(None, ge=-90, le=90)
    radius: PositiveFloat | None = None
    point: PositiveInt | None = None
    note: str = Field("", max_length=2000)
    other_columns: dict[str, str] = Field(default_factory=dict, exclude=True)

    @model_validator(mode="after")
    def _check_location(self) -> Reading:
        if (self.longitude is None) != (self.latitude is None):
            raise ValueError("give both longitude and latitude")
        if not (self.plot or self.leaf or self.point or self.longitude is not None):
            raise ValueError("it has no location; give plot, leaf, or longitude and latitude")
        return self

    @property
    def location(self) -> tuple[str, int | None, float | None, float | None]:
        """The fields that say where it was taken."""
        return self.plot, self.leaf, self.longitude, self.latitude

    def check_range(self, target: str) -> None:
        """Raise `InputError` if `target` is SPAD and a value is outside a meter's range."""
        for value in self.values:
            if is_spad(target) and not MIN_SPAD <= value <= MAX_SPAD:
                raise InputError(f"{target} is {value:g}; expected a value from {MIN_SPAD:g} to {MAX_SPAD:g}")


def read_readings(path: Path, target: str, survey_ids: Collection[str]) -> list[Reading]:
    """Read readings.csv, whose values are in the column `target`, or in numbered columns such as spad1 and spad2.

    A row that was typed without an id, or copied with one, gets an id from its content. A row without a value is
    skipped. Raise `InputError`, with the line's number, for an invalid row.
    """
    if not path.exists() or not path.stat().st_size:
        return []
    (sheet,) = read_sheets(path, None, [])
    if len(sheet) < 2:
        return []
    (_, header), *rows = sheet
    value_pattern = re.compile(rf"{re.escape(target)}[ _]?\d*", re.IGNORECASE)
    value_indices = [index for index, name in enumerate(header) if value_pattern.fullmatch(name)]
    if not value_indices:
        raise InputError(f"{path}: no column {target!r}, which is the target in project.toml; it has {header}")
    readings = []
    id_counts: Counter[str] = Counter()
    for line_number, row in rows:
        with prefix_errors(f"{path}, line {line_number}"):
            if any(row[len(header) :]):
                raise InputError(f"it has {len(row)} cells, and the header has {len(header)}; use decimal points")
            cells = [_ESCAPED_FORMULA.sub("", cell) for cell in row] + [""] * (len(header) - len(row))
            fields = _parse_row(header, cells, value_indices)
            if not fields["values"]:
                continue
            fields["survey"] = _resolve_survey_id(fields.get("survey", ""), survey_ids)
            row_id = fields.get("id") or f"r{compute_digest(fields)[:10]}"
            id_counts[row_id] += 1
            fields["id"] = row_id if id_counts[row_id] == 1 else f"{row_id}-{id_counts[row_id]}"
            reading = validate_model(Reading, fields)
            reading.check_range(target)
        readings.append(reading)
    return readings


def _parse_row(header: Sequence[str], cells: Sequence[str], value_indices: Collection[int]) -> dict[str, Any]:
    """Return the fields of a `Reading`."""
    fields: dict[str, Any] = {"values": [], "other_columns": {}}
    for index, (name, cell) in enumerate(zip(header, cells, strict=False)):
        if not cell:
            continue
        if index in value_indices:
            fields["values"].append(_parse_cell(name, cell))
        elif name.lower() in _NUMBER_COLUMNS:
            fields[name.lower()] = _parse_cell(name, cell)
        elif name.lower() in _TEXT_COLUMNS:
            fields[name.lower()] = cell
        else:
            fields["other_columns"][name] = cell
    return fields


def _parse_cell(column_name: str, cell: str) -> float:
    if (number := parse_number(cell)) is None:
        raise InputError(f"{column_name} is {cell[:40]!r}; expected a number")
    return number


def _resolve_survey_id(cell: str, survey_ids: Collection[str]) -> str:
    """Return the survey that `cell` names. A spreadsheet saves the id 2026-06-15 as 15/06/2026, 6/15/26 or the like."""
    if cell in survey_ids:
        return cell
    dates = set()
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            dates.add(datetime.date.strptime(cell, date_format).isoformat())
    matches = sorted(dates.intersection(survey_ids) if cell else survey_ids)
    if len(matches) > 1:
        raise InputError(f"the survey {cell!r} could be {' or '.join(matches)}; write one of these")
    return matches[0] if matches else cell


def write_readings(path: Path, readings: Sequence[Reading], target: str) -> None:
    """Replace readings.csv. The caller holds the lock "edit"."""
    value_count = max((len(reading.values) for reading in readings), default=1)
    value_names = [f"{target}{number}" for number in range(1, value_count + 1)] if value_count > 1 else [target]
    other_names = list(dict.fromkeys(name for reading in readings for name in reading.other_columns))
    rows = (
        [
            *(getattr(reading, name) for name in _LEADING_COLUMNS),
            *reading.values,
            *[None] * (value_count - len(reading.values)),
            reading.note,
            *map(reading.other_columns.get, other_names),
        ]
        for reading in readings
    )
    with write_atomically(path) as temp_path:
        write_csv(temp_path, [*_LEADING_COLUMNS, *value_names, "note", *other_names], rows)


def merge_readings(stored: Iterable[Reading], incoming: Iterable[Reading]) -> list[Reading]:
    """Return `stored` with `incoming` appended, or in place of those with the same id."""
    merged = {reading.id: reading for reading in stored}
    for reading in incoming:
        other_columns: Mapping[str, str] = merged[reading.id].other_columns if reading.id in merged else {}
        merged[reading.id] = reading.model_copy(update={"other_columns": other_columns})
    return list(merged.values())
