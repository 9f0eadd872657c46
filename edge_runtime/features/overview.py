"""A scene's green, red, NIR and red edge averaged into square cells, for decisions that need metres of context."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from edge_runtime.core.area_means import AxisWeights, add_area_means
from edge_runtime.core.bands import find_band
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Shape, Window, intersect_windows, map_threaded

GREEN, RED, NIR = range(3)  # plane indices; the red edge follows where the scene has one
DEFAULT_PIXEL_METRES = 0.05  # assumed where a scene states no pixel size
MAX_CACHED_CELL_COUNT = 4_000_000  # 64 MB in four planes
MAX_SMALL_CELL_COUNT = 1_500_000  # a larger overview is searched through sparser probes
_READ_SIZE_PIXELS = 512


def find_overview_bands(scene: Scene, mask_bands: Sequence[int]) -> list[int]:
    """Return `mask_bands` (green, red, NIR), followed by the scene's red edge if it has one."""
    band_indices = scene.valid_band_indices
    edge_index = find_band([scene.bands[band] for band in band_indices], "rededge")
    if edge_index is None:
        return list(mask_bands)
    return [*mask_bands, band_indices[edge_index]]


class Overview:
    """Cell means on a fixed grid, so that no result depends on how the scene is later windowed.

    Up to `MAX_CACHED_CELL_COUNT` cells, the scene is read once for all searches. Otherwise it is read on demand.

    Parameters
    ----------
    scene : Scene
        The source.
    bands : sequence of int
        From `find_overview_bands`.
    cell_metres : float
        The target cell size. It is rounded to a whole number of pixels.
    """

    def __init__(self, scene: Scene, bands: Sequence[int], cell_metres: float) -> None:
        pixel_metres = scene.grid.pixel_size or DEFAULT_PIXEL_METRES
        self.scene = scene
        self.bands = list(bands)
        self.factor = max(1, round(cell_metres / pixel_metres))
        self.cell_metres = self.factor * pixel_metres
        rows, columns = scene.grid.shape
        self.shape: Shape = (math.ceil(rows / self.factor), math.ceil(columns / self.factor))
        self.is_cached = math.prod(self.shape) <= MAX_CACHED_CELL_COUNT
        self.is_small = self.is_cached and math.prod(self.shape) <= MAX_SMALL_CELL_COUNT
        self._all_cells: np.ndarray | None = None
        self._lock = threading.Lock()

    def count_cells(self, metres: float) -> int:
        """Return the number of cells, at least 1, that span `metres`."""
        return max(1, round(metres / self.cell_metres))

    def read_cells(self, window: Window) -> np.ndarray:
        """Return the float32 (plane, row, column) means of a window of cells; NaN where any pixel has no data."""
        return self._read_all_cells()[:, *window.slices] if self.is_cached else self._read_scene(window)

    def read_subcells(self, window: Window, subdivision: int) -> np.ndarray:
        """Return the means of a window of cells, each divided into `subdivision` parts along a side. Never cached."""
        return self._read_scene(window, subdivision)

    def release_cells(self) -> None:
        """Free the cached cells, once the searches are complete. A later read fetches them again."""
        self._all_cells = None

    def _read_all_cells(self) -> np.ndarray:
        with self._lock:
            if self._all_cells is None:
                self._all_cells = self._read_scene(Window.from_shape(self.shape))
            return self._all_cells

    def _read_scene(self, window: Window, subdivision: int = 1) -> np.ndarray:
        # Align the parts with the file's tiles, so that each is decoded once. Cells on a boundary sum both parts.
        size = _READ_SIZE_PIXELS
        part_shape = (size // 4, 4 * size) if self.scene.is_striped else (size, size)
        pixel_window = Window(*(edge * self.factor for edge in window)).clip_to_shape(self.scene.grid.shape)
        tiles = pixel_window.align_to_step(size).split_tiles(part_shape)
        parts = [intersect_windows(tile, pixel_window) for tile in tiles]
        parts = [part for part in parts if min(part.shape) > 0]
        # Adding to the untouched pages of `np.zeros` would fault twice on each.
        cells = np.full((len(self.bands), *(subdivision * length for length in window.shape)), 0, np.float32)
        thread_count = self.scene.sampling_thread_count if len(parts) > 1 else 1
        results = map_threaded(lambda part: self._read_part(part, subdivision), parts, thread_count)
        for part, contribution in zip(parts, results, strict=True):
            part_cells = Window(*(edge // self.factor for edge in part.align_to_step(self.factor)))
            target = Window(*(subdivision * edge for edge in part_cells.to_relative(window)))
            cells[:, *target.slices] += contribution
        # The subcells of a partial cell that are beyond the scene have no data.
        row_count, column_count = (math.ceil(length * subdivision / self.factor) for length in pixel_window.shape)
        cells[:, row_count:] = np.nan
        cells[:, :, column_count:] = np.nan
        return cells

    def _read_part(self, part: Window, subdivision: int) -> np.ndarray:
        """Return what the pixels of `part` contribute to the means of the cells that they are in."""
        cell_limits = part.align_to_step(self.factor).ranges
        weights = []
        shape = []
        for (start, stop), (first, last), length in zip(part.ranges, cell_limits, self.scene.grid.shape, strict=True):
            count = (last - first) // self.factor * subdivision
            edges = first + np.arange(count + 1) * self.factor / subdivision
            weights.append(AxisWeights.from_edges(np.minimum(edges, length) - start, stop - start))
            shape.append(count)
        rows, columns = weights
        means = np.zeros((len(self.bands), *shape), np.float32)
        for plane, plane_means in zip(self.scene.read_window(part, self.bands), means, strict=True):
            add_area_means(plane, rows, columns, plane_means)
        return means


def expand_cells(cell_mask: np.ndarray, origin: tuple[int, int], factor: int, window: Window) -> np.ndarray:
    """Return the pixels of `window` from `cell_mask`, whose first cell has the (row, column) index `origin`."""
    cells = Window(*(edge // factor for edge in window.align_to_step(factor)))
    first_row, first_column = origin
    visible = cell_mask[cells.top - first_row : cells.bottom - first_row, cells.left - first_column :]
    columns = np.arange(window.left, window.right) // factor - cells.left
    rows = np.arange(window.top, window.bottom) // factor - cells.top
    return visible.take(columns, axis=1).take(rows, axis=0)
