"""Finds blocks, rows, trees and trial plots in an image or a map, and writes them as GeoJSON with a preview."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import shapely

from edge_runtime.core.diagnostics import Diagnostic, format_diagnostics
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.geodesy import apply_affine, convert_shapes_to_degrees
from edge_runtime.core.input_types import PathInput, TableInput, VectorInput
from edge_runtime.core.scene import Scene
from edge_runtime.core.strict_model import validate_keywords
from edge_runtime.core.tabular import Tabular, build_columns
from edge_runtime.io.outputs import check_derived_output_paths, check_suffix, get_preview_path, stage_outputs
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.io.vector.geojson import build_feature_collection, write_geojson
from edge_runtime.mapping.boundary import BoundedScene
from edge_runtime.mapping.map_file import PREVIEW_SIZE, MapFile, MapInput, is_xarray_map, to_map_file
from edge_runtime.mapping.preview import compute_preview_shape
from edge_runtime.mapping.scenes import ImageInput, list_image_paths, list_items, open_image_argument
from edge_runtime.render import drawing
from edge_runtime.render.decorations import add_scale_bar_and_north_arrow
from edge_runtime.render.inline_images import encode_inline_image
from edge_runtime.render.outlines import extract_rings, label_outlines
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG
from edge_runtime.zones.detection.canopy import Canopy, CanopyReader
from edge_runtime.zones.options import BlockOptions, GridOptions, RowOptions, TreeOptions
from edge_runtime.zones.planting_plots import build_block_plots, build_row_plots, build_tree_plots
from edge_runtime.zones.trial_grid import Plot, PlotLayout, build_trial_plots

type PlotSource = ImageInput | MapInput

_PLANT_COLOUR = (120, 190, 140)
_MIN_PLANT_COVER = 0.5  # of a cell, for it to be drawn in _PLANT_COLOUR


@dataclass(frozen=True, repr=False)
class PlotResults(Tabular):
    """Outlines with their attributes. Every function that takes plots or a boundary takes them too.

    Attributes
    ----------
    outlines : list of shapely geometry
        Each plot's polygon, in degrees of longitude and latitude.
    columns : list of dict
        Each plot's attributes, by column name.
    diagnostics : tuple of Diagnostic
        The findings about the detection or the layout.

    Examples
    --------
    >>> trees = spadmap.find_trees("map.tif")
    >>> len(spadmap.zone_table("map.tif", trees)) == len(trees.outlines) == len(trees.to_pandas())
    True
    """

    outlines: list[shapely.Geometry]
    columns: list[dict[str, object]]
    diagnostics: tuple[Diagnostic, ...]
    _draw_preview: Callable[[], bytes] | None = field(default=None, compare=False)

    @property
    def notes(self) -> list[str]:
        """The message of each diagnostic."""
        return list(format_diagnostics(self.diagnostics))

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        """The content of the GeoJSON file, as for ``GeoDataFrame.from_features``."""
        return build_feature_collection(zip(self.outlines, self.columns, strict=True))

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the attributes by column, and the outlines in the column `geometry`."""
        return build_columns(self.columns) | {"geometry": list(self.outlines)}

    def __repr__(self) -> str:
        return format_repr(self, f"{len(self.outlines):,} outlines")

    def _repr_html_(self) -> str:
        jpeg = encode_inline_image(self._draw_preview()) if self._draw_preview else None
        return render_card(
            f"{len(self.outlines):,} outlines", jpeg=jpeg, columns=build_columns(self.columns), notes=self.notes
        )


def find_trees(
    inputs: PlotSource,
    out: PathInput | None = None,
    image_options: InputOptions | None = None,
    *,
    spacing: float | None = None,
    previous: VectorInput | None = None,
    boundary: VectorInput | None = None,
    weeds: Literal["auto", "keep"] | None = None,
    cloud_shadow: Literal["auto", "keep"] | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> PlotResults:
    """Detect and outline the trees and hedges, as ``spadmap plots --trees`` does.

    Parameters
    ----------
    inputs : MapFile, Scene, xarray object, path or sequence of paths
        A georeferenced map, or one georeferenced image.
    out : path, optional
        A ``.geojson`` file to write, with a PNG preview of the same stem.
    image_options : InputOptions, optional
        How to open an image.
    spacing : float, optional
        Cuts a hedge, whose crowns do not show, into trees this many metres apart.
    previous : path, PlotResults or geometries, optional
        Trees that were found earlier, whose ids are kept.
    boundary : path or geometries, optional
        Its polygons are the blocks. By default, they are found from roads and rows.
    weeds, cloud_shadow : {"auto", "keep"}, optional
        In an image, "keep" counts the vegetation between crowns or rows as crop, or takes a wide shadow as it is.
    crs, layer, encoding : str, optional
        The CRS, the layer and the text encoding of the vector inputs.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    PlotResults
        An outline for each tree or hedge, with the columns `tree`, `kind`, `area_m2`, `block` and `cut`.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, no crown is found, or an output exists and `overwrite` is false.

    Examples
    --------
    >>> trees = spadmap.find_trees("map.tif")
    >>> list(trees.columns[0])[:3]
    ['tree', 'kind', 'area_m2']
    >>> same_trees = spadmap.find_trees("later.tif", "trees.geojson", previous=trees)
    """
    return _detect_and_write_plots(
        build_tree_plots, validate_keywords(TreeOptions, locals()), inputs, out, image_options, overwrite
    )


def find_rows(
    inputs: PlotSource,
    out: PathInput | None = None,
    image_options: InputOptions | None = None,
    *,
    segment: float | None = None,
    previous: VectorInput | None = None,
    boundary: VectorInput | None = None,
    weeds: Literal["auto", "keep"] | None = None,
    cloud_shadow: Literal["auto", "keep"] | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> PlotResults:
    """Detect the rows and cut them into segments, as ``spadmap plots --rows`` does.

    Parameters
    ----------
    inputs : MapFile, Scene, xarray object, path or sequence of paths
        A georeferenced map, or one georeferenced image.
    out : path, optional
        A ``.geojson`` file to write, with a PNG preview of the same stem.
    image_options : InputOptions, optional
        How to open an image.
    segment : float, optional
        The approximate length of a segment in metres, 5 by default.
    previous : path, PlotResults or geometries, optional
        Segments that were found earlier, whose ids are kept.
    boundary, weeds, cloud_shadow, crs, layer, encoding : optional
        As for `find_trees`.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    PlotResults
        An outline for each segment, with the columns `id`, `block`, `row` and `segment`.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, no row is found, the segments of `previous` are not on the rows, or
        an output exists and `overwrite` is false.

    Examples
    --------
    >>> segments = spadmap.find_rows("vineyard.tif", segment=4)
    >>> list(segments.columns[0])
    ['id', 'block', 'row', 'segment']
    """
    return _detect_and_write_plots(
        build_row_plots, validate_keywords(RowOptions, locals()), inputs, out, image_options, overwrite
    )


def write_blocks(
    inputs: PlotSource,
    out: PathInput | None = None,
    image_options: InputOptions | None = None,
    *,
    boundary: VectorInput | None = None,
    weeds: Literal["auto", "keep"] | None = None,
    cloud_shadow: Literal["auto", "keep"] | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> PlotResults:
    """Detect and outline the blocks, each of which is one crop, as ``spadmap plots --blocks`` does.

    Parameters
    ----------
    inputs : MapFile, Scene, xarray object, path or sequence of paths
        A georeferenced map, or one georeferenced image.
    out : path, optional
        A ``.geojson`` file to write, with a PNG preview of the same stem.
    image_options : InputOptions, optional
        How to open an image.
    boundary, weeds, cloud_shadow, crs, layer, encoding : optional
        As for `find_trees`.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    PlotResults
        An outline for each block, with the columns `id`, `block`, `area_m2`, `row_direction` (degrees clockwise from
        north) and `row_spacing_m`. The last two are None for a block without rows.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, no block is found, or an output exists and `overwrite` is false.

    Examples
    --------
    >>> [block["id"] for block in spadmap.write_blocks("map.tif").columns]
    ['B1']
    """
    return _detect_and_write_plots(
        build_block_plots, validate_keywords(BlockOptions, locals()), inputs, out, image_options, overwrite
    )


def grid_plots(
    inputs: PlotSource,
    out: PathInput | None = None,
    rows: int | None = None,
    columns: int | None = None,
    image_options: InputOptions | None = None,
    *,
    corners: VectorInput,
    buffer: float | None = None,
    serpentine: bool = False,
    design: TableInput | None = None,
    id: str | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> PlotResults:
    """Lay out a trial's plots between its four corners, as ``spadmap plots --grid`` does.

    Parameters
    ----------
    inputs : MapFile, Scene, xarray object, path or sequence of paths
        A georeferenced map, or one georeferenced image.
    out : path, optional
        A ``.geojson`` file to write, with a PNG preview of the same stem.
    rows, columns : int
        The number of rows of plots, and of plots in each row. Both are required.
    image_options : InputOptions, optional
        How to open an image.
    corners : path, data frame or geometries
        Four points, of which the first two are the ends of row 1.
    buffer : float, optional
        The width in metres to exclude along each plot's edge.
    serpentine : bool
        Whether every second row is numbered backwards.
    design : path or data frame, optional
        A table to join to the plots.
    id : str, optional
        The column of plot numbers in `design`, or its ``ROW,COLUMN`` columns. By default, they are found.
    crs, layer, encoding : str, optional
        The CRS, the layer and the text encoding of the vector inputs.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    PlotResults
        An outline for each plot, with the columns `plot`, `row` and `column`, and those of `design`.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, the corners are not on the image, `design` does not match the grid, or
        an output exists and `overwrite` is false.

    Examples
    --------
    >>> design = {"plot": [1, 2, 3, 4], "nitrogen": [0, 60, 120, 180]}
    >>> plots = spadmap.grid_plots("map.tif", rows=2, columns=2, corners="corners.csv", design=design)
    >>> list(plots.to_pandas())
    ['plot', 'row', 'column', 'nitrogen', 'geometry']
    """
    settings = validate_keywords(GridOptions, locals())
    if rows is None or columns is None:
        raise InputError(f"rows and columns are both required, got rows={rows} and columns={columns}")
    items = list_items(inputs)
    output_path = _check_output_path(items, out, settings, overwrite)
    reader = _open_reader(items, image_options)
    with prefix_errors(_get_source_name(items, reader)):
        canopy = reader.read_canopy(0, PREVIEW_SIZE**2)
    plots, diagnostics = build_trial_plots(rows, columns, settings, canopy.grid, reader.source.grid.crs)
    return _build_results(plots, canopy, output_path, diagnostics)


def _detect_and_write_plots[Options: BlockOptions](
    build_plots: Callable[[CanopyReader, Options], PlotLayout],
    settings: Options,
    inputs: PlotSource,
    out: PathInput | None,
    image_options: InputOptions | None,
    overwrite: bool,
) -> PlotResults:
    items = list_items(inputs)
    output_path = _check_output_path(items, out, settings, overwrite)
    settings.require_file("--boundary or --previous")
    reader = _open_reader(items, image_options, settings)
    reader = replace(reader, weeds=settings.weeds, cloud_shadow=settings.cloud_shadow)
    with prefix_errors(_get_source_name(items, reader)):
        plots, diagnostics = build_plots(reader, settings)
        canopy = reader.overview
    outlines = apply_affine(np.array([outline for outline, _ in plots], object), ~canopy.transform)
    cell_plots = list(zip(outlines, (columns for _, columns in plots), strict=True))
    return _build_results(cell_plots, canopy, output_path, [*reader.diagnostics, *diagnostics])


def _check_output_path(
    items: Sequence[object], out: PathInput | None, settings: BlockOptions | GridOptions, overwrite: bool
) -> Path | None:
    """Check that the outputs replace none of the input `items`, and return `out` as a path."""
    if out is None:
        return None
    output_path = Path(out)
    check_suffix(output_path, ".geojson")
    paths = list_image_paths(items) + [item.path for item in items if isinstance(item, MapFile)]
    check_derived_output_paths(
        [output_path, get_preview_path(output_path)], paths, overwrite=overwrite, inputs=settings.list_paths()
    )
    return output_path


def _is_map(item: object) -> bool:
    if not isinstance(item, str | PathLike):
        return isinstance(item, MapFile) or is_xarray_map(item)
    path = Path(item)
    return path.is_file() and path.suffix.lower() in TIFF_SUFFIXES and SUMMARY_TAG in RasterFile(path).tags


def _get_source_name(items: Sequence[object], reader: CanopyReader) -> object:
    """Return what names the input in an error: its path, or the source of data in memory."""
    if isinstance(reader.source, MapFile):
        return reader.source.path
    return items[0] if isinstance(items[0], str | PathLike) else reader.source.metadata.source


def _open_reader(
    items: Sequence[Any], image_options: InputOptions | None, settings: BlockOptions | None = None
) -> CanopyReader:
    """Open a map or an image. The crop mask of an image is fitted to the pixels inside `settings.boundary` alone."""
    options = image_options or InputOptions()
    is_map = bool(items) and _is_map(items[0])
    sources: Sequence[MapFile | Scene] = (
        list(map(to_map_file, items)) if is_map else open_image_argument(items, options)
    )
    if len(sources) > 1:
        raise InputError(f"the input holds {len(sources)} scenes; give one")
    source = sources[0]
    if settings and settings.boundary and isinstance(source, Scene):
        source = BoundedScene(source, settings.boundary, settings)
    return CanopyReader(source, options.threads)


def _build_results(
    plots: Sequence[Plot], canopy: Canopy, output_path: Path | None, diagnostics: Sequence[Diagnostic]
) -> PlotResults:
    """Return `plots`, whose outlines are in the cells of `canopy`, and write them if there is an `output_path`."""
    outlines = np.array([outline for outline, _ in plots], object)
    columns = [plot_columns for _, plot_columns in plots]
    draw_preview = partial(_draw_plots, outlines, columns, canopy)
    results = PlotResults(
        list(convert_shapes_to_degrees(outlines, canopy.grid)), columns, tuple(diagnostics), draw_preview
    )
    if output_path:
        with stage_outputs(output_path.parent) as temp_directory:
            write_geojson(temp_directory / output_path.name, zip(results.outlines, columns, strict=True))
            get_preview_path(temp_directory / output_path.name).write_bytes(draw_preview())
    return results


def _draw_plots(outlines: np.ndarray, columns: list[dict[str, object]], canopy: Canopy) -> bytes:
    colours = np.array([drawing.BACKGROUND_COLOUR, drawing.GROUND_COLOUR, _PLANT_COLOUR], np.uint8)
    image: np.ndarray = colours[canopy.has_data.view(np.uint8) + (canopy.cover > _MIN_PLANT_COVER)]
    image = cv2.resize(
        image, compute_preview_shape(canopy.grid.shape, PREVIEW_SIZE)[::-1], interpolation=cv2.INTER_AREA
    )
    pixel_outlines = shapely.transform(outlines, lambda xy: xy * image.shape[1] / canopy.grid.shape[1] - 0.5)
    cv2.polylines(image, extract_rings(pixel_outlines), True, drawing.WARNING_COLOUR, 1, cv2.LINE_AA)
    labels = [str(row.get("plot") or row.get("id") or re.sub(r"^T0*", "", str(row.get("tree")))) for row in columns]
    label_outlines(image, list(zip(pixel_outlines, labels, strict=True)))
    return drawing.encode_png(add_scale_bar_and_north_arrow(image, canopy.grid))
