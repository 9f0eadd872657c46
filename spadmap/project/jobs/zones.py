"""The steps that measure each plot on each date, and collect the figures in one table and one GeoPackage."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from edge_runtime.core.diagnostics import format_diagnostics
from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.field.change.detection import Change, compare_maps
from edge_runtime.field.change.files import draw_change, write_change_raster
from edge_runtime.field.change.map_pair import MapPairer, pair_maps
from edge_runtime.field.change.scale import check_comparable
from edge_runtime.field.change.series import SeriesRow, compute_zone_series
from edge_runtime.io.outputs import get_preview_path
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.io.vector.geojson import write_geojson
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.position_errors import read_position_errors
from edge_runtime.zones.leaf_table import read_leaf_zones
from edge_runtime.zones.zone_diagnostics import SMALL_ZONE
from edge_runtime.zones.zone_preview import ZonalResult
from edge_runtime.zones.zone_rows import ZoneRow
from edge_runtime.zones.zone_tables import build_zonal_notes, check_position_error, compute_zonal_results
from spadmap.project.jobs.geopackage import write_geopackage
from spadmap.project.jobs.job import Job
from spadmap.project.layout import CHANGE_NAME, ZONE_SHAPES_NAME, ZONE_TABLE_NAME
from spadmap.project.steps import StepKey, StepResult

type Row = dict[str, Any]

_ERROR_ROUNDING_METRES = 0.05  # a row states its position error rounded
_SERIES_NAME = "series.json"
_ROWS_NAME = "zones.json"
_SERIES_ADAPTER = TypeAdapter(list[list[SeriesRow]])
# The table's columns of the change since the previous survey, and the field of `SeriesRow` that each comes from.
_CHANGE_COLUMNS = {
    "change": "change",
    "change_uncertainty": "uncertainty",
    "change_unit": "unit",
    "marked": "marked",
    "lost": "lost",
}


def compare_with_previous(job: Job, pairer: MapPairer = pair_maps) -> tuple[list[MapFile], Change]:
    """Return the maps of the previous survey and of the job's, which are aligned already, and their change."""
    previous = job.snapshot.find_previous_survey(job.survey)
    assert previous is not None
    maps = [job.open_map(previous), job.open_map(job.survey)]
    check_comparable(maps)
    return maps, job.reuse_result("change", maps, lambda: compare_maps(maps[0], maps[1], None, pairer=pairer))


def write_change(job: Job) -> StepResult:
    """Write the change since the previous survey as a map, and store that of each plot."""
    pairer = cache(pair_maps)
    maps, change = compare_with_previous(job, pairer)
    path = job.stage_survey_file(CHANGE_NAME)
    write_change_raster(path, change)
    get_preview_path(path).write_bytes(draw_change(change, *maps))
    if plots := job.read_plots(job.get_zone_options(job.survey)):
        series = compute_zone_series(maps, plots, pairer)
        job.stage_path(_get_cache_path(job, job.survey.id, _SERIES_NAME)).write_bytes(_SERIES_ADAPTER.dump_json(series))
    return StepResult({"summary": change.format_summary()}, change.notes)


def read_series(job: Job) -> list[list[SeriesRow]] | None:
    """Return each plot's row on the previous survey and on the job's, or None if they were not compared."""
    path = _get_cache_path(job, job.survey.id, _SERIES_NAME)
    is_current = job.schedule.is_current(StepKey("change", job.survey.id))
    return _SERIES_ADAPTER.validate_json(path.read_bytes()) if is_current and path.exists() else None


def measure_zones(job: Job) -> ZonalResult | None:
    """Return the plots or leaves that are on the map of the job's survey, or None if there are none."""
    map_file = job.open_map(job.survey)
    options = job.get_zone_options(job.survey)
    if plots := job.read_plots(options):
        result = ZonalResult(map_file, *plots.measure_zones(map_file))
    elif read_leaf_zones(map_file):
        (result,) = compute_zonal_results([map_file], options)
    else:
        return None
    indices = [index for index, row in enumerate(result.rows) if row.on_map or not plots]
    zones = [result.zones[index] for index in indices]
    rows = [result.rows[index] for index in indices]
    if plots and not job.snapshot.has_user_plots:
        rows = _remove_position_notes(rows, map_file)
    return ZonalResult(map_file, zones, rows) if rows else None


def _remove_position_notes(rows: Sequence[ZoneRow], map_file: MapFile) -> list[ZoneRow]:
    """Return `rows` without the note that a zone may be a neighbour, except in the map's uncertain regions.

    Outlines that were detected or drawn on the project's aligned maps share the error of the whole map.
    """
    base_error = read_position_errors(map_file).base_error
    results = []
    for row in rows:
        is_uncertain = (row.position_error or 0) > base_error + _ERROR_ROUNDING_METRES
        diagnostics = tuple(item for item in row.diagnostics if is_uncertain or item.code != SMALL_ZONE.code)
        update = {"diagnostics": diagnostics, "note": "; ".join(format_diagnostics(diagnostics))}
        results.append(row if diagnostics == row.diagnostics else row.model_copy(update=update))
    return results


def write_zones(job: Job) -> StepResult:
    """Write the figures of each plot or leaf, with its change since the previous survey."""
    if not (result := measure_zones(job)):
        return StepResult({"count": 0})
    series = read_series(job)
    changes = {row.id: row for row in series[-1]} if series else {}
    rows = []
    for zone_row in result.rows:
        change = changes.get(zone_row.id)
        change_columns = {name: getattr(change, field, None) for name, field in _CHANGE_COLUMNS.items()}
        columns = zone_row.to_csv_row()
        clashing_columns = {
            f"plot_{name}": columns.pop(name) for name in ("survey", *change_columns) if name in columns
        }
        rows.append({"id": zone_row.id, "survey": job.survey.id} | columns | change_columns | clashing_columns)
    _write_rows(job.stage_survey_file(ZONE_TABLE_NAME), rows)
    job.stage_path(_get_cache_path(job, job.survey.id, _ROWS_NAME)).write_text(json.dumps(rows), "utf-8")
    if job.survey.field:
        outlines = np.array([zone.outline for zone in result.zones], object)
        shapes = convert_shapes_to_degrees(outlines, result.map_file.grid)
        write_geojson(job.stage_survey_file(ZONE_SHAPES_NAME), zip(shapes, rows, strict=True))
    omitted_notes = list(result.map_file.summary.notes)
    if not job.snapshot.has_user_plots:  # see `_remove_position_notes`
        omitted_notes.append(str(check_position_error(result) or ""))
    notes = [
        note for note in build_zonal_notes([result], job.get_zone_options(job.survey)) if note not in omitted_notes
    ]
    mark_counts = Counter(sorted(str(row["marked"]) for row in rows if row["marked"]))
    return StepResult({"count": len(rows), "marks": dict(mark_counts)}, notes)


def write_tables(job: Job) -> StepResult:
    """Write the figures of all surveys as one table, and with the outlines as a GeoPackage."""
    rows: list[Row] = []
    field_rows: list[Row] = []
    for survey in job.snapshot.surveys:
        if job.schedule.get_data(StepKey("zones", survey.id)).get("count"):
            survey_rows = json.loads(_get_cache_path(job, survey.id, _ROWS_NAME).read_bytes())
            rows += survey_rows
            field_rows += survey_rows if survey.field else []
    if rows:
        _write_rows(job.stage_path(job.layout.zone_table), rows)
    if field_rows:
        plots = job.read_plots(job.get_zone_options(next(survey for survey in job.snapshot.surveys if survey.field)))
        assert plots is not None
        write_geopackage(job.stage_path(job.layout.geopackage), plots, field_rows)
    return StepResult()


def _get_cache_path(job: Job, survey_id: str, name: str) -> Path:
    return job.layout.get_survey_cache(survey_id) / name


def _write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, (map(row.get, header) for row in rows))
