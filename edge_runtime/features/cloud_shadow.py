"""Detection of a cloud's shadow and its penumbra. See docs/light.md.

The shadow is marked and not corrected: skylight tints each band by an amount that a scene cannot tell from chlorophyll.
The thresholds were chosen on shadows painted on the real and simulated scenes that docs/accuracy.md scores.
"""

import math
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from edge_runtime.core.area_means import average_blocks
from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.windows import Window, map_threaded
from edge_runtime.features.morphology import compute_distance
from edge_runtime.features.overview import (
    GREEN,
    MAX_SMALL_CELL_COUNT,
    NIR,
    RED,
    Overview,
    expand_cells,
)

_CELL_METRES = 0.5
_MIN_PLANT_NDVI = 0.5
_ENVELOPE_METRES = 5.0  # wider than the shadow of a row or a crown
_SUNLIT_QUANTILE = 0.9
# Fractions of the sunlit level. Under a cloud, 21 to 36 % of the light is left. A thin crop is dim in NIR only.
_MAX_UMBRA_NIR = 0.5
_MAX_UMBRA_GREEN = 0.55
# A sunlit crop beside a much brighter one, as maize beside bananas, still reflects more NIR than this.
_MAX_UMBRA_REFLECTANCE = 0.27
_MIN_SUNLIT_NIR = 0.8
_MAX_SHADOW_NIR = 0.55  # of cells that are connected to the umbra
_MIN_UMBRA_PLANT_AREA = 4.0  # m2
_MAX_PENUMBRA_METRES = 40.0
_PLATEAU_METRES = 6.0
_MIN_PLATEAU_FRACTION = 0.95
_MARGIN_METRES = 1.0
_PROBE_SPACING_METRES = 20.0
_PROBE_METRES = 3.0

CLOUD_SHADOW = DiagnosticType(
    "cloud-shadow",
    Severity.CAUTION,
    "a cloud's shadow, or another as wide, lies on {area:,.0f} m2 ({fraction:.0%} of the scene), which is left as "
    "no data; fly it again in even light, or, if it is a dark crop, map it with --cloud-shadow keep",
)


@dataclass(frozen=True)
class CloudShadow:
    """The area of a scene that is in a cloud's shadow or its penumbra.

    Attributes
    ----------
    cell_mask : ndarray of bool
        (row, column), true in the shadow.
    factor : int
        The side of a cell, in pixels.
    area : float
        The shadow's area, in square metres.
    fraction : float
        The fraction of the cells with data that are in the shadow.
    """

    cell_mask: np.ndarray
    factor: int
    area: float
    fraction: float

    @property
    def diagnostic(self) -> Diagnostic:
        """The caution that reports the shadow's area."""
        return CLOUD_SHADOW(area=self.area, fraction=self.fraction)

    def read_window(self, window: Window) -> np.ndarray:
        """Return which pixels of `window` are in the shadow or its penumbra."""
        return expand_cells(self.cell_mask, (0, 0), self.factor, window)


def find_cloud_shadow(overview: Overview) -> CloudShadow | None:
    """Find areas over 5 m wide in which even the brightest plants and soil have under half their usual brightness.

    Parameters
    ----------
    overview : Overview
        With cells no larger than 0.5 m, or of one pixel. If it is too large to be cached, the scene is read in full
        only if a probe finds dim plants.

    Returns
    -------
    CloudShadow or None
        None if there is no such area.
    """
    if not overview.is_cached:
        if not _probe_for_dim_plants(overview):
            return None
        fitting_metres = overview.cell_metres * math.sqrt(math.prod(overview.shape) / MAX_SMALL_CELL_COUNT)
        overview = Overview(overview.scene, overview.bands[: NIR + 1], max(_CELL_METRES, fitting_metres))
    step = overview.count_cells(_CELL_METRES)
    cells = average_blocks(overview.read_cells(Window.from_shape(overview.shape))[: NIR + 1], step)
    cell_metres = step * overview.cell_metres
    has_data = np.isfinite(cells).all(axis=0)
    cell_mask = _find_shadow_cells(cells, has_data, cell_metres, overview.scene.metadata.level_known)
    cell_count = np.count_nonzero(cell_mask & has_data)
    if not cell_count:
        return None
    fraction = float(cell_count / np.count_nonzero(has_data))
    return CloudShadow(
        cell_mask, factor=step * overview.factor, area=float(cell_count * cell_metres**2), fraction=fraction
    )


def _compute_plant_mask(cells: np.ndarray) -> np.ndarray:
    """Return the cells whose NDVI is over `_MIN_PLANT_NDVI`."""
    return np.asarray(cells[NIR] - cells[RED] > _MIN_PLANT_NDVI * np.abs(cells[NIR] + cells[RED]))


def _probe_for_dim_plants(overview: Overview) -> bool:
    """Return whether any small patch of a lattice has only plants that are as dim as in an umbra."""
    probe_size = overview.count_cells(_PROBE_METRES)
    spacing = overview.count_cells(_PROBE_SPACING_METRES)

    def measure_probe(corner: tuple[int, ...]) -> float:
        top, left = corner
        window = Window(top, top + probe_size, left, left + probe_size)
        cells = overview.read_cells(window.clip_to_shape(overview.shape))
        return float(cells[NIR][_compute_plant_mask(cells)].max(initial=0))

    corners = product(*(range(min(spacing, length) // 2, length, spacing) for length in overview.shape))
    levels = np.array(list(map_threaded(measure_probe, corners, overview.scene.sampling_thread_count)))
    levels = levels[levels > 0]
    return bool(len(levels) and levels.min() < _MAX_UMBRA_NIR * np.quantile(levels, _SUNLIT_QUANTILE))


def _find_shadow_cells(cells: np.ndarray, has_data: np.ndarray, cell_metres: float, is_level_known: bool) -> np.ndarray:
    """Return the mask of the (plane, row, column) `cells` that are in an umbra or its penumbra."""
    disc_size = max(3, round(_ENVELOPE_METRES / cell_metres) | 1)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (disc_size, disc_size))
    is_plant = _compute_plant_mask(cells) & has_data
    # Plants and soil each have their own sunlit level, so that dark soil is not a shadow.
    relative_brightness = _normalise_plane(cells[NIR], is_plant, disc)
    # A shadow may cover a whole road, so the ground among sunlit plants gives a level too.
    is_sunlit = cv2.dilate(relative_brightness, disc) > _MIN_SUNLIT_NIR
    is_ground = has_data & ~is_plant
    ground_level = max(_measure_level(cells[NIR], mask, disc) for mask in (is_ground, is_ground & is_sunlit))
    relative_brightness += np.where(is_ground, cells[NIR], np.float32(0)) / np.float32(ground_level or 1)
    envelope = cv2.dilate(relative_brightness, disc)
    is_umbra = is_plant & (envelope < _MAX_UMBRA_NIR)
    is_shadow = np.zeros_like(has_data)
    if not is_umbra.any():
        return is_shadow
    green_envelope = cv2.dilate(_normalise_plane(cells[GREEN], is_plant, disc), disc)
    is_umbra &= green_envelope < _MAX_UMBRA_GREEN
    if is_level_known:
        is_umbra &= cv2.dilate(np.where(is_plant, cells[NIR], np.float32(0)), disc) < _MAX_UMBRA_REFLECTANCE
    else:
        is_umbra &= green_envelope > envelope  # skylight is bluer than sunlight, whereas a dark crop is less green
    # A closing removes the shadows of crowns and rows, and leaves the penumbra's ramp where it is.
    relative_brightness = cv2.erode(np.where(has_data, envelope, np.float32(np.inf)), disc)
    is_dim = (relative_brightness < _MAX_SHADOW_NIR) & has_data
    label_count, labels, boxes, _ = cv2.connectedComponentsWithStats(is_dim.view(np.uint8))
    umbra_areas = np.bincount(labels[is_umbra & is_dim], minlength=label_count) * cell_metres**2
    for label in np.flatnonzero(umbra_areas >= _MIN_UMBRA_PLANT_AREA):
        left, top, width, height, _ = boxes[label].tolist()
        box = Window(top, top + height, left, left + width)
        slices = box.expand_by_margin(round(_MAX_PENUMBRA_METRES / cell_metres), has_data.shape).slices
        distances = compute_distance(labels[slices] == label) * cell_metres
        is_measured = has_data[slices] & ~is_dim[slices] & (distances < _MAX_PENUMBRA_METRES)
        penumbra_metres = _measure_penumbra(distances[is_measured], relative_brightness[slices][is_measured])
        is_shadow[slices] |= distances <= penumbra_metres + _MARGIN_METRES
    return is_shadow


def _normalise_plane(plane: np.ndarray, mask: np.ndarray, disc: np.ndarray) -> np.ndarray:
    """Return `plane` over the sunlit level of the cells of `mask`, and 0 elsewhere."""
    return np.where(mask, plane, np.float32(0)) / np.float32(_measure_level(plane, mask, disc) or 1)


def _measure_level(plane: np.ndarray, mask: np.ndarray, disc: np.ndarray) -> float:
    """Return the sunlit level of `plane` over the cells of `mask`, or 0 if there are none."""
    envelope = cv2.dilate(np.where(mask, plane, np.float32(0)), disc)
    return max(float(np.quantile(envelope[mask], _SUNLIT_QUANTILE)), 0) if mask.any() else 0


def _measure_penumbra(distances: np.ndarray, relative_brightness: np.ndarray) -> float:
    """Return the distance in metres at which the median `relative_brightness` of 1 m rings stops rising."""
    ring_indices = distances.astype(int)
    radii = np.unique(ring_indices)
    medians = np.array([np.median(relative_brightness[ring_indices == radius]) for radius in radii])
    for index, radius in enumerate(radii):
        plateau = medians[(radii >= radius) & (radii <= radius + _PLATEAU_METRES)].max()
        if medians[index] >= _MIN_PLATEAU_FRACTION * plateau:
            return float(radius + 1)
    return 0.0
