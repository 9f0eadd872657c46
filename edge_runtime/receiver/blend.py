"""One tile of a field map: a weighted mean of its frames, dominated by the frame in which a pixel is most central."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from affine import Affine
from cachetools import LRUCache, cached

from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.polygons import compute_bounding_window
from edge_runtime.core.windows import Window
from edge_runtime.mapping.planes import COVER, ESTIMATE, FLAGS, PLANE_COUNT, UNCERTAINTY, decode_flags, round_flags
from edge_runtime.mapping.summary import Summary
from edge_runtime.receiver.frames import CorrectedMap, Precedence

TILE_SIZE = 256
CELL_SIZE = 16  # frames are compared over square cells of this size in pixels
_CELLS_PER_AXIS = TILE_SIZE // CELL_SIZE
# The thresholds are empirical.
_MIN_COVER = 0.15
_MIN_VALID_FRACTION = 0.5  # of the source pixels from which a pixel is interpolated
_MIN_CELL_COVER = 0.1
_MIN_CELL_VALID_FRACTION = 0.95
# The natural logarithm of the weight falls by this much from a frame's centre to its edge. One frame then hands over to
# the next within about a twentieth of a frame's width: less than a tree's crown, but several pixels.
_WEIGHT_DECAY = 24.0
_MAX_UNFILTERED_RATIO = 2.5  # of a tile's pixel size to a frame's, beyond which bilinear interpolation would alias
_OUTSIDE_PIXEL = -10.0
_LAYER_CACHE_BYTES = 100_000_000  # 200 coarse frames, so that neighbouring tiles read each of their frames once


class BlendedTile(NamedTuple):
    """The result of `blend_tile`.

    Attributes
    ----------
    planes : ndarray of shape (PLANE_COUNT, TILE_SIZE, TILE_SIZE)
        The estimate, uncertainty, flags and cover.
    agreement : ndarray of shape (5,)
        The sum of squares within cells and its degrees of freedom, then the count, sum and squares of the cells' means.
    pixel_counts : Counter of CorrectedMap
        The number of pixels in which each frame has the greatest weight.
    """

    planes: np.ndarray
    agreement: np.ndarray
    pixel_counts: Counter[CorrectedMap]


class _Layers(NamedTuple):
    """A frame's values in a form that can be interpolated. The last three are multiplied by `cover`."""

    valid: np.ndarray
    cover: np.ndarray
    estimate: np.ndarray
    uncertainty: np.ndarray
    flags: np.ndarray


class _Accumulator:
    """The weighted sums over one tile of the frames that have the same precedence."""

    def __init__(self) -> None:
        self.sums = np.zeros((len(_Layers._fields), TILE_SIZE, TILE_SIZE), np.float32)
        self.dominant_indices = np.zeros((TILE_SIZE, TILE_SIZE), np.int32)
        self._max_weight = np.zeros((TILE_SIZE, TILE_SIZE), np.float32)
        self._max_valid = np.zeros((TILE_SIZE, TILE_SIZE), np.float32)

    def add_frame(self, frame_index: int, window: Window, weight: np.ndarray, layers: _Layers) -> None:
        region = window.slices
        for total, layer in zip(self.sums, layers, strict=True):
            total[region] += weight * layer
        valid_weight = weight * layers.valid
        np.copyto(self.dominant_indices[region], frame_index, where=valid_weight > self._max_weight[region])
        np.maximum(self._max_weight[region], valid_weight, out=self._max_weight[region])
        np.maximum(self._max_valid[region], layers.valid, out=self._max_valid[region])

    def get_valid_mask(self) -> np.ndarray:
        return np.asarray((self._max_valid > _MIN_VALID_FRACTION) & (self._max_weight > 0))


def blend_tile(frames: Sequence[CorrectedMap], transform: Affine) -> BlendedTile:
    """Blend `frames` on one tile of TILE_SIZE x TILE_SIZE pixels.

    A pixel is the weighted mean of the frames with the best precedence among those that have data there.

    Parameters
    ----------
    frames : sequence of CorrectedMap
        The frames whose outlines intersect the tile. Saturated frames are skipped.
    transform : Affine
        From the tile's pixels to the ground, north up.

    Returns
    -------
    BlendedTile
        The planes, which are NaN where no frame has data, and the statistics of the overlap.
    """
    frames = [frame for frame in frames if not frame.is_saturated]
    accumulators: dict[Precedence, _Accumulator] = defaultdict(_Accumulator)
    cell_means = np.full((len(frames), _CELLS_PER_AXIS, _CELLS_PER_AXIS), np.nan)
    for index, frame in enumerate(frames):
        window = _find_window(frame, transform)
        weight, layers = _resample_frame(frame, transform, window)
        accumulators[frame.precedence].add_frame(index, window, weight, layers)
        cell_means[index][Window(*(edge // CELL_SIZE for edge in window)).slices] = _compute_cell_means(layers)
    sums = np.full((len(_Layers._fields), TILE_SIZE, TILE_SIZE), np.nan, np.float32)
    dominant_indices = np.full((TILE_SIZE, TILE_SIZE), -1, np.int32)
    for precedence in sorted(accumulators, reverse=True):  # the best is copied last
        accumulator = accumulators[precedence]
        valid_mask = accumulator.get_valid_mask()
        np.copyto(sums, accumulator.sums, where=valid_mask)
        np.copyto(dominant_indices, accumulator.dominant_indices, where=valid_mask)
    pixel_counts = np.bincount(dominant_indices[dominant_indices >= 0], minlength=len(frames))
    return BlendedTile(
        _normalise_sums(_Layers(*sums), [frame.map_file.summary for frame in frames]),
        _compute_agreement(cell_means, np.array([frame.is_untied for frame in frames], bool)),
        Counter(dict(zip(frames, pixel_counts.tolist(), strict=True))),
    )


def _find_window(frame: CorrectedMap, transform: Affine) -> Window:
    """Return the whole cells of the tile in which `frame` may have data."""
    margin = math.ceil(2 * frame.warp.pixel_size / transform.a)  # the outline passes through pixel centres
    bounds = compute_bounding_window(apply_affine(shapely.envelope(frame.outline), ~transform))
    return bounds.expand_by_margin(margin, (TILE_SIZE, TILE_SIZE)).align_to_step(CELL_SIZE)


def _resample_frame(frame: CorrectedMap, transform: Affine, window: Window) -> tuple[np.ndarray, _Layers]:
    """Return the weight and the layers of `frame` in `window` of the tile."""
    pixels = frame.warp.unproject_grid(transform @ Affine.translation(window.left, window.top), window.shape)
    indices = pixels.astype(np.float32) - np.float32(0.5)  # OpenCV puts a pixel's centre at a whole number
    np.copyto(indices, _OUTSIDE_PIXEL, where=np.isnan(indices))
    columns, rows = cv2.split(indices)
    size_ratio = transform.a / frame.warp.pixel_size
    filter_radius = max(math.floor((size_ratio - _MAX_UNFILTERED_RATIO) / 2) + 1, 0)
    weight, layers = _load_layers(frame, filter_radius)
    resampled = (cv2.remap(layer, columns, rows, cv2.INTER_LINEAR) for layer in (weight, *layers))
    return next(resampled), _Layers(*resampled)


@cached(LRUCache(_LAYER_CACHE_BYTES, lambda entry: entry[0].nbytes * (1 + len(entry[1]))))
def _load_layers(frame: CorrectedMap, filter_radius: int) -> tuple[np.ndarray, _Layers]:
    """Return the weight of `frame`, and its layers after a box filter of `filter_radius` pixels."""
    planes = frame.read_planes()
    cover = np.where(np.isfinite(planes[ESTIMATE]), planes[COVER], 0)
    products = np.nan_to_num(cover * planes[[ESTIMATE, UNCERTAINTY, FLAGS]])
    layers = _Layers(np.isfinite(planes[COVER]).astype(np.float32), cover, *products)
    if filter_radius:
        kernel_size = 2 * filter_radius + 1
        layers = _Layers(*(cv2.blur(layer, (kernel_size, kernel_size)) for layer in layers))
    return _compute_weight(frame.hull, cover.shape), layers


def _compute_weight(hull: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return ``c * exp(_WEIGHT_DECAY * (c - 1))`` for each pixel of a frame whose data is within `hull`.

    The centrality c is ``depth / (depth + radius)``, with the distances to the hull's edge and to its centroid. It is 1
    at the centroid and 0 along the whole edge, so a frame that ends never has weight left that would cause a seam.
    """
    padded_mask = np.zeros((shape[0] + 2, shape[1] + 2), np.uint8)
    cv2.fillConvexPoly(padded_mask, hull + 1, (1,))
    depth = cv2.distanceTransform(padded_mask, cv2.DIST_L2, cv2.DIST_MASK_5)[1:-1, 1:-1]
    centroid = shapely.Polygon(hull).centroid
    row_distances = np.arange(shape[0], dtype=np.float32) - centroid.y
    column_distances = np.arange(shape[1], dtype=np.float32) - centroid.x
    radius = np.sqrt(np.add.outer(row_distances**2, column_distances**2))
    centrality = depth / (depth + radius)
    return np.asarray(centrality * np.exp(_WEIGHT_DECAY * (centrality - 1)))


def _normalise_sums(sums: _Layers, summaries: Sequence[Summary]) -> np.ndarray:
    has_interval = any(summary.uncertainty for summary in summaries)
    paler_bound = summaries[0].paler_bound if summaries else -math.inf
    is_plant = sums.cover > _MIN_COVER * sums.valid
    plant_weight = np.where(is_plant, sums.cover, np.nan)
    planes = np.empty((PLANE_COUNT, TILE_SIZE, TILE_SIZE), np.float32)
    planes[COVER] = np.minimum(sums.cover * is_plant / sums.valid, 1)
    planes[ESTIMATE] = sums.estimate / plant_weight
    planes[UNCERTAINTY] = sums.uncertainty / plant_weight if has_interval else np.nan
    planes[FLAGS] = sums.flags / plant_weight
    return round_flags(decode_flags(planes, paler_bound))


def _compute_cell_means(layers: _Layers) -> np.ndarray:
    """Return each cell's mean estimate, or NaN if the frame shows too little of the cell or too few plants in it."""
    row_count, column_count = layers.valid.shape
    valid, cover, estimate = (
        cv2.resize(layer, (column_count // CELL_SIZE, row_count // CELL_SIZE), interpolation=cv2.INTER_AREA)
        for layer in (layers.valid, layers.cover, layers.estimate)
    )
    is_comparable = (valid > _MIN_CELL_VALID_FRACTION) & (cover > _MIN_CELL_COVER)
    return np.asarray(estimate / np.where(is_comparable, cover, np.nan))


def _compute_agreement(cell_means: np.ndarray, is_untied: np.ndarray) -> np.ndarray:
    """Return `BlendedTile.agreement`. An untied frame is left out of each cell that another kind of frame shows."""
    values = cell_means.reshape(len(cell_means), _CELLS_PER_AXIS**2)
    has_tied_value = np.isfinite(values[~is_untied]).any(axis=0)
    values = np.where(np.outer(is_untied, has_tied_value), np.nan, values)
    values = values[:, np.isfinite(values).sum(axis=0) > 1]
    counts = np.isfinite(values).sum(axis=0)
    means = np.nansum(values, axis=0) / counts
    sum_of_squares = np.nansum((values - means) ** 2)
    return np.array([sum_of_squares, counts.sum() - len(means), len(means), means.sum(), means @ means])
