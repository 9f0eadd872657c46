"""Turns a table or geometries in memory into a temporary file, so that one reader applies the same rules to both."""

import csv
import json
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np
import shapely
from rasterio.crs import CRS

from edge_runtime.core.errors import InputError
from edge_runtime.core.tabular import Tabular, build_columns
from edge_runtime.io.temporary import TemporaryPath
from edge_runtime.io.vector.overrides import exceeds_degrees

_ACCEPTED_TYPES = "a path, a data frame, a dict of columns, shapely geometries or an object with __geo_interface__"
# The reader tries a tab first, and accepts it for any header if every line has this many. It drops empty columns.
_PADDING_CELLS = ("",) * 4


def to_input_path(data: object, name: str) -> Path:
    """Return `data` if it is a path, or else write it to a temporary file.

    Parameters
    ----------
    data : path or data in memory
        A data frame that narwhals supports; a dict of columns; a list of dicts; a tabular result; one geometry, a
        sequence of them, or a dict of them by id; GeoJSON as a dict; or an object with ``__geo_interface__``.
        Geometries are in the `crs` attribute of `data`, if it has one. Otherwise they are in longitude and latitude,
        or in the image's CRS if they are outside the range of degrees.
    name : str
        The parameter's name, which is the file's stem and so appears in messages.

    Returns
    -------
    Path
        A temporary file exists as long as the returned object does.

    Raises
    ------
    InputError
        If `data` is of none of those types, is empty, or has columns of different lengths.
    """
    if isinstance(data, str | PathLike):
        return data if isinstance(data, Path) else Path(data)
    columns = _read_columns(data)
    row_counts = set(map(len, columns.values()))
    if len(row_counts) != 1 or not any(row_counts):
        raise InputError(f"expected at least one row, and columns of one length; got {sorted(row_counts)} rows")
    geometry_names = [column_name for column_name, values in columns.items() if any(map(_is_geometry, values))]
    if not geometry_names:
        return _write_table(columns, name)
    geometry_name = getattr(data, "active_geometry_name", None) or geometry_names[0]
    shapes = [shapely.geometry.shape(value) if _is_geometry(value) else None for value in columns[geometry_name]]
    attributes = {column_name: values for column_name, values in columns.items() if column_name not in geometry_names}
    crs = _read_crs(data)
    if crs is None and exceeds_degrees(shapely.bounds(shapes)).any():
        wkt = shapely.to_wkt(shapes, rounding_precision=-1).tolist()
        return _write_table(attributes | {"wkt": wkt}, name)
    return _write_features(shapes, attributes, crs, name)


def _read_columns(data: Any) -> dict[str, list[Any]]:
    """Return the columns of `data`, with None for a missing value."""
    frame = _to_frame(data)
    if frame is not None:
        return {str(series.name): _read_series(series) for series in frame.iter_columns()}
    geojson = getattr(data, "__geo_interface__", data)
    if isinstance(geojson, Mapping) and isinstance(geojson.get("type"), str):
        return build_columns(map(_read_feature, geojson.get("features", [geojson])))
    if isinstance(data, Tabular):
        return data.to_dict()
    if isinstance(data, Mapping):
        if data and all(map(_is_geometry, data.values())):
            return {"id": list(data), "geometry": list(data.values())}
        if all(isinstance(values, Iterable) and not isinstance(values, str) for values in data.values()):
            return {str(column_name): list(values) for column_name, values in data.items()}
    elif isinstance(data, Iterable):
        items = list(data)
        if all(item is None or isinstance(item, Mapping) or _is_geometry(item) for item in items):
            return build_columns(map(_read_feature, items))
    raise InputError(f"expected {_ACCEPTED_TYPES}; got {type(data).__name__}")


def _to_frame(data: Any) -> nw.DataFrame[Any] | None:
    """Return `data` as an eager frame, or None. The named levels of a pandas index become columns."""
    if nw.dependencies.is_pandas_like_dataframe(data):
        index_names = [level for level in data.index.names if level is not None and level not in data.columns]
        data = data.reset_index(index_names) if index_names else data
        if data.columns.has_duplicates:
            raise InputError(f"two columns are called {data.columns[data.columns.duplicated()][0]!r}; rename one")
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame) else None


def _read_series(series: nw.Series[Any]) -> list[Any]:
    return [None if is_null else value for value, is_null in zip(series.to_list(), series.is_null(), strict=True)]


def _read_feature(item: Any) -> Mapping[str, Any]:
    """Return the row of a GeoJSON feature, a geometry or a dict."""
    item = item if isinstance(item, shapely.Geometry) else getattr(item, "__geo_interface__", item)
    if item is None or _is_geometry(item):
        return {"geometry": item}
    if item.get("type") != "Feature":
        return dict(item)
    feature_id = {"id": item["id"]} if "id" in item else {}
    return feature_id | dict(item.get("properties") or {}) | {"geometry": item.get("geometry")}


def _is_geometry(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "type" in value and ("coordinates" in value or "geometries" in value)
    return isinstance(value, shapely.Geometry)


def _read_crs(data: Any) -> str | None:
    """Return the CRS that a GeoDataFrame or a GeoJSON dict states, as text that GDAL accepts."""
    if isinstance(data, Mapping):
        member = data.get("crs")
        return member.get("properties", {}).get("name") if isinstance(member, Mapping) else None
    crs = data.crs if hasattr(type(data), "crs") else None  # a pandas column of that name is an attribute too
    return None if crs is None else str(CRS.from_user_input(crs).to_wkt())


def _format_cell(value: object) -> str:
    value = value.item() if isinstance(value, np.number) else value
    if value is None or value != value:
        return ""
    # A column of integers that has missing values becomes float.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _write_table(columns: Mapping[str, Sequence[object]], name: str) -> Path:
    path = TemporaryPath.create(f"{name}.tsv")
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow([*columns, *_PADDING_CELLS])
        writer.writerows([*map(_format_cell, row), *_PADDING_CELLS] for row in zip(*columns.values(), strict=True))
    return path


def _write_features(
    shapes: Sequence[shapely.Geometry | None], attributes: Mapping[str, Sequence[object]], crs: str | None, name: str
) -> Path:
    features = [
        {
            "type": "Feature",
            "geometry": shape.__geo_interface__ if shape else None,
            "properties": {column_name: _format_cell(values[index]) for column_name, values in attributes.items()},
        }
        for index, shape in enumerate(shapes)
    ]
    crs_member = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    path = TemporaryPath.create(f"{name}.geojson")
    path.write_text(json.dumps({"type": "FeatureCollection", **crs_member, "features": features}), "utf-8")
    return path
