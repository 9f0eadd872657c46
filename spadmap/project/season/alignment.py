"""Aligns a survey to the earlier ones of its field, so that a position means the same plant on every date."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import cv2
import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.bands import find_band
from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.geodesy import (
    WGS84,
    apply_affine,
    build_metric_grid,
    compute_pixel_transform,
    convert_shapes_to_degrees,
)
from edge_runtime.core.polygons import compute_bounding_window
from edge_runtime.core.position_accuracy import PositionAccuracy
from edge_runtime.core.resampling import downsample_scene
from edge_runtime.core.scene import Grid, Scene
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.core.windows import Window
from edge_runtime.field.change.tile_matching import (
    MAX_SHIFT_METRES,
    Correction,
    Texture,
    blur_plane,
    erode_data_mask,
    fit_correction,
)
from edge_runtime.io.vector.reader import Location, project_locations

# These were chosen on simulated orchards and on subsets of two real flights.
_MIN_CELL_METRES = 0.12
_MAX_CELL_COUNT = 6_000_000  # bounds the memory; a larger field gets larger cells
_MIN_OVERLAP_FRACTION = 0.25  # of the smaller survey's data; with less, the two are of different fields
_MAX_REFERENCE_COUNT = 3  # of one field's surveys: the first, and the latest, whose crop is most alike
_MIN_REFLECTANCE = 0.003  # keeps the logarithm finite
_MAX_CONTRAST_RATIO = 2.0  # of the median contrast, so that strong edges, such as shadows that move, do not dominate

_ALIGNED = DiagnosticType(
    "survey-aligned",
    Severity.NOTE,
    "the survey was moved {shift:.1f} m to fit the earlier ones, and matches them to {residual:.2f} m",
)
_UNDECIDED = DiagnosticType(
    "survey-not-aligned",
    Severity.CAUTION,
    "the survey could not be aligned to the earlier ones: too little of the ground looks alike on both dates, or they "
    "are over {max_shift:g} m apart. Its plants could be taken for their neighbours, so no change is given",
)


class Alignment(StrictModel):
    """How a survey relates to the earlier ones.

    Attributes
    ----------
    status : {"reference", "aligned", "undecided"}
        "reference" for the first survey of a field. "undecided" if it overlaps an earlier one, but the evidence does
        not decide its position.
    reference_index : int or None
        The index of the earlier survey that it was matched to, or that it overlaps.
    transform : tuple of float or None
        The six coefficients of the corrected geotransform, in the survey's own CRS.
    shift_east, shift_north : float
        The correction at the centre of the overlap, in metres.
    residual : float
        The 90th percentile of the remaining distance between the two surveys, in metres.
    reference_accuracy : PositionAccuracy or None
        The earlier survey's, whose position error this survey has taken on.
    """

    status: Literal["reference", "aligned", "undecided"]
    reference_index: int | None = None
    transform: tuple[float, ...] | None = None
    shift_east: float = 0.0
    shift_north: float = 0.0
    residual: float = 0.0
    reference_accuracy: PositionAccuracy | None = None

    @property
    def is_decided(self) -> bool:
        """Whether the survey's positions can be compared with those of its field's other surveys."""
        return self.status != "undecided"

    @property
    def shift_metres(self) -> float:
        """The length of the correction."""
        return math.hypot(self.shift_east, self.shift_north)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The correction that was made, or why none was."""
        if self.status == "undecided":
            return [_UNDECIDED(max_shift=MAX_SHIFT_METRES)]
        return [_ALIGNED(shift=self.shift_metres, residual=self.residual)] if self.status == "aligned" else []


def align_survey(scene: Scene, references: Sequence[Scene]) -> Alignment:
    """Find the correction of a survey's georeference that fits it to the earlier surveys of its field.

    Parameters
    ----------
    scene : Scene
        The survey's reflectance. If it is not georeferenced, its status is "reference".
    references : sequence of Scene
        The earlier surveys whose alignment is decided and applied, oldest first. They may be of several fields.

    Returns
    -------
    Alignment
    """
    nearby_indices = [index for index, reference in enumerate(references) if _is_nearby(scene.grid, reference.grid)]
    overlapping_indices: list[int] = []
    for index in nearby_indices[:1] + nearby_indices[:0:-1]:
        reference = references[index]
        grid = _build_common_grid(scene.grid, reference.grid)
        source, target = (_compute_texture(member, grid) for member in (scene, reference))
        correction = fit_correction(source, target, grid.pixel_size or 1)
        source_mask = source.warp(correction.transform).mask if correction else source.mask
        overlap_mask = source_mask & target.mask
        if overlap_mask.sum() <= _MIN_OVERLAP_FRACTION * min(source_mask.sum(), target.mask.sum()):
            continue
        if correction:
            return _build_alignment(scene, reference, index, grid, correction, overlap_mask)
        overlapping_indices.append(index)
        if len(overlapping_indices) == _MAX_REFERENCE_COUNT:
            break
    if overlapping_indices:
        return Alignment(status="undecided", reference_index=overlapping_indices[0])
    return Alignment(status="reference")


def apply_alignment(scene: Scene, alignment: Alignment) -> Scene:
    """Return `scene` with the georeference of `alignment`, and with the position accuracy that follows from it."""
    if alignment.transform is None:
        return scene
    grid = Grid.from_georeference(scene.grid.shape, scene.grid.crs, Affine(*alignment.transform))
    accuracy = _combine_accuracies(scene, grid, alignment)
    placement = (
        f"moved {alignment.shift_metres:.1f} m to fit an earlier survey, which it matches to {alignment.residual:.2f} m"
    )
    if accuracy:
        placement += f": 90 % of the ground is within {accuracy.error:g} m"
    if accuracy and accuracy.shared_error:
        placement += f"; a GPS bias may shift both surveys by a further {accuracy.shared_error:g} m"
    metadata = replace(
        scene.metadata, position_accuracy=accuracy, placement=placement if accuracy else scene.metadata.placement
    )
    return scene.copy_with(grid=grid, metadata=metadata)


def _combine_accuracies(scene: Scene, grid: Grid, alignment: Alignment) -> PositionAccuracy | None:
    """Return the accuracy of `scene` on the corrected `grid`, or None if neither survey states one.

    The survey takes on the errors of its reference. A reference that states none may be off by the whole shift.
    """
    own = scene.metadata.position_accuracy
    reference = alignment.reference_accuracy
    accuracy = own or reference
    if accuracy is None:
        return None
    # Ground beyond the overlap is no better than the survey's own adjustment.
    main_error = (reference.main_block_error or reference.error) if reference else 0.0
    main_error = math.hypot(main_error, alignment.residual)
    shared_error = reference.shared_error if reference else max(accuracy.shared_error, alignment.shift_metres)
    if own is None:
        return PositionAccuracy(round(main_error, 2), round(shared_error, 2))
    locations = [Location(shapely.from_wkt(region.outline), WGS84, None) for region in own.regions]
    outlines = convert_shapes_to_degrees(project_locations(locations, scene.grid), grid) if locations else []
    return replace(
        own,
        error=round(max(own.error, main_error), 2),
        main_block_error=own.main_block_error and round(max(own.main_block_error, main_error), 2),
        shared_error=round(shared_error, 2),
        regions=tuple(
            replace(region, outline=outline.wkt) for region, outline in zip(own.regions, outlines, strict=True)
        ),
    )


def _is_nearby(first: Grid, second: Grid) -> bool:
    """Return whether both grids are georeferenced, and their bounds overlap."""
    first_bounds, second_bounds = (grid.compute_bounds().values() for grid in (first, second))
    return bool(first_bounds and second_bounds and shapely.box(*first_bounds).intersects(shapely.box(*second_bounds)))


def _build_common_grid(first: Grid, second: Grid) -> Grid:
    """Return a north-up metric grid over the smaller of two grids, with a margin for the search."""
    smaller = min(first, second, key=lambda grid: math.prod(grid.shape) * (grid.pixel_size or 1) ** 2)
    cell_metres = max(_MIN_CELL_METRES, first.pixel_size or 0, second.pixel_size or 0)
    grid = build_metric_grid(smaller, cell_metres, _MAX_CELL_COUNT)
    margin = math.ceil(MAX_SHIFT_METRES / (grid.pixel_size or 1))
    return grid.crop_to_window(Window(-margin, grid.shape[0] + margin, -margin, grid.shape[1] + margin))


def _compute_texture(scene: Scene, grid: Grid) -> Texture:
    """Return the fine pattern of the plant cover and of the ground's brightness, on `grid`."""
    planes = _read_cells(scene, grid)
    has_data = np.isfinite(planes).all(axis=0)
    red, nir = np.log(np.maximum(np.nan_to_num(planes), _MIN_REFLECTANCE))
    mask = erode_data_mask(has_data)
    texture = np.zeros(grid.shape, np.float32)
    if mask.any():
        weights = np.maximum(blur_plane(has_data.astype(np.float32)), 1e-6)
        for plane in (nir - red, -red):  # plants are high in both
            detail = plane - blur_plane(plane * has_data) / weights
            contrast = np.sqrt(blur_plane(detail**2 * has_data) / weights)
            typical_contrast = max(float(np.median(contrast[mask])), 1e-6)
            texture += detail / np.maximum(contrast / _MAX_CONTRAST_RATIO, typical_contrast)
    return Texture(texture * mask, mask)


def _read_cells(scene: Scene, grid: Grid) -> np.ndarray:
    """Return the red and the NIR reflectance in the cells of `grid`, with NaN where there is no data."""
    band_indices = sorted(scene.valid_band_indices, key=lambda index: scene.bands[index].centre)
    bands = [scene.bands[index] for index in band_indices]
    red = find_band(bands, "red")
    nir = find_band(bands, "nir")
    selected = [band_indices[0 if red is None else red], band_indices[-1 if nir is None else nir]]
    coarse = downsample_scene(scene, grid.pixel_size or 1)
    to_cells = compute_pixel_transform(coarse.grid, grid)
    extent = apply_affine(shapely.box(0, 0, *grid.shape[::-1]), ~to_cells)
    window = compute_bounding_window(extent).clip_to_shape(coarse.grid.shape)
    if min(window.shape) <= 0:
        return np.full((len(selected), *grid.shape), np.nan, np.float32)
    to_cells = Affine.translation(-0.5, -0.5) @ to_cells @ Affine.translation(window.left + 0.5, window.top + 0.5)
    matrix = np.reshape(to_cells[:6], (2, 3))
    return np.array(
        [
            cv2.warpAffine(plane, matrix, grid.shape[::-1], borderValue=(math.nan,))
            for plane in coarse.read_window(window, selected)
        ]
    )


def _build_alignment(
    scene: Scene, reference: Scene, reference_index: int, grid: Grid, correction: Correction, overlap_mask: np.ndarray
) -> Alignment:
    assert scene.grid.transform is not None
    to_cells = compute_pixel_transform(scene.grid, grid)
    centre = np.argwhere(overlap_mask).mean(axis=0)[::-1]
    east, south = (centre - ~correction.transform @ tuple(centre)) * (grid.pixel_size or 1)
    return Alignment(
        status="aligned",
        reference_index=reference_index,
        transform=(scene.grid.transform @ ~to_cells @ correction.transform @ to_cells)[:6],
        shift_east=east,
        shift_north=-south,
        residual=correction.residual_metres,
        reference_accuracy=reference.metadata.position_accuracy,
    )
