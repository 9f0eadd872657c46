"""Area-weighted downsampling by any factor, one window at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Shape, Window

PIXEL_SIZE_TOLERANCE_RATIO = 1.02  # pixel sizes within this ratio count as equal
_MAX_STRIP_VALUES = 4e6  # the number of source values that `ResampledScene` reads at a time
_MIN_VALID_FRACTION = 0.999  # of a resampled pixel's area: any no-data in it makes it NaN
_WEIGHT_TOLERANCE = 1e-6  # source pixels; absorbs the rounding error of a sum of weights


def with_default_pixel_size(scene: Scene, pixel_size_metres: float | None) -> Scene:
    """Return `scene` with the pixel size `pixel_size_metres`, unless it already has a pixel size."""
    if scene.grid.pixel_size or not pixel_size_metres:
        return scene
    return scene.copy_with(grid=replace(scene.grid, pixel_size=pixel_size_metres))


def downsample_scene(scene: Scene, pixel_size_metres: float) -> Scene:
    """Return `scene` averaged to `pixel_size_metres`, or unchanged if its pixel size is unknown or not smaller."""
    source_size = scene.grid.pixel_size
    if source_size and pixel_size_metres > PIXEL_SIZE_TOLERANCE_RATIO * source_size:
        return ResampledScene(scene, pixel_size_metres / source_size)
    return scene


def compute_area_means(
    read_window: Callable[[Window], np.ndarray], shape: Shape, window: Window, factor: float, min_valid_fraction: float
) -> np.ndarray:
    """Return the area-weighted means of an image over a window of a coarser grid.

    Parameters
    ----------
    read_window : callable
        Returns the values (plane, row, column) of a window of the source image, with NaN for no-data.
    shape : tuple of int
        The rows and columns of the source image.
    window : Window
        The pixels to compute, in the coarse grid.
    factor : float
        The width of a coarse pixel, in source pixels.
    min_valid_fraction : float
        A coarse pixel is NaN unless more than this fraction of its area has data.

    Returns
    -------
    ndarray of float32, shape (plane, row, column)
    """
    source_window = Window(
        min(math.floor(window.top * factor), shape[0] - 1),
        min(math.ceil(window.bottom * factor), shape[0]),
        min(math.floor(window.left * factor), shape[1] - 1),
        min(math.ceil(window.right * factor), shape[1]),
    )
    values = read_window(source_window)
    means = np.empty((len(values), *window.shape), np.float32)
    sums, weights = np.empty((2, values.shape[2]))
    _average_areas(
        values, source_window.top, source_window.left, tuple(window), factor, min_valid_fraction, sums, weights, means
    )
    return means


class ResampledScene(Scene):
    """A view of `scene` averaged to pixels that are `factor` times as wide."""

    def __init__(self, scene: Scene, factor: float) -> None:
        super().__init__(
            scene.bands,
            scene.grid.scale_pixel_size(factor),
            scene.metadata,
            overlaps=scene.overlaps,
            stored_in_rows=scene.is_striped,
        )
        self._scene = scene
        self._factor = factor

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return the means of `bands` in `window`. Reading in strips keeps memory independent of the factor."""

        def read_source(source_window: Window) -> np.ndarray:
            return self._scene.read_window(source_window, bands)

        width = window.shape[1]
        strip_height = max(1, int(_MAX_STRIP_VALUES / (len(bands) * width * self._factor**2)))
        means = [
            compute_area_means(read_source, self._scene.grid.shape, strip, self._factor, _MIN_VALID_FRACTION)
            for strip in window.split_tiles((strip_height, width))
        ]
        return np.concatenate(means, axis=1)


@compile_kernel
def _average_areas(
    source: np.ndarray,
    top: int,
    left: int,
    window: tuple[int, int, int, int],
    factor: float,
    min_valid_fraction: float,
    sums: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
) -> None:
    """Fill `means` from `source`, whose first pixel is at (`top`, `left`). `sums` and `weights` are row buffers."""
    height, width = source.shape[1:]
    first_row, end_row, first_column, end_column = window
    for plane in range(len(source)):
        for row in range(first_row, end_row):
            sums[:] = 0
            weights[:] = 0
            start = row * factor
            stop = (row + 1) * factor
            for y in range(int(start), min(math.ceil(stop), top + height)):
                line = source[plane, y - top]
                overlap = min(y + 1, stop) - max(y, start)
                for x in range(width):
                    has_data = line[x] == line[x]
                    sums[x] += overlap * line[x] if has_data else 0.0
                    weights[x] += overlap if has_data else 0.0
            for column in range(first_column, end_column):
                start = column * factor
                stop = (column + 1) * factor
                total = weight = 0.0
                for x in range(int(start), min(math.ceil(stop), left + width)):
                    overlap = min(x + 1, stop) - max(x, start)
                    total += overlap * sums[x - left]
                    weight += overlap * weights[x - left]
                is_valid = weight > min_valid_fraction * factor * factor + _WEIGHT_TOLERANCE
                means[plane, row - first_row, column - first_column] = total / weight if is_valid else np.nan
