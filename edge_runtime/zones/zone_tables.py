"""Computes the zone tables of several maps, and writes them as CSV or GeoJSON with a preview."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity, format_diagnostics
from edge_runtime.core.display import render_card
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.core.input_types import PathInput, VectorInput
from edge_runtime.core.strict_model import validate_keywords
from edge_runtime.core.tabular import RowTable, build_columns
from edge_runtime.io.outputs import check_derived_output_paths, check_suffix, get_preview_path, stage_outputs
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.io.vector.geojson import build_feature_collection, write_geojson
from edge_runtime.io.vector.reader import check_axis_order
from edge_runtime.mapping.map_file import MapFile, MapInput, to_map_file
from edge_runtime.mapping.position_errors import (
    ASSUMED_ERROR_CAVEAT,
    find_small_outlines,
    format_distance,
    read_position_errors,
)
from edge_runtime.mapping.scenes import list_items
from edge_runtime.zones.groups import GroupRow, get_groups_path, summarise_zones
from edge_runtime.zones.leaf_table import measure_leaves, read_leaf_zones
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots
from edge_runtime.zones.zone_preview import ZonalResult, draw_zones
from edge_runtime.zones.zone_rows import ZoneRow, write_zone_csv

if TYPE_CHECKING:
    import shapely

MAX_MAP_COUNT = 100
_LEADING_COLUMNS = ("id", "mean", "uncertainty", "sd", "below", "sufficiency", "cover", "outside_domain", "paler_than")
_ZONE_NOTE_COUNT = DiagnosticType("zone-note-count", Severity.NOTE, "{zone_count} of {total_count} zones: {note}")
_RANKED_ZONES = DiagnosticType(
    "ranked-zones", Severity.NOTE, "a ranking gets no threshold share, and its sufficiency index only orders the zones"
)
_RANKED_SERIES = DiagnosticType(
    "ranked-series", Severity.NOTE, "a ranking's level shifts between flights, so compare patterns and not colours"
)
DIFFERENT_MODELS = DiagnosticType(
    "different-models", Severity.NOTE, "the maps are from different models, which may explain a change between them"
)
_REFERENCE_UNMEASURED = DiagnosticType(
    "reference-unmeasured",
    Severity.NOTE,
    "no sufficiency in {map_names}: {reference!r} has no mean or is mostly off it",
)
_BEST_ZONES_REFERENCE = DiagnosticType(
    "best-zones-reference",
    Severity.NOTE,
    "sufficiency is against the best zones, so it misses a field that is short everywhere",
)
_ZONES_WITHIN_ASSUMED_ERROR = DiagnosticType(
    "zones-within-assumed-error", Severity.NOTE, "{caveat}, so a small zone's value may be a neighbour's"
)
_ZONES_WITHIN_MEASURED_ERROR = DiagnosticType(
    "zones-within-measured-error",
    Severity.NOTE,
    "{map_name}: the small zones' position error is up to {distance}; outlines that spadmap plots finds on this map "
    "move with it, and keep their plants",
)


class ZoneTable(RowTable[ZoneRow]):
    """A list of `ZoneRow`, with one for each zone on each map, which converts to a data frame.

    Attributes
    ----------
    diagnostics : tuple of Diagnostic
        The findings about the table as a whole and about its maps, whose messages are `notes`.

    Examples
    --------
    >>> table = spadmap.zone_table("map.tif", "trees.csv")
    >>> table[0].unit, len(table.to_pandas())
    ('SPAD', 36)
    """

    def __init__(self, results: Sequence[ZonalResult], diagnostics: Iterable[Diagnostic]) -> None:
        super().__init__(row for result in results for row in result.rows)
        self.diagnostics = tuple(diagnostics)
        self._results = results

    @property
    def notes(self) -> list[str]:
        """The message of each diagnostic, without duplicates."""
        return list(dict.fromkeys(format_diagnostics(self.diagnostics)))

    @property
    def __geo_interface__(self) -> dict[str, Any]:
        """The zones in longitude and latitude with their columns, as for ``GeoDataFrame.from_features``."""
        if not all(result.map_file.grid.compute_corners() for result in self._results):
            raise AttributeError("__geo_interface__ needs georeferenced maps")
        return build_feature_collection(feature for result in self._results for feature in _build_features(result))

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns that ``spadmap zones`` writes."""
        return build_columns(row.to_csv_row() | {"captured_at": row.captured_at} for row in self)

    def _repr_html_(self) -> str:
        columns = self.to_dict()
        shown_names = [*_LEADING_COLUMNS, *(name for name in columns if name not in ZoneRow.model_fields), "note"]
        if len(self._results) > 1:
            shown_names.insert(1, "file")
        return render_card(
            f"Zones of {self._results[0].map_file.summary.label}",
            columns=columns,
            shown_columns=shown_names,
            notes=self.notes,
        )


def zone_table(
    map: MapInput | Sequence[MapInput],
    plots: ZoneOptions | VectorInput | None = None,
    *,
    id_field: str | None = None,
    below: float | None = None,
    reference: VectorInput | int | None = None,
    buffer: float | None = None,
    radius: float | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    out: PathInput | None = None,
    by: str | None = None,
    overwrite: bool = False,
) -> ZoneTable:
    """Compute the statistics of each plot, tree or leaf on one or several maps, as ``spadmap zones`` does.

    Parameters
    ----------
    map : MapFile, path, xarray.Dataset or a sequence of them
        The map, or the maps of several dates.
    plots : path, data frame, geometries or ZoneOptions, optional
        A GeoJSON, GeoPackage, shapefile, KML, GPX, CSV or xlsx file, or the same in memory. Without it, `map` must be
        a map of leaves. The keywords override the fields of a `ZoneOptions`.
    id_field : str, optional
        The column that names each plot. By default, the column that tells the plots apart.
    below : float, optional
        The threshold, in the map's unit, for the fraction of plant pixels below it. By default, 33 for SPAD.
    reference : str, int, path or geometries, optional
        The well-fertilised crop: a plot's id, ``"COLUMN=VALUE"`` or a strip. By default, the best zones.
    buffer : float, optional
        The width in metres to exclude along each plot's edge.
    radius : float, optional
        The radius in metres of the zone around a point.
    crs, layer, encoding : str, optional
        The CRS, the layer and the text encoding of `plots`.
    out : path, optional
        A ``.csv`` or ``.geojson`` file to write, with a PNG of the same stem.
    by : str, optional
        With `out`, also write the result of `summarise_zones` for this column.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    ZoneTable
        A `ZoneRow` for each zone on each map, in the order of `plots`. Statistics are in the map's unit, and fractions
        run from 0 to 1. A value that cannot be computed is None, and the row's `note` says why.

    Raises
    ------
    SpadmapError
        If a file or an option is invalid, no plot is on a map, or an output exists and `overwrite` is false.

    Examples
    --------
    >>> trees = pd.read_csv("trees.csv")
    >>> table = spadmap.zone_table(["map.tif", "later.tif"], trees, below=30)
    >>> table.to_pandas().pivot(index="id", columns="file", values="mean").shape
    (36, 2)
    """
    overrides = validate_keywords(ZoneOptions, locals() | {"plots": None, "id": id_field, "reference": None})
    options = ZoneOptions.from_argument(plots).model_copy(update=overrides.model_dump(exclude_unset=True))
    options = options.with_reference(reference)
    maps = list({map_file.path: map_file for map_file in (to_map_file(item) for item in list_items(map))}.values())
    if not maps:
        raise InputError("no map was given; expected at least one")
    if out is not None:
        check_suffix(Path(out), ".csv", ".geojson")
        map_paths = [map_file.path for map_file in maps]
        check_derived_output_paths(list_zone_paths(Path(out)), map_paths, overwrite=overwrite, inputs=[options.plots])
    elif by:
        raise InputError("by names the column of a file of groups, so it needs out; call summarise_zones() instead")
    results = compute_zonal_results(maps, options)
    map_diagnostics = [diagnostic for result in results for diagnostic in result.map_file.summary.diagnostics]
    table = ZoneTable(results, [*_iter_table_diagnostics(results, options), *map_diagnostics])
    if out is not None:
        write_zonal_results(results, table.notes, Path(out), by)
    return table


def list_zone_paths(output_path: Path) -> list[Path]:
    """Return the paths of a zone table, of its preview and of its group table."""
    return [output_path, get_preview_path(output_path), get_groups_path(output_path)]


def compute_zonal_results(maps: Sequence[MapFile], options: ZoneOptions) -> list[ZonalResult]:
    """Measure the zones of each of `maps`. The results are in chronological order if every map has a capture time.

    Without `options.plots`, the maps must be of leaves.
    """
    if len(maps) > MAX_MAP_COUNT:
        raise InputError(f"{len(maps)} maps are over the limit of {MAX_MAP_COUNT}")
    for other_map in maps[1:]:
        if other_map.summary.label.casefold() != maps[0].summary.label.casefold():
            raise InputError(
                f"{other_map.path} is {other_map.summary.label}, but {maps[0].path} is {maps[0].summary.label}; "
                "they cannot share a scale, so give each in a separate command"
            )
    options.require_file("--plots")
    plots = Plots.from_options(options)
    if all(map_file.summary.captured_at for map_file in maps):
        maps = sorted(maps, key=lambda map_file: map_file.summary.captured_at or 0)
    results = []
    for map_file in maps:
        if plots:
            results.append(ZonalResult(map_file, *plots.measure_zones(map_file)))
        elif (zones := read_leaf_zones(map_file)) is not None:
            results.append(ZonalResult(map_file, *measure_leaves(map_file, zones, options.below, options.reference)))
        else:
            raise InputError(f"{map_file.path} has no numbered leaves; give its plots or trees with --plots")
    if plots:
        check_plots_overlap_maps(plots, maps, [row for result in results for row in result.rows])
    return results


def check_plots_overlap_maps(plots: Plots, maps: Sequence[MapFile], rows: Sequence[ZoneRow]) -> None:
    """Raise `InputError` unless at least one of `rows`, which were measured from `plots`, is on one of `maps`."""
    if not any(row.on_map for row in rows):
        check_axis_order(plots.path, plots.locations, [map_file.grid for map_file in maps])
        raise InputError(
            f"{plots.path}: no plot lies on {format_list(map_file.path for map_file in maps)}; "
            "check the file and any --buffer, or give its --crs (EPSG:4326 for longitude and latitude)"
        )


def build_zonal_notes(results: Sequence[ZonalResult], options: ZoneOptions) -> list[str]:
    """Return the notes about the zone table as a whole, followed by the maps' notes, without duplicates."""
    map_notes = [note for result in results for note in result.map_file.summary.notes]
    return list(dict.fromkeys([*format_diagnostics(_iter_table_diagnostics(results, options)), *map_notes]))


def _iter_table_diagnostics(results: Sequence[ZonalResult], options: ZoneOptions) -> Iterator[Diagnostic]:
    """Yield the findings about a zone table as a whole, starting with the number of zones that have each note."""
    summaries = [result.map_file.summary for result in results]
    rows = [row for result in results for row in result.rows]
    zone_counts = Counter(row.diagnostics for row in sorted(rows, key=lambda row: row.paler_than is None))
    for diagnostics, zone_count in zone_counts.items():
        if diagnostics:
            note = "; ".join(format_diagnostics(diagnostics))
            yield _ZONE_NOTE_COUNT(zone_count=zone_count, total_count=len(rows), note=note)
    yield from filter(None, map(check_position_error, results))
    if summaries[0].ranking:
        yield _RANKED_ZONES()
        if len(results) > 1:
            yield _RANKED_SERIES()
    if len({summary.model_sha256 for summary in summaries}) > 1:
        yield DIFFERENT_MODELS()
    names_without_reference = [
        result.map_file.path.name for result in results if not any(row.reference for row in result.rows)
    ]
    if options.reference is not None and names_without_reference:
        yield _REFERENCE_UNMEASURED(map_names=format_list(names_without_reference), reference=options.reference)
    elif options.reference is None and len(names_without_reference) < len(results):
        yield _BEST_ZONES_REFERENCE()


def check_position_error(result: ZonalResult) -> Diagnostic | None:
    """Return a diagnostic if some zones are small against the map's measured or assumed position error."""
    map_file = result.map_file
    position_errors = read_position_errors(map_file)
    if not position_errors.base_error and not position_errors.is_measured:
        return None
    errors = [row.position_error or position_errors.base_error for row in result.rows]
    outlines = [zone.outline if row.on_map else None for zone, row in zip(result.zones, result.rows, strict=True)]
    is_small = find_small_outlines(outlines, np.array(errors), map_file.grid)
    if not is_small.any():
        return None
    if not position_errors.is_measured:
        return _ZONES_WITHIN_ASSUMED_ERROR(caveat=str(ASSUMED_ERROR_CAVEAT))
    largest_error = format_distance(np.max(errors, where=is_small, initial=0))
    return _ZONES_WITHIN_MEASURED_ERROR(map_name=map_file.path.name, distance=largest_error)


def write_zonal_results(
    results: Sequence[ZonalResult], notes: Sequence[str], path: Path, group_column: str | None = None
) -> None:
    """Write `results` to the CSV or GeoJSON file `path`, with a preview that lists `notes`.

    With `group_column`, also write the group table. Without it, delete any existing group table of `path`.
    """
    rows = [row for result in results for row in result.rows]
    with stage_outputs(path.parent) as temp_directory:
        if path.suffix.lower() == ".csv":
            write_zone_csv(temp_directory / path.name, rows)
        else:
            write_geojson(
                temp_directory / path.name, (feature for result in results for feature in _build_features(result))
            )
        if group_column:
            groups = summarise_zones(rows, group_column)
            write_csv(get_groups_path(temp_directory / path.name), [group_column, *GroupRow._fields[1:]], groups)
        get_preview_path(temp_directory / path.name).write_bytes(draw_zones(results, notes))
    if not group_column:
        get_groups_path(path).unlink(missing_ok=True)  # it would describe the table that was replaced


def _build_features(result: ZonalResult) -> list[tuple[shapely.Geometry, dict[str, object]]]:
    if not result.map_file.grid.compute_corners():
        raise InputError(f"{result.map_file.path} is not georeferenced, which GeoJSON needs; write a .csv")
    shapes = convert_shapes_to_degrees(np.array([zone.outline for zone in result.zones], object), result.map_file.grid)
    return [(shape, row.to_csv_row()) for shape, row in zip(shapes, result.rows, strict=True)]
