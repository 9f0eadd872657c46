"""Finds the shift, rotation and scale between two textures of one field, from tiles that are matched independently.

Trees and rows repeat, so a tile also correlates well one spacing from its true position. A tile therefore counts only
if one position clearly beats every other, which takes evidence that does not repeat: gaps, crown shapes or the ground.
The constants were chosen on simulated fields and on subsets of two real flights, which also test them.
"""

import math
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from affine import Affine

MAX_SHIFT_METRES = 15.0
_HIGH_PASS_CELLS = 4  # the SD of the Gaussian whose result is subtracted
_TILE_CELLS = (64, 128, 32)  # the sides that are tried: larger tiles have more evidence, and smaller ones are more
_INITIAL_ROTATIONS_DEGREES = (0, 5, -5)  # a tile tolerates about half of this step
_MAX_TILE_COUNT = 100  # bounds the time
_MIN_TILE_DATA_FRACTION = 0.75
_MIN_TILE_CONTRAST_RATIO = 0.25  # of the upper quartile of the tiles; less is ground without landmarks
_PEAK_RADIUS_CELLS = 5
_CELLS_PER_SAMPLE = 16  # for each independent sample of a texture
_MIN_PEAK_MARGIN_SDS = 1.0  # of the best correlation over the best one outside its peak, as Fisher's z
_MAX_CORRELATION = 0.999  # keeps Fisher's z finite
_MAX_RESIDUAL_METRES = 1.0  # of a tile that agrees; under half the spacing of trees and of vine rows
_MIN_HYPOTHESIS_TILES = 3
_MIN_AGREEING_TILES = 5
_MIN_AGREEING_FRACTION = 0.3  # of all tiles
_MAX_DISAGREEING_FRACTION = 0.2  # of the tiles that have a clear match
_MAX_SCALE_CHANGE = 0.1
_MAX_ROTATION_DEGREES = 15.0
_MAX_TRANSLATION_RESIDUAL_CELLS = 1.0  # if a translation fits every tile this well, nothing is rotated or scaled
_RESIDUAL_PERCENTILE = 90  # as in PositionAccuracy


class Texture(NamedTuple):
    """A high-pass image, which is 0 outside `mask`. Both have the shape (row, column)."""

    values: np.ndarray
    mask: np.ndarray

    def warp(self, transform: Affine) -> Texture:
        """Return the texture moved by `transform`, which is in (column, row) from the grid's corner."""
        centred = Affine.translation(-0.5, -0.5) @ transform @ Affine.translation(0.5, 0.5)
        matrix = np.reshape(centred[:6], (2, 3))
        size = self.values.shape[::-1]
        mask = cv2.warpAffine(self.mask.view(np.uint8), matrix, size, flags=cv2.INTER_NEAREST)
        return Texture(cv2.warpAffine(self.values, matrix, size), mask > 0)


class Correction(NamedTuple):
    """The `transform` that moves a texture onto another, in cells, and the tiles that agree with it.

    `residual_metres` is the 90th percentile of the distance of those tiles from their own best match.
    """

    transform: Affine
    residual_metres: float
    agreeing_count: int
    tile_count: int


class _Matches(NamedTuple):
    """The (column, row) in the source and in the target of each tile with a clear match, out of `tile_count`."""

    sources: np.ndarray
    targets: np.ndarray
    tile_count: int

    def compute_residuals(self, transform: Affine) -> np.ndarray:
        """Return the distance in cells of each target from where `transform` puts its source."""
        return np.asarray(np.hypot(*(np.array(transform @ self.sources.T) - self.targets.T)))


def blur_plane(plane: np.ndarray) -> np.ndarray:
    """Return the low-pass part of `plane`, which a `Texture` omits."""
    return cv2.GaussianBlur(plane, (0, 0), _HIGH_PASS_CELLS)


def erode_data_mask(has_data: np.ndarray) -> np.ndarray:
    """Return `has_data` without the cells in which `blur_plane` responds to the edge of the data."""
    return cv2.erode(has_data.view(np.uint8), np.ones((2 * _HIGH_PASS_CELLS + 1,) * 2, np.uint8)) > 0


def fit_correction(source: Texture, target: Texture, cell_metres: float) -> Correction | None:
    """Find the similarity transform that moves `source` onto `target`.

    Parameters
    ----------
    source, target : Texture
        On one grid, and offset by at most `MAX_SHIFT_METRES`.
    cell_metres : float
        The side of a cell.

    Returns
    -------
    Correction or None
        None if too few tiles have a clear match, or if those that have one disagree.
    """
    centre = tuple(np.array(source.values.shape[::-1]) / 2)
    tolerance = max(_MAX_RESIDUAL_METRES / cell_metres, _MAX_TRANSLATION_RESIDUAL_CELLS)
    search_cells = math.ceil(MAX_SHIFT_METRES / cell_metres)
    for rotation, tile_cells in product(_INITIAL_ROTATIONS_DEGREES, _TILE_CELLS):
        initial = Affine.rotation(rotation, centre)
        hypothesis = _fit_transform(_match_tiles(source, target, initial, tile_cells, search_cells), tolerance)
        if hypothesis is None:
            continue
        # The tiles are matched again without the rotation and scale, and only where both textures have data.
        matches = _match_tiles(source, target, hypothesis, tile_cells, search_cells)
        transform = _fit_transform(matches, tolerance)
        if transform is None:
            continue
        residuals = matches.compute_residuals(transform)
        agrees = residuals <= tolerance
        min_count = max(_MIN_AGREEING_TILES, _MIN_AGREEING_FRACTION * matches.tile_count)
        if agrees.sum() >= min_count and np.mean(~agrees) <= _MAX_DISAGREEING_FRACTION:
            residual = float(np.percentile(residuals[agrees], _RESIDUAL_PERCENTILE)) * cell_metres
            return Correction(transform, residual, int(agrees.sum()), matches.tile_count)
    return None


def _match_tiles(source: Texture, target: Texture, transform: Affine, tile_cells: int, search_cells: int) -> _Matches:
    """Search `target` for each tile of `source`, around where `transform` puts it."""
    moved = source.warp(transform)
    padded_target = np.pad(target.values, search_cells)
    corners = _list_tile_corners(moved, target.mask, tile_cells)
    window_cells = tile_cells + 2 * search_cells
    sources = []
    targets = []
    for left, top in corners:
        tile = moved.values[top : top + tile_cells, left : left + tile_cells]
        shift = _find_clear_peak(tile, padded_target[top : top + window_cells, left : left + window_cells])
        if shift is not None:
            centre = np.add((left, top), tile_cells / 2)
            sources.append(~transform @ tuple(centre))
            targets.append(centre + shift - search_cells)
    return _Matches(np.reshape(sources, (-1, 2)), np.reshape(targets, (-1, 2)), len(corners))


def _list_tile_corners(texture: Texture, other_mask: np.ndarray, tile_cells: int) -> list[tuple[int, int]]:
    """Return the (left, top) of disjoint tiles that have data in both masks, and contrast in `texture`."""
    mask = texture.mask & other_mask
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    step = max(tile_cells, math.isqrt(np.count_nonzero(mask) // _MAX_TILE_COUNT))
    lefts, tops = (
        np.linspace(start, start + length - tile_cells, length // step, dtype=int).tolist()
        for start, length in ((left, width), (top, height))
    )
    contrasts = {}
    for tile_left, tile_top in product(lefts, tops):
        tile = np.s_[tile_top : tile_top + tile_cells, tile_left : tile_left + tile_cells]
        if mask[tile].mean() >= _MIN_TILE_DATA_FRACTION:
            contrasts[tile_left, tile_top] = float(texture.values[tile].std())
    min_contrast = _MIN_TILE_CONTRAST_RATIO * np.percentile(list(contrasts.values()) or [0], 75)
    return [corner for corner, contrast in contrasts.items() if contrast > min_contrast]


def _find_clear_peak(tile: np.ndarray, window: np.ndarray) -> np.ndarray | None:
    """Return the (column, row) in `window` at which `tile` correlates best, or None if another is about as good."""
    surface = cv2.matchTemplate(window, tile, cv2.TM_CCORR_NORMED)
    _, best, _, (column, row) = cv2.minMaxLoc(surface)
    if not (0 < column < surface.shape[1] - 1 and 0 < row < surface.shape[0] - 1):
        return None  # the maximum may be beyond the search
    others = cv2.circle(surface.copy(), (column, row), _PEAK_RADIUS_CELLS, (0,), cv2.FILLED)
    best_z, second_z = np.arctanh(np.minimum([best, float(others.max())], _MAX_CORRELATION))
    if (best_z - second_z) * math.sqrt(tile.size / _CELLS_PER_SAMPLE) < _MIN_PEAK_MARGIN_SDS:
        return None
    sections = surface[row, column - 1 : column + 2], surface[row - 1 : row + 2, column]
    return np.add((column, row), [_interpolate_peak(*section) for section in sections])


def _interpolate_peak(before: float, peak: float, after: float) -> float:
    """Return the offset from `peak` of the vertex of the parabola through three adjacent values."""
    curvature = before - 2 * peak + after
    return (before - after) / (2 * curvature) if curvature else 0.0


def _fit_transform(matches: _Matches, tolerance: float) -> Affine | None:
    """Return the similarity that most `matches` fit within `tolerance` cells, or None if it is implausible."""
    if len(matches.sources) < _MIN_HYPOTHESIS_TILES:
        return None
    matrix, inliers = cv2.estimateAffinePartial2D(matches.sources, matches.targets, ransacReprojThreshold=tolerance)
    if matrix is None or inliers.sum() < _MIN_HYPOTHESIS_TILES:
        return None
    factor = complex(*matrix[:, 0])
    if abs(abs(factor) - 1) > _MAX_SCALE_CHANGE or abs(np.angle(factor, deg=True)) > _MAX_ROTATION_DEGREES:
        return None
    is_inlier = inliers.ravel() > 0
    translation = Affine.translation(*(matches.targets - matches.sources)[is_inlier].mean(axis=0))
    if matches.compute_residuals(translation)[is_inlier].max() <= _MAX_TRANSLATION_RESIDUAL_CELLS:
        return translation
    return Affine(*matrix.ravel())
