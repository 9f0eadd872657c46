"""Fast area-weighted means of an image over the cells of a coarser grid, in which no-data makes a mean NaN."""

from typing import NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_kernel


class AxisWeights(NamedTuple):
    """The pixels that each cell covers along one axis.

    Attributes
    ----------
    cells : slice
        The cells that overlap the available pixels.
    indices, weights : ndarray of shape (tap, cell)
        The index of each pixel of those cells, and its fraction of the cell. An unused tap has a weight of 0.
    """

    cells: slice
    indices: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_edges(cls, edges: np.ndarray, pixel_count: int) -> AxisWeights:
        """Return the weights of the cells between the ascending `edges`, over the pixels from 0 to `pixel_count`.

        A cell may extend beyond those pixels. Its weights then sum to less than 1.
        """
        clipped_edges = edges.clip(0, pixel_count)
        overlapping = np.flatnonzero(np.diff(clipped_edges))
        starts = clipped_edges[overlapping]
        stops = clipped_edges[overlapping + 1]
        first_pixels = np.floor(starts)
        last_pixels = np.ceil(stops) - 1
        pixels = first_pixels + np.arange((last_pixels - first_pixels).max() + 1)[:, None]
        overlaps = (np.minimum(pixels + 1, stops) - np.maximum(pixels, starts)).clip(0)
        return cls(
            cells=slice(overlapping[0], overlapping[-1] + 1),
            indices=np.minimum(pixels, last_pixels).astype(np.uint32),
            weights=(overlaps / np.diff(edges)[overlapping]).astype(np.float32),
        )


def add_area_means(plane: np.ndarray, rows: AxisWeights, columns: AxisWeights, means: np.ndarray) -> None:
    """Add the contribution of some pixels to the means of the cells that they overlap.

    Parameters
    ----------
    plane : ndarray of shape (row, column)
        The pixels.
    rows, columns : AxisWeights
        For the two axes of `plane`.
    means : ndarray of float32, contiguous, of shape (cell row, cell column)
        All cells between the edges from which the weights were made.
    """
    _add_weighted_sums(
        np.ascontiguousarray(plane, np.float32),
        (rows.indices, rows.weights, int(rows.cells.start)),
        (columns.indices, columns.weights, int(columns.cells.start)),
        np.empty(plane.shape[1], np.float32),
        means,
    )


def average_blocks(planes: np.ndarray, factor: int) -> np.ndarray:
    """Return the float32 means of `factor` x `factor` blocks of (plane, row, column). The last may be partial."""
    rows, columns = (
        AxisWeights.from_edges(np.append(np.arange(0, length, factor), length), length) for length in planes.shape[1:]
    )
    means = np.zeros((len(planes), rows.cells.stop, columns.cells.stop), np.float32)
    for plane, plane_means in zip(planes, means, strict=True):
        add_area_means(plane, rows, columns, plane_means)
    return means


@compile_kernel
def _add_weighted_sums(
    plane: np.ndarray,
    rows: tuple[np.ndarray, np.ndarray, int],
    columns: tuple[np.ndarray, np.ndarray, int],
    row_sums: np.ndarray,
    means: np.ndarray,
) -> None:
    """Sum the rows of each row of cells into the buffer `row_sums`, and then its columns into `means`."""
    row_indices, row_weights, first_row = rows
    column_indices, column_weights, first_column = columns
    for row in range(row_indices.shape[1]):
        row_sums[:] = 0
        for tap in range(len(row_indices)):
            line = plane[row_indices[tap, row]]
            weight = row_weights[tap, row]
            for x in range(len(row_sums)):
                row_sums[x] += weight * line[x]
        target = means[first_row + row, first_column:]
        for tap in range(len(column_indices)):
            indices = column_indices[tap]
            weights = column_weights[tap]
            for x in range(len(indices)):
                target[x] += weights[x] * row_sums[indices[x]]
