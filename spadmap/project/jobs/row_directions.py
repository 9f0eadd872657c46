"""Says how to find a plan's point by counting rows. A phone and a map are together often off by more than a row."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio
import shapely

from edge_runtime.core.geodesy import WGS84, reproject_shapes
from edge_runtime.field.sampling.planning import SamplePoint
from edge_runtime.zones.detection.blocks import Block
from spadmap.project.season.outlines import Outline

_COMPASS_POINTS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")
# These are design choices.
_MAX_TREE_ROW_SPACINGS = 0.4  # the scatter of one row's trees across it, and the least gap between two rows
_PROBE_SPACINGS = 1.5  # an edge is the crop's, and not the survey's, if the survey shows the ground this far beyond it
_MIN_VISIBLE_FRACTION = 0.5  # of an outer row, beyond which the survey must show the ground


def describe_row_directions(
    points: Sequence[SamplePoint], outlines: Sequence[Outline], blocks: Sequence[Block], raster_path: Path
) -> list[str]:
    """Return the directions to each of `points`, such as "row 6 from the west edge, 12 m from its north end".

    Only edges that a walker can see are named. If the survey shows neither side of a block, the rows are counted from
    the previous point.

    Parameters
    ----------
    points : sequence of SamplePoint
        In walking order.
    outlines : sequence of Outline
        All that were detected, including those outside the boundary, as their rows are counted too.
    blocks : sequence of Block
        They give the rows' direction and spacing.
    raster_path : Path
        The survey's raster, which is not limited to the boundary.

    Returns
    -------
    list of str
        Empty for a point that is not in a row of segments, or in a straight row of trees.
    """
    outlines = [outline for outline in outlines if not outline.is_retired]
    directions = dict.fromkeys(points, "")
    with rasterio.open(raster_path) as dataset:
        for block in blocks:
            block_points = [point for point in points if point.block == block.id]
            if block_points and outlines and block.row_spacing:
                directions |= _describe_block(block_points, outlines, block, dataset)
    return list(directions.values())


def _describe_block(
    points: Sequence[SamplePoint], outlines: Sequence[Outline], block: Block, dataset: rasterio.DatasetReader
) -> dict[SamplePoint, str]:
    positions = shapely.points([(point.longitude, point.latitude) for point in points])
    matches = shapely.STRtree([outline.geometry for outline in outlines]).query(positions, "within")
    outline_by_index = {int(index): outlines[outline_index] for index, outline_index in matches.T}
    directions = {}
    for block_id in dict.fromkeys(outline.block for outline in outline_by_index.values()):
        layout = _RowLayout([outline for outline in outlines if outline.block == block_id], block, dataset)
        previous = None
        for index, outline in sorted(outline_by_index.items()):
            if (row_index := layout.row_indices.get(outline.id)) is not None:
                phrases = layout.describe_row(row_index, previous), layout.describe_end(row_index, positions[index])
                directions[points[index]] = ", ".join(filter(None, phrases))
                previous = points[index].id, row_index
    return directions


class _RowLayout:
    """The rows of `outlines`. Positions are complex metres, real along the rows and imaginary across them."""

    def __init__(self, outlines: Sequence[Outline], block: Block, dataset: rasterio.DatasetReader) -> None:
        assert block.row_spacing is not None
        self._crs = block.crs
        self._spacing = block.row_spacing
        self._axis = complex(np.exp(1j * math.radians(block.axis_angle)))
        self._dataset = dataset
        self._shapes = np.array([outline.geometry for outline in outlines], object)
        self._centres = self._project_vertices(shapely.centroid(self._shapes))
        self._rows = self._index_rows(outlines)
        self.row_indices = {outline.id: int(row) for outline, row in zip(outlines, self._rows, strict=False)}

    def _index_rows(self, outlines: Sequence[Outline]) -> np.ndarray:
        """Return each outline's row, from 0 at the least imaginary part. It is empty if the rows are unclear."""
        offsets = self._centres.imag
        kinds = {outline.kind for outline in outlines}
        if kinds == {"segment"}:
            labels = np.unique([outline.row or 0 for outline in outlines], return_inverse=True)[1]
            is_reversed = offsets[labels == 0].mean() > offsets[labels == labels.max()].mean()
            return labels.max() - labels if is_reversed else labels
        max_scatter = _MAX_TREE_ROW_SPACINGS * self._spacing
        order = np.argsort(offsets)
        labels = np.empty(len(order), int)
        labels[order] = np.r_[0, np.cumsum(np.diff(offsets[order]) > max_scatter)]
        is_clear = kinds == {"tree"} and all(np.ptp(offsets[labels == label]) <= max_scatter for label in set(labels))
        return labels if is_clear else labels[:0]

    def describe_row(self, row_index: int, previous: tuple[int, int] | None) -> str:
        """Count the row from the nearer visible side, or else from `previous`, a point's id and its row."""
        for count, edge_index, normal in sorted(
            [(row_index + 1, 0, -1j), (self._rows.max() - row_index + 1, self._rows.max(), 1j)], key=lambda s: s[0]
        ):
            if self._is_edge_visible(self._centres[self._rows == edge_index], normal):
                return f"row {count} from the {self._name_direction(normal)} edge"
        if previous is None:
            return "find the row from a landmark in the picture"
        point_id, previous_index = previous
        if (count := abs(row_index - previous_index)) == 0:
            return f"in the row of point {point_id}"
        direction = self._name_direction(1j if row_index > previous_index else -1j)
        return f"{count} row{'s' if count > 1 else ''} {direction} of point {point_id}"

    def describe_end(self, row_index: int, position: shapely.Point) -> str:
        """Give the distance of `position`, in degrees, from the nearer visible end of its row."""
        vertices = self._project_vertices(self._shapes[self._rows == row_index])
        (point,) = self._project_vertices(np.array([position]))
        ends = [(vertices[vertices.real.argmin()], -1), (vertices[vertices.real.argmax()], 1)]
        for end, outward in sorted(ends, key=lambda item: abs((item[0] - point).real)):
            if self._is_edge_visible(np.array([end]), outward):
                return f"{abs((end - point).real):.0f} m from the row's {self._name_direction(outward)} end"
        return ""

    def _project_vertices(self, shapes: np.ndarray) -> np.ndarray:
        coordinates = shapely.get_coordinates(reproject_shapes(shapes, WGS84, self._crs))
        return np.asarray(coordinates @ (1, 1j) / self._axis)

    def _is_edge_visible(self, edge_positions: np.ndarray, outward: complex) -> bool:
        probes = (edge_positions + outward * _PROBE_SPACINGS * self._spacing) * self._axis
        points = reproject_shapes(np.asarray(shapely.points(probes.real, probes.imag)), self._crs, self._dataset.crs)
        samples = self._dataset.sample(shapely.get_coordinates(points), masked=True)
        has_data = [np.isfinite(sample.compressed()).any() for sample in samples]
        return bool(np.mean(has_data) >= _MIN_VISIBLE_FRACTION)

    def _name_direction(self, direction: complex) -> str:
        bearing = 90 - np.angle(direction * self._axis, deg=True)
        return str(_COMPASS_POINTS[round(bearing / 360 * len(_COMPASS_POINTS)) % len(_COMPASS_POINTS)])
