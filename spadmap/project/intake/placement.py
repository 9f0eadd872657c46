"""Aligns a new survey to those of the project, once, so that no later step knows of a shift."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.diagnostics import format_diagnostics
from edge_runtime.core.geodesy import compute_displacement, convert_pixels_to_degrees
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import make_tiles
from edge_runtime.field.change.coregistration import coregister_map
from edge_runtime.io.outputs import replace_file
from edge_runtime.mapping.map_file import MapFile, write_map
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG, open_orthomosaic
from edge_runtime.sensors.reflectance_file import write_reflectance
from edge_runtime.zones.map_files import map_images
from spadmap.project.layout import MAP_NAME, Layout
from spadmap.project.season.alignment import Alignment, align_survey, apply_alignment
from spadmap.project.survey_records import SurveyRecord

_MIN_OVERLAP_FRACTION = 0.25  # of the smaller of two surveys' bounds, as `align_survey` requires of their data
_MAX_UNMOVED_METRES = 0.1  # about the error of an alignment
_TILE_SHAPE = (512, 512)


class _Match(NamedTuple):
    alignment: Alignment
    reference: SurveyRecord | None = None


def align_raster(layout: Layout, path: Path, survey: SurveyRecord, others: Sequence[SurveyRecord]) -> SurveyRecord:
    """Correct the georeference of the staged raster `path` of `survey`, and return `survey` with its field.

    Reflectance is matched with reflectance. Where either survey has none, their maps are matched.
    """
    if not survey.is_georeferenced_field:
        return survey
    references = [other for other in others if other.field and other.get_raster_path(layout).exists()]
    references.sort(key=lambda other: other.sequence)
    match = (
        _match_reflectance(layout, path, references)
        if survey.has_reflectance
        else _Match(Alignment(status="reference"))
    )
    if not match.reference:
        candidates = [other for other in references if not (survey.has_reflectance and other.has_reflectance)]
        match = _match_maps(layout, path, survey, candidates) or match
    alignment, reference = match
    is_own_reference = reference and reference.id == survey.id and not reference.shift_metres
    if is_own_reference and alignment.is_decided and alignment.shift_metres < _MAX_UNMOVED_METRES:
        alignment = Alignment(status="reference")  # a field's first survey, calibrated again
    if alignment.transform:
        corrected_path = path.with_stem("aligned")
        if survey.has_reflectance:
            write_reflectance(apply_alignment(_open_reflectance(path), alignment), corrected_path, keeps_source=True)
        else:
            _write_moved_map(MapFile.open(path), alignment, corrected_path)
        replace_file(corrected_path, path)
    grid = _open_reflectance(path).grid if survey.has_reflectance else MapFile.open(path).grid
    field = reference.field if reference else secrets.token_hex(4)
    update = {
        "field": field if alignment.is_decided else None,
        "bounds": tuple(grid.compute_bounds().values()),
        "shift_metres": alignment.shift_metres,
        "notes": format_diagnostics(alignment.diagnostics),
    }
    return survey.model_copy(update=update)


def _open_reflectance(path: Path) -> Scene:
    return open_orthomosaic([path], InputOptions())


def _match_reflectance(layout: Layout, path: Path, references: Sequence[SurveyRecord]) -> _Match:
    references = [reference for reference in references if reference.has_reflectance]
    scenes = [_open_reflectance(reference.get_raster_path(layout)) for reference in references]
    alignment = align_survey(_open_reflectance(path), scenes)
    return _Match(alignment, None if alignment.reference_index is None else references[alignment.reference_index])


def _match_maps(layout: Layout, path: Path, survey: SurveyRecord, references: Sequence[SurveyRecord]) -> _Match | None:
    """Return the match of `survey` with the latest of `references` that it overlaps, or None if there is none."""
    reference = next((other for other in reversed(references) if _is_overlapping(survey, other)), None)
    if not reference:
        return None
    temp_path = path.parent.parent / MAP_NAME  # at most one of the two has reflectance, and needs a map
    moving, fixed = (
        map_images(raster_path, temp_path, overwrite=True)[0] if record.has_reflectance else MapFile.open(raster_path)
        for record, raster_path in ((survey, path), (reference, reference.get_raster_path(layout)))
    )
    corrected, shift_metres = coregister_map(moving, fixed)
    if shift_metres is None:
        return _Match(Alignment(status="undecided"), reference)
    grid = _open_reflectance(path).grid if survey.has_reflectance else moving.grid
    assert moving.grid.transform is not None
    transform = corrected.grid.transform @ ~moving.grid.transform @ grid.transform
    centre = np.array([moving.grid.shape[::-1]]) / 2
    start, end = (tuple(convert_pixels_to_degrees(map_file.grid, centre)[0]) for map_file in (moving, corrected))
    east, north = compute_displacement(start, end)
    return _Match(Alignment(status="aligned", transform=transform[:6], shift_east=east, shift_north=north), reference)


def _is_overlapping(first: SurveyRecord, second: SurveyRecord) -> bool:
    first_box, second_box = (shapely.box(*survey.bounds) for survey in (first, second) if survey.bounds)
    return bool(first_box.intersection(second_box).area > _MIN_OVERLAP_FRACTION * min(first_box.area, second_box.area))


def _write_moved_map(map_file: MapFile, alignment: Alignment, path: Path) -> None:
    grid = replace(map_file.grid, transform=Affine(*alignment.transform or ()))
    summary = map_file.summary.model_copy(update=grid.compute_bounds())
    with map_file.open_dataset() as dataset:
        tags = {name: value for name, value in dataset.tags().items() if name != SUMMARY_TAG}
        blocks = ((window, dataset.read(window=window.ranges)) for window in make_tiles(grid.shape, _TILE_SHAPE))
        write_map(path, grid, blocks, lambda: summary, tags=tags, paler_bound=summary.paler_bound)
