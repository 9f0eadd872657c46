"""The reader of every vector input, and the projection of its geometries into an image.

docs/inputs.md states the rules for layers, the CRS, invalid rings and nested polygons.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import METRES_PER_DEGREE, WGS84, apply_affine, reproject_shapes, unwrap_longitudes
from edge_runtime.core.polygon_repair import (
    MIN_OBSTACLE_INSIDE_FRACTION,
    find_containers,
    find_obstacles,
    find_partial_overlaps,
    repair_polygon,
    subtract_holes,
)
from edge_runtime.core.scene import Grid, is_local_crs
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.io.tables.layout import read_text_table
from edge_runtime.io.tables.text_table import TextTable, normalise_column_name, normalise_name_without_unit
from edge_runtime.io.vector.options import (
    VECTOR_FORMATS,
    VECTOR_SUFFIXES,
    Role,
    VectorFileOptions,
    VectorOptions,
    resolve_task_path,
)
from edge_runtime.io.vector.overrides import check_degrees, parse_crs, select_crs, select_encoding

log = logging.getLogger(__name__)
RADIUS_COLUMN_NAMES = ("radius", "radius m")
_WKT_NAMES = ("wkt", "geometry", "geom", "the geom", "wkt geom")
_LONGITUDE_NAMES = ("longitude", "lon", "long", "lng")
_LATITUDE_NAMES = ("latitude", "lat")
_X_NAMES = ("easting", "x")
_Y_NAMES = ("northing", "y")
LOCATION_COLUMN_NAMES = (*RADIUS_COLUMN_NAMES, *_WKT_NAMES, *_LONGITUDE_NAMES, *_LATITUDE_NAMES, *_X_NAMES, *_Y_NAMES)
_UNSUPPORTED_SUFFIXES = (".dbf", ".shx", ".prj", ".qgz", ".dxf", ".dwg", ".gml", ".sqlite", ".tif", ".tiff")
_MAX_RADIUS_METRES = 1000
_ANTIMERIDIAN_THRESHOLD_DEGREES = 179
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)


@dataclass(frozen=True)
class Location:
    """A geometry on the ground. A point denotes a circle of `radius` metres. A `crs` of None is the image's."""

    geometry: shapely.Geometry
    crs: CRS | None
    radius: float | None


@dataclass(frozen=True)
class VectorFile:
    """One layer of a vector file, or a table.

    Attributes
    ----------
    table : TextTable
        The attributes, one row for each feature.
    shapes : list or None
        Each row's geometry as stored, or None where it has none. None for a table with no WKT column.
    crs : CRS or None
        That of `shapes`, or of a table's x and y. None denotes the image's CRS.
    """

    table: TextTable
    shapes: list[shapely.Geometry] | None
    crs: CRS | None

    def __post_init__(self) -> None:
        points, rows = shapely.get_coordinates(self.shapes or [], return_index=True)
        invalid_rows = rows[~np.isfinite(points).all(axis=1)]
        if len(invalid_rows):
            line_number = self.table.line_numbers[invalid_rows[0]]
            raise InputError(
                f"{self.table.path}, row {line_number}: a coordinate is NaN or infinite; expected a number"
            )

    @classmethod
    def from_path(
        cls, path: Path, options: VectorFileOptions, extra_column_names: Sequence[str] = (), role: Role = "plots"
    ) -> VectorFile:
        """Read `path`, which was given through the option `role`.

        A table's header is the row that has a coordinate column's name, or one of `extra_column_names`.
        """
        path = resolve_task_path(path)
        if path.is_dir() or path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            description = "a directory with no TASKDATA.XML" if path.is_dir() else f"a {path.suffix} file"
            raise InputError(f"{path}: {description} is not a vector input; the formats are {VECTOR_FORMATS}")
        option_crs = parse_crs(options.crs)
        is_shared = bool(set(options.list_paths()) - {path})
        encoding = select_encoding(path, options.encoding, is_shared)
        is_table = path.suffix.lower() not in (*VECTOR_SUFFIXES, ".xml")
        if options.layer or not is_table:
            from edge_runtime.io.vector import ogr_files

            layer_name = ogr_files.find_requested_layer(path, options, role)
        if is_table:
            table = _read_table(path, extra_column_names, encoding)
            return cls(table, _parse_wkt_column(table), option_crs)
        has_radius = isinstance(options, VectorOptions) and bool(options.radius)
        table, shapes, file_crs = ogr_files.read_layer(path, layer_name, encoding, role, has_radius)
        return cls(table, shapes, select_crs(path, shapes, file_crs, option_crs, is_shared))

    def parse_geometries(self) -> tuple[list[shapely.Geometry], CRS | None] | None:
        """Return each row's unrepaired geometry or None, and their CRS. Return None if the file has no coordinates."""
        if self.shapes is not None:
            return self.shapes, self.crs
        table = self.table
        crs = self.crs
        points = table.parse_degrees(table.find_column(*_LONGITUDE_NAMES), table.find_column(*_LATITUDE_NAMES))
        if points is None:
            points = table.parse_matrix(table.find_column(*_X_NAMES), table.find_column(*_Y_NAMES))
        elif not (crs and crs.is_geographic):
            crs = WGS84
        if points is None:
            return None
        return [None if np.isnan(xy).any() else shapely.Point(xy) for xy in points], crs

    def build_locations(self, radius: float | None) -> list[Location | None] | None:
        """Return each row's valid geometry or None. Return None if the file has no coordinates.

        `radius`, in metres, applies to the points that have no radius of their own.
        """
        geometries = self.parse_geometries()
        if geometries is None:
            return None
        table = self.table
        shapes, crs = geometries
        column = table.find_column(*RADIUS_COLUMN_NAMES)
        radii = np.full(len(shapes), np.nan) if column is None else table.parse_metres(column)
        if radius and not np.isnan(radii).any():
            raise InputError(f"{table.path}: every row has its own radius; leave out --radius, or remove that column")
        shapes = self._repair_shapes(shapes, crs)
        all_dimensions = np.where(shapely.is_empty(shapes), -1, shapely.get_dimensions(shapes)).tolist()
        locations: list[Location | None] = []
        for row, (shape, dimensions, row_radius) in enumerate(zip(shapes, all_dimensions, radii.tolist(), strict=True)):
            point_radius = radius if math.isnan(row_radius) else row_radius
            if problem := _describe_missing_area(dimensions, point_radius):
                raise InputError(f"{table.path}, row {table.line_numbers[row]}: {problem}")
            locations.append(Location(shape, crs, point_radius) if dimensions >= 0 else None)
        return locations

    def build_areas(self) -> dict[int, Location]:
        """Return the polygons of a boundary or of reference strips, by row index, with their obstacles subtracted.

        Points and lines are ignored. A nested polygon that has its own name in a `block` column is not an obstacle.
        """
        shapes = self._repair_shapes(self.shapes, self.crs) if self.shapes else []
        self._log_rows([row for row, shape in enumerate(shapes) if not shape], "it has no geometry, and is ignored")
        rows = [row for row, shape in enumerate(shapes) if shape and shape.area]
        polygons = np.array([shapes[row] for row in rows], object)
        containers = find_containers(polygons, MIN_OBSTACLE_INSIDE_FRACTION)
        all_names = self.get_block_names()
        names = [all_names[row] for row in rows]
        unnamed_containers = {index: outer for index, outer in containers.items() if names[index] in ("", names[outer])}
        remainders = subtract_holes(polygons, containers, find_obstacles(polygons, unnamed_containers))
        obstacle_rows = [rows[index] for index in unnamed_containers if index not in remainders]
        self._log_rows(
            obstacle_rows,
            "a polygon inside another is an obstacle, and is excluded; to keep it, name it in a column 'block'",
        )
        self._log_rows(
            [rows[index] for index in unnamed_containers if index in remainders],
            "a polygon inside another is counted as field; to exclude it, draw it as a hole",
        )
        self._log_rows(
            [rows[index] for index in find_partial_overlaps(polygons) if index not in containers],
            "a polygon overlaps another, and both are counted as field; if it is an obstacle, cut it out of the other",
        )
        return {rows[index]: Location(polygon, self.crs, None) for index, polygon in remainders.items() if polygon}

    def list_areas(self) -> list[Location | None]:
        """Return the values of `build_areas`."""
        return list(self.build_areas().values())

    def get_block_names(self) -> list[str]:
        """Return each row's text in the column `block`, which is empty if there is no such column."""
        column = self.table.find_column("block")
        return [""] * len(self.table.rows) if column is None else self.table.get_texts(column)

    def _repair_shapes(self, shapes: list[shapely.Geometry], crs: CRS | None) -> list[shapely.Geometry]:
        """Check the coordinates of `shapes`, and return them with valid polygons."""
        geometries = np.array(shapes, object)
        check_degrees(self.table, geometries, crs)
        longitudes = shapely.get_coordinates(geometries)[:, 0]
        crosses_antimeridian = (longitudes > _ANTIMERIDIAN_THRESHOLD_DEGREES).any() and (
            longitudes < -_ANTIMERIDIAN_THRESHOLD_DEGREES
        ).any()
        if crs and crs.is_geographic and crosses_antimeridian:
            geometries = unwrap_longitudes(geometries, 180)  # or a ring across the antimeridian would span the globe
        is_area = shapely.get_dimensions(geometries) == 2
        is_invalid = is_area & ~shapely.is_valid(geometries)
        is_collection = is_area & (shapely.get_type_id(geometries) == shapely.GeometryType.GEOMETRYCOLLECTION)
        for row in np.flatnonzero(is_invalid | is_collection):
            geometries[row] = repair_polygon(geometries[row])
        self._log_rows(
            np.flatnonzero(is_invalid).tolist(),
            "the outline is invalid and was repaired; every lobe of a self-intersecting ring counts",
        )
        return list(geometries)

    def _log_rows(self, rows: list[int], message: str) -> None:
        if rows:
            line_numbers = format_list(str(self.table.line_numbers[row]) for row in sorted(rows))
            log.warning("note: %s, row %s: %s", self.table.path.name, line_numbers, message)


def _read_table(path: Path, extra_column_names: Sequence[str], encoding: str | None) -> TextTable:
    column_names = set(map(normalise_column_name, (*extra_column_names, *_WKT_NAMES, *_LONGITUDE_NAMES, *_X_NAMES)))
    table = read_text_table(
        path, lambda row: not column_names.isdisjoint(map(normalise_name_without_unit, row)), encoding
    )
    for note in table.notes:
        log.warning("note: %s", note)
    return table


def _parse_wkt_column(table: TextTable) -> list[shapely.Geometry] | None:
    """Return each row's geometry or None. Return None if no column contains WKT."""
    column = table.find_column(*_WKT_NAMES)
    if column is None:
        return None
    texts = table.get_texts(column)
    shapes = list(shapely.from_wkt(np.array(texts, object), on_invalid="fix"))
    if not any(shapes) and table.find_column(*_LONGITUDE_NAMES, *_X_NAMES) is not None:
        return None
    for text, shape, line_number in zip(texts, shapes, table.line_numbers, strict=True):
        if shape is None and text.lower() not in MISSING_VALUE_TOKENS:
            raise InputError(
                f"{table.path}, line {line_number}, column {table.header[column]!r}: {text[:40]!r} is not valid WKT; "
                "expected a complete geometry such as POLYGON ((0 0, 1 0, 1 1, 0 0))"
            )
    return shapes


def _describe_missing_area(dimensions: int, radius: float | None) -> str | None:
    """Return why a geometry of `dimensions` with `radius` denotes no area, or None if it does."""
    if dimensions == 1:
        return "a line has no area; draw a point or a polygon"
    if dimensions == 0 and not (radius and 0 < radius <= _MAX_RADIUS_METRES):
        return f"a point needs a radius in metres, up to {_MAX_RADIUS_METRES}; give --radius, or a radius column"
    return None


def project_locations(locations: Sequence[Location | None], grid: Grid) -> list[shapely.Geometry]:
    """Return each location's polygon in the (column, row) of `grid`, or None if it has none there.

    The locations share one CRS. Any two local CRSs are taken to have the same origin and axes.
    """
    if not grid.crs or not grid.transform:
        raise InputError(
            "it is not georeferenced, so coordinates cannot be found in it: expected a CRS and a geotransform"
        )
    shapes = np.array([location and location.geometry for location in locations], object)
    crs = next((location.crs for location in locations if location), None) or grid.crs
    is_point = shapely.get_dimensions(shapes) == 0
    radii = np.array([(location and location.radius) or 0 for location in locations], float)[is_point]
    if is_local_crs(crs) != is_local_crs(grid.crs):
        local_source, georeferenced_source = ("vector file", "image") if is_local_crs(crs) else ("image", "vector file")
        raise InputError(
            f"the {local_source} has a local CRS, but the {georeferenced_source} is georeferenced; "
            "save both in one CRS, or correct the vector file's with --crs"
        )
    if is_local_crs(crs):
        shapes = apply_affine(shapes, Affine.scale(crs.units_factor[1]))
        shapes[is_point] = shapely.buffer(shapes[is_point], radii, quad_segs=len(_UNIT_CIRCLE) // 4)
        shapes = apply_affine(shapes, Affine.scale(1 / grid.crs.units_factor[1]))
    else:
        circles = _build_circles(reproject_shapes(shapes[is_point], crs, WGS84), radii)
        shapes[is_point] = reproject_shapes(circles, WGS84, grid.crs)
        shapes[~is_point] = reproject_shapes(shapes[~is_point], crs, grid.crs)
    outlines = apply_affine(shapes, ~grid.transform)
    # Rounding can make rings that touch cross each other.
    is_polygon = shapely.get_type_id(outlines) == shapely.GeometryType.POLYGON
    for index in np.flatnonzero(~(is_polygon & shapely.is_valid(outlines))):
        outlines[index] = outlines[index] and repair_polygon(outlines[index])
    return list(outlines)


def check_axis_order(path: Path, locations: Sequence[Location | None], grids: Sequence[Grid]) -> None:
    """Raise an InputError if `locations`, which all miss `grids`, would hit one with their axes swapped."""
    swapped = [
        replace(location, geometry=shapely.transform(location.geometry, np.fliplr))
        for location in locations
        if location is not None
    ]
    for grid in (grid for grid in grids if grid.crs and swapped):
        if shapely.intersects(project_locations(swapped, grid), shapely.box(0, 0, *grid.shape[::-1])).any():
            axes = "longitude and latitude" if swapped[0].crs and swapped[0].crs.is_geographic else "x and y"
            raise InputError(f"{path}: {axes} look swapped, as the coordinates are on the image only in reverse order")


def _build_circles(shapes: np.ndarray, radii_metres: np.ndarray) -> np.ndarray:
    """Return the circles around the points of each of `shapes`, or None.

    All are in degrees, since a projected CRS may count feet or distorted metres.
    """
    centres, indices = shapely.get_coordinates(shapes, return_index=True)
    longitudes, latitudes = centres.T[..., None]
    rings = _UNIT_CIRCLE * radii_metres[indices, None] / METRES_PER_DEGREE
    vertices = np.dstack([longitudes + rings.real / np.cos(np.radians(latitudes)), latitudes + rings.imag])
    circles = np.asarray(shapely.polygons(vertices))
    outlines = np.full(len(shapes), None, object)
    outlines[indices] = circles
    for index in np.flatnonzero(np.bincount(indices) > 1):
        outlines[index] = shapely.union_all(circles[indices == index])
    return outlines
