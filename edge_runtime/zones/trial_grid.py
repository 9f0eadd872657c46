"""Lays out a trial's plots from its four corners, and joins its design to them."""

from typing import NamedTuple

import numpy as np
import shapely
from rasterio.crs import CRS

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Grid
from edge_runtime.io.vector.reader import Location, VectorFile, check_axis_order, project_locations
from edge_runtime.zones.options import GridOptions
from edge_runtime.zones.plots import MAX_PLOT_COUNT
from edge_runtime.zones.trial_design import join_design

_CORNER_RADIUS_METRES = 0.01  # only the centroid of the circle is used
_MIN_CONVEXITY = 0.999  # the area of the corners' quadrilateral over that of its convex hull
_GRID_ORIENTATION = DiagnosticType(
    "grid-orientation",
    Severity.NOTE,
    "row 1 heads {bearing:.0f}° from north, and each plot spans {length:.3g} m of it by {width:.3g} m",
)


Plot = tuple[shapely.Geometry, dict[str, object]]


class PlotLayout(NamedTuple):
    """Plots, and the findings about how they were laid out or detected."""

    plots: list[Plot]
    diagnostics: list[Diagnostic]


def build_trial_plots(row_count: int, column_count: int, options: GridOptions, grid: Grid, crs: CRS) -> PlotLayout:
    """Lay out `row_count` by `column_count` plots by bilinear interpolation between `options.corners`.

    The outlines are in the pixels of `grid`, which is a metric grid. Corners that state no CRS are in `crs`.
    """
    if not 0 < row_count * column_count <= MAX_PLOT_COUNT:
        raise InputError(f"a grid has from 1 to {MAX_PLOT_COUNT:,} plots, but --grid is {row_count}x{column_count}")
    first, second, third, fourth = _read_corners(options, grid, crs)
    column_fractions = np.linspace(0, 1, column_count + 1)[:, None]
    row_fractions = np.linspace(0, 1, row_count + 1)[:, None, None]
    first_edge = first + column_fractions * (second - first)
    last_edge = fourth + column_fractions * (third - fourth)
    nodes = (1 - row_fractions) * first_edge + row_fractions * last_edge
    outlines = shapely.polygons(np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], axis=2))
    if options.buffer:
        outlines = shapely.buffer(outlines, -options.buffer / (grid.pixel_size or 1), join_style="mitre")
        if shapely.is_empty(outlines).any():
            raise InputError(f"--buffer {options.buffer:g} leaves nothing of a plot; check it, and the order in --grid")
    row_length = (grid.pixel_size or 1) * np.hypot(*(second - first))
    column_length = (grid.pixel_size or 1) * np.hypot(*(fourth - first))
    bearing = np.degrees(np.arctan2(second[0] - first[0], first[1] - second[1])) % 360
    orientation = _GRID_ORIENTATION(
        bearing=float(bearing), length=row_length / column_count, width=column_length / row_count
    )
    numbers = np.arange(1, row_count * column_count + 1).reshape(row_count, column_count)
    if options.serpentine:
        numbers[1::2] = numbers[1::2, ::-1]
    positions = {int(number): (row + 1, column + 1) for (row, column), number in np.ndenumerate(numbers)}
    design, design_diagnostics = join_design(options, positions) if options.design else ({}, [])
    plots: list[Plot] = [
        (outlines[row - 1, column - 1], {"plot": str(number), "row": row, "column": column} | design.get(number, {}))
        for number, (row, column) in sorted(positions.items())
    ]
    return PlotLayout(plots, [orientation, *design_diagnostics])


def _read_corners(options: GridOptions, grid: Grid, crs: CRS) -> np.ndarray:
    """Return the (4, 2) corners in the pixels of `grid`, in ring order from the two ends of the first row.

    The file may list them in ring order or in row-major order.
    """
    vector_file = VectorFile.from_path(options.corners, options, role="corners")
    shapes, file_crs = vector_file.parse_geometries() or ([], None)
    points = list(dict.fromkeys(map(tuple, shapely.get_coordinates(shapes).tolist())))
    if len(points) != 4:
        raise InputError(f"{options.corners}: it has {len(points)} distinct points, but a trial has four corners")
    if options.corners.suffix.lower() in (".shp", ".zip") and shapely.get_dimensions(shapes).max() == 2:
        raise InputError(f"{options.corners}: a shapefile reorders a polygon's corners, so give them as four points")
    # Each corner is transformed alone, because a ring that crosses itself would be repaired and lose its order.
    locations = [Location(shapely.Point(point), file_crs or crs, _CORNER_RADIUS_METRES) for point in points]
    pixels = shapely.get_coordinates(shapely.centroid(project_locations(locations, grid)))
    if len(pixels) < 4 or not shapely.MultiPoint(pixels).convex_hull.intersects(shapely.box(0, 0, *grid.shape[::-1])):
        check_axis_order(
            options.corners, [Location(shapely.MultiPoint(points).convex_hull, file_crs or crs, 1)], [grid]
        )
        raise InputError(f"{options.corners}: the corners do not lie on the image; check them, or give their --crs")
    for order in ([0, 1, 2, 3], [0, 1, 3, 2]):
        corners = pixels[order]
        polygon = shapely.Polygon(corners)
        if polygon.is_valid and polygon.area > _MIN_CONVEXITY * polygon.convex_hull.area:
            return corners
    raise InputError(f"{options.corners}: the first two corners must be the ends of the trial's first row")
