"""Writes a change as a GeoTIFF with a preview, and the zones' time series as a table and a plot."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rasterio.io import DatasetWriter

from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput, VectorInput
from edge_runtime.core.optional import Dataset, import_optional
from edge_runtime.core.tabular import RowTable, build_columns
from edge_runtime.core.windows import make_tiles
from edge_runtime.field.change.detection import Change, compare_maps, coregister_maps
from edge_runtime.field.change.map_pair import pair_maps
from edge_runtime.field.change.scale import check_comparable
from edge_runtime.field.change.series import LOST_COLOUR, SeriesRow, compute_zone_series, draw_series
from edge_runtime.io.outputs import check_derived_output_paths, check_suffix, get_preview_path, stage_outputs
from edge_runtime.io.raster.cog import write_cog
from edge_runtime.io.raster.xarray_grids import build_coordinates, build_variable_encoding
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.mapping.map_file import PREVIEW_SIZE, MapFile, MapInput, to_map_file
from edge_runtime.mapping.preview import compute_preview_shape
from edge_runtime.mapping.scenes import list_items
from edge_runtime.mapping.summary import select_worst_summary
from edge_runtime.render import drawing
from edge_runtime.render.decorations import add_scale_bar_and_north_arrow
from edge_runtime.render.inline_images import encode_inline_image
from edge_runtime.render.qgis_style import get_style_path, write_style
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import CachingPlots
from edge_runtime.zones.zone_tables import MAX_MAP_COUNT, check_plots_overlap_maps

_UNCHANGED_COLOUR = (200, 205, 200)
_TILE_SHAPE = (512, 512)
# The colour scale reaches this percentile of the absolute differences, or this multiple of their mean uncertainty.
_SCALE_PERCENTILE = 99.5
_MIN_SCALE_UNCERTAINTIES = 1.5


class SeriesTable(RowTable[SeriesRow]):
    """A list of `SeriesRow`, with one for each zone on each map, which converts to a data frame."""

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns of ``.zones.csv``."""
        return build_columns((row._asdict() for row in self), SeriesRow._fields)


@dataclass(frozen=True, repr=False, kw_only=True)
class ChangeResult(Change):
    """The comparison of the last map with the first, and the zones' values on every map.

    Attributes
    ----------
    difference, uncertainty : ndarray
        (row, column) on `grid`, in `unit`; NaN where nothing was compared.
    marked : ndarray
        1 for a clear rise, -1 for a clear fall or lost canopy, and 0 for neither.
    lost : ndarray
        The mask of the cells whose fall is mostly lost canopy.
    series : SeriesTable
        A row for each zone on each map, with `to_pandas`. Empty without plots.
    maps : tuple of MapFile
        The first and the last map, as they were aligned.
    diagnostics : tuple of Diagnostic
        The findings of the alignment and the caveats of the comparison, whose messages are `notes`.

    Examples
    --------
    >>> change = spadmap.map_change(["map.tif", "later.tif"], plots="trees.csv")
    >>> change.unit, len(change.series.to_pandas())
    ('SPAD', 72)
    """

    series: SeriesTable
    maps: tuple[MapFile, MapFile]

    def to_xarray(self) -> Dataset:
        """Return `difference`, `uncertainty`, `marked` and `lost` as an ``xarray.Dataset`` with coordinates and CRS.

        Examples
        --------
        >>> list(spadmap.map_change(["map.tif", "later.tif"]).to_xarray())
        ['difference', 'uncertainty', 'marked', 'lost']
        """
        xarray = import_optional("xarray")
        units = {"difference": self.unit, "uncertainty": self.unit, "marked": "", "lost": ""}
        variables = {
            name: xarray.Variable(
                ("y", "x"), getattr(self, name).astype(np.float32), {"units": unit}, build_variable_encoding()
            )
            for name, unit in units.items()
        }
        dataset: Dataset = xarray.Dataset(variables, build_coordinates(self.grid))
        return dataset

    def __repr__(self) -> str:
        return format_repr(self, self.format_summary())

    def _repr_html_(self) -> str:
        return render_card(
            f"Change from {' to '.join(map(format_map_label, self.maps))}",
            jpeg=encode_inline_image(draw_change(self, *self.maps, has_notes=False)),
            columns=self.series.to_dict(),
            notes=[self.format_summary(), *self.notes],
        )


def list_change_paths(output_path: Path, *, has_zones: bool) -> list[Path]:
    """Return the paths of the GeoTIFF, its preview, the zones' table and plot if `has_zones`, and its style."""
    series = [output_path.with_suffix(".zones.csv"), output_path.with_suffix(".zones.png")] if has_zones else []
    return [output_path, get_preview_path(output_path), *series, get_style_path(output_path)]


def open_chronological_maps(maps: Sequence[MapInput]) -> list[MapFile]:
    """Open `maps`, and raise `InputError` if there are too many or their capture times are not in order."""
    if len(maps) > MAX_MAP_COUNT:
        raise InputError(f"{len(maps)} maps are over the limit of {MAX_MAP_COUNT}")
    map_files = list(map(to_map_file, maps))
    capture_times = [
        (map_file.summary.captured_at, map_file.path) for map_file in map_files if map_file.summary.captured_at
    ]
    for (first_time, first), (second_time, second) in pairwise(capture_times):
        if first_time > second_time:
            raise InputError(f"{first} was taken after {second}; give the earlier map first")
    return map_files


def map_change(
    maps: Sequence[MapInput],
    out: PathInput | None = None,
    *,
    plots: ZoneOptions | VectorInput | None = None,
    cell: float | None = None,
    overwrite: bool = False,
) -> ChangeResult:
    """Compare the last map with the first, as ``spadmap change`` does.

    Parameters
    ----------
    maps : sequence of MapFile, path or xarray.Dataset
        From 2 to 100 georeferenced maps of one field, in the order of their dates.
    out : path, optional
        A ``.tif`` or ``.tiff`` file to write. Its preview and the other outputs are written with the same stem.
    plots : path, data frame, geometries or ZoneOptions, optional
        Zones to follow over every map, in a table and a plot.
    cell : float, optional
        The size of the GeoTIFF's cells in metres, about 1 by default. It does not affect the changed fractions.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    ChangeResult
        With the (row, column) arrays `difference`, `uncertainty`, `marked` and `lost`. Differences are in the maps'
        unit, or in percentiles if either map is a ranking.

    Raises
    ------
    SpadmapError
        If the maps are out of order, unfit, of different traits or without common crop, if no plot is on the first
        map, or if an output exists and `overwrite` is false.

    Examples
    --------
    >>> change = spadmap.map_change(["map.tif", "later.tif"], "change.tif", cell=2)
    >>> change.difference.shape == change.grid.shape
    True
    """
    map_files = open_chronological_maps(list_items(maps))
    options = ZoneOptions.from_argument(plots)
    if len(map_files) < 2:
        raise InputError("give at least two maps, the earlier one first")
    if cell is not None and not 0 < cell < np.inf:
        raise InputError(f"--cell must be a size in metres above zero, got {cell}")
    if out is not None:
        check_suffix(Path(out), ".tif", ".tiff")
        paths = list_change_paths(Path(out), has_zones=bool(options.plots))
        check_derived_output_paths(
            paths, [map_file.path for map_file in map_files], overwrite=overwrite, inputs=[options.plots]
        )
    check_comparable(map_files)  # before the co-registration
    zones = CachingPlots.from_options(options)
    registered_maps, diagnostics = coregister_maps(map_files if zones else [map_files[0], map_files[-1]], zones)
    compared_maps = registered_maps[0], registered_maps[-1]
    pairer = cache(pair_maps)
    change = compare_maps(*compared_maps, cell, diagnostics, pairer)
    series = []
    if zones:
        _, first_rows = zones.measure_zones(map_files[0])
        check_plots_overlap_maps(zones, map_files[:1], first_rows)
        series = compute_zone_series(registered_maps, zones, pairer)
    result = ChangeResult(
        **{change_field.name: getattr(change, change_field.name) for change_field in fields(change)},
        series=SeriesTable(chain(*zip(*series, strict=True))),
        maps=compared_maps,
    )
    if out is not None:
        _write_change(Path(out), result, series)
    return result


def _write_change(output_path: Path, result: ChangeResult, series: list[list[SeriesRow]]) -> None:
    with stage_outputs(output_path.parent) as temp_directory:
        raster_path, preview_path, *series_paths, _ = list_change_paths(
            temp_directory / output_path.name, has_zones=bool(series)
        )
        write_change_raster(raster_path, result)
        preview_path.write_bytes(draw_change(result, *result.maps))
        if series:
            table_path, plot_path = series_paths
            write_csv(table_path, SeriesRow._fields, result.series)
            plot_path.write_bytes(draw_series(series))


def _compute_colour_scale(change: Change) -> drawing.ColourScale:
    """Return a symmetric scale over the differences, without lost canopy, which has its own colour."""
    magnitudes = np.abs(np.where(change.lost, 0, change.difference))
    min_limit = _MIN_SCALE_UNCERTAINTIES * float(np.nanmean(change.uncertainty))
    limit = max(float(np.nanpercentile(magnitudes, _SCALE_PERCENTILE)), min_limit) or 1.0
    return drawing.ColourScale(-limit, limit, drawing.CHANGE_COLOURMAP)


def write_change_raster(path: Path, change: Change) -> None:
    """Write `change` as a GeoTIFF of clear change, difference and uncertainty, with its QGIS style."""
    clear_change = change.difference * np.abs(change.marked) + 0  # adding 0 turns -0.0 into 0.0
    planes = np.array([clear_change, change.difference, change.uncertainty])

    def set_band_metadata(dataset: DatasetWriter) -> None:
        dataset.descriptions = ("clear change", "difference", "uncertainty")
        dataset.units = (change.unit,) * 3

    blocks = (
        (window, np.ascontiguousarray(planes[:, *window.slices]))
        for window in make_tiles(change.grid.shape, _TILE_SHAPE)
    )
    write_cog(path, change.grid, len(planes), blocks, set_band_metadata)
    write_style(path, _compute_colour_scale(change))


def draw_change(change: Change, previous_map: MapFile, current_map: MapFile, *, has_notes: bool = True) -> bytes:
    """Return a PNG of `change`. With `has_notes`, its legend includes the summary and the notes."""
    scale = _compute_colour_scale(change)
    image = scale.colourmap[np.nan_to_num(scale.compute_colour_indices(change.difference)).astype(int)]
    image[change.marked == 0] = _UNCHANGED_COLOUR
    image[change.lost] = LOST_COLOUR
    image[np.isnan(change.marked)] = drawing.BACKGROUND_COLOUR
    image[change.out_of_domain] = drawing.GREY
    image = cv2.resize(
        image, compute_preview_shape(change.grid.shape, PREVIEW_SIZE)[::-1], interpolation=cv2.INTER_NEAREST
    )
    heading = f"change in {change.unit}  |  {format_map_label(previous_map)} to {format_map_label(current_map)}"
    keys: dict[str, drawing.Colour] = {"no clear change": _UNCHANGED_COLOUR}
    if change.areas.lost:
        keys["lost canopy"] = LOST_COLOUR
    if change.out_of_domain.any():
        keys["not compared"] = drawing.GREY
    summary = select_worst_summary([previous_map.summary, current_map.summary])
    lines = [change.format_summary(), *change.notes] if has_notes else []
    return drawing.encode_png(
        drawing.append_legend(add_scale_bar_and_north_arrow(image, change.grid), heading, scale, summary, lines, keys)
    )


def format_map_label(map_file: MapFile) -> str:
    """Return the capture date of `map_file`, or the stem of its path if it has none."""
    return f"{map_file.summary.captured_at:%Y-%m-%d}" if map_file.summary.captured_at else map_file.path.stem
