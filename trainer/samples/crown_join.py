"""Checks GPS points against the crowns in the image, where no plot file gives the trees."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio.features import shapes as polygonise
from shapely.affinity import translate

from edge_runtime.core.geodesy import apply_affine, compute_metric_transform
from edge_runtime.core.windows import Window
from edge_runtime.features.plant_channels import PlantChannels
from edge_runtime.mapping.position_errors import format_distance
from trainer.samples.position_join import GroundPoints, describe_shift
from trainer.samples.position_model import MIN_PROBABILITY
from trainer.samples.regions import PixelOutline

# These are design choices, checked on simulated orchards.
_MIN_READING_COUNT = 8  # fewer cannot show a shared shift, or the size of their errors
_PROBE_COUNT = 3  # readings whose surroundings decide whether the crop has separate crowns
_CELL_METRES = 0.15
_TILE_CELLS = 48
_SEARCH_ERROR_RATIO = 3  # crowns are searched this many position errors from a reading
_MAX_SEARCH_METRES = 20.0
_CLOSING_METRES = 0.15  # morphological closing fills gaps up to twice this wide
_CROWN_AREA_RANGE = (0.5, 100.0)  # m²
_MIN_CROWN_ROUNDNESS = 0.4  # the area over that of the enclosing circle; a row or a hedge has less
_MAX_CIRCLE_RATIO = 2.0  # a circle with this many times a crown's area samples a stand, not one tree
_MAX_EXACT_SD_METRES = 0.4  # readings with less noise and no shift are not moved


@dataclass
class CrownMatches:
    """The result of `match_crowns`, by row index: moved circles, their shift in metres, and rejection reasons."""

    circles: dict[int, PixelOutline] = field(default_factory=dict)
    distances: dict[int, float] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def match_crowns(source: PlantChannels, circles: Mapping[int, PixelOutline], gps_error: float) -> CrownMatches:
    """Leave out the points whose crown is uncertain, and move the others onto theirs.

    Nothing changes for few points, for exact ones, or in a crop without separate crowns.

    Parameters
    ----------
    source : PlantChannels
        The scene and its plant mask.
    circles : mapping
        Each point's circle in the scene's pixels, by row index.
    gps_error : float
        The 90th percentile of the error of the points' coordinates, in metres.

    Returns
    -------
    CrownMatches
    """
    matches = CrownMatches()
    image_box = shapely.box(0, 0, *source.scene.grid.shape[::-1])
    rows = [row for row, circle in circles.items() if circle.polygon and circle.polygon.intersects(image_box)]
    if len({circles[row].polygon for row in rows}) < _MIN_READING_COUNT:
        return matches
    transform = compute_metric_transform(source.scene.grid)
    readings = GroundPoints.from_outlines([circles[row].polygon for row in rows], source.scene, gps_error)
    circle_area = np.median([circles[row].polygon.area for row in rows]) * abs(transform.determinant)
    tracer = _PlantTracer(source, min(_SEARCH_ERROR_RATIO * max(readings.total_error, 1), _MAX_SEARCH_METRES))
    order = np.lexsort(shapely.get_coordinates(readings.points).T)
    probes = readings.points[order[np.linspace(0, len(rows) - 1, _PROBE_COUNT + 2, dtype=int)[1:-1]]]
    if not _has_separate_crowns(tracer.trace_plants(probes), circle_area):
        return matches
    plants = tracer.trace_plants(readings.points)
    model = readings.fit_model(plants)
    shift = model.find_shift()
    if shift is None and model.noise_sd <= _MAX_EXACT_SD_METRES:
        return matches
    cause = f"its position may be {format_distance(readings.total_error)} off"
    if shift:
        matches.notes.append(describe_shift(shift))
        cause = describe_shift(shift) if shift.alternative is not None else cause
    for row, point, probabilities in zip(rows, readings.points, model.compute_probabilities(), strict=True):
        best_index = max(probabilities, key=probabilities.__getitem__, default=None)
        if best_index is None or probabilities[best_index] < MIN_PROBABILITY:
            matches.reasons[row] = f"its crown is not certain, as {cause}"
        elif shift and shift.alternative is None and not plants[best_index].contains(point):
            ground_circle = apply_affine(circles[row].polygon, transform)
            shifted_circle = translate(ground_circle, *-shift.offset)
            matches.circles[row] = PixelOutline(apply_affine(shifted_circle, ~transform))
            matches.distances[row] = math.hypot(*shift.offset)
    return matches


def _has_separate_crowns(plants: np.ndarray, circle_area: float) -> bool:
    """Return whether round crowns, each about as large as a reading's circle or larger, are most of the plants."""
    areas = shapely.area(plants)
    is_round = areas >= _MIN_CROWN_ROUNDNESS * math.pi * shapely.minimum_bounding_radius(plants) ** 2
    is_crown = is_round & (areas <= _CROWN_AREA_RANGE[1]) & (_MAX_CIRCLE_RATIO * areas >= circle_area)
    return bool(2 * areas[is_crown].sum() > areas.sum())


class _PlantTracer:
    """Outlines the plants within `search_metres` of points. Each tile of the image is read once."""

    def __init__(self, source: PlantChannels, search_metres: float) -> None:
        self._channels = source
        self._transform = compute_metric_transform(source.scene.grid)
        pixel_size = math.sqrt(abs(self._transform.determinant))
        self._cell_pixels = max(1, round(_CELL_METRES / pixel_size))
        self._tile_pixels = _TILE_CELLS * self._cell_pixels
        self._search_pixels = search_metres / pixel_size
        self._polygons_by_tile: dict[tuple[int, int], list[shapely.Polygon]] = {}

    def trace_plants(self, points: np.ndarray) -> np.ndarray:
        """Return the outline of each connected plant near `points`. Both are in metres."""
        last_tile = (np.array(self._channels.scene.grid.shape[::-1]) - 1) // self._tile_pixels
        tiles: set[tuple[int, int]] = set()
        for pixel in shapely.get_coordinates(apply_affine(points, ~self._transform)):
            corners = np.array([pixel - self._search_pixels, pixel + self._search_pixels])
            (left, top), (right, bottom) = np.clip(corners // self._tile_pixels, 0, last_tile).astype(int).tolist()
            tiles.update(product(range(top, bottom + 1), range(left, right + 1)))
        for tile in sorted(tiles - self._polygons_by_tile.keys()):
            self._polygons_by_tile[tile] = self._trace_tile(*tile)
        polygons = np.array([polygon for tile in sorted(tiles) for polygon in self._polygons_by_tile[tile]], object)
        dilated = shapely.buffer(apply_affine(polygons, self._transform), _CLOSING_METRES, quad_segs=1)
        plants = shapely.buffer(shapely.get_parts(shapely.union_all(dilated)), -_CLOSING_METRES, quad_segs=1)
        return np.asarray(plants[shapely.area(plants) >= _CROWN_AREA_RANGE[0]])

    def _trace_tile(self, tile_row: int, tile_column: int) -> list[shapely.Polygon]:
        top = tile_row * self._tile_pixels
        left = tile_column * self._tile_pixels
        window = Window(top, top + self._tile_pixels, left, left + self._tile_pixels)
        window = window.clip_to_shape(self._channels.scene.grid.shape)
        height, width = window.shape
        size = math.ceil(width / self._cell_pixels), math.ceil(height / self._cell_pixels)
        is_plant = (self._channels.read_plant_regions(window) != 0).astype(np.float32)
        mask = cv2.resize(is_plant, size, interpolation=cv2.INTER_AREA) >= 0.5
        transform = Affine(width / size[0], 0, left, 0, height / size[1], top)
        return [shapely.geometry.shape(shape) for shape, _ in polygonise(mask.view(np.uint8), mask, 4, transform)]
