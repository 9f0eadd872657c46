"""Gathers what a report states: the latest map's zones and stops, and their change since the previous map."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.field.change.detection import Change, compare_maps, coregister_maps
from edge_runtime.field.change.map_pair import pair_maps
from edge_runtime.field.change.scale import RANK_UNIT, SIGNIFICANCE_Z_SCORE, check_comparable, needs_ranks
from edge_runtime.field.change.series import SeriesRow, compute_zone_series
from edge_runtime.field.meter_columns import select_rows
from edge_runtime.field.report.squares import describe_squares
from edge_runtime.field.report.stops import MAX_STOP_COUNT, Stop, find_stops
from edge_runtime.field.report.zones import (
    ReportZone,
    ZoneAssessment,
    ZoneChange,
    assess_zones,
    describe_plots,
    detect_zone_kind,
    estimate_sd,
    find_usable_reference,
)
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import Summary
from edge_runtime.zones.leaf_table import measure_leaves, read_leaf_zones
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import CachingPlots, Plots
from edge_runtime.zones.zonal_statistics import ZoneSettings
from edge_runtime.zones.zone_preview import ZonalResult
from edge_runtime.zones.zone_tables import check_plots_overlap_maps

log = logging.getLogger(__name__)
type Series = Sequence[Sequence[SeriesRow]]
type ComparisonFailure = Literal["previous-unfit", "not-georeferenced", "different-traits", "no-common-crop"]

_MAX_SAMPLED_PLOT_COUNT = 500
_MIN_DIP_FRACTION = 0.1  # of a zone's previous value; twice the least change that can be clear


class Comparison(NamedTuple):
    """The change since `previous_map`, or the `failure` that prevented it. `series` is empty without plots."""

    previous_map: MapFile
    change: Change | None = None
    series: Series = ()
    failure: ComparisonFailure | None = None

    @property
    def is_ranked(self) -> bool:
        """Whether the zones' changes are of ranks, and so have no unit."""
        if self.series:
            return any(row.unit == RANK_UNIT for rows in self.series for row in rows[:1])
        return bool(self.change and self.change.unit == RANK_UNIT)


@dataclass(frozen=True)
class Survey:
    """The latest map, and what was found on it.

    Attributes
    ----------
    all_stops : sequence of Stop
        As from `find_stops`.
    threshold : float or None
        The value under which leaves count as chlorotic.
    reference_name : str or None
        The well-fertilised crop that the user named, whether or not it could be measured.
    """

    map_file: MapFile
    assessment: ZoneAssessment
    all_stops: Sequence[Stop] = ()
    comparison: Comparison | None = None
    threshold: float | None = None
    reference_name: str | None = None

    @property
    def summary(self) -> Summary:
        """The summary of the latest map."""
        return self.map_file.summary

    @property
    def is_usable(self) -> bool:
        """Whether the map's estimates may be acted on."""
        return _is_usable(self.map_file)

    @property
    def stops(self) -> Sequence[Stop]:
        """The stops that the report numbers."""
        return self.all_stops[:MAX_STOP_COUNT]

    @property
    def is_even(self) -> bool:
        """Whether no part of the crop differs from the rest."""
        return self.assessment.has_narrow_spread and not self.all_stops

    @property
    def change(self) -> Change | None:
        """The change since the previous map, if the two could be compared."""
        return self.comparison.change if self.comparison else None

    def list_marked_zones(self, *marks: str) -> list[ReportZone]:
        """Return the zones whose change has one of `marks`. A single square is noise, and gives none."""
        zones = [zone for zone in self.assessment.zones if zone.change and zone.change.mark in marks]
        return [] if self.assessment.kind == "square" and len(zones) == 1 else zones

    @property
    def series(self) -> Series:
        """Each zone's row on each compared map."""
        return self.comparison.series if self.comparison else ()


def build_survey(
    maps: Sequence[MapFile],
    options: ZoneOptions,
    result: ZonalResult | None = None,
    series: Series | None = None,
    change: Change | None = None,
) -> Survey:
    """Assess the last of the chronological `maps`. Those of `result`, `series` and `change` that are None are computed.

    Raises
    ------
    InputError
        If the plot file is invalid, or no plot is on the latest map.
    """
    needs_plots = result is None or (series is None and len(maps) > 1)
    plots = CachingPlots.from_options(options) if needs_plots else None
    latest_map = maps[-1]
    leaf_zones = None if options.plots else read_leaf_zones(latest_map)
    if not _is_usable(latest_map):
        return Survey(latest_map, ZoneAssessment("square" if leaf_zones is None else "leaf"))
    comparison = None
    if len(maps) > 1:
        comparison, registered_map = _compare_with_previous(maps, plots, series, change)
        latest_map = latest_map if result else registered_map
    if result is None and plots:
        result = ZonalResult(latest_map, *plots.measure_zones(latest_map))
        check_plots_overlap_maps(plots, [latest_map], result.rows)
    elif result is None and leaf_zones:
        result = ZonalResult(latest_map, *measure_leaves(latest_map, leaf_zones, options.below, options.reference))

    summary = latest_map.summary
    threshold = ZoneSettings(options.below).resolve_threshold(summary)
    if result:
        kind = "leaf" if leaf_zones else detect_zone_kind(result, plots.table.header if plots else ())
        zones = _add_changes(describe_plots(result), comparison.series if comparison else ())
        reference = find_usable_reference(result) if options.reference else None
        assessment = assess_zones(_mark_dips(zones, comparison), kind, summary, reference, threshold)
    elif latest_map.grid.compute_corners():
        earlier_summary = comparison.previous_map.summary if comparison else summary
        squares = describe_squares(latest_map, comparison.change if comparison else None, earlier_summary)
        assessment = assess_zones(_mark_dips(squares, comparison), "square", summary, threshold=threshold)
    else:
        assessment = ZoneAssessment()
    return Survey(latest_map, assessment, find_stops(assessment), comparison, threshold, options.reference)


def _is_usable(map_file: MapFile) -> bool:
    return map_file.summary.verdict in ("ok", "caution")


def _compare_with_previous(
    maps: Sequence[MapFile], plots: Plots | None, series: Series | None, change: Change | None
) -> tuple[Comparison, MapFile]:
    """Return the comparison of the last two `maps`, and the last one as it was co-registered."""
    previous_map, latest_map = maps[-2:]
    if not _is_usable(previous_map):
        return Comparison(previous_map, failure="previous-unfit"), latest_map
    if not (previous_map.grid.compute_corners() and latest_map.grid.compute_corners()):
        return Comparison(previous_map, failure="not-georeferenced"), latest_map
    if not _is_comparable(previous_map, latest_map):
        return Comparison(previous_map, failure="different-traits"), latest_map
    # Earlier maps only add to the chart. One ranking among them would turn every date's values into ranks.
    earlier_maps = [
        map_file
        for map_file in maps[:-2]
        if plots and not needs_ranks([map_file, previous_map, latest_map]) and _is_comparable(map_file, latest_map)
    ]
    registered_maps = [*earlier_maps, previous_map, latest_map]
    pairer = cache(pair_maps)
    try:
        if change is None:
            registered_maps, diagnostics = coregister_maps(registered_maps, plots and _sample_plots(plots))
            change = compare_maps(registered_maps[-2], registered_maps[-1], None, diagnostics, pairer)
        if series is None:
            series = compute_zone_series(registered_maps, plots, pairer) if plots else ()
    except InputError as error:  # the latest map is still worth reporting
        log.warning("note: the report has no change: %s", error)
        return Comparison(previous_map, failure="no-common-crop"), latest_map
    return Comparison(previous_map, change, series), registered_maps[-1]


def _sample_plots(plots: Plots) -> Plots:
    """Return evenly spaced ones of `plots`, which suffice to find the map that they fit best."""
    indices = range(0, len(plots.ids), math.ceil(len(plots.ids) / _MAX_SAMPLED_PLOT_COUNT) or 1)
    return replace(
        plots,
        ids=[plots.ids[index] for index in indices],
        locations=[plots.locations[index] for index in indices],
        table=select_rows(plots.table, indices),
        reference_indices=frozenset(),
    )


def _is_comparable(first_map: MapFile, second_map: MapFile) -> bool:
    try:
        check_comparable([first_map, second_map])
    except InputError:
        return False
    return bool(first_map.grid.compute_corners())


def _add_changes(zones: Sequence[ReportZone], series: Series) -> list[ReportZone]:
    """Return `zones` with their changes. Rows are joined by position if the ids agree, since ids may repeat."""
    if len(series) < 2:
        return list(zones)
    previous_rows, current_rows = series[-2:]
    if [row.id for row in previous_rows] == [row.id for row in current_rows] == [zone.name for zone in zones]:
        pairs: list[tuple[SeriesRow | None, SeriesRow | None]] = list(zip(previous_rows, current_rows, strict=True))
    else:
        previous_by_id, current_by_id = ({row.id: row for row in rows} for rows in series[-2:])
        pairs = [(previous_by_id.get(zone.name), current_by_id.get(zone.name)) for zone in zones]
    return [
        replace(
            zone, change=ZoneChange(previous.value, current.change, current.marked, previous.paler_than is not None)
        )
        if previous and current
        else zone
        for zone, (previous, current) in zip(zones, pairs, strict=True)
    ]


def _mark_dips(zones: Sequence[ReportZone], comparison: Comparison | None) -> Sequence[ReportZone]:
    """Mark the falls that are not clear, but are large and far beyond the scatter of all the zones' changes.

    A day without readings has a wide interval, under which even a fall by a quarter would go unmentioned.
    """
    differences = np.array([zone.change.difference if zone.change else None for zone in zones], float)
    if comparison is None or comparison.is_ranked or not np.isfinite(differences).any():
        return zones
    known_differences = differences[np.isfinite(differences)]
    median = float(np.median(known_differences))
    max_difference = median - SIGNIFICANCE_Z_SCORE * estimate_sd(known_differences - median)

    def mark_dip(zone: ReportZone, difference: float) -> ReportZone:
        change = zone.change
        if (
            change
            and change.previous
            and not change.mark
            and difference < min(max_difference, -_MIN_DIP_FRACTION * abs(change.previous))
        ):
            return replace(zone, change=change._replace(mark="dipped"))
        return zone

    return list(map(mark_dip, zones, differences, strict=True))
