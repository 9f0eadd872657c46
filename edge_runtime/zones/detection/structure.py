"""Splits a planting where its structure changes abruptly with no road: its rows, or crowns against hedges.

A gradual change is vigour or a bend, and a patch inside a planting is dead plants or weeds. Neither is a border.
The thresholds were chosen on simulated plantings and checked on three real flights.
"""

import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.windows import Window
from edge_runtime.features.morphology import open_mask
from edge_runtime.zones.detection.canopy import Canopy
from edge_runtime.zones.detection.periodicity import CoverSpectrum, LocalWave, demodulate_cover
from edge_runtime.zones.mask_polygons import polygonise_mask

_SIGMA_SPACINGS = 1.5  # of the Gabor filter; it resolves spacings that differ by a fifth
_MIN_SIGMA_METRES = 1.5
_SIGMA_NODES = 4
_MIN_PART_SIGMAS = 3.0  # the width of a part
_MIN_PART_AREA = 150.0  # m²
_MAX_RESIDUAL_AMPLITUDE_RATIO = 0.22  # of the wave where it is absent, over its amplitude where it is present
_MIN_STEP_SLOPE = 0.25  # amplitude per sigma at the border; a perfect step has 0.4
_MAX_BORDER_FRACTION = 0.55  # of a part's perimeter; a part with more is inside the planting
_MAX_BORDER_CORNER_COUNT = 3
_MIN_CLOSED_COVER = 0.85  # the mean plant fraction of a closed canopy
_MIN_OPEN_SPACING = 1.5  # metres; narrower rows close when they grow well
_MIN_WAVE_DIFFERENCE = 0.12  # relative
_MAX_PLANT_SPACING_RATIO = 2.0  # over the row spacing; a longer wave along the rows is a gap, not crowns
_MIN_HEDGE_COVER = 0.8  # over the cover of the crowns beside it


def split_by_structure(outline: shapely.Geometry, canopy: Canopy) -> list[shapely.Geometry]:
    """Return the parts of `outline`, in metres, that each have one structure."""
    if outline.area < 2 * _MIN_PART_AREA:
        return [outline]
    planting = canopy.crop_to_outline(outline)
    spectrum = CoverSpectrum(planting)
    row_wave = spectrum.find_wave()
    if row_wave is None:
        return [outline]
    part = _find_other_crop(outline, planting, row_wave, row_wave)
    plant_wave = spectrum.find_wave(excluded_wave=row_wave) if part is None else None
    if plant_wave and abs(row_wave / plant_wave) <= _MAX_PLANT_SPACING_RATIO:
        part = _find_other_crop(outline, planting, plant_wave, row_wave)
    if part is None:
        return [outline]
    remainder = shapely.get_parts(outline.difference(part))
    pieces = [part, *remainder[shapely.area(remainder) >= _MIN_PART_AREA]]
    return [block for piece in pieces for block in split_by_structure(piece, canopy)]


def _find_other_crop(outline: shapely.Geometry, canopy: Canopy, wave: complex, row_wave: complex) -> shapely.Geometry:
    """Return a part of `outline` in which another crop replaces `wave`, or None."""
    sigma_metres = max(_SIGMA_SPACINGS / abs(wave), _MIN_SIGMA_METRES)
    step = max(1, round(sigma_metres / _SIGMA_NODES / canopy.cell_size))
    sigma = sigma_metres / (step * canopy.cell_size)
    local_wave = demodulate_cover(canopy, wave, (step, step), (sigma, sigma))
    is_inside = local_wave.data_fraction > 0.5
    if min(is_inside.shape) < 2 or not is_inside.any():
        return None
    amplitude = np.abs(local_wave.phasor)
    is_present = is_inside & (amplitude >= np.percentile(amplitude[is_inside], 95) / 2)
    amplitude /= np.median(amplitude[is_present])
    slope = np.hypot(*np.gradient(amplitude)) * sigma
    to_metres = canopy.transform @ Affine.scale(step)
    is_absent = open_mask(~is_inside | (amplitude < 0.5), _MIN_PART_SIGMAS / 2 * sigma) & (amplitude < 0.5)
    absent = shapely.make_valid(apply_affine(polygonise_mask(is_absent), to_metres))
    # The buffer closes the slivers that the coarse nodes leave along the outline.
    present = outline.difference(absent).buffer(-sigma_metres / 2).buffer(sigma_metres / 2, join_style="mitre")
    for part in shapely.get_parts(outline.difference(present)):
        if not _MIN_PART_AREA <= part.area <= outline.area - _MIN_PART_AREA:
            continue
        border = shapely.line_merge(part.boundary.difference(outline.boundary.buffer(sigma_metres / 2)))
        if not 0 < border.length <= _MAX_BORDER_FRACTION * part.length:
            continue
        vertex_count = max(shapely.get_num_coordinates(shapely.get_parts(border.simplify(sigma_metres / 2))))
        border_nodes = _find_nodes(border.buffer(sigma_metres / 3), to_metres, is_inside)
        part_nodes = _find_nodes(part, to_metres, is_inside)
        if vertex_count > _MAX_BORDER_CORNER_COUNT + 2 or not (border_nodes.any() and part_nodes.any()):
            continue
        is_abrupt = np.median(slope[border_nodes]) >= _MIN_STEP_SLOPE
        is_replaced = np.median(amplitude[part_nodes]) <= _MAX_RESIDUAL_AMPLITUDE_RATIO
        if (
            is_abrupt
            and is_replaced
            and _is_other_crop(canopy.crop_to_outline(part), wave, row_wave, local_wave, is_present)
        ):
            return part
    return None


def _find_nodes(outline: shapely.Geometry, to_metres: Affine, is_inside: np.ndarray) -> np.ndarray:
    return np.asarray(
        is_inside & rasterise_polygon(apply_affine(outline, ~to_metres), Window.from_shape(is_inside.shape))
    )


def _is_other_crop(
    part: Canopy, wave: complex, row_wave: complex, local_wave: LocalWave, is_present: np.ndarray
) -> bool:
    """Return whether a part that lacks `wave` has other rows, hedges or closed cover, and is not just bare."""
    cover = part.cover[part.has_data].mean()
    if wave != row_wave:
        is_planted = cover >= _MIN_HEDGE_COVER * np.median(local_wave.mean_cover[is_present])
        return bool(is_planted and CoverSpectrum(part).find_wave(excluded_wave=row_wave) is None)
    if part_wave := CoverSpectrum(part).find_wave():
        return min(abs(part_wave - wave), abs(part_wave + wave)) >= _MIN_WAVE_DIFFERENCE * abs(wave)
    return bool(cover >= _MIN_CLOSED_COVER and 1 / abs(wave) >= _MIN_OPEN_SPACING)
