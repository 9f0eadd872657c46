"""Writes plots.gpkg: the layer `plots` with each outline's latest figures, and the table `figures` with all."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyogrio.raw
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from edge_runtime.core.errors import OutputError
from edge_runtime.zones.plots import Plots

type Row = Mapping[str, Any]

_RESERVED_NAMES = ("fid", "geom")  # a GeoPackage's own columns


def write_geopackage(path: Path, plots: Plots, rows: Sequence[Row]) -> None:
    """Write the outlines of `plots`, which are in degrees, and `rows`, which are oldest first and have their `id`."""
    latest_rows = {row["id"]: row for row in rows}
    shapes = [location and location.geometry for location in plots.locations]
    try:
        _write_layer(path, "plots", [latest_rows.get(plot_id, {"id": plot_id}) for plot_id in plots.ids], shapes)
        _write_layer(path, "figures", rows, None)
    except (DataLayerError, DataSourceError) as error:
        raise OutputError(f"cannot write {path}; is the disk full? ({error})") from error


def _write_layer(path: Path, layer: str, rows: Sequence[Row], shapes: Sequence[shapely.Geometry] | None) -> None:
    # SQLite compares column names without their letter case.
    columns: dict[str, tuple[str, np.ndarray]] = {}
    for name in dict.fromkeys(chain.from_iterable(rows)):
        column_name = name
        while column_name.lower() in (*columns, *_RESERVED_NAMES):
            column_name = f"plot_{column_name}"
        columns[column_name.lower()] = column_name, _build_column([row.get(name) for row in rows])
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapes) if shapes else None,
        [values for _, values in columns.values()],
        [name for name, _ in columns.values()],
        layer=layer,
        geometry_type="MultiPolygon" if shapes else None,
        crs="EPSG:4326" if shapes else None,
        promote_to_multi=True,
    )


def _build_column(values: list[Any]) -> np.ndarray:
    """Return `values` as text if any is, and otherwise as floats, of which NaN is written as NULL."""
    return np.array(values, object if str in map(type, values) else float)
