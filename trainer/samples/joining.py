"""Joins readings to plots or trees, by id or else by GPS position, and averages the replicates of each."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import apply_affine, compute_metric_transform
from edge_runtime.core.scene import Scene
from edge_runtime.io.tables.text_table import normalise_label
from edge_runtime.io.vector.reader import Location, check_axis_order, project_locations
from edge_runtime.zones.id_evidence import check_shared_columns
from edge_runtime.zones.id_join import IdJoin
from edge_runtime.zones.id_search import describe_missing_join, find_id_joins, select_id_join
from edge_runtime.zones.identifiers import HEADER_COLUMN_NAMES
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots
from trainer.samples.position_join import MAX_SNAP_METRES, GroundPoints, RowMatches, join_by_position
from trainer.samples.readings import Readings, read_readings
from trainer.samples.replicates import average_replicates

COUNT_COLUMN = "readings_averaged"
DISTANCE_COLUMN = "plot_distance_m"

_POINT_RADIUS_METRES = 0.01  # only the centroid of a reading is used
# A reading is far from its plot beyond this multiple of the position error, which a normal error exceeds once in
# 10,000 readings, and never within `MAX_SNAP_METRES`.
_FAR_ERROR_RATIO = 2
MAX_FAR_FRACTION = 0.2  # of the readings; a few far ones are stale fixes or typing errors


def join_readings(path: Path, options: ZoneOptions, scene: Scene, gps_error: float) -> Readings:
    """Return the readings in `path` with their plots' outlines as regions, and with replicates averaged.

    Parameters
    ----------
    path : Path
        The readings.
    options : ZoneOptions
        `plots` is the plot file. `id` may name the columns to join on, as `find_id_joins` takes it.
    scene : Scene
        Gives the CRS of coordinates that state none, and the image's position error.
    gps_error : float
        The 90th percentile of the error of the readings' coordinates, in metres.
    """
    plots = Plots.from_options(options.model_copy(update={"id": None}).with_shared_paths(path), log_notes=False)
    assert plots is not None
    header_names = (*HEADER_COLUMN_NAMES, *plots.table.header, *(options.id or "").partition("=")[0].split(","))
    reading_options = options.model_copy(update={"radius": None}).with_shared_paths(path)
    readings = read_readings(path, reading_options, list(filter(None, header_names)), _POINT_RADIUS_METRES)
    joins = find_id_joins(readings.raw_table, plots.table, options.id)
    locations = [region if isinstance(region, Location) else None for region in readings.regions or ()]
    if not any(locations) or not scene.grid.crs or (options.id and len(joins) == 1):
        if (join := select_id_join(joins)) is None:
            raise InputError(
                f"{path}: no coordinates locate the readings on the image, and "
                f"{describe_missing_join(readings.raw_table, plots.table)}"
            )
        return _average_by_plot(readings, plots, _join_by_id(join))
    with prefix_errors(scene.metadata.source):
        points = GroundPoints.from_outlines(project_locations(locations, scene.grid), scene, gps_error)
        pixel_outlines = np.array(project_locations(plots.locations, scene.grid), object)
        outlines = apply_affine(pixel_outlines, compute_metric_transform(scene.grid))
    on_site_rows = set(shapely.STRtree(outlines).query(points.points, "dwithin", MAX_SNAP_METRES)[0].tolist())
    if not on_site_rows and not joins:
        check_axis_order(path, locations, [scene.grid])
    # One position for the whole site, or positions that are all off the site, are no evidence about the ids.
    is_informative = len({points.points[row] for row in on_site_rows}) > 1
    if join := select_id_join(_filter_by_position(joins, points, outlines) if is_informative else joins):
        matches = _join_by_id(join)
        if is_informative:
            matches.notes += _check_positions(join, points, outlines)
    else:
        matches = join_by_position(points, outlines, plots.ids)
    return _average_by_plot(readings, plots, matches)


def _join_by_id(join: IdJoin) -> RowMatches:
    """Return the plot of each row under `join`, and a reason for each row that has no unique plot."""
    check = check_shared_columns(join)
    notes = [f"the readings were joined by {join.describe_columns()}", *check.notes, *check.contradictions]
    matches = RowMatches(check.plot_indices, reasons=check.rejections, notes=notes)
    plot_file_name = join.plot_columns[0].table.path.name
    for row, plot_indices in enumerate(join.matches):
        if row not in matches.plot_indices and row not in matches.reasons:
            key = ",".join(column.keys[row] for column in join.columns)
            matches.reasons[row] = f"{plot_file_name} has {len(plot_indices) or 'no'} plots called {key!r}"
    return matches


def _measure_distances(join: IdJoin, points: GroundPoints, outlines: np.ndarray) -> dict[int, float]:
    """Return the distance in metres of each reading that has coordinates from the plot that `join` gives it."""
    distances = shapely.distance(points.points[list(join.plot_indices)], outlines[list(join.plot_indices.values())])
    return {row: distance for row, distance in zip(join.plot_indices, distances, strict=True) if np.isfinite(distance)}


def find_far_rows(distances: dict[int, float], points: GroundPoints) -> list[int]:
    """Return the rows whose distance in metres from their plot is more than their position error explains."""
    limits = np.maximum(_FAR_ERROR_RATIO * np.hypot(points.total_error, points.local_errors), MAX_SNAP_METRES)
    return [row for row, distance in distances.items() if distance > limits[row]]


def _filter_by_position(joins: Sequence[IdJoin], points: GroundPoints, outlines: np.ndarray) -> list[IdJoin]:
    """Return the joins that put every reading inside its plot, or else those that the coordinates allow.

    A weak join that the coordinates contradict is on a counter, such as a waypoint's number, and is dropped.
    """
    exact_joins = []
    allowed_joins = []
    for join in joins:
        distances = _measure_distances(join, points, outlines)
        if distances and not any(distances.values()):
            exact_joins.append(join)
        if join.is_strong or len(find_far_rows(distances, points)) <= MAX_FAR_FRACTION * len(distances):
            allowed_joins.append(join)
    return [join for join in allowed_joins if join.is_strong or not exact_joins or join in exact_joins]


def _check_positions(join: IdJoin, points: GroundPoints, outlines: np.ndarray) -> list[str]:
    """Return a note on the readings that are far from their plots. Raise InputError if many are."""
    distances = _measure_distances(join, points, outlines)
    if not (far_rows := find_far_rows(distances, points)):
        return []
    table = join.columns[0].table
    message = (
        f"the coordinates on line(s) {format_list(table.line_numbers[row] for row in far_rows)} lie up to "
        f"{max(distances.values()):.0f} m from the plot that {join.columns[0].name!r} names"
    )
    if len(far_rows) > max(MAX_FAR_FRACTION * len(distances), 1):
        raise InputError(
            f"{table.path}: {message}; check the numbering of the plots. To join by id all the same, give "
            f"{join.cli_option}; to join by position, remove that column"
        )
    return [message]


def _average_by_plot(readings: Readings, plots: Plots, matches: RowMatches) -> Readings:
    """Return one row for each group of replicates, with the columns that describe the join."""
    raw_table = readings.raw_table
    file_keys = [normalise_label(name) for name in readings.file_names or [""] * len(raw_table.rows)]
    plot_indices = [matches.plot_indices.get(row) for row in range(len(raw_table.rows))]
    plot_keys = [None if index is None else (index, key) for index, key in zip(plot_indices, file_keys, strict=True)]
    averaged = average_replicates(raw_table, plot_keys)
    first_rows = [group[0] for group in averaged.groups]
    group_plots = [plot_indices[row] for row in first_rows]
    added_columns = {COUNT_COLUMN: [str(len(group)) for group in averaged.groups]}
    notes = [*matches.notes, *averaged.notes]
    if distances := matches.distances:
        id_column_name = next(
            (column_name for column_name in ("plot", "plot_id") if raw_table.find_column(column_name) is None),
            "joined_plot",
        )
        added_columns[id_column_name] = ["" if index is None else plots.ids[index] for index in group_plots]
        added_columns[DISTANCE_COLUMN] = [
            f"{max(distances.get(row, 0) for row in group):.2f}" for group in averaged.groups
        ]
        if miss_distances := [distance for distance in distances.values() if distance]:
            notes.append(
                f"{len(miss_distances)} point(s) missed their plot, by up to {max(miss_distances):.1f} m; "
                f"see {DISTANCE_COLUMN}"
            )
    rows = [[*row, *values] for row, *values in zip(averaged.raw_table.rows, *added_columns.values(), strict=True)]
    return Readings(
        raw_table=replace(averaged.raw_table, header=[*raw_table.header, *added_columns], rows=rows),
        file_names=readings.file_names and [readings.file_names[row] for row in first_rows],
        regions=[None if index is None else plots.locations[index] for index in group_plots],
        unlocated_reasons={
            index: matches.reasons[row] for index, row in enumerate(first_rows) if row in matches.reasons
        },
        notes=tuple(notes),
        is_joined=True,
    )
