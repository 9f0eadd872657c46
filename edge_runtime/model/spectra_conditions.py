"""How, where and when the samples of `Model.predict_spectra` were measured, from its keywords and its data."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from functools import cache
from typing import Any

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.io.raster.xarray_grids import is_xarray, read_times
from edge_runtime.model.applicability import Applicability, InputConditions
from edge_runtime.model.sample_record import SampleRecord
from edge_runtime.model.scope import Position, compute_solar_day
from edge_runtime.sensors.arrays import BOUNDS_ATTRIBUTE, check_time_coordinate, read_array_metadata

_DEFAULT_CONDITIONS = InputConditions(radiometry="reflectance", subject=None)

type Overrides = Mapping[str, Any]  # by field of `InputConditions`


def parse_overrides(
    light: str | None, leaves: bool | None, position: Sequence[float] | None, day: date | str | None
) -> Overrides:
    """Return the conditions that these keywords state. Raise `InputError` if one is invalid."""
    check_light(light)
    point = validate_position(position)
    overrides: dict[str, Any] = {}
    if light is not None:
        overrides["radiometry"] = "reflectance" if light == "panel" else "sensor-only"
    if leaves is not None:
        overrides["subject"] = "leaves" if leaves else "canopy"
    if point is not None:
        overrides["bounds"] = (*point, *point)
    if day is not None:
        overrides["day"] = parse_day(day, point)
    return overrides


def read_conditions(reflectance: Any, sample_count: int, overrides: Overrides) -> list[InputConditions]:
    """Return each sample's conditions, from `overrides` and from what `Scene.to_xarray` stated.

    Other data is taken to be calibrated by a panel, at no known position or day.
    """
    metadata = read_array_metadata(reflectance) if is_xarray(reflectance) else None
    if metadata is None:
        return [_DEFAULT_CONDITIONS._replace(**overrides)] * sample_count
    if "day" not in overrides:
        check_time_coordinate(reflectance)
    conditions = InputConditions.from_metadata(metadata, json.loads(reflectance.attrs.get(BOUNDS_ATTRIBUTE, "null")))
    times = read_times(reflectance)
    if len(times) != sample_count:
        return [conditions._replace(**overrides)] * sample_count
    longitude = conditions.bounds[0] if conditions.bounds else 0
    return [
        conditions._replace(day=time and compute_solar_day(time, longitude))._replace(**overrides) for time in times
    ]


def match_conditions(
    record: SampleRecord, frame: Any, overrides: Overrides, assess: Callable[[InputConditions], Applicability]
) -> list[InputConditions]:
    """Return the conditions of each row of `frame`, from `overrides` and from the `record` of its sample table.

    Raises
    ------
    InputError
        If a row may be of several of the table's rows, and `assess` gives those different offsets, intervals or units.
    """

    @cache
    def select_conditions(candidates: frozenset[InputConditions]) -> InputConditions:
        overridden = sorted({conditions._replace(**overrides) for conditions in candidates}, key=repr)
        if len(overridden) > 1:
            applicabilities = set(map(assess, overridden))
            if len(applicabilities) > 1 and not all(item.ranking_reason for item in applicabilities):
                raise InputError(
                    "reflectance is from a sample table of several fields, days or calibrations, and a row's values "
                    "do not identify its own; give position= and date=, or give the whole frame to predict_table()"
                )
        return overridden[0]

    return list(map(select_conditions, record.match_rows(frame)))


def check_light(light: str | None) -> None:
    """Raise `InputError` unless `light` is None or says what calibrated the values: "panel" or "sensor"."""
    if light not in (None, "panel", "sensor"):
        raise InputError(f"light must be 'panel' or 'sensor', got {light!r}")


def validate_position(position: Sequence[float] | None) -> Position | None:
    """Return `position` as (longitude, latitude), or raise `InputError` unless it is two numbers in their ranges."""
    if position is None:
        return None
    if np.shape(position) != (2,) or not (abs(position[0]) <= 180 and abs(position[1]) <= 90):
        raise InputError(f"position must be (longitude, latitude) in degrees, got {position!r}")
    return float(position[0]), float(position[1])


def parse_day(day: date | str | None, position: Position | None) -> date | None:
    """Return the local day of a date, of its ISO text or of a time. Raise `InputError` for anything else."""
    if day is None:
        return None
    try:
        timestamp = datetime.fromisoformat(str(day))
    except ValueError:
        raise InputError(f"date must be a date such as '2026-06-15', got {day!r}") from None
    return compute_solar_day(timestamp, position[0]) if timestamp.tzinfo and position else timestamp.date()
