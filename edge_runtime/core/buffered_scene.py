"""Keeps a scene's pixels in memory, for a scene that is read several times and whose pixels are costly to compute."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Window, intersect_windows, make_tiles, map_threaded

MAX_BUFFER_BYTES = 200_000_000  # of the whole grid; a Mavic 3M's frame at 45 degrees to its grid needs 170 MB
_STRIP_ROW_COUNT = 64


class _Strip(NamedTuple):
    """The (band, row, column) `values` in `window`. The other columns of its rows have no data."""

    window: Window
    values: np.ndarray


class BufferedScene(Scene):
    """The same values as `scene`. Between `load_pixels` and `release_pixels`, they are copied from memory."""

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene.bands, scene.grid, scene.metadata, files=scene.files, overlaps=scene.overlaps)
        self._scene = scene
        self._strips: list[_Strip] = []

    def load_pixels(self, threads: int | None = None) -> None:
        """Read all bands into memory, unless the grid would need more than `MAX_BUFFER_BYTES`."""
        shape = self.grid.shape
        if len(self.bands) * math.prod(shape) * np.float32().itemsize <= MAX_BUFFER_BYTES:
            windows = make_tiles(shape, (_STRIP_ROW_COUNT, shape[1]))
            self._strips[:] = map_threaded(self._read_strip, windows, threads)

    def release_pixels(self) -> None:
        """Free the memory. Later reads go to the wrapped scene."""
        self._strips.clear()

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return a new array of `bands` in `window`."""
        strips = self._strips[window.top // _STRIP_ROW_COUNT : math.ceil(window.bottom / _STRIP_ROW_COUNT)]
        if not strips:
            return self._scene.read_window(window, bands)
        values = np.full((len(bands), *window.shape), np.nan, np.float32)
        for strip in strips:
            overlap = intersect_windows(window, strip.window)
            if min(overlap.shape) > 0:
                target = values[:, *overlap.to_relative(window).slices]
                source = strip.values[:, *overlap.to_relative(strip.window).slices]
                for plane, band in zip(target, bands, strict=True):
                    plane[:] = source[band]
        return values

    def _read_strip(self, window: Window) -> _Strip:
        """Read `window`, without the empty columns at its ends. They are half the grid of a rotated frame."""
        values = self._scene.read_window(window, range(len(self.bands)))
        data_columns = np.flatnonzero(~np.isnan(values).all(axis=(0, 1)))
        left, right = (int(data_columns[0]), int(data_columns[-1]) + 1) if len(data_columns) else (0, 0)
        return _Strip(window._replace(left=left, right=right), values[:, :, left:right].copy())
