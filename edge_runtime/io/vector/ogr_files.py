"""Reads one layer of a GIS file or of ISOXML task data, as a table and its geometries."""

import json
import math
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import WGS84
from edge_runtime.io.tables.files import MAX_BYTES, MAX_ROWS
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.io.text import check_file
from edge_runtime.io.vector.isoxml import is_task_data, read_partfields
from edge_runtime.io.vector.layers import find_named_layer, select_default_layer
from edge_runtime.io.vector.options import VECTOR_SUFFIXES, Role, VectorFileOptions

_MAX_PROBED_LAYERS = 50  # GDAL parses a whole KML file for each layer that is read
_PROBED_FEATURE_COUNT = 1000
_MAX_KML_EXTENT_DEGREES = 2  # about 200 km, which no field spans
# GDAL selects a driver by content, whatever the suffix. These drivers open the files or URLs that the content names.
_INDIRECT_FORMATS = re.compile(
    rb"<OGRVRTDataSource|<OGRWFSDataSource|WFS_Capabilities|gdal_streamed_alg", re.IGNORECASE
)
_PROBED_BYTE_COUNT = 65_536  # GDAL identifies a format by 1,024 bytes, or a few thousand for some drivers
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # the last for an encrypted member


class LayerContent(NamedTuple):
    """A layer's attributes, the geometry or None of each row, and the CRS that the file states."""

    table: TextTable
    geometries: list[shapely.Geometry]
    crs: CRS | None


class _Layer(NamedTuple):
    """The dataset name and the layer name that GDAL opens."""

    source: str
    name: str


def find_requested_layer(path: Path, options: VectorFileOptions, role: Role) -> str | None:
    """Return the layer of `path` that `options.layer` names, if any. Each name must be in one of the options' files."""
    if not options.layer:
        return None
    other_names = {name for other in options.list_paths() if other != path for name in _list_layer_names(other)}
    return find_named_layer(path, _list_layer_names(path), other_names, options.layer, role)


def read_layer(path: Path, layer_name: str | None, encoding: str | None, role: Role, has_radius: bool) -> LayerContent:
    """Read the layer `layer_name`, or else the only layer whose geometries suit `role`.

    `encoding` applies only to a shapefile, as the other formats define theirs. `has_radius` says whether points can
    serve as plots without a radius column.
    """
    if is_task_data(path):
        return _read_task_data(path, layer_name)
    with _convert_errors(path):
        layers = _list_layers(path)
        if layer_name is None:
            layer_name = select_default_layer(path, _list_compatible_layers(path, layers, role, has_radius), role)
        layer = layers[layer_name]
        if not layer.source.lower().endswith(".shp"):
            encoding = None
        metadata, _, wkb, fields = pyogrio.raw.read(
            *layer, encoding, force_2d=True, max_features=MAX_ROWS + 1, datetime_as_string=True
        )
    if wkb is None or not len(wkb):
        raise InputError(f"{path}: it holds no shapes")
    if len(wkb) > MAX_ROWS:
        raise InputError(f"{path}: it is over the limit of {MAX_ROWS:,} shapes")
    with np.errstate(invalid="ignore"):  # VectorFile reports NaN coordinates
        geometries = list(shapely.from_wkb(wkb, on_invalid="fix"))
    if path.suffix.lower().endswith("json"):
        _check_geojson_features(path, geometries)
    if path.suffix.lower() in (".kml", ".kmz"):
        _check_kml_extents(path, geometries)
    columns = {
        field_name: list(map(_format_cell, field)) for field_name, field in zip(metadata["fields"], fields, strict=True)
    }
    if path.suffix.lower() == ".gpx":  # the format has two dozen fields, of which a receiver fills a few
        columns = {field_name: texts for field_name, texts in columns.items() if any(texts)}
    return LayerContent(_build_table(path, columns, len(geometries)), geometries, _parse_layer_crs(metadata["crs"]))


@contextmanager
def _convert_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # The reader closes open rings, and reports malformed GeoJSON itself.
            warnings.filterwarnings("ignore", "Non closed ring|OGRGeoJSONRead")
            yield
    except (DataSourceError, DataLayerError, UnicodeDecodeError, LookupError, *_ZIP_ERRORS) as error:
        raise InputError(f"{path}: cannot be read as a vector file: {str(error).split(';')[0]}") from error


def _read_task_data(path: Path, field_name: str | None) -> LayerContent:
    """Return a row for each partfield, or only for those that are called `field_name`."""
    partfields = [partfield for partfield in read_partfields(path) if field_name in (None, partfield.name)]
    names = [partfield.name for partfield in partfields]
    table = _build_table(path, {"name": names, "block": names}, len(names))
    return LayerContent(table, [partfield.outline for partfield in partfields], WGS84)


def _build_table(path: Path, columns: dict[str, list[str]], row_count: int) -> TextTable:
    rows = [[texts[row] for texts in columns.values()] for row in range(row_count)]
    return TextTable(path, list(columns), rows, list(range(1, row_count + 1)))


def _parse_layer_crs(text: str | None) -> CRS | None:
    """Return None also for the placeholders, such as "Undefined Cartesian SRS", that a GeoPackage has for no CRS."""
    return CRS.from_user_input(text) if text and '["Undefined ' not in text else None


def _check_geojson_features(path: Path, geometries: list[shapely.Geometry]) -> None:
    """Raise an InputError if GDAL dropped a malformed feature or geometry, which it does without an error."""
    try:
        features = list(json.loads(path.read_bytes(), object_hook=_drop_coordinates, parse_float=bool)["features"])
    except ValueError, KeyError, TypeError, RecursionError:
        return
    dropped_count = len(features) - len(geometries)
    if dropped_count > 0:
        raise InputError(f'{path}: {dropped_count} of its features are malformed; each needs "type": "Feature"')
    for number, (feature, geometry) in enumerate(zip(features, geometries, strict=False), 1):
        if geometry is None and isinstance(feature, dict) and feature.get("geometry"):
            raise InputError(f"{path}: the geometry of feature {number} is malformed; check its type and coordinates")


def _drop_coordinates(members: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON object without the lists of its vertices, which would take most of the memory and of the time."""
    return members | {"coordinates": None} if "coordinates" in members else members


def _check_kml_extents(path: Path, geometries: list[shapely.Geometry]) -> None:
    """Raise an InputError for a ring with a stray vertex, into which GDAL silently turns malformed coordinates."""
    parts, rows = shapely.get_parts(geometries, return_index=True)
    west, south, east, north = shapely.bounds(parts).T
    extents = np.maximum(north - south, np.minimum(east - west, 360 - (east - west)))
    indices = np.flatnonzero((shapely.get_dimensions(parts) == 2) & (extents > _MAX_KML_EXTENT_DEGREES))
    if len(indices):
        raise InputError(
            f"{path}: placemark {rows[indices[0]] + 1} spans {extents[indices[0]]:.0f}°, so its coordinates are "
            "malformed; expected longitude,latitude pairs with decimal points, separated by spaces"
        )


def _list_layer_names(path: Path) -> list[str]:
    """Return what --layer can select in `path`. A table has no layers."""
    if is_task_data(path):
        return list(dict.fromkeys(partfield.name for partfield in read_partfields(path)))
    if path.suffix.lower() not in VECTOR_SUFFIXES:
        return []
    with _convert_errors(path):
        return list(_list_layers(path))


def _list_layers(path: Path) -> dict[str, _Layer]:
    """Return the layers that have a geometry column. Duplicate names in a zip file get their member's path."""
    check_file(path, MAX_BYTES)
    layers = [
        (member, _Layer(source, name))
        for member, source in _list_sources(path).items()
        for name, geometry_type in pyogrio.list_layers(source)
        if geometry_type
    ]
    if not layers:
        raise InputError(f"{path}: it holds no shapes")
    name_counts = Counter(layer.name for _, layer in layers)
    return {layer.name if name_counts[layer.name] == 1 else f"{member}:{layer.name}": layer for member, layer in layers}


def _list_sources(path: Path) -> dict[str, str]:
    """Return GDAL's dataset name for `path`, or for each vector file in it if it is a zip file."""
    with path.open("rb") as stream:
        _reject_indirect_format(path, stream)
    if path.suffix.lower() not in (".zip", ".kmz"):
        return {path.name: str(path)}
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise InputError(f"{path}: it unpacks to over the limit of {MAX_BYTES // 10**6} MB")
        if path.suffix.lower() == ".kmz":
            return {path.name: str(path)}
        sources = {}
        for entry in archive.infolist():
            member = PurePosixPath(entry.filename)
            if member.suffix.lower() in VECTOR_SUFFIXES and not member.name.startswith("."):
                with archive.open(entry) as stream:
                    _reject_indirect_format(path, stream)
                sources[str(member)] = f"/vsizip/{path.absolute()}/{member}"
        return sources


def _reject_indirect_format(path: Path, stream: IO[bytes]) -> None:
    """Raise an InputError if `stream`, which is `path` or a member of it, would make GDAL open another source."""
    if _INDIRECT_FORMATS.search(stream.read(_PROBED_BYTE_COUNT)):
        raise InputError(f"{path}: it refers to another file or a server; expected a file that holds the shapes itself")


def _list_compatible_layers(path: Path, layers: dict[str, _Layer], role: Role, has_radius: bool) -> list[str]:
    """Return the layers whose geometries suit `role`, or all layers if none does."""
    if path.suffix.lower() == ".gpx":
        return ["waypoints"]
    if not 1 < len(layers) <= _MAX_PROBED_LAYERS:
        return list(layers)
    return [name for name, layer in layers.items() if _is_compatible(layer, role, has_radius)] or list(layers)


def _is_compatible(layer: _Layer, role: Role, has_radius: bool) -> bool:
    metadata, _, wkb, _ = pyogrio.raw.read(*layer, max_features=_PROBED_FEATURE_COUNT, datetime_as_string=True)
    dimensions = shapely.get_dimensions(shapely.from_wkb(wkb, on_invalid="fix"))
    has_radius = has_radius or any(field_name.lower().startswith("radius") for field_name in metadata["fields"])
    accepts_points = role in ("samples", "corners") or (role == "plots" and has_radius)
    return 2 in dimensions or (accepts_points and 0 in dimensions)


def _format_cell(value: Any) -> str:
    if isinstance(value, float | np.floating):  # GDAL returns an integer column that has nulls as floats
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()
