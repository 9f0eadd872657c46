"""The tables of a report's stops, blocks and zones."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.field.report.findings import format_extent
from edge_runtime.field.report.stops import Stop
from edge_runtime.field.report.survey import Survey
from edge_runtime.field.report.terms import NO_VALUE, Terms, format_share
from edge_runtime.field.report.zones import ReportZone
from edge_runtime.mapping.planes import is_paler_mean

_MAX_BLOCK_COUNT = 40
_MAX_CHANGE_ROW_COUNT = 10


class Column(NamedTuple):
    """A column's heading and texts. `style` has its CSS classes: "number", "position", and "optional" on a phone."""

    heading: str
    cells: Sequence[str]
    style: str = ""


class Table(NamedTuple):
    """Columns of equal length."""

    columns: Sequence[Column]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        """The texts of each row."""
        return list(zip(*(column.cells for column in self.columns), strict=True))


def build_stop_table(survey: Survey, terms: Terms) -> Table | None:
    """Return a row for each numbered stop, or None if there is none."""
    stops = survey.stops
    if not stops:
        return None
    kind = survey.assessment.kind
    targets = [stop.target_zone for stop in stops]
    columns = []
    if kind != "leaf":
        columns.append(Column("Stop", [str(number) for number in range(1, len(stops) + 1)], "stop"))
    if kind != "square":
        heading = "Leaf" if kind == "leaf" else "Start at"
        columns.append(Column(heading, [zone.name for zone in targets], "name"))
    columns.append(Column("What is there", [_describe_stop(stop, survey, terms) for stop in stops]))
    if kind != "square" or not survey.summary.ranking:
        values = [terms.format_value(stop.palest_zone) if stop.palest_zone else NO_VALUE for stop in stops]
        columns.append(Column(_get_value_heading(survey), values, "number"))
    if survey.change and not terms.is_change_ranked:
        columns.append(Column("Change", list(map(terms.format_difference, targets)), "number optional"))
    if survey.map_file.grid.compute_corners():
        columns.append(
            Column("Position", _format_positions(survey, np.array([stop.pixel for stop in stops])), "position")
        )
    return Table(columns)


def _describe_stop(stop: Stop, survey: Survey, terms: Terms) -> str:
    counts = Counter(zone.category for zone in stop.zones)
    labels = list(map(terms.get_category_label, counts))
    if len(stop.zones) == 1 and survey.assessment.kind != "square":
        return labels[0]
    extent = format_extent(stop.zones, survey, terms)
    if len(counts) == 1:
        return f"{extent}, {labels[0]}"
    if survey.assessment.kind == "square":
        return f"{extent}, {labels[0]} in places"
    return f"{extent}: {', '.join(f'{count:,} {label}' for count, label in zip(counts.values(), labels, strict=True))}"


def _get_value_heading(survey: Survey) -> str:
    return "Rank" if survey.summary.ranking else survey.summary.unit or survey.summary.target


def _format_positions(survey: Survey, pixels: np.ndarray) -> list[str]:
    """Return each (column, row) as latitude and longitude."""
    degrees = convert_pixels_to_degrees(survey.map_file.grid, pixels)
    return [f"{latitude:.6f}, {longitude:.6f}" for longitude, latitude in degrees.tolist()]


def _build_value_columns(zones: Sequence[ReportZone], survey: Survey, terms: Terms) -> list[Column]:
    """Return the zones' values and, with a previous map, their earlier values, their changes and the verdicts."""
    heading = _get_value_heading(survey)
    values = list(map(terms.format_value, zones))
    if not survey.series:
        return [Column(heading, values, "number")]
    previous_heading = "Rank" if terms.is_change_ranked else heading
    columns = [
        Column(f"{previous_heading} before", list(map(terms.format_previous_value, zones)), "number"),
        Column(f"{heading} now", values, "number"),
    ]
    if not terms.is_change_ranked:
        columns.append(Column("Change", list(map(terms.format_difference, zones)), "number"))
    return [*columns, Column("Is it clear?", list(map(terms.format_mark, zones)), "verdict")]


def _build_name_column(zones: Sequence[ReportZone], terms: Terms) -> Column:
    return Column(terms.noun.capitalize(), [escape_surrogates(zone.name) for zone in zones], "name")


def build_change_table(survey: Survey, terms: Terms) -> Table | None:
    """Return the largest marked changes: losses, then falls, then rises. None if no plot is marked."""
    mark_order = {"lost": 0, "fell": 1, "dipped": 1, "rose": 2}

    def get_sort_key(zone: ReportZone) -> tuple[int, float]:
        assert zone.change is not None
        difference, _ = terms.compute_difference(zone) or (zone.change.difference or 0, False)
        return mark_order[zone.change.mark], -abs(difference)

    changed = [zone for zone in survey.assessment.zones if zone.change and zone.change.mark and zone.name]
    zones = sorted(changed, key=get_sort_key)[:_MAX_CHANGE_ROW_COUNT]
    return Table([_build_name_column(zones, terms), *_build_value_columns(zones, survey, terms)]) if zones else None


def build_zone_table(survey: Survey, terms: Terms) -> Table | None:
    """Return a row for each plot, tree or leaf, worst first, or None if the zones are squares."""
    assessment = survey.assessment
    zones = assessment.zones
    if assessment.kind == "square" or not zones:
        return None
    columns = [_build_name_column(zones, terms)]
    if assessment.kind != "block" and len({zone.block for zone in zones}) > 1:
        columns.append(Column("Block", [escape_surrogates(zone.block) for zone in zones], "name optional"))
    findings = [terms.get_category_label(zone.category) for zone in zones]
    if any(findings):
        columns.append(Column("Finding", findings))
    columns += _build_value_columns(zones, survey, terms)
    if assessment.reference and not survey.summary.ranking:
        shares = [_format_sufficiency(zone, survey, assessment.reference) for zone in zones]
        columns.append(Column("Of the reference", shares, "number optional"))
    if survey.map_file.grid.compute_corners():
        points = shapely.point_on_surface(np.array([zone.outline for zone in zones], object))
        pixels, indices = shapely.get_coordinates(points, return_index=True)
        positions = dict(zip(indices.tolist(), _format_positions(survey, pixels), strict=True))
        columns.append(
            Column("Position", [positions.get(index, "") for index in range(len(zones))], "position optional")
        )
    return Table(columns)


def _format_sufficiency(zone: ReportZone, survey: Survey, reference: float) -> str:
    if zone.mean is None:
        return NO_VALUE
    if zone.is_paler:
        return f"under {survey.summary.paler_bound / reference:.0%}"
    return f"{zone.mean / reference:.0%}"


def build_block_table(survey: Survey, terms: Terms) -> Table | None:
    """Return a row for each block, or None unless there are several, each with several zones."""
    zones_by_block = survey.assessment.group_by_block()
    if survey.assessment.kind in ("square", "block") or not 1 < len(zones_by_block) <= _MAX_BLOCK_COUNT:
        return None
    names = list(zones_by_block)
    blocks = list(zones_by_block.values())

    def count_zones(heading: str, predicate: Callable[[ReportZone], object]) -> Column:
        counts = [sum(bool(predicate(zone)) for zone in block) for block in blocks]
        cells = [f"{count:,} ({format_share(count / len(block))})" for count, block in zip(counts, blocks, strict=True)]
        return Column(heading, cells, "number")

    columns = [
        Column("Block", names, "name"),
        Column(terms.nouns.capitalize(), [f"{len(block):,}" for block in blocks], "number"),
    ]
    if not survey.summary.ranking:
        columns.append(Column("Average", [_format_block_mean(block, survey, terms) for block in blocks], "number"))
    columns.append(count_zones("To look at", lambda zone: zone.category.needs_inspection))
    if survey.series:
        columns.append(count_zones("Declined", lambda zone: zone.change and zone.change.is_decline))
    return Table(columns)


def _format_block_mean(zones: Sequence[ReportZone], survey: Survey, terms: Terms) -> str:
    means = [zone.mean for zone in zones if zone.mean is not None]
    if not means:
        return NO_VALUE
    mean = float(np.mean(means))
    return terms.format_quantity(mean, is_paler=is_paler_mean(mean, survey.summary.paler, survey.summary.paler_bound))
