"""A prescription's rates on the grid of a map, from a `Prescription` or from the files that `prescribe` wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.diagnostics import Diagnostic
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.geodesy import WGS84, apply_affine, compute_metric_transform
from edge_runtime.core.input_types import PathInput
from edge_runtime.field.prescription import isoxml
from edge_runtime.field.prescription.antimeridian import convert_to_degrees
from edge_runtime.field.prescription.files import list_prescription_paths
from edge_runtime.field.prescription.result import SQUARE_METRES_PER_HECTARE, Prescription
from edge_runtime.field.prescription.terminals import DEFAULT_LAYOUTS, TERMINAL_LAYOUTS
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import Location, VectorFile, project_locations
from edge_runtime.mapping.map_file import MapFile


class RateArea(NamedTuple):
    """Ground that gets one rate. `outline` is in the pixels of the map."""

    outline: shapely.Geometry
    rate: float
    hectares: float
    is_fallback: bool


class RateMap(NamedTuple):
    """The rates of a prescription, in `unit`. Files store no diagnostics, and do not mark the fallback."""

    areas: Sequence[RateArea]
    unit: str
    product: str
    diagnostics: Sequence[Diagnostic] = ()


def build_rate_map(prescription: Prescription | PathInput, map_file: MapFile) -> RateMap:
    """Return `prescription`, or the one in that directory, on the grid of `map_file`.

    Raises
    ------
    InputError
        If the directory has no prescription, or the prescription does not overlap the map.
    """
    if isinstance(prescription, Prescription):
        polygons = [(block, polygon) for block in prescription.blocks for polygon in block.polygons]
        features = [
            (convert_to_degrees(polygon.outline, block, prescription), polygon.rate) for block, polygon in polygons
        ]
        fallback_flags = [polygon.is_fallback for _, polygon in polygons]
        rate_map = RateMap((), prescription.options.unit, prescription.options.product or "", prescription.diagnostics)
    else:
        features, unit, product = _read_rate_features(Path(prescription))
        fallback_flags = [False] * len(features)
        rate_map = RateMap((), unit, product)
    with prefix_errors(map_file.path):
        outlines = project_locations([Location(shape, WGS84, None) for shape, _ in features], map_file.grid)
    if not shapely.intersects(outlines, shapely.box(0, 0, *map_file.grid.shape[::-1])).any():
        raise InputError(f"--prescription does not overlap {map_file.path}; expected one of the same field")
    square_metres = shapely.area(apply_affine(np.array(outlines, object), compute_metric_transform(map_file.grid)))
    areas = [
        RateArea(outline, rate, area / SQUARE_METRES_PER_HECTARE, is_fallback)
        for outline, (_, rate), area, is_fallback in zip(outlines, features, square_metres, fallback_flags, strict=True)
        if outline
    ]
    return rate_map._replace(areas=areas)


def _read_rate_features(directory: Path) -> tuple[list[tuple[shapely.Geometry, float]], str, str]:
    """Return the (outline in degrees, rate) pairs of the prescription in `directory`, its unit and its product."""
    for layout in (*DEFAULT_LAYOUTS.values(), *TERMINAL_LAYOUTS.values()):
        path, *_ = list_prescription_paths(directory, layout)
        if path.is_file():
            return isoxml.read_isoxml(path) if layout.format == "isoxml" else _read_shapefile(path)
    raise InputError(
        f"--prescription {directory} has no rx.shp or {isoxml.TASK_FILE_NAME}; expected the --out directory of "
        "spadmap prescribe"
    )


def _read_shapefile(path: Path) -> tuple[list[tuple[shapely.Geometry, float]], str, str]:
    vector_file = VectorFile.from_path(path, VectorFileOptions())
    table = vector_file.table
    rates = table.parse_numbers(table.require_column("RATE"))
    if not np.isfinite(rates).all():
        raise InputError(f"{path}: a polygon has an empty RATE; expected a number")
    product_column = table.find_column("PRODUCT")
    product = "" if product_column is None else table.get_texts(product_column)[0]
    features = list(zip(vector_file.shapes or (), rates.tolist(), strict=True))
    return features, table.get_texts(table.require_column("UNIT"))[0], product
