"""Writes a prescription as a shapefile or as ISOXML, in a terminal's directory layout, with a preview."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyogrio.raw
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import OutputError
from edge_runtime.core.input_types import PathInput, VectorInput
from edge_runtime.core.strict_model import validate_keywords
from edge_runtime.core.tabular import Tabular, build_columns
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.field.prescription import isoxml
from edge_runtime.field.prescription.antimeridian import convert_to_degrees, split_at_antimeridian
from edge_runtime.field.prescription.computation import compute_prescription
from edge_runtime.field.prescription.polygon_limit import limit_polygon_count, split_at_holes
from edge_runtime.field.prescription.preview import draw_prescription
from edge_runtime.field.prescription.result import Prescription
from edge_runtime.field.prescription.terminals import (
    DEFAULT_LAYOUTS,
    TERMINAL_LAYOUTS,
    FileFormat,
    TerminalLayout,
    TerminalName,
)
from edge_runtime.io.outputs import check_derived_output_paths, stage_outputs
from edge_runtime.mapping.map_file import MapFile, MapInput, to_map_file
from edge_runtime.render.inline_images import encode_inline_image
from edge_runtime.zones.options import ZoneOptions

_SHAPEFILE_NAMES = tuple(f"rx.{suffix}" for suffix in ("shp", "shx", "dbf", "prj", "cpg"))  # short, for old terminals
_FILE_NAMES = {"shapefile": _SHAPEFILE_NAMES, "isoxml": (isoxml.TASK_FILE_NAME, isoxml.GRID_FILE_NAME)}
_PREVIEW_NAME = "rx.png"
_NOT_FIELD_TESTED = DiagnosticType(
    "not-field-tested",
    Severity.NOTE,
    "no terminal has loaded such a file yet, so check the rates and unit on yours before you spread",
)
_UNCONFIRMED_LAYOUT = DiagnosticType(
    "unconfirmed-layout", Severity.NOTE, "the directory layout for {terminal} is from third parties, and is unconfirmed"
)


def list_prescription_paths(output_directory: Path, layout: TerminalLayout) -> list[Path]:
    """Return the paths of the files that a prescription in `layout` has, with the main file first."""
    data_paths = [output_directory / layout.directory / name for name in _FILE_NAMES[layout.format]]
    return [*data_paths, output_directory / _PREVIEW_NAME]


@dataclass(frozen=True, repr=False)
class PrescriptionResult(Prescription, Tabular):
    """A prescription. Its table has the area of each rate in each block.

    Attributes
    ----------
    blocks : list of BlockPrescription
        Each with its `name`, and with the `grid` and the `rates` of its machine cells.
    classes : list of RateClass
        The `rate`, `hectares` and `is_fallback` of all blocks together.
    total : float
        The amount of product, in kg or L.
    diagnostics : tuple of Diagnostic
        The caveats, whose messages are `notes`.
    map_file : MapFile
        The map that it was made from.

    Examples
    --------
    >>> result = spadmap.prescribe("map.tif", cell=4, rates=[120, 80, 40], fallback=80, unit="kg/ha")
    >>> list(result.to_pandas())
    ['block', 'rate', 'hectares', 'is_fallback']
    """

    map_file: MapFile

    def to_dict(self) -> dict[str, list[Any]]:
        """Return a row for each rate of each block."""
        return build_columns(
            {"block": block.name} | rate_class._asdict() for block in self.blocks for rate_class in block.classes
        )

    def __repr__(self) -> str:
        return format_repr(self, f"{len(self.blocks)} block(s)", self.describe_total())

    def _repr_html_(self) -> str:
        return render_card(
            f"Prescription in {self.options.unit}, {self.describe_total()}",
            jpeg=encode_inline_image(draw_prescription(self, self.map_file)),
            columns=self.to_dict(),
            notes=self.notes,
        )


def prescribe(
    map: MapInput,
    out: PathInput | None = None,
    *,
    cell: float,
    unit: Literal["kg/ha", "L/ha"],
    fallback: float,
    rates: Sequence[float] | None = None,
    breaks: Sequence[float] | None = None,
    rule: Literal["sufficiency", "holland-schepers"] | None = None,
    full_rate: float | None = None,
    least_rate: float | None = None,
    unfertilised: float | None = None,
    dead_band: float | None = None,
    reference: VectorInput | int | None = None,
    plots: ZoneOptions | VectorInput | None = None,
    boundary: VectorInput | None = None,
    format: FileFormat | None = None,
    terminal: TerminalName | None = None,
    product: str | None = None,
    max_polygons: int | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> PrescriptionResult:
    """Compute a rate for each machine cell of a map's blocks, as ``spadmap prescribe`` does.

    Parameters
    ----------
    map : MapFile, path or xarray.Dataset
        A georeferenced map.
    out : path, optional
        A directory to write, whose content is to be copied to the root of a USB stick.
    cell : float
        The machine's working width in metres.
    unit : {"kg/ha", "L/ha"}
        Of every rate, which is of the product.
    fallback : float
        The rate for ground that the map cannot rate.
    rates : sequence of float, optional
        One for each class, from the palest to the darkest. Either this or `rule` is required.
    breaks : sequence of float, optional
        The values between those classes. By default, one dead band apart, around each block's typical level.
    rule : {"sufficiency", "holland-schepers"}, optional
        A published rule, in place of `rates`.
    full_rate, least_rate : float, optional
        The rule's rates for a crop that is fully short, and for one that has enough. The latter is 0 by default.
    unfertilised : float, optional
        Holland and Schepers' sufficiency with no nitrogen, 0.7 by default.
    dead_band : float, optional
        Smaller differences get no other rate. By default 5 %, or more for a noisy map.
    reference : str, int, path or geometries, optional
        The well-fertilised crop: a plot's id, ``"COLUMN=VALUE"`` or a strip. By default, each block's best tenth.
    plots : path, data frame, geometries or ZoneOptions, optional
        The plots among which `reference` names the well-fertilised ones.
    boundary : path or geometries, optional
        Each polygon is a block. By default, the blocks that the map shows.
    format : {"shapefile", "isoxml"}, optional
        What the terminal reads. `out` needs this or `terminal`. Without `out`, the default is a shapefile's rates.
    terminal : str, optional
        Selects the format and the directory layout of this terminal, such as "john-deere".
    product : str, optional
        The product's name, such as "urea".
    max_polygons : int, optional
        Of a shapefile, 1000 by default.
    crs, layer, encoding : str, optional
        The CRS, the layer and the text encoding of the vector inputs.
    overwrite : bool
        Whether to replace a previous prescription of the same layout.

    Returns
    -------
    PrescriptionResult
        With its `blocks`, `classes`, `total` and `diagnostics`, whose messages are `notes`.

    Raises
    ------
    InputError
        If the map cannot support the rates that are asked for.
    OutputError
        If the files cannot be written. None of them is then left behind.

    Examples
    --------
    >>> result = spadmap.prescribe(
    ...     "map.tif", "usb", cell=4, rule="sufficiency", full_rate=100, fallback=50, unit="kg/ha", format="isoxml"
    ... )
    >>> result.total >= 0
    True
    """
    if out is None and not terminal:
        format = format or "shapefile"
    settings = validate_keywords(PrescriptionOptions, locals())
    map_file = to_map_file(map)
    zone_options = ZoneOptions.from_argument(plots).with_reference(reference)
    settings = settings.inherit_from(zone_options).with_shared_paths(zone_options.reference)
    settings.require_file("--boundary, --plots or --reference")
    zone_options = zone_options.inherit_from(settings)
    if out is not None:
        _check_output_directory(Path(out), settings.layout)
        output_paths = list_prescription_paths(Path(out), settings.layout)
        check_derived_output_paths(output_paths, [map_file.path], overwrite=overwrite, inputs=settings.list_paths())

    prescription = compute_prescription(map_file, settings, zone_options)
    if settings.layout.format == "shapefile":
        prescription = limit_polygon_count(prescription)
    file_diagnostics = [] if out is None else _write_prescription(Path(out), prescription, map_file)
    diagnostics = (*prescription.diagnostics, *file_diagnostics)
    return PrescriptionResult(prescription.blocks, prescription.options, diagnostics, map_file)


def _write_prescription(output_directory: Path, prescription: Prescription, map_file: MapFile) -> list[Diagnostic]:
    """Write the terminal's files and the preview, and return the diagnostics of those files."""
    settings = prescription.options
    preview_png = draw_prescription(prescription, map_file)
    try:
        with stage_outputs(output_directory) as temp_directory:
            data_directory = temp_directory / settings.layout.directory
            diagnostics = _write_data_files(data_directory, prescription, map_file.path.stem)
            (temp_directory / _PREVIEW_NAME).write_bytes(preview_png)
    except OutputError:
        raise
    except (OSError, DataLayerError, DataSourceError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OutputError(
            f"cannot write the prescription in {output_directory}; is the disk full? ({cause})"
        ) from error
    if settings.terminal and not settings.layout.is_from_manufacturer:
        diagnostics.append(_UNCONFIRMED_LAYOUT(terminal=settings.terminal))
    return [*diagnostics, _NOT_FIELD_TESTED()]


def _check_output_directory(output_directory: Path, layout: TerminalLayout) -> None:
    """Refuse a directory with a prescription in another layout, as a terminal would offer those stale rates too."""
    if output_directory.is_file():
        raise OutputError(f"--out {output_directory} is a file; give a directory")
    main_path, *_ = list_prescription_paths(output_directory, layout)
    for other_layout in (*DEFAULT_LAYOUTS.values(), *TERMINAL_LAYOUTS.values()):
        other_path, *_ = list_prescription_paths(output_directory, other_layout)
        if other_path != main_path and other_path.exists():
            raise OutputError(
                f"--out {output_directory} holds {other_path}, a prescription of another format or terminal; "
                "give another directory"
            )


def _write_data_files(data_directory: Path, prescription: Prescription, field_name: str) -> list[Diagnostic]:
    """Write the files that the terminal reads, and return any diagnostics."""
    data_directory.mkdir(parents=True, exist_ok=True)
    if prescription.options.layout.format == "isoxml":
        return isoxml.write_isoxml(data_directory, prescription, field_name)
    _write_shapefile(data_directory / _SHAPEFILE_NAMES[0], prescription)
    return []


def _write_shapefile(path: Path, prescription: Prescription) -> None:
    outlines: list[shapely.Geometry] = []
    rates: list[float] = []
    for block in prescription.blocks:
        pieces = [(piece, rate) for outline, rate, _ in block.polygons for piece in split_at_holes(outline)]
        pieces_in_degrees = convert_to_degrees([piece for piece, _ in pieces], block, prescription)
        for piece, (_, rate) in zip(pieces_in_degrees, pieces, strict=True):
            outlines.append(_build_feature_outline(piece))
            rates.append(rate)
    options = prescription.options
    columns = {"RATE": np.array(rates), "UNIT": np.full(len(rates), options.unit, object)}
    if options.product:
        columns["PRODUCT"] = np.full(len(rates), options.product, object)
    geometries = shapely.to_wkb(outlines)
    # GDAL reports some failed writes only as warnings, and others not at all, so the files are read back instead.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        values = list(columns.values())
        pyogrio.raw.write(path, geometries, values, list(columns), geometry_type="Polygon", crs="EPSG:4326")
        metadata, _, written_geometries, written_columns = pyogrio.raw.read(path)
    is_complete = metadata["crs"] and written_columns and written_columns[0].tolist() == rates
    if not is_complete or any(geometry is None for geometry in written_geometries):
        raise OSError(f"{path.name} is incomplete")


def _build_feature_outline(polygon: shapely.Geometry) -> shapely.Geometry:
    """Return `polygon`, in degrees, as one valid feature, which has several parts if it crosses 180°."""
    if not polygon.is_valid:  # reprojection can move a vertex across an edge that it touched
        polygon = shapely.make_valid(polygon, method="structure", keep_collapsed=False)
    parts = split_at_antimeridian(polygon)
    return parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)
