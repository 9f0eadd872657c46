"""Co-registration of two maps of one field, whose GPS positions differ by a metre or more."""

from dataclasses import replace

import numpy as np

from edge_runtime.core.geodesy import build_metric_grid, compute_pixel_transform
from edge_runtime.field.change.tile_matching import Texture, blur_plane, erode_data_mask, fit_correction
from edge_runtime.mapping.aggregation import CellStatistics, aggregate_map
from edge_runtime.mapping.map_file import MapFile

MIN_SHIFT_METRES = 0.05  # a smaller correction would only resample the map
_MIN_CELL_METRES = 0.1
_MAX_CELL_COUNT = 2_000_000
# The constants below were chosen on simulated fields, and checked on one real vineyard.
_COVER_WEIGHT = 3.0  # in the texture that is correlated
_VALUE_WEIGHT = 0.5  # of the standardised estimates in that texture
_MAX_EDGE_STRENGTH_RATIO = 1.75  # of the typical local contrast of the estimates


def coregister_map(moving: MapFile, fixed: MapFile) -> tuple[MapFile, float | None]:
    """Correct the georeference of `moving` so that it fits `fixed`.

    A correction is applied only if many tiles of the common canopy find it independently.

    Parameters
    ----------
    moving, fixed : MapFile
        Georeferenced maps of one field, offset by at most `tile_matching.MAX_SHIFT_METRES`.

    Returns
    -------
    MapFile
        `moving`, with the corrected grid if there is evidence for one.
    float or None
        The shift at the centre in metres, or None without such evidence.
    """
    min_cell_size = max(_MIN_CELL_METRES, *(map_file.grid.pixel_size or 0 for map_file in (moving, fixed)))
    grid = build_metric_grid(fixed.grid, min_cell_size, _MAX_CELL_COUNT)
    cell_size = grid.pixel_size or 1
    source, target = (_compute_texture(aggregate_map(map_file, grid)) for map_file in (moving, fixed))
    if (fit := fit_correction(source, target, cell_size)) is None:
        return moving, None
    correction = fit.transform
    corners = np.array([(x, y) for x in (0, grid.shape[1]) for y in (0, grid.shape[0])]).T
    if np.hypot(*(np.array(correction @ corners) - corners)).max() * cell_size < MIN_SHIFT_METRES:
        return moving, 0.0
    to_cells = compute_pixel_transform(moving.grid, grid)
    assert moving.grid.transform is not None
    corrected_grid = replace(moving.grid, transform=moving.grid.transform @ ~to_cells @ correction @ to_cells)
    centre = np.array(grid.shape[::-1]) / 2
    return replace(moving, grid=corrected_grid), float(np.hypot(*(correction @ centre - centre)) * cell_size)


def _compute_texture(cells: CellStatistics) -> Texture:
    """Return the fine pattern of cover and estimates, without the edges of the map's data."""
    inside_mask = erode_data_mask(cells.data_fraction > 0.5)
    cover = cells.plant_fraction / np.maximum(cells.data_fraction, 1e-6)
    texture = _COVER_WEIGHT * (cover - blur_plane(cover))
    plant_mask = inside_mask & (cells.plant_fraction > 0)
    if plant_mask.any():
        weighted_sum = blur_plane(np.nan_to_num(cells.mean) * cells.plant_fraction)
        weighted_mean = weighted_sum / np.maximum(blur_plane(cells.plant_fraction), 1e-6)
        detail = np.nan_to_num(cells.mean - weighted_mean)
        contrast = np.sqrt(blur_plane(detail**2))
        typical_contrast = float(np.median(contrast[plant_mask]))
        # The outline of a pale area can move between dates, so it is no landmark.
        detail[contrast >= _MAX_EDGE_STRENGTH_RATIO * typical_contrast] = 0
        texture += _VALUE_WEIGHT * detail / max(float(np.nanstd(cells.mean)), 1e-6)
    return Texture(texture * inside_mask, inside_mask)
