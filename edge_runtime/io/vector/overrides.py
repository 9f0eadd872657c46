"""The rules that decide whether --crs and --encoding apply to a vector file."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError

from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import is_local_crs
from edge_runtime.io.tables.files import MAX_BYTES
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.io.text import check_file

log = logging.getLogger(__name__)
_DEGREE_LIMITS = (181, 90, 181, 90)  # in the order of a geometry's bounds; a field may extend past the antimeridian


def parse_crs(text: str | None) -> CRS | None:
    """Return the CRS that --crs gives. A bare number is an EPSG code."""
    if not text:
        return None
    try:
        return CRS.from_user_input(int(text) if text.isdecimal() else text)
    except CRSError, ValueError:
        raise InputError(f"--crs {text!r} is not known; give one such as EPSG:32611") from None


def select_crs(
    path: Path, shapes: list[shapely.Geometry], file_crs: CRS | None, option_crs: CRS | None, is_shared: bool
) -> CRS | None:
    """Return the CRS of `shapes`.

    `option_crs` overrides `file_crs`, unless the command has other files (`is_shared`) for which it may be meant. It
    then overrides only a local CRS, or one that the coordinates contradict.
    """
    if not (file_crs and option_crs and is_shared) or file_crs == option_crs or is_local_crs(file_crs):
        return option_crs or file_crs
    are_degrees = not exceeds_degrees(shapely.bounds(shapes)).any()
    if file_crs.is_geographic != are_degrees:
        return option_crs
    log.warning("note: %s states its own CRS, so --crs does not apply to it", path.name)
    return file_crs


def check_degrees(table: TextTable, shapes: np.ndarray, crs: CRS | None) -> None:
    """Raise an InputError if `crs` is geographic, and a row's coordinates are out of range."""
    if not (crs and crs.is_geographic):
        return
    bounds = shapely.bounds(shapes)
    for row in np.flatnonzero(exceeds_degrees(bounds)):
        west, south, east, north = bounds[row]
        remedy = "give their --crs" if exceeds_degrees([south, west, north, east]) else "the two look swapped"
        raise InputError(
            f"{table.path}, row {table.line_numbers[row]}: {west:g}, {south:g} is no longitude and latitude; {remedy}"
        )


def exceeds_degrees(bounds: Any) -> Any:
    """Return whether each (west, south, east, north) of `bounds` is outside the range of degrees."""
    return (np.abs(bounds) > _DEGREE_LIMITS).any(axis=-1)


def select_encoding(path: Path, encoding: str | None, is_shared: bool) -> str | None:
    """Return `encoding`, or None if it may be meant for another file (`is_shared`) and `path` shows its own."""
    if not (encoding and is_shared):
        return encoding
    if path.suffix.lower() == ".shp":
        return None if path.with_suffix(".cpg").exists() else encoding
    check_file(path, MAX_BYTES)
    try:
        path.read_bytes().decode("utf-8")
    except UnicodeDecodeError:
        return encoding
    return "utf-8"
