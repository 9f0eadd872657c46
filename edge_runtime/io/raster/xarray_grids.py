"""Converts between a `Grid` and the coordinates of an xarray object, in the conventions of CF and rioxarray."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.errors import CRSError

from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Grid

_GRID_MAPPING = "spatial_ref"
_SPATIAL_DIMENSIONS = (("y", "x"), ("latitude", "longitude"), ("lat", "lon"), ("row", "column"))
_ROTATED_COORDINATES = ("xc", "yc")
_SPACING_TOLERANCE_PIXELS = 0.05  # as between the band files of one mosaic
_ROUNDING_TOLERANCE_PIXELS = 1e-4  # float64 coordinates in degrees are exact to about 1e-6 of a centimetre pixel


def is_xarray(data: object) -> bool:
    """Return whether `data` is an xarray object, without importing xarray."""
    return hasattr(data, "coords") and hasattr(data, "dims")


def build_coordinates(grid: Grid, captured_at: datetime | None = None) -> dict[str, Any]:
    """Return the pixel centres and the grid mapping of `grid`, as the `coords` of an array with dimensions y and x.

    A rotated grid has the 2-D coordinates xc and yc. A grid without a transform is in pixels. `captured_at` becomes the
    scalar coordinate `time`, in UTC.
    """
    transform = grid.transform or Affine.identity()
    rows, columns = (np.arange(length) + 0.5 for length in grid.shape)
    attributes = {"GeoTransform": " ".join(map(repr, transform.to_gdal()))}
    if grid.crs:
        attributes["crs_wkt"] = attributes["spatial_ref"] = grid.crs.to_wkt()
    coordinates: dict[str, Any] = {_GRID_MAPPING: ((), 0, attributes)}
    if captured_at:
        coordinates["time"] = np.datetime64(captured_at.astimezone(UTC).replace(tzinfo=None), "us")
    if transform.b or transform.d:
        centres = (
            np.add.outer(transform.b * rows + transform.c, transform.a * columns),
            np.add.outer(transform.e * rows + transform.f, transform.d * columns),
        )
        return coordinates | {
            name: (("y", "x"), values) for name, values in zip(_ROTATED_COORDINATES, centres, strict=True)
        }
    return coordinates | {"x": transform.c + transform.a * columns, "y": transform.f + transform.e * rows}


def build_variable_encoding() -> dict[str, object]:
    """Return the `encoding` of a float variable whose coordinates are from `build_coordinates`."""
    return {"grid_mapping": _GRID_MAPPING, "_FillValue": np.nan}


def find_spatial_dimensions(array: Any) -> tuple[str, str]:
    """Return the names of the row and column dimensions of `array`. Raise `InputError` if they are not known."""
    for names in _SPATIAL_DIMENSIONS:
        if set(names) <= set(array.dims):
            return names
    raise InputError(f"expected the dimensions y and x, got {tuple(array.dims)}; rename them")


def read_times(data: Any) -> list[datetime | None]:
    """Return the values of the coordinate `time` of `data` in UTC, with None for NaT. Without one, return []."""
    coordinate = data.coords.get("time")
    if coordinate is None or coordinate.dtype.kind != "M":
        return []
    timestamps = coordinate.values.astype("datetime64[us]").ravel().tolist()
    return [timestamp and timestamp.replace(tzinfo=UTC) for timestamp in timestamps]


def read_time(data: Any) -> datetime | None:
    """Return the coordinate `time` of `data` in UTC, or None unless it is one valid time."""
    times = read_times(data)
    return times[0] if len(times) == 1 else None


def read_stored_transform(array: Any) -> Affine:
    """Return the transform in the grid mapping of `array`, which xarray does not update when it slices or averages."""
    text = _get_mapping_attributes(array).get("GeoTransform")
    return Affine.from_gdal(*map(float, text.split())) if text else Affine.identity()


def read_grid(array: Any) -> Grid:
    """Return the grid of the DataArray `array`, from its coordinates and its grid mapping.

    Raises
    ------
    InputError
        If the coordinates are not evenly spaced, or the CRS is invalid.
    """
    y_name, x_name = find_spatial_dimensions(array)
    shape = array.sizes[y_name], array.sizes[x_name]
    crs = _read_crs(array)
    stored_transform = read_stored_transform(array)
    if not crs and stored_transform.is_identity:
        return Grid(shape)
    x_name, y_name = _ROTATED_COORDINATES if set(_ROTATED_COORDINATES) <= set(array.coords) else (x_name, y_name)
    if x_name in array.coords and y_name in array.coords:
        return Grid.from_georeference(shape, crs, _fit_transform(array, x_name, y_name, stored_transform))
    if stored_transform.is_identity:
        raise InputError("it has a CRS, but neither x and y coordinates nor a transform; assign them")
    return Grid.from_georeference(shape, crs, stored_transform)


def _get_mapping_attributes(array: Any) -> dict[str, Any]:
    name = array.encoding.get("grid_mapping") or array.attrs.get("grid_mapping")
    names = [name] if name in array.coords else list(array.coords)
    attribute_sets = (array.coords[candidate].attrs for candidate in names)
    return next((attrs for attrs in attribute_sets if attrs.keys() & {"GeoTransform", "crs_wkt", "spatial_ref"}), {})


def _read_crs(array: Any) -> CRS | None:
    attributes = _get_mapping_attributes(array)
    text = attributes.get("spatial_ref") or attributes.get("crs_wkt") or array.attrs.get("crs")
    try:
        return CRS.from_user_input(text) if text else None
    except CRSError:
        raise InputError(f"the CRS {text!r} is not known; set one with rio.write_crs") from None


def _fit_transform(array: Any, x_name: str, y_name: str, stored_transform: Affine) -> Affine:
    """Return the transform of the coordinates. Where they agree with `stored_transform`, its exact terms are kept."""
    sizes = {name: array.sizes[name] for name in find_spatial_dimensions(array)}
    x, y = (array.coords[name].variable.set_dims(sizes).values for name in (x_name, y_name))
    row_count, column_count = x.shape
    # The first row and the first column determine an affine grid.
    rows = np.concatenate([np.zeros(column_count, int), np.arange(row_count)])
    columns = np.concatenate([np.arange(column_count), np.zeros(row_count, int)])
    centres = x[rows, columns].astype(float), y[rows, columns].astype(float)

    def compute_max_error(transform: Affine) -> float:
        if transform.is_degenerate:
            return np.inf
        return float(np.abs(np.subtract(~transform @ centres, (columns + 0.5, rows + 0.5))).max())

    def anchor_transform(a: float, b: float, d: float, e: float) -> Affine:
        return Affine(a, b, centres[0][0], d, e, centres[1][0]) @ Affine.translation(-0.5, -0.5)

    cropped = anchor_transform(stored_transform.a, stored_transform.b, stored_transform.d, stored_transform.e)
    for transform in (stored_transform, cropped):
        if compute_max_error(transform) < _ROUNDING_TOLERANCE_PIXELS:
            return transform
    column_steps = [(float(values[0, -1]) - float(values[0, 0])) / max(column_count - 1, 1) for values in (x, y)]
    row_steps = [(float(values[-1, 0]) - float(values[0, 0])) / max(row_count - 1, 1) for values in (x, y)]
    transform = anchor_transform(column_steps[0], row_steps[0], column_steps[1], row_steps[1])
    if not compute_max_error(transform) < _SPACING_TOLERANCE_PIXELS:
        raise InputError(f"the coordinates {x_name} and {y_name} are not evenly spaced; resample to a regular grid")
    return transform
