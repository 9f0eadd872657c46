"""Conversion of an image's windows to square tiles at every overview level, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.windows import Shape, Window

_MAX_LAST_LEVEL_SIZE = 128  # pixels
_MIN_TILE_SIZE = 32
_MAX_TILE_SIZE = 256
_MAX_PENDING_PIXELS = 2_600_000  # in one row of a strip's tiles, which is buffered if windows end inside it


class Tile(NamedTuple):
    """The planes (band, row, column) of one tile, with its overview level and its row and column in tiles."""

    level: int
    row: int
    column: int
    planes: np.ndarray


class AveragingCodec(NamedTuple):
    """Converts planes to a form that can be averaged, and their means back. Neither changes its argument."""

    encode: Callable[[np.ndarray], np.ndarray]
    decode: Callable[[np.ndarray], np.ndarray]


class OverviewPyramid:
    """Assembles blocks into the tiles of an image of `shape` and of its overviews.

    ``shapes[n]`` is the shape of the image halved n times; the last is at most 128 pixels a side. Blocks must arrive in
    row-major order within a vertical strip of `strip_width` pixels, and the strips from left to right.
    """

    def __init__(self, shape: Shape, band_count: int, strip_width: int, codec: AveragingCodec | None = None) -> None:
        self._codec = codec
        self._band_count = band_count
        self._strip_width = strip_width
        affordable_size = 2 ** int(math.log2(_MAX_PENDING_PIXELS / strip_width))
        self.tile_size = max(_MIN_TILE_SIZE, min(_MAX_TILE_SIZE, affordable_size))
        self.shapes = [shape]
        while max(self.shapes[-1]) > _MAX_LAST_LEVEL_SIZE:
            height, width = self.shapes[-1]
            self.shapes.append((math.ceil(height / 2), math.ceil(width / 2)))
        # For each level, by (row, column): the planes of an incomplete tile, and the count of its missing pixels.
        self._pending_tiles: list[dict[Shape, tuple[np.ndarray, int]]] = [{} for _ in self.shapes]

    def count_tiles(self, level: int) -> Shape:
        """Return the numbers of tile rows and tile columns at `level`."""
        height, width = self.shapes[level]
        return math.ceil(height / self.tile_size), math.ceil(width / self.tile_size)

    def iter_tiles(self, blocks: Iterable[tuple[Window, np.ndarray]]) -> Iterator[Tile]:
        """Yield each tile once it is complete. Pixels outside `blocks` are NaN, and untouched tiles are omitted."""
        last_position = 0, 0
        for window, planes in blocks:
            position = window.left // self._strip_width, window.top
            if position > last_position:
                last_position = position
                yield from self._flush_before(position)
            yield from self._add_block(0, window, planes)
        yield from self._flush_before((math.inf, 0))

    def _add_block(self, level: int, window: Window, planes: np.ndarray) -> Iterator[Tile]:
        size = self.tile_size
        pending_tiles = self._pending_tiles[level]
        for row in range(window.top // size, math.ceil(window.bottom / size)):
            for column in range(window.left // size, math.ceil(window.right / size)):
                tile_window = Window(row * size, (row + 1) * size, column * size, (column + 1) * size)
                overlap = tile_window.to_relative(window).clip_to_shape(window.shape)
                values = planes[:, *overlap.slices]
                if overlap.shape == tile_window.shape:
                    yield from self._emit_tile(Tile(level, row, column, np.ascontiguousarray(values)))
                    continue
                pending_tile = pending_tiles.pop((row, column), None) or self._make_blank_tile(level, tile_window)
                tile_planes, missing_count = pending_tile
                target = window.to_relative(tile_window).clip_to_shape(tile_window.shape)
                tile_planes[:, *target.slices] = values
                missing_count -= math.prod(overlap.shape)
                if missing_count:
                    pending_tiles[row, column] = tile_planes, missing_count
                else:
                    yield from self._emit_tile(Tile(level, row, column, tile_planes))

    def _make_blank_tile(self, level: int, tile_window: Window) -> tuple[np.ndarray, int]:
        """Return planes of NaN, and the number of the tile's pixels that are inside the image."""
        plane_count = self._band_count * (2 if level else 1)  # an overview also has a plane of weights for each band
        planes = np.full((plane_count, self.tile_size, self.tile_size), np.nan, np.float32)
        return planes, math.prod(tile_window.clip_to_shape(self.shapes[level]).shape)

    def _emit_tile(self, tile: Tile) -> Iterator[Tile]:
        """Yield `tile`, then the tiles of coarser levels that it completes."""
        planes = tile.planes[: self._band_count]
        yield tile._replace(planes=self._codec.decode(planes) if self._codec and tile.level else planes)
        if self._codec and not tile.level:
            tile = tile._replace(planes=self._codec.encode(planes))
        next_level = tile.level + 1
        if next_level < len(self.shapes):
            half = self.tile_size // 2
            window = Window(tile.row * half, (tile.row + 1) * half, tile.column * half, (tile.column + 1) * half)
            window = window.clip_to_shape(self.shapes[next_level])
            yield from self._add_block(next_level, window, _halve_planes(tile.planes, self._band_count))

    def _flush_before(self, position: tuple[float, int]) -> Iterator[Tile]:
        """Yield the pending tiles that no block at or after `position`, which is (strip index, row), can overlap."""
        _, image_width = self.shapes[0]
        for level, pending_tiles in enumerate(self._pending_tiles):
            for row, column in list(pending_tiles):
                bottom = (row + 1) * self.tile_size << level
                right = min((column + 1) * self.tile_size << level, image_width)
                if ((right - 1) // self._strip_width, bottom) <= position:
                    planes, _ = pending_tiles.pop((row, column))
                    yield from self._emit_tile(Tile(level, row, column, planes))


def _halve_planes(planes: np.ndarray, band_count: int) -> np.ndarray:
    """Return `band_count` planes of 2 x 2 means, followed by as many planes of weights.

    A weight is the number of valid full-resolution pixels in a mean, so that means of means stay exact.
    """
    _, height, width = planes.shape
    halved = np.empty((2 * band_count, height // 2, width // 2), np.float32)
    ones, sums, counts = np.ones((3, width), np.float32)
    _fill_halved(planes, band_count, ones, sums, counts, halved)
    return halved


@compile_kernel
def _fill_halved(
    planes: np.ndarray, band_count: int, ones: np.ndarray, sums: np.ndarray, counts: np.ndarray, halved: np.ndarray
) -> None:
    half_size = halved.shape[1]
    zero = np.float32(0)
    for plane in range(band_count):
        for row in range(half_size):
            upper_values = planes[plane, 2 * row]
            lower_values = planes[plane, 2 * row + 1]
            upper_weights = ones
            lower_weights = ones
            if len(planes) > band_count:
                upper_weights = planes[band_count + plane, 2 * row]
                lower_weights = planes[band_count + plane, 2 * row + 1]
            for x in range(2 * half_size):
                upper = upper_values[x]
                lower = lower_values[x]
                upper_weight = upper_weights[x]
                lower_weight = lower_weights[x]
                # A value that differs from itself is NaN.
                upper_term = upper_weight * upper if upper == upper else zero
                lower_term = lower_weight * lower if lower == lower else zero
                sums[x] = upper_term + lower_term
                counts[x] = (upper_weight if upper == upper else zero) + (lower_weight if lower == lower else zero)
            means = halved[plane, row]
            weights = halved[band_count + plane, row]
            for x in range(half_size):
                weights[x] = counts[2 * x] + counts[2 * x + 1]
                means[x] = (sums[2 * x] + sums[2 * x + 1]) / weights[x]
