"""Moves a handheld GPS point onto the crown that it missed."""

import math
from collections.abc import Sequence
from contextlib import suppress

import cv2
import numpy as np
import shapely
from shapely.affinity import translate

from edge_runtime.core.polygons import compute_bounding_window
from edge_runtime.features.plant_channels import PlantChannels
from trainer.samples.position_join import MAX_SNAP_METRES
from trainer.samples.regions import NoPlantsError, PixelOutline, RegionMean, UnmatchedError, compute_region_mean

SNAP_COLUMN = "snapped_m"
# These thresholds are empirical. The nearest crown is unambiguous if the second is further by both margins.
_MIN_DISTANCE_RATIO = 1.5
_MIN_DISTANCE_MARGIN_METRES = 0.3
_CLOSING_METRES = 0.15  # gaps up to this wide are within one crown
_MIN_CROWN_SQUARE_METRES = 0.1
_MIN_PLANT_FRACTION = 0.25  # snapping is tried for a circle with less plant cover
_MIN_SNAPPED_PLANT_FRACTION = 0.6  # and is accepted if the moved circle has more
_SEARCH_MARGIN_METRES = 2.0  # read beyond MAX_SNAP_METRES, so that the window includes a crown's interior
_MAX_DEPTH_FRACTION = 0.8  # of a crown's largest distance from its edge; it bounds the depth that a circle needs


def _select_nearest(distances: Sequence[float]) -> int:
    """Return the index of the smallest of the crowns' `distances` in metres, if no other is about as small."""
    first, second = np.sort([*distances, math.inf, math.inf])[:2]
    if first > MAX_SNAP_METRES:
        raise UnmatchedError(f"no crown lies within {MAX_SNAP_METRES:g} m")
    min_second = max(_MIN_DISTANCE_RATIO * first, first + _MIN_DISTANCE_MARGIN_METRES)
    if second == 0 or (first > 0 and second < min_second):
        raise UnmatchedError(f"it could belong to either of two crowns, {first:.1f} and {second:.1f} m away")
    return int(np.argmin(distances))


def compute_snapped_mean(source: PlantChannels, circle: PixelOutline) -> RegionMean:
    """Return the mean in `circle`, which is first moved into the nearest crown if it has few or no plant pixels.

    Raises UnmatchedError if the circle has no plant pixels and no unambiguous crown is within `MAX_SNAP_METRES`.
    """
    try:
        mean = compute_region_mean(source, circle)
    except NoPlantsError as no_plants_error:
        try:
            return _compute_mean_in_nearest_crown(source, circle)
        except UnmatchedError as snap_error:
            raise UnmatchedError(f"{no_plants_error}, and {snap_error}") from None
    if mean.pixel_count < _MIN_PLANT_FRACTION * circle.polygon.area:
        with suppress(UnmatchedError):  # as in a young crop, where every circle is mostly soil
            snapped_mean = _compute_mean_in_nearest_crown(source, circle)
            if snapped_mean.pixel_count > _MIN_SNAPPED_PLANT_FRACTION * circle.polygon.area:
                return snapped_mean
    return mean


def _compute_mean_in_nearest_crown(source: PlantChannels, circle: PixelOutline) -> RegionMean:
    """Return the mean in `circle`, after the shortest move that puts it inside the nearest crown."""
    grid = source.scene.grid
    centre = circle.polygon.centroid
    pixel_size = grid.pixel_size or 1.0
    radius_pixels = math.sqrt(circle.polygon.area / math.pi)
    search_area = shapely.buffer(centre, (MAX_SNAP_METRES + _SEARCH_MARGIN_METRES) / pixel_size)
    window = compute_bounding_window(search_area).clip_to_shape(grid.shape)

    kernel = np.ones((1 + 2 * int(_CLOSING_METRES / pixel_size / 2),) * 2, np.uint8)
    plant_mask = cv2.morphologyEx((source.read_plant_regions(window) != 0).view(np.uint8), cv2.MORPH_CLOSE, kernel)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(plant_mask)
    crown_labels = np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] * pixel_size**2 >= _MIN_CROWN_SQUARE_METRES) + 1

    rows, columns = np.indices(window.shape) + 0.5
    offsets = np.array([columns + window.left - centre.x, rows + window.top - centre.y])
    distances = pixel_size * np.hypot(*offsets)
    nearest_index = _select_nearest([distances[labels == label].min() for label in crown_labels])
    crown_mask = labels == crown_labels[nearest_index]

    depth = cv2.distanceTransform(np.pad(crown_mask, 1).view(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    is_interior = depth >= min(radius_pixels, _MAX_DEPTH_FRACTION * depth.max())
    row, column = np.unravel_index(np.where(is_interior, distances, np.inf).argmin(), crown_mask.shape)
    mean = compute_region_mean(source, PixelOutline(translate(circle.polygon, *offsets[:, row, column])))
    return mean._replace(shift_metres=float(distances[row, column]))
