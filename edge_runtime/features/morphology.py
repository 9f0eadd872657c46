"""Binary morphology with discs of any radius, in constant time per cell, and the components of a mask."""

import math

import cv2
import numpy as np

_MAX_KERNEL_RADIUS = 6  # cells; up to it, a kernel gives the same disc faster than a distance transform


def compute_distance(mask: np.ndarray) -> np.ndarray:
    """Return each cell's distance in cells to the nearest true cell of `mask`; very large if there is none."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return the cells within `radius` cells of `mask`."""
    if not (0 <= radius <= _MAX_KERNEL_RADIUS and mask.size):
        return compute_distance(mask) <= radius
    disc = compute_distance(np.pad([[True]], int(radius))) <= radius
    return cv2.dilate(np.ascontiguousarray(mask).view(np.uint8), disc.view(np.uint8)).view(bool)


def erode_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return the cells farther than `radius` cells from the complement of `mask`. The array's border is no edge."""
    return ~dilate_mask(~mask, radius)


def open_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return `mask` without the parts that a disc of `radius` cells does not fit into."""
    return dilate_mask(erode_mask(mask, radius), radius)


def close_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return `mask` with the gaps filled that a disc of `radius` cells does not fit into."""
    return erode_mask(dilate_mask(mask, radius), radius)


class MaskedSmoother:
    """Averages planes over the `mask` cells of a square of `kernel_size`, and counts those cells only once."""

    def __init__(self, mask: np.ndarray, kernel_size: int) -> None:
        self._mask = mask.view(np.uint8)
        self._kernel_shape = kernel_size, kernel_size
        self._fractions = np.maximum(self._blur_plane(self._mask), np.float32(1e-6))

    def smooth_plane(self, plane: np.ndarray) -> np.ndarray:
        """Return the float32 means of `plane`; 0 where a square has no cell of the mask."""
        values = plane.view(np.uint8) if plane.dtype == bool else plane.astype(np.float32, copy=False)
        return np.asarray(self._blur_plane(cv2.copyTo(values, self._mask)) / self._fractions)

    def _blur_plane(self, plane: np.ndarray) -> np.ndarray:
        return cv2.boxFilter(plane, cv2.CV_32F, self._kernel_shape)


def smooth_masked(plane: np.ndarray, mask: np.ndarray, kernel_size: int) -> np.ndarray:
    """Return the mean of `plane` over the `mask` cells of a square of `kernel_size`; 0 where there is none."""
    return MaskedSmoother(mask, kernel_size).smooth_plane(plane)


def compute_depth(mask: np.ndarray) -> np.ndarray:
    """Return each true cell's distance in cells to the nearest false cell of the array."""
    return compute_distance(~mask)


def label_components(mask: np.ndarray, connectivity: int = 8) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's component, 0 for false cells, and each component's (left, top, width, height, area)."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=connectivity)
    return labels, statistics


def close_gaps(mask: np.ndarray, width: float) -> np.ndarray:
    """Fill the gaps that are narrower than `width` cells. Cells beyond the array are false."""
    margin = math.ceil(width / 2) + 1
    return close_mask(np.pad(mask, margin), width / 2)[margin:-margin, margin:-margin]


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Set the false cells that are not connected to the array's edge."""
    flooded = np.pad(mask, 1).view(np.uint8)
    cv2.floodFill(flooded, None, (0, 0), (2,))
    return np.asarray(flooded[1:-1, 1:-1] != 2)
