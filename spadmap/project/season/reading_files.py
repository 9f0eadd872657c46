"""Reads a user's table or vector file of meter readings, and gives each reading its survey and an id."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.field.meter_columns import find_replicate_names, find_spad_columns, parse_numbers
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.io.vector.reader import Location, check_axis_order, project_locations
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.traits import is_spad
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG
from edge_runtime.zones.id_search import describe_missing_join, find_id_joins, select_id_join
from edge_runtime.zones.identifiers import HEADER_COLUMN_NAMES
from edge_runtime.zones.leaf_table import read_leaf_zones
from edge_runtime.zones.plots import Plots
from spadmap.project.digests import compute_digest
from spadmap.project.season.assignment import assign_rows
from spadmap.project.season.readings import DEFAULT_RADIUS_METRES, PlantReading, SeasonSurvey, describe_value_error
from trainer.samples.long_tables import find_long_layout
from trainer.samples.readings import Region, read_readings

_PLOT_COLUMN_NAMES = ("plot", "plot id", "tree", "tree id", "plant", "vine", "zone")
_MAX_STEM_LENGTH = 40  # characters of a file's name in a reading's id
_DIGEST_LENGTH = 8
_ROW_SKIPPED = DiagnosticType("reading-skipped", Severity.CAUTION, "{file_name}, line {lines}: left out, as {reason}")


class ReadingFile(NamedTuple):
    """The readings of a file in its order, and a diagnostic for the rows that were left out."""

    readings: list[PlantReading]
    diagnostics: list[Diagnostic]


class _Extent(NamedTuple):
    grid: Grid
    has_leaves: bool


def read_reading_file(
    path: Path,
    surveys: Sequence[SeasonSurvey],
    *,
    survey_id: str | None = None,
    target: str = "spad",
    options: VectorOptions | None = None,
    id_column: str | None = None,
) -> ReadingFile:
    """Read the readings in `path`, and assign each to one of `surveys`.

    Parameters
    ----------
    path : Path
        A table or a vector file. A row is located by its leaf number, its plot's id or its coordinates.
    surveys : sequence of SeasonSurvey
        Those that the readings may belong to; see `assign_rows`.
    survey_id : str, optional
        The survey that the user has named.
    target : str
        The column of values, the stem of columns such as spad1 and spad2, or a trait of a long table.
    options : VectorOptions, optional
        How to read the file.
    id_column : str, optional
        The column that names each row's plot, as for ``--id``.

    Returns
    -------
    ReadingFile
        A reading's id follows from the file's name, its survey and its location. So a corrected file replaces the
        readings that it gave before. A row without a value is skipped, and a mistyped one is reported.

    Raises
    ------
    InputError
        If no row is a usable reading, or a row could belong to several surveys.
    """
    survey_ids = [survey.id for survey in surveys]
    if not surveys:
        raise InputError(f"{path}: readings need a survey; add the flight, mosaic or scan first")
    if survey_id and survey_id not in survey_ids:
        raise InputError(f"no survey is called {survey_id!r}; there are {format_list(survey_ids)}").with_options(
            "survey"
        )
    header_names = [*HEADER_COLUMN_NAMES, target, *filter(None, (id_column or "").partition("=")[0].split(","))]
    readings = read_readings(path, options or VectorOptions(), header_names, DEFAULT_RADIUS_METRES)
    table = readings.raw_table
    regions = readings.regions or [None] * len(table.rows)
    if any(isinstance(region, Window) for region in regions):
        raise InputError(f"{path}: a project does not take pixel rectangles; give each reading's leaf number")
    values, reasons = _read_values(table, target)
    extents = {survey.id: _read_extent(survey) for survey in surveys}
    names_plots = id_column or table.find_column(*_PLOT_COLUMN_NAMES) is not None
    if any(isinstance(region, int) for region in regions) and not names_plots:  # leaf numbers alone
        surveys = [survey for survey in surveys if extents[survey.id].has_leaves] or surveys
    locations = {survey.id: _list_locations(regions, extents[survey.id]) for survey in surveys}
    candidates = {row: [survey for survey in surveys if locations[survey.id][row] is not None] for row in values}
    ground_regions = [region for region in regions if isinstance(region, Location)]
    if not any(candidates.values()):
        check_axis_order(path, ground_regions, [extent.grid for extent in extents.values()])
    has_leaves = any(extents[survey.id].has_leaves for row_surveys in candidates.values() for survey in row_surveys)
    assignments = assign_rows(table, candidates, survey_id, has_leaves=has_leaves)
    reasons |= {row: reason for row, reason in assignments.items() if isinstance(reason, str)}
    assigned = {row: survey for row, survey in assignments.items() if not isinstance(survey, str)}
    plot_ids = {
        survey.id: _read_plot_ids(table, survey, id_column, has_coordinates=bool(ground_regions))
        for survey in surveys
        if survey in assigned.values() and not extents[survey.id].has_leaves
    }
    results = []
    for row, survey in assigned.items():
        location = locations[survey.id][row]
        plot_id = plot_ids[survey.id][row] if survey.id in plot_ids else ""
        if location or plot_id:
            results.append(PlantReading("", survey.id, values[row], plot_id, **location or {}))
        else:
            reasons[row] = "it has no plot or position"
    diagnostics = _describe_skipped_rows(table, reasons)
    if not results:
        problem = "; ".join(map(str, diagnostics[:3])) or f"{path}: its {target} cells are all empty"
        error = InputError(f"no reading can be used: {problem}")
        raise error.with_options("survey") if any(candidates.values()) and not assigned else error
    return ReadingFile(_add_ids(results, path), diagnostics)


def _read_extent(survey: SeasonSurvey) -> _Extent:
    if SUMMARY_TAG in RasterFile(survey.reflectance_path).tags:  # a field map that a receiver wrote
        map_file = MapFile.open(survey.reflectance_path)
        return _Extent(map_file.grid, has_leaves=read_leaf_zones(map_file) is not None)
    scene = survey.open_scene()
    return _Extent(scene.grid, scene.metadata.close_range)


def _add_ids(readings: Sequence[PlantReading], path: Path) -> list[PlantReading]:
    """Return `readings` with ids that depend neither on their values nor on their order in `path`."""
    stem = path.stem.strip()[:_MAX_STEM_LENGTH]
    counts: Counter[PlantReading] = Counter()
    results = []
    for reading in readings:
        key = reading._replace(values=())
        counts[key] += 1
        results.append(reading._replace(id=f"{stem}-{compute_digest(key, counts[key])[:_DIGEST_LENGTH]}"))
    return results


def _read_values(table: TextTable, target: str) -> tuple[dict[int, tuple[float, ...]], dict[int, str]]:
    """Return the values of each row that has valid ones, and the reason for each row that has invalid ones."""
    rows: Sequence[int] = range(len(table.rows))
    column = table.find_column(target)
    columns = find_replicate_names(table.header, target) if column is None else [column]
    if not columns and (layout := find_long_layout(table)) and (traits := layout.match_traits(target)):
        columns = [layout.value_column]
        rows = sorted(row for trait in traits for row in layout.rows_by_trait[trait])
    if not columns and is_spad(target) and len(spad_columns := find_spad_columns(table)) == 1:
        columns = spad_columns
    if not columns:
        raise InputError(
            f"{table.path}: no column {target!r}; name the column of readings with --target. "
            f"It has {format_list(table.header, 20)}"
        ).with_options("target")
    # A row that has no mean may still have replicates.
    replicate_columns = [] if column is None else find_replicate_names(table.header, target)
    values = {}
    reasons = {}
    for row in rows:
        texts = _get_filled_cells(table, row, columns) or _get_filled_cells(table, row, replicate_columns)
        numbers = tuple(parse_numbers(texts).tolist())
        if np.isnan(numbers).any():
            reasons[row] = f"{format_list(map(repr, texts))} is not a number"
        elif numbers and (reason := describe_value_error(numbers, target)):
            reasons[row] = reason
        elif numbers:
            values[row] = numbers
    return values, reasons


def _get_filled_cells(table: TextTable, row: int, columns: Sequence[int]) -> list[str]:
    return [text for column in columns if (text := table.rows[row][column]).lower() not in MISSING_VALUE_TOKENS]


def _list_locations(regions: Sequence[Region], extent: _Extent) -> list[dict[str, Any] | None]:
    """Return the fields of a `PlantReading` that locate each region in `extent`, or None if it cannot be there."""
    if extent.has_leaves:
        return [{"leaf": region} if isinstance(region, int) and region else None for region in regions]
    grid = extent.grid
    ground_regions = [region if isinstance(region, Location) else None for region in regions]
    if not any(ground_regions) or not grid.compute_corners():
        return [{} for _ in regions]
    outlines = np.array(project_locations(ground_regions, grid), object)
    is_inside = shapely.intersects(outlines, shapely.box(0, 0, *grid.shape[::-1]))
    locations: list[dict[str, Any] | None] = [None if region else {} for region in ground_regions]
    for row, region in enumerate(ground_regions):
        if region and is_inside[row]:
            locations[row] = _describe_circle(region, outlines[row], grid)
    return locations


def _describe_circle(region: Location, outline: shapely.Geometry, grid: Grid) -> dict[str, Any]:
    """Return the position and the radius of a point, or of the largest circle in a polygon. `outline` is in pixels."""
    if region.geometry.geom_type == "Point":
        centre = outline.centroid
        radius = region.radius
    else:
        radius_line = shapely.maximum_inscribed_circle(outline)
        centre = shapely.get_point(radius_line, 0)
        radius = round(radius_line.length * (grid.pixel_size or 1), 2)
    longitude, latitude = convert_pixels_to_degrees(grid, shapely.get_coordinates(centre))[0].round(8).tolist()
    return {"longitude": longitude, "latitude": latitude, "radius": radius}


def _read_plot_ids(
    table: TextTable, survey: SeasonSurvey, id_column: str | None, *, has_coordinates: bool
) -> list[str]:
    """Return each row's plot id, which may be empty.

    Without coordinates, the ids are matched to the survey's plots in any spelling. With them, only an id that is spelt
    as the plot's is used, and the coordinates check it when the model is fitted.
    """
    plots = survey.plots and Plots.from_options(survey.plots, log_notes=False)
    if plots and (id_column or not has_coordinates):
        if (join := select_id_join(find_id_joins(table, plots.table, id_column))) is None:
            raise InputError(
                f"{table.path}: no coordinates locate the readings, and {describe_missing_join(table, plots.table)}"
            ).with_options("id")
        return [
            plots.ids[join.plot_indices[row]]
            if row in join.plot_indices
            else ",".join(cells[column.index] for column in join.columns).strip(",")
            for row, cells in enumerate(table.rows)
        ]
    if id_column:
        return table.get_texts(table.require_column(id_column.partition("=")[0]))
    column = table.find_column(*_PLOT_COLUMN_NAMES, *(() if has_coordinates else ("id",)))
    return [""] * len(table.rows) if column is None else table.get_texts(column)


def _describe_skipped_rows(table: TextTable, reasons: dict[int, str]) -> list[Diagnostic]:
    lines_by_reason: dict[str, list[int]] = {}
    for row, reason in sorted(reasons.items()):
        lines_by_reason.setdefault(reason, []).append(table.line_numbers[row])
    return [
        _ROW_SKIPPED(file_name=table.path.name, lines=format_list(lines), reason=reason)
        for reason, lines in lines_by_reason.items()
    ]
