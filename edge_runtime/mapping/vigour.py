"""Vigour: the NDVI of a map's plants, on a coarse grid that is stored in a tag beside the four bands."""

import base64
import math
import threading
from typing import NamedTuple

import numpy as np
from isal import isal_zlib
from rasterio.io import DatasetReader

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.windows import Shape, Window

VIGOUR_TAG = "SPADMAP_VIGOUR"
_MAX_CELL_COUNT = 2**17  # which bounds the tag at about 150 kB
_MIN_CELL_SIZE = 4  # in the scene's pixels
_NDVI_STEP = 0.005  # a code is NDVI over this, and 0 where there are no plants
_ROW_STEP = 2  # every second row is summed, which is ample for a cell's mean


class VigourGrid(NamedTuple):
    """`codes` has a cell for each square of `cell_size` pixels of the map."""

    codes: np.ndarray
    cell_size: float

    def read_window(self, window: Window) -> np.ndarray:
        """Return the NDVI at each pixel of `window`, or NaN where its cell has no plants."""
        rows, columns = (
            np.minimum(((np.arange(span.start, span.stop) + 0.5) / self.cell_size).astype(int), length - 1)
            for span, length in zip(window.slices, self.codes.shape, strict=True)
        )
        codes = self.codes[rows][:, columns]
        return np.where(codes > 0, codes * np.float32(_NDVI_STEP), np.float32("nan"))

    def compute_mean(self, window: Window) -> float | None:
        """Return the mean NDVI of the cells with plants that `window` touches, or None if there are none."""
        rows, columns = (
            slice(max(math.floor(span.start / self.cell_size), 0), max(math.ceil(span.stop / self.cell_size), 0))
            for span in window.slices
        )
        codes = self.codes[rows, columns]
        return float(codes[codes > 0].mean() * _NDVI_STEP) if codes.any() else None


def read_vigour_grid(dataset: DatasetReader) -> VigourGrid | None:
    """Return the vigour of an open map, or None if its tag is absent or damaged."""
    try:
        row_count, column_count, cell_size, text = dataset.tags().get(VIGOUR_TAG, "").split()
        content = isal_zlib.decompressobj().decompress(base64.b64decode(text), 4 * _MAX_CELL_COUNT)
        codes = np.frombuffer(content, np.uint8).reshape(int(row_count), int(column_count))
        return VigourGrid(codes, float(cell_size)) if codes.size and float(cell_size) > 0 else None
    except ValueError, isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
        return None


class VigourAccumulator:
    """Sums the red and NIR of a scene's plant pixels by cell. Windows may be added from several threads."""

    def __init__(self, scene_shape: Shape) -> None:
        self._cell_size = max(_MIN_CELL_SIZE, math.ceil(math.sqrt(math.prod(scene_shape) / _MAX_CELL_COUNT)))
        self._sums = np.zeros((2, *(-(-length // self._cell_size) for length in scene_shape)))
        self._lock = threading.Lock()

    def add_window(self, window: Window, core: Window, red: np.ndarray, nir: np.ndarray, is_plant: np.ndarray) -> None:
        """Add the scene's `window`, which is `core` of the arrays."""
        cell_size = self._cell_size
        cells = Window(*(edge // cell_size for edge in window.align_to_step(cell_size)))
        sums = np.zeros((2, *cells.shape))
        _sum_cells(red, nir, is_plant, tuple(core), window.top, window.left, cell_size, sums)
        with self._lock:
            self._sums[:, *cells.slices] += sums

    def build_tags(self, reduction: float) -> dict[str, str]:
        """Return the tag of a map whose pixels are `reduction` times the scene's."""
        red, nir = self._sums
        total = red + nir
        codes = np.rint((nir - red) / np.where(total > 0, total, 1) / _NDVI_STEP).clip(1, 1 / _NDVI_STEP) * (total > 0)
        text = base64.b64encode(isal_zlib.compress(codes.astype(np.uint8).tobytes(), 1)).decode()
        return {VIGOUR_TAG: f"{codes.shape[0]} {codes.shape[1]} {self._cell_size / reduction} {text}"}


@compile_kernel
def _sum_cells(
    red: np.ndarray,
    nir: np.ndarray,
    is_plant: np.ndarray,
    core: tuple[int, int, int, int],
    top: int,
    left: int,
    cell_size: int,
    sums: np.ndarray,
) -> None:
    """Add the red and NIR of the plant pixels in `core`, whose scene origin is (`top`, `left`), to `sums` by cell."""
    core_top, core_bottom, core_left, core_right = core
    zero = np.float32(0)
    for row in range(core_top + top % _ROW_STEP, core_bottom, _ROW_STEP):
        cell_row = (row - core_top + top % cell_size) // cell_size
        for cell_column in range(sums.shape[2]):
            start = core_left + cell_column * cell_size - left % cell_size
            red_sum = zero
            nir_sum = zero
            for column in range(np.uint64(max(start, core_left)), np.uint64(min(start + cell_size, core_right))):
                red_sum += red[row, column] if is_plant[row, column] else zero
                nir_sum += nir[row, column] if is_plant[row, column] else zero
            sums[0, cell_row, cell_column] += red_sum
            sums[1, cell_row, cell_column] += nir_sum
