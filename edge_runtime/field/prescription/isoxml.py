"""A prescription as an ISO 11783-10 task with a grid of type 2. Version 3.3 reaches the most terminals."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, ParseError, SubElement, indent, parse

import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize, shapes

from edge_runtime import __version__
from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import METRES_PER_DEGREE, WGS84
from edge_runtime.core.scene import Grid
from edge_runtime.field.options import MAX_DESIGNATOR_LENGTH
from edge_runtime.field.prescription.antimeridian import convert_to_degrees, wrap_longitude
from edge_runtime.field.prescription.machine_cells import MAX_CELL_COUNT
from edge_runtime.field.prescription.result import SQUARE_METRES_PER_HECTARE, Prescription

TASK_FILE_NAME = "TASKDATA.XML"
GRID_FILE_NAME = "GRD00001.BIN"
_DEFAULT_PRODUCT = "fertiliser"
# The standard's quantity (DDI), and its integer steps in one of the unit: mg/m², and 0.01 mm³/m².
_QUANTITIES = {"kg/ha": ("0006", 100), "L/ha": ("0001", 10_000)}
_DECIMAL_COUNT = 9  # of a position, which is all that version 4 of the standard allows
# The grid is north-up and the machine cells are not, so each of their sides spans this many grid cells.
_MAX_SUBDIVISION = 8
_MIN_SUBDIVISION = 2
_PREFERRED_CELL_COUNT = 250_000  # 1 MB; no terminal's limit is known
_CELL_GROWTH_FACTOR = 1.02  # per step, until the grid is within MAX_CELL_COUNT
_COARSE_ISOXML_GRID = DiagnosticType(
    "coarse-isoxml-grid",
    Severity.NOTE,
    "to stay within {max_cell_count:,} cells, the ISOXML grid has cells of {cell_size:.2g} m, which blurs the edges "
    "between rates; give --boundary for one field at a time, or a larger --cell",
)
_GRID_CROSSES_ANTIMERIDIAN = DiagnosticType(
    "grid-crosses-antimeridian",
    Severity.NOTE,
    "the grid runs east across 180° of longitude; check that the terminal shows both sides",
)


def write_isoxml(output_directory: Path, prescription: Prescription, field_name: str) -> list[Diagnostic]:
    """Write the task and its grid into `output_directory`, and return any diagnostics."""
    options = prescription.options
    quantity, steps_per_unit = _QUANTITIES[options.unit]
    field_name = "".join(filter(str.isprintable, field_name))[:MAX_DESIGNATOR_LENGTH]
    outlines = [convert_to_degrees(block.outline, block, prescription) for block in prescription.blocks]
    grid = _build_north_up_grid(shapely.total_bounds(outlines), options.cell)
    rates = _rasterise_rates(prescription, grid)
    grid_bytes = np.rint(rates[::-1] * steps_per_unit).astype("<i4").tobytes()  # from the south-west

    root = Element(
        "ISO11783_TaskData",
        VersionMajor="3",
        VersionMinor="3",
        ManagementSoftwareManufacturer="spadmap",
        ManagementSoftwareVersion=__version__,
        DataTransferOrigin="1",
    )
    # Some terminals hide a task that has no customer and farm.
    SubElement(root, "CTR", A="CTR1", B="spadmap")
    SubElement(root, "FRM", A="FRM1", B="spadmap", I="CTR1")
    area = round(sum(rate_class.hectares for rate_class in prescription.classes) * SQUARE_METRES_PER_HECTARE)
    _add_boundary(SubElement(root, "PFD", A="PFD1", C=field_name, D=str(area), E="CTR1", F="FRM1"), outlines)
    SubElement(root, "PDT", A="PDT1", B=options.product or _DEFAULT_PRODUCT)
    task = SubElement(root, "TSK", A="TSK1", B=field_name, C="CTR1", D="FRM1", E="PFD1", G="1", H="2", I="2", J="3")
    for code, designator, rate in (("1", "grid", 0), ("2", "fallback", options.fallback), ("3", "outside", 0)):
        zone = SubElement(task, "TZN", A=code, B=designator)
        SubElement(zone, "PDV", A=quantity, B=str(round(rate * steps_per_unit)), C="PDT1", E="VPN1")
    _add_grid(task, grid, len(grid_bytes))
    SubElement(root, "VPN", A="VPN1", B="0", C=f"{1 / steps_per_unit:.4f}", D="1", E=options.unit)
    indent(root)
    ElementTree(root).write(output_directory / TASK_FILE_NAME, "UTF-8", xml_declaration=True)
    (output_directory / GRID_FILE_NAME).write_bytes(grid_bytes)

    diagnostics = []
    if (grid_cell_size := grid.pixel_size or 0) > options.cell / _MIN_SUBDIVISION:
        diagnostics.append(_COARSE_ISOXML_GRID(max_cell_count=MAX_CELL_COUNT, cell_size=grid_cell_size))
    west, _, east, _ = shapely.total_bounds(outlines)
    if wrap_longitude(west) > wrap_longitude(east):
        diagnostics.append(_GRID_CROSSES_ANTIMERIDIAN())
    return diagnostics


def read_isoxml(task_path: Path) -> tuple[list[tuple[shapely.Geometry, float]], str, str]:
    """Return the (outline in degrees, rate) pairs, the unit and the product of a task that `write_isoxml` wrote.

    The grid has the rate 0 outside the field too, so ground with that rate is omitted.

    Raises
    ------
    InputError
        If the task or its grid is missing or malformed.
    """
    try:
        attributes = {element.tag: element.attrib for element in parse(task_path).iter()}
        south, west, height, width, column_count, row_count = (float(attributes["GRD"][name]) for name in "ABCDEF")
        steps = np.fromfile(task_path.with_name(GRID_FILE_NAME), "<i4").reshape(int(row_count), int(column_count))
        unit = attributes["VPN"]["E"]
        _, steps_per_unit = _QUANTITIES[unit]
        product = attributes["PDT"]["B"]
    except (OSError, ParseError, KeyError, ValueError) as error:
        raise InputError(f"{task_path}: not a task that spadmap prescribe wrote ({error!r})") from None
    regions = shapes(steps, steps > 0, transform=Affine(width, 0, west, 0, height, south))
    return [(shapely.geometry.shape(shape), value / steps_per_unit) for shape, value in regions], unit, product


def _build_north_up_grid(bounds: np.ndarray, machine_cell_size: float) -> Grid:
    """Return a grid in degrees over `bounds`, whose corner and steps have `_DECIMAL_COUNT` decimals."""
    west, south, east, north = bounds.tolist()
    west, south = (math.floor(edge * 10**_DECIMAL_COUNT) / 10**_DECIMAL_COUNT for edge in (west, south))
    longitude_scale = math.cos(math.radians((south + north) / 2))
    area = (east - west) * longitude_scale * (north - south) * METRES_PER_DEGREE**2
    cell_size = max(math.sqrt(area / _PREFERRED_CELL_COUNT), machine_cell_size / _MAX_SUBDIVISION)
    cell_size = min(cell_size, machine_cell_size / _MIN_SUBDIVISION)
    while True:
        height = round(cell_size / METRES_PER_DEGREE, _DECIMAL_COUNT)
        width = round(height / longitude_scale, _DECIMAL_COUNT)
        row_count = math.ceil((north - south) / height)
        column_count = math.ceil((east - west) / width)
        if row_count * column_count <= MAX_CELL_COUNT:
            transform = Affine(width, 0, west, 0, -height, south + row_count * height)
            return Grid((row_count, column_count), WGS84, transform, cell_size)
        cell_size *= _CELL_GROWTH_FACTOR


def _rasterise_rates(prescription: Prescription, grid: Grid) -> np.ndarray:
    """Return the rate at the centre of each cell of `grid`, which is 0 outside every block."""
    features: list[tuple[shapely.Geometry, float]] = []
    for block in prescription.blocks:
        outlines = convert_to_degrees([polygon.outline for polygon in block.polygons], block, prescription)
        features += zip(outlines, (polygon.rate for polygon in block.polygons), strict=True)
    return np.asarray(rasterize(features, grid.shape, transform=grid.transform, dtype="float64"))


def _add_grid(task: Element, grid: Grid, byte_count: int) -> None:
    assert grid.transform is not None
    west, south = grid.transform @ (0, grid.shape[0])
    SubElement(
        task,
        "GRD",
        A=_format_degrees(south),
        B=_format_degrees(wrap_longitude(west)),
        C=_format_degrees(-grid.transform.e),
        D=_format_degrees(grid.transform.a),
        E=str(grid.shape[1]),
        F=str(grid.shape[0]),
        G=Path(GRID_FILE_NAME).stem,
        H=str(byte_count),
        I="2",
        J="1",
    )


def _add_boundary(field: Element, outlines: list[shapely.Geometry]) -> None:
    for polygon in shapely.get_parts(outlines):
        polygon_element = SubElement(field, "PLN", A="1")
        for ring_index, ring in enumerate(shapely.get_rings(polygon)):
            line = SubElement(polygon_element, "LSG", A="2" if ring_index else "1")
            for longitude, latitude in shapely.get_coordinates(ring):
                SubElement(
                    line, "PNT", A="2", C=_format_degrees(latitude), D=_format_degrees(wrap_longitude(longitude))
                )


def _format_degrees(degrees: float) -> str:
    return f"{degrees:.{_DECIMAL_COUNT}f}"
