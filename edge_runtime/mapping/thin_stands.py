"""Finds the parts of a scene in which a whole stand may be thin.

The spectrum of one plant does not reliably distinguish thin from pale. So a pixel is tested for thin canopy only where
its surroundings are thin too.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.area_means import average_blocks
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.features.mask import PlantMask
from edge_runtime.features.overview import NIR, Overview, expand_cells
from edge_runtime.model.thin_canopy import MAX_GREEN_TO_RED, THIN_NDVI

_BLOCK_METRES = 2.0
_STAND_BLOCKS = 5  # a stand is about 10 m across: several trees, or rows of vines
_MAX_CLOSED_FRACTION = 0.5  # of the stand's plant cells
_TILE_CELLS = 1024


class ThinStands(NamedTuple):
    """`block_mask` has a value for each square of `block_pixels` pixels of the scene."""

    block_mask: np.ndarray
    block_pixels: int

    def read_window(self, window: Window) -> np.ndarray:
        """Return whether each pixel of the scene's `window` is in a thin stand."""
        return expand_cells(self.block_mask, (0, 0), self.block_pixels, window)


def find_thin_stands(overview: Overview, mask: PlantMask) -> ThinStands:
    """Find where at most half of the plant cells round a block reach `THIN_NDVI`, or are yellow-green."""
    block_cells = overview.count_cells(_BLOCK_METRES)
    fractions = np.zeros((2, *(math.ceil(length / block_cells) for length in overview.shape)), np.float32)
    tile_size = max(_TILE_CELLS // block_cells, 1) * block_cells
    for tile in make_tiles(overview.shape, (tile_size, tile_size)):
        green, red, nir = np.ascontiguousarray(overview.read_cells(tile)[: NIR + 1])
        is_plant = mask.classify_by_colour(green, red, nir)
        is_closed = is_plant & ((nir - red >= THIN_NDVI * (nir + red)) | (green >= MAX_GREEN_TO_RED * red))
        blocks = Window(*(edge // block_cells for edge in tile.align_to_step(block_cells)))
        fractions[:, *blocks.slices] = average_blocks(np.array([is_plant, is_closed], np.float32), block_cells)
    weights = np.ones(_STAND_BLOCKS)
    plant_fraction, closed_fraction = (
        cv2.sepFilter2D(plane, -1, weights, weights, borderType=cv2.BORDER_CONSTANT) for plane in fractions
    )
    return ThinStands(closed_fraction <= _MAX_CLOSED_FRACTION * plant_fraction, block_cells * overview.factor)
