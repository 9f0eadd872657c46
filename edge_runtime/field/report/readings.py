"""The meter readings that a report lists, and the map's value at each."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import WGS84, convert_pixels_to_degrees
from edge_runtime.field.meter_columns import find_replicate_names, find_spad_columns, read_meter_column
from edge_runtime.field.report.zones import ReportZone, ZoneCategory, describe_plots
from edge_runtime.io.tables.text_table import TextTable, normalise_label
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import Location, VectorFile, project_locations
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.traits import is_spad
from edge_runtime.zones.zonal_statistics import Zone, ZoneSettings, compute_zone_rows
from edge_runtime.zones.zone_preview import ZonalResult

_RADIUS_METRES = 1.0  # around a reading's position, as `plan` has by default
_ZONE_COLUMN_NAMES = ("plot", "tree", "leaf", "zone")
_DATE_COLUMN_NAMES = ("image_date", "date")
_MAX_DAY_DIFFERENCE = 1  # between a local date and the date in UTC


class Reading(NamedTuple):
    """One plant's meter reading.

    Attributes
    ----------
    name : str
        What the report calls it.
    value : float
        The mean over the plant's leaves, in the map's unit, or in SPAD for a ranking.
    zone_id : str or None
        The id of its plot or tree, or the number of its leaf.
    position : tuple of float or None
        Longitude and latitude in degrees. It is used if `zone_id` names no zone of the report.
    """

    name: str
    value: float
    zone_id: str | None = None
    position: tuple[float, float] | None = None


def read_readings(path: Path, map_file: MapFile) -> list[Reading]:
    """Read the readings of the day of `map_file` from a table or a vector file.

    Raises
    ------
    InputError
        If no column has readings of the map's target, or the table has several dates and none is the map's.
    """
    target = "spad" if map_file.summary.ranking else map_file.summary.target
    vector_file = VectorFile.from_path(path, VectorFileOptions(), (target, *_ZONE_COLUMN_NAMES, "id"), "samples")
    table = vector_file.table
    values = _read_values(table, target)
    positions = _read_positions(vector_file, map_file)
    zone_ids = _get_column_texts(table, *_ZONE_COLUMN_NAMES)
    row_ids = _get_column_texts(table, "id", "name")
    is_listed = np.isfinite(values) & _find_rows_of_day(table, map_file)
    if not is_listed.any():
        raise InputError(f"{path}: every reading of {target!r} is empty; expected at least one number")
    return [
        Reading(
            name=zone_ids[row] or row_ids[row] or str(row + 1),
            value=float(values[row]),
            # Beside a position, an id may be the number of a plan's location, and so name another plot.
            zone_id=zone_ids[row] or (None if positions[row] else row_ids[row]),
            position=positions[row],
        )
        for row in np.flatnonzero(is_listed).tolist()
    ]


def _get_column_texts(table: TextTable, *column_names: str) -> list[str]:
    column = table.find_column(*column_names)
    return [""] * len(table.rows) if column is None else table.get_texts(column)


def _read_values(table: TextTable, target: str) -> np.ndarray:
    """Return each row's value in the column `target`, or else the mean of its replicate columns."""
    target_column = table.find_column(target)
    replicate_columns = find_replicate_names(table.header, target)
    columns = replicate_columns if target_column is None else [target_column, *replicate_columns]
    if not columns and is_spad(target) and len(spad_columns := find_spad_columns(table)) == 1:
        columns = spad_columns
    if not columns:
        raise InputError(f"{table.path}: no column {target!r} has the readings; it has {format_list(table.header, 20)}")
    values = np.array([read_meter_column(table, column) for column in columns])
    means = np.ma.masked_invalid(values).mean(axis=0).filled(np.nan)
    return np.asarray(means if target_column is None else np.where(np.isfinite(values[0]), values[0], means))


def _read_positions(vector_file: VectorFile, map_file: MapFile) -> list[tuple[float, float] | None]:
    geometries = vector_file.parse_geometries() if map_file.grid.compute_corners() else None
    if geometries is None:
        return [None] * len(vector_file.table.rows)
    shapes, crs = geometries
    locations = [Location(shape.centroid, crs, _RADIUS_METRES) if shape else None for shape in shapes]
    return [
        tuple(convert_pixels_to_degrees(map_file.grid, shapely.get_coordinates(circle.centroid))[0]) if circle else None
        for circle in project_locations(locations, map_file.grid)
    ]


def _find_rows_of_day(table: TextTable, map_file: MapFile) -> np.ndarray:
    """Return the mask of the rows of the map's day. That is every row, unless the table states several dates."""
    days = [text[: len("YYYY-MM-DD")] for text in _get_column_texts(table, *_DATE_COLUMN_NAMES)]
    distinct_days = sorted(set(days) - {""})
    if len(distinct_days) < 2:
        return np.ones(len(days), bool)
    captured_at = map_file.summary.captured_at
    offsets = range(-_MAX_DAY_DIFFERENCE, _MAX_DAY_DIFFERENCE + 1)
    map_days = [date.fromordinal(captured_at.toordinal() + offset).isoformat() for offset in offsets if captured_at]
    is_of_day = np.isin(days, map_days)
    if not is_of_day.any():
        raise InputError(
            f"{table.path}: the readings are of several dates ({format_list(distinct_days)}), and none is that of "
            f"{map_file.path.name}; expected only that survey's readings, or dates as YYYY-MM-DD"
        )
    return is_of_day


def locate_readings(
    readings: Sequence[Reading], map_file: MapFile, zones: Sequence[ReportZone]
) -> list[ReportZone | None]:
    """Return the zone that each reading names, or else the circle around its position, or else None."""
    zones_by_id = {normalise_label(zone.name): zone for zone in zones if zone.name}
    located = [zones_by_id.get(normalise_label(reading.zone_id or "")) for reading in readings]
    indices = [index for index, reading in enumerate(readings) if reading.position and not located[index]]
    if not indices or not map_file.grid.compute_corners():
        return located
    locations = [Location(shapely.Point(readings[index].position), WGS84, _RADIUS_METRES) for index in indices]
    circles = [Zone("reading", outline) for outline in project_locations(locations, map_file.grid)]
    rows = compute_zone_rows(map_file, circles, ZoneSettings())
    for index, zone in zip(indices, describe_plots(ZonalResult(map_file, circles, rows)), strict=True):
        located[index] = None if zone.category == ZoneCategory.OFF_MAP else zone
    return located
