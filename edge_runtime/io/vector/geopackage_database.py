"""A GeoPackage that is changed in place by SQL, so that other programs can read it meanwhile."""

import struct
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from sqlite3 import Connection

import numpy as np
import pyogrio.raw
import shapely

from edge_runtime.io.outputs import stage_outputs

GEOMETRY_COLUMN = "geom"
_SRS_ID = 4326
# "GP", version 1, and flags for little-endian numbers and an XY envelope (OGC 12-128r19, clause 2.1.3).
_BLOB_HEADER = struct.Struct("<2sBBi4d")
_BLOB_FLAGS = 0b011
_DTYPES: dict[type, str] = {str: "object", int: "int64", float: "float64", bool: "bool", datetime: "datetime64[ms]"}


def create_geopackage(path: Path, layers: Mapping[str, Mapping[str, type]]) -> None:
    """Write empty multipolygon layers in WGS 84. `layers` gives each one's column names and Python types.

    They have no spatial index, whose triggers need SQL functions that only GDAL and SpatiaLite provide.
    """
    with stage_outputs(path.parent) as temp_directory:
        for layer_name, columns in layers.items():
            pyogrio.raw.write(
                temp_directory / path.name,
                np.empty(0, object),
                [np.empty(0, _DTYPES[column_type]) for column_type in columns.values()],
                list(columns),
                layer=layer_name,
                driver="GPKG",
                geometry_type="MultiPolygon",
                crs=f"EPSG:{_SRS_ID}",
                dataset_options={"VERSION": "1.2"},  # which every maintained release of QGIS opens without a warning
                layer_options={"SPATIAL_INDEX": "NO", "GEOMETRY_NAME": GEOMETRY_COLUMN},
            )


def encode_geometry(wkt: str | None) -> bytes | None:
    """Return the GeoPackage multipolygon of the polygons in `wkt`, or None if it has none."""
    parts = shapely.get_parts(shapely.from_wkt(wkt, "ignore"))
    polygons = [part for part in parts if isinstance(part, shapely.Polygon) and part]
    if not polygons:
        return None
    shape = shapely.multipolygons(polygons)
    west, south, east, north = shape.bounds
    header = _BLOB_HEADER.pack(b"GP", 0, _BLOB_FLAGS, _SRS_ID, west, east, south, north)
    return header + bytes(shapely.to_wkb(shape, output_dimension=2))


def format_datetime(value: datetime) -> str:
    """Return `value` in the only form that a GeoPackage's DATETIME allows."""
    return value.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def record_layer_change(connection: Connection, layer_name: str, bounds: tuple[float, ...] | None) -> None:
    """Set the layer's time of change, and extend its extent to the (west, south, east, north) `bounds`."""
    connection.execute(
        "UPDATE gpkg_contents SET last_change = ? WHERE table_name = ?",
        (format_datetime(datetime.now(UTC)), layer_name),
    )
    if bounds:
        connection.execute(
            """UPDATE gpkg_contents SET
                min_x = min(coalesce(min_x, :west), :west), min_y = min(coalesce(min_y, :south), :south),
                max_x = max(coalesce(max_x, :east), :east), max_y = max(coalesce(max_y, :north), :north)
            WHERE table_name = :layer""",
            dict(zip(("west", "south", "east", "north", "layer"), (*bounds, layer_name), strict=True)),
        )
