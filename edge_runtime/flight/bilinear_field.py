"""Smooth values over an image, such as gains or heights, that are stored at coarse nodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.flight.lattice import Lattice


class BilinearField(NamedTuple):
    """float32 `values` (plane, row, column) at nodes `spacing` pixels apart. The first is at the pixel `origin`."""

    values: np.ndarray
    origin: tuple[float, float]  # row and column
    spacing: float

    @classmethod
    def from_lattice(cls, values: np.ndarray, lattice: Lattice, grid: Grid) -> BilinearField:
        """Position `values`, which are at the nodes of `lattice`, on the north-up `grid`."""
        assert grid.transform is not None
        column, row = ~grid.transform @ (lattice.eastings[0], lattice.northings[0])
        return cls(np.asarray(values, np.float32), (row - 0.5, column - 0.5), lattice.spacing / grid.transform.a)

    def multiply_into(self, image: np.ndarray, window: Window, planes: Sequence[int]) -> None:
        """Multiply `image` (plane, row, column), which contains the pixels of `window`, by the field's `planes`."""
        last_row, last_column = np.subtract(self.values.shape[1:], 1.001)
        rows = ((np.arange(window.top, window.bottom) - self.origin[0]) / self.spacing).clip(0, last_row)
        columns = ((np.arange(window.left, window.right) - self.origin[1]) / self.spacing).clip(0, last_column)
        lines = np.empty((2, len(columns)), np.float32)
        for plane, index in zip(image, planes, strict=True):
            _multiply_plane(plane, self.values[index], rows, columns, lines)

    def read_plane(self, window: Window) -> np.ndarray:
        """Return the first plane at the pixels of `window`."""
        image = np.ones((1, *window.shape), np.float32)
        self.multiply_into(image, window, [0])
        return image[0]


@compile_kernel
def _multiply_plane(
    image: np.ndarray, nodes: np.ndarray, rows: np.ndarray, columns: np.ndarray, lines: np.ndarray
) -> None:
    """`lines` is scratch space for the two rows of nodes around an image row, interpolated to its columns."""
    loaded_row = -1
    for row in range(len(rows)):
        node_row = int(rows[row])
        if node_row != loaded_row:
            for column in range(len(columns)):
                node_column = int(columns[column])
                for line in range(2):
                    left = nodes[node_row + line, node_column]
                    right = nodes[node_row + line, node_column + 1]
                    lines[line, column] = left + (right - left) * (columns[column] - node_column)
            loaded_row = node_row
        target = image[row]
        upper, lower = lines[0], lines[1]
        fraction = np.float32(rows[row] - node_row)
        for column in range(len(target)):
            target[column] *= upper[column] + (lower[column] - upper[column]) * fraction
