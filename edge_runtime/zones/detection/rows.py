"""Follows the rows of a block, which may be slightly bent, and cuts them into segments.

The rows are the crests of one wave. Its local phase is measured by demodulation and unwrapped, so a row keeps its
index across a gap of dead plants. The thresholds were chosen on three real flights and on simulated plantings.
"""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.geodesy import apply_affine
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.detection.canopy import Canopy, CanopyReader
from edge_runtime.zones.detection.periodicity import blur_complex, demodulate_cover

_CELLS_PER_SPACING = 16
_MAX_CELL_COUNT = 2.5e7
_MIN_NODE_METRES = 2.0  # along the rows
_SIGMA_NODES = (1.2, 1.5)  # across and along the rows; a node is one spacing across
_INFILL_FILTERS = ((3, 0.1), (10, 0.01))  # (sigma scale, weight) of the wider filters, which take over in a gap
_MIN_OUTER_COVER_RATIO = 0.15  # of the median row's cover; an outer row with less was never planted
_EDGE_TOLERANCE_SPACINGS = 0.15  # spacings by which an outer row's centre may be outside its block
_MIN_RUN_SPACINGS = 0.75  # a shorter part of a row gets no segment


class Segment(NamedTuple):
    """A piece of a row, from the middle of one alley to the next. `outline` is in the block's UTM metres."""

    block: str
    row: int
    number: int
    outline: shapely.Geometry

    @property
    def id(self) -> str:
        """The segment's name, such as ``B1-R003-S02``."""
        return f"{self.block}-R{self.row:03}-S{self.number:02}"


@dataclass(frozen=True)
class RowField:
    """The rows of a canopy whose x axis runs along them.

    Attributes
    ----------
    canopy : Canopy
    spacing : float
        In cells.
    node_x, node_y : ndarray
        The nodes' coordinates in cells.
    row_coordinates : ndarray
        (len(node_y), len(node_x)). It rises by 1 from row to row, and is an integer on a row's centre.
    """

    canopy: Canopy
    spacing: float
    node_x: np.ndarray
    node_y: np.ndarray
    row_coordinates: np.ndarray

    @property
    def row_indices(self) -> np.ndarray:
        """The index of every row that may cross the canopy."""
        return np.arange(math.floor(self.row_coordinates.min()), math.ceil(self.row_coordinates.max()) + 1)

    def trace_lines(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the y in cells of each row coordinate at each `node_x`, as (coordinate, node)."""
        return np.column_stack([np.interp(coordinates, column, self.node_y) for column in self.row_coordinates.T])

    def locate_points(self, points: np.ndarray) -> np.ndarray:
        """Return the row coordinate of each (x, y) in cells, by bilinear interpolation."""
        y_index = np.interp(points[:, 1], self.node_y, np.arange(len(self.node_y)))
        x_index = np.interp(points[:, 0], self.node_x, np.arange(len(self.node_x)))
        top = np.minimum(y_index.astype(int), len(self.node_y) - 2)
        left = np.minimum(x_index.astype(int), len(self.node_x) - 2)
        upper, lower = (
            self.row_coordinates[row, left] * (left + 1 - x_index)
            + self.row_coordinates[row, left + 1] * (x_index - left)
            for row in (top, top + 1)
        )
        return np.asarray(upper * (top + 1 - y_index) + lower * (y_index - top))


def read_rows(reader: CanopyReader, block: Block) -> RowField:
    """Read a block that has rows, and trace them."""
    assert block.row_spacing is not None
    cell_size = block.row_spacing / _CELLS_PER_SPACING
    return trace_rows(
        reader.read_canopy(cell_size, _MAX_CELL_COUNT, block.outline, block.axis_angle), block.row_spacing
    )


def trace_rows(canopy: Canopy, spacing_metres: float) -> RowField:
    """Trace the rows of `canopy`, whose x axis runs along them to within about 10 degrees."""
    spacing = spacing_metres / canopy.cell_size
    step = (max(1, round(spacing)), max(1, round(max(spacing, _MIN_NODE_METRES / canopy.cell_size))))
    local_wave = demodulate_cover(canopy, -1j / spacing_metres, step, _SIGMA_NODES)
    measured = local_wave.phasor * local_wave.data_fraction
    phasor = local_wave.phasor * blur_complex(local_wave.data_fraction, _SIGMA_NODES).real
    for scale, weight in _INFILL_FILTERS:
        phasor += weight * blur_complex(measured, (scale * _SIGMA_NODES[0], scale * _SIGMA_NODES[1]))
    # Two more nodes on each side keep the outer rows' alleys within the field.
    cycles = np.pad(_unwrap_phase(phasor), 2, "edge")
    node_y = (np.arange(cycles.shape[0]) - 1.5) * step[0]
    node_x = (np.arange(cycles.shape[1]) - 1.5) * step[1]
    row_coordinates = np.maximum.accumulate(cycles + node_y[:, None] / spacing, axis=0)
    return RowField(canopy, spacing, node_x, node_y, row_coordinates)


def _unwrap_phase(phasor: np.ndarray) -> np.ndarray:
    """Return the continuous phase in cycles. Strong nodes come first, so that a gap cannot corrupt their phase."""
    width = phasor.shape[1] + 2
    padded = np.pad(phasor, 1)
    cycles = (np.angle(padded) / (2 * np.pi)).ravel().tolist()
    priorities = (-np.abs(padded)).ravel().tolist()
    is_pending = np.pad(np.ones(phasor.shape, bool), 1).ravel().tolist()
    start = min(range(len(cycles)), key=lambda index: (not is_pending[index], priorities[index]))
    is_pending[start] = False
    queue = [(0.0, start)]
    while queue:
        _, index = heapq.heappop(queue)
        for neighbour in (index - 1, index + 1, index - width, index + width):
            if is_pending[neighbour]:
                is_pending[neighbour] = False
                cycles[neighbour] += round(cycles[index] - cycles[neighbour])
                heapq.heappush(queue, (priorities[neighbour], neighbour))
    return np.reshape(cycles, padded.shape)[1:-1, 1:-1]


def cut_segments(rows: RowField, block: Block, segment_metres: float) -> list[Segment]:
    """Cut each row of `block` into equal segments of about `segment_metres`, numbered along the canopy's x axis.

    A row spans its block whether or not its plants are alive. Rows are numbered from 1, from the north or the west.
    """
    canopy = rows.canopy
    block_outline = apply_affine(block.outline, ~canopy.transform).intersection(
        shapely.box(0, 0, *canopy.grid.shape[::-1])
    )
    indices = _select_planted_rows(rows)
    centres, uppers, lowers = (rows.trace_lines(indices + offset) for offset in (0, -0.5, 0.5))
    tolerant_outline = block_outline.buffer(_EDGE_TOLERANCE_SPACINGS * rows.spacing)
    segments: list[Segment] = []
    for row_number, (centre, upper, lower) in enumerate(zip(centres, uppers, lowers, strict=True), 1):
        runs = shapely.line_merge(shapely.linestrings(rows.node_x, centre).intersection(tolerant_outline))
        outlines = []
        for start, _, end, _ in sorted(shapely.bounds(shapely.get_parts(runs)).tolist()):
            if end - start >= _MIN_RUN_SPACINGS * rows.spacing:
                count = max(1, round((end - start) * canopy.cell_size / segment_metres))
                outlines += _build_strips(np.linspace(start, end, count + 1), rows.node_x, upper, lower)
        in_metres = apply_affine(np.array(outlines, object), canopy.transform)
        segments += [Segment(block.id, row_number, number, outline) for number, outline in enumerate(in_metres, 1)]
    return segments


def _select_planted_rows(rows: RowField) -> np.ndarray:
    """Return the indices from the first row that has plants on its centre line to the last."""
    height, width = rows.canopy.grid.shape
    columns = np.arange(width)
    mean_covers = np.zeros(len(rows.row_indices))
    for index, centre in enumerate(rows.trace_lines(rows.row_indices)):
        y = np.floor(np.interp(columns + 0.5, rows.node_x, centre)).astype(int)
        is_inside = (y >= 0) & (y < height)
        cells = (y[is_inside], columns[is_inside])
        mean_covers[index] = rows.canopy.cover[cells].sum() / max(rows.canopy.has_data[cells].sum(), rows.spacing)
    if not mean_covers.any():
        return np.empty(0)
    planted = rows.row_indices[mean_covers >= _MIN_OUTER_COVER_RATIO * np.median(mean_covers[mean_covers > 0])]
    return np.arange(planted[0], planted[-1] + 1)


def _build_strips(cuts: np.ndarray, node_x: np.ndarray, upper: np.ndarray, lower: np.ndarray) -> list[shapely.Geometry]:
    """Return the polygons between the lines `upper` and `lower`, from each of `cuts` to the next."""
    node_count = math.ceil((cuts[1] - cuts[0]) / (2 * (node_x[1] - node_x[0]))) + 1
    x = np.linspace(cuts[:-1], cuts[1:], node_count, axis=1)
    ring_x = np.hstack([x, x[:, ::-1]])
    ring_y = np.hstack([np.interp(x, node_x, upper), np.interp(x[:, ::-1], node_x, lower)])
    return list(shapely.polygons(np.dstack([ring_x, ring_y])))
