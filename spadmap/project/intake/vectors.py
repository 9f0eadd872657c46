"""Stores a plot file or a boundary in longitude and latitude, whatever its format and CRS."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import WGS84, convert_shapes_to_degrees, get_utm_crs, reproject_shapes
from edge_runtime.core.scene import Grid, is_local_crs
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.io.vector.geojson import Feature
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import (
    LOCATION_COLUMN_NAMES,
    Location,
    VectorFile,
    check_axis_order,
    project_locations,
)
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots
from spadmap.project.edits import write_features
from spadmap.project.options import AddOptions
from spadmap.project.results import AddedInput
from spadmap.project.settings import change_settings
from spadmap.project.snapshot import Snapshot


def add_boundary(snapshot: Snapshot, path: Path, options: AddOptions) -> AddedInput:
    """Store the polygons of `path` as the boundary, in place of any other."""
    file_options = VectorFileOptions(**options.select_fields(VectorFileOptions))
    vector_file = VectorFile.from_path(path, file_options, role="boundary")
    if not (areas := vector_file.build_areas()):
        raise InputError(f"{path}: a boundary needs a polygon, as a geometry or in a wkt column")
    names = vector_file.get_block_names()
    shapes = _convert_to_degrees(snapshot, path, list(areas.values()))
    features: list[Feature] = [
        (shape, {"block": names[row]}) for row, shape in zip(areas, shapes, strict=True) if shape
    ]
    is_new = write_features(snapshot.layout, snapshot.layout.boundary, features)
    return AddedInput("boundary", str(path), f"a boundary of {len(features)} polygon(s)", is_new=is_new)


def add_plots(snapshot: Snapshot, path: Path, options: AddOptions) -> AddedInput:
    """Store the plots of `path` with their columns, in place of the detected outlines and of any other plot file."""
    plots = Plots.from_options(ZoneOptions(plots=path, **options.select_fields(ZoneOptions)))
    assert plots is not None
    if repeated_ids := [plot_id for plot_id, count in Counter(plots.ids).items() if count > 1]:
        raise InputError(
            f"{path}: several plots are called {format_list(repeated_ids)}; name a column of unique ids with --id"
        ).with_options("id")
    table = plots.table
    location_indices = set(map(table.find_column, LOCATION_COLUMN_NAMES))
    column_indices = {
        "plot_id" if name.lower() == "id" else name: index
        for index, name in enumerate(table.header)
        if name and index not in location_indices and not (name.lower() == "id" and table.get_texts(index) == plots.ids)
    }
    shapes = _convert_to_degrees(snapshot, path, plots.locations)
    features: list[Feature] = [
        (shape, {"id": plot_id} | {name: row[index] for name, index in column_indices.items()})
        for shape, plot_id, row in zip(shapes, plots.ids, table.rows, strict=True)
        if shape
    ]
    layout = snapshot.layout
    is_new = write_features(layout, layout.user_plots, features)
    if not snapshot.has_user_plots:
        with layout.lock("edit"):
            change_settings(layout.settings, {"plots": {"kind": "file"}})
    return AddedInput("plots", str(path), f"{len(features)} plots", is_new=is_new or not snapshot.has_user_plots)


def _convert_to_degrees(snapshot: Snapshot, path: Path, locations: Sequence[Location | None]) -> list[shapely.Geometry]:
    """Return the polygon of each of `locations` or None. Raise `InputError` if there are surveys, and it is on none."""
    surveys = [survey for survey in snapshot.surveys if survey.is_georeferenced_field]
    grids = [RasterFile(survey.get_raster_path(snapshot.layout)).grid for survey in surveys]
    for grid in reversed(grids):
        outlines = np.array(project_locations(locations, grid), object)
        if shapely.intersects(outlines, shapely.box(0, 0, *grid.shape[::-1])).any():
            return list(convert_shapes_to_degrees(outlines, grid))
    if grids:
        check_axis_order(path, locations, grids)
        raise InputError(
            f"{path} lies on no survey of the project; check the file, or give its --crs "
            "(EPSG:4326 for longitude and latitude)"
        ).with_options("crs")
    first = next(filter(None, locations), None)
    if not (first and first.crs) or is_local_crs(first.crs):
        raise InputError(f"{path} states no CRS; give --crs, or add its survey first").with_options("crs")
    (centre,) = reproject_shapes(np.array([first.geometry.centroid], object), first.crs, WGS84)
    grid = Grid((1, 1), get_utm_crs(centre.x, centre.y), Affine.scale(1, -1))
    return list(convert_shapes_to_degrees(np.array(project_locations(locations, grid), object), grid))
