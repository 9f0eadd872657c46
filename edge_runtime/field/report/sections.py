"""The sections of a report on the walk, the change, the readings and the prescription."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.field.report.charts import Chart, build_agreement_chart, build_trend_chart
from edge_runtime.field.report.figures import Figure, FigureRenderer, format_css_colour
from edge_runtime.field.report.findings import format_extent, format_since
from edge_runtime.field.report.rate_map import RateArea, RateMap
from edge_runtime.field.report.readings import Reading, locate_readings
from edge_runtime.field.report.survey import ComparisonFailure, Survey
from edge_runtime.field.report.tables import Column, Table, build_change_table, build_stop_table
from edge_runtime.field.report.terms import (
    NO_VALUE,
    NOT_COMPARED,
    Terms,
    format_number,
    format_signed,
    join_words,
)
from edge_runtime.field.report.wording import CONTROLLER_SENTENCE, describe_diagnostics
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.render import drawing

_FAILURE_SENTENCES: dict[ComparisonFailure, str] = {
    "previous-unfit": "The previous survey was unfit for use, so there is nothing to compare with.",
    "not-georeferenced": "The surveys have no positions on the ground, so they cannot be compared.",
    "different-traits": "The previous survey measured something else, so the two cannot be compared.",
    "no-common-crop": "The two surveys do not show the same plants, so they cannot be compared.",
}
_MARKS = ("fell", "dipped", "lost", "rose")
_DIP_SENTENCE = "“Probably” marks a fall that is within the surveys' error, but that stands out from all other changes."
_MIN_CHARTED_READING_COUNT = 3
_MAX_RATE_CLASS_COUNT = 9  # as many as `--rates` takes; a rule's rates are grouped into _RATE_RANGE_COUNT ranges
_RATE_RANGE_COUNT = 5
# From the least to the highest rate. It is blue, so that nobody takes it for the map of the crop.
_RATE_COLOURMAP = drawing.build_colourmap((250, 240, 225), (220, 170, 100), (170, 95, 30), (100, 35, 15))


class Section(NamedTuple):
    """A heading, and its parts in the order of the page. `remarks` are caveats."""

    heading: str
    sentences: Sequence[str]
    figure: Figure | None = None
    table: Table | None = None
    chart: Chart | None = None
    remarks: Sequence[str] = ()


def build_walk_section(
    survey: Survey, terms: Terms, renderer: FigureRenderer, map_figure: Figure | None
) -> Section | None:
    """Return the stops on the photograph, or else on `map_figure`. None without stops or a photograph."""
    is_leaf = survey.assessment.kind == "leaf"
    figure = renderer.draw_ground()
    stops = survey.stops
    if not stops:
        return Section("The leaves" if is_leaf else "The field from above", [], figure) if figure else None
    sentences = []
    if further_count := len(survey.all_stops) - len(stops):
        units = "leaves" if is_leaf else "spots"
        sentences.append(f"These are the {len(stops)} most serious of {len(stops) + further_count:,} {units}.")
    if survey.summary.ranking and survey.assessment.kind != "square":
        sentences.append(f"The rank counts from the {terms.noun} with the least {terms.trait}, which is 1st.")
    if not is_leaf:
        sentences.append("At each stop, look at the leaves and the soil, and compare them with a healthy plant nearby.")
    heading = "Which leaves to look at first" if is_leaf else "Where to walk first"
    return Section(heading, sentences, figure or map_figure, build_stop_table(survey, terms))


def build_change_section(survey: Survey, terms: Terms, renderer: FigureRenderer) -> Section | None:
    """Return the change since the previous map, or why there is none. None for a single map."""
    if survey.comparison is None:
        return None
    heading = f"What changed {format_since(survey)}"
    if survey.change is None:
        return Section(heading, [_FAILURE_SENTENCES[survey.comparison.failure or "no-common-crop"]])
    table = build_change_table(survey, terms)
    dip_remarks = [_DIP_SENTENCE] if survey.list_marked_zones("dipped") else []
    has_change = any(map(survey.list_marked_zones, _MARKS))
    return Section(
        heading,
        list(_iter_change_sentences(survey, terms, table)),
        renderer.draw_change() if has_change else None,
        table,
        build_trend_chart(survey, terms),
        [*dip_remarks, *describe_diagnostics(survey.change.diagnostics)],
    )


def _iter_change_sentences(survey: Survey, terms: Terms, table: Table | None) -> Iterator[str]:
    change = survey.change
    assert change is not None
    parts = [
        f"{format_extent(zones, survey, terms)} {'' if mark == 'lost' else 'got '}{terms.get_mark_label(mark)}"
        for mark in _MARKS
        if (zones := survey.list_marked_zones(mark))
    ]
    yield f"{join_words(parts)}." if parts else "Nothing clearly changed."
    uncompared = [zone for zone in survey.assessment.zones if zone.name and terms.format_mark(zone) == NOT_COMPARED]
    if uncompared:
        yield f"{terms.format_count(len(uncompared))} could not be compared."
    if not terms.is_change_ranked and np.isfinite(change.mean_difference):
        difference = format_signed(change.mean_difference, survey.summary.mean or 0)
        yield (
            f"The plants that both surveys show changed by {f'{difference} {change.unit}'.rstrip()} on average. "
            f"A change of under about {change.mean_uncertainty:.2g} is not clear: it may be error."
        )
    if table and len(table.rows) < sum(bool(zone.change and zone.change.mark) for zone in survey.assessment.zones):
        yield f"The largest changes are listed here, and every {terms.noun} is in the last table."


def build_readings_section(survey: Survey, terms: Terms, readings: Sequence[Reading]) -> Section | None:
    """Return the meter readings, each beside the map's value if the map has a unit. None without readings."""
    if not readings:
        return None
    summary = survey.summary
    values = [reading.value for reading in readings]
    unit = "SPAD" if summary.ranking else summary.unit
    low, high, mean = map(format_number, (min(values), max(values), float(np.mean(values))))
    singular, plural = ("leaf", "leaves") if survey.assessment.kind == "leaf" else ("plant", "plants")
    sentences = [
        f"{len(values):,} {plural} were measured. They read from {low} to {high} {unit}, and {mean} on average."
    ]
    if len(values) == 1:
        sentences = [f"One {singular} was measured. It read {mean} {unit}."]
    columns = [
        Column(singular.capitalize(), [reading.name for reading in readings], "name"),
        Column("Meter", list(map(format_number, values)), "number"),
    ]
    if summary.ranking or not survey.is_usable:
        return Section("The meter readings", sentences, table=Table(columns))
    # Positions refer to the stored georeference, as in `extract`, and not to a co-registered one.
    zones = locate_readings(readings, MapFile.open(survey.map_file.path), survey.assessment.zones)
    estimates = [zone.mean if zone and not zone.is_paler else None for zone in zones]
    pairs = [(value, estimate) for value, estimate in zip(values, estimates, strict=True) if estimate is not None]
    differences = [
        NO_VALUE if estimate is None else format_signed(estimate - value, value)
        for value, estimate in zip(values, estimates, strict=True)
    ]
    columns.append(Column("Map", [terms.format_value(zone) if zone else NO_VALUE for zone in zones], "number"))
    columns.append(Column("Difference", differences, "number"))
    remarks = []
    if pairs:
        error = float(np.mean([abs(estimate - value) for value, estimate in pairs]))
        sentences.append(f"The map differs from them by {f'{error:.2g} {unit}'.rstrip()} on average.")
        remarks.append("Where these readings set the map's scale, they agree with it better than new ones would.")
    chart = build_agreement_chart(pairs, summary.label) if len(pairs) >= _MIN_CHARTED_READING_COUNT else None
    return Section("The meter readings", sentences, table=Table(columns), chart=chart, remarks=remarks)


def sum_product(areas: Sequence[RateArea], unit: str) -> str:
    """Return the amount of product on `areas`, whose rates are in `unit`, such as "1,250 kg"."""
    amount = sum(area.rate * area.hectares for area in areas)
    return f"{amount:,.{1 if amount < 100 else 0}f} {unit.removesuffix('/ha')}"


def build_prescription_section(rate_map: RateMap, renderer: FigureRenderer) -> Section:
    """Return the rates on the ground, with the area and the product of each class."""
    classes = _group_rates(rate_map.areas)
    rated_count = sum(not areas[0].is_fallback for areas in classes)
    scale = drawing.ColourScale(max(rated_count - 1, 1), 0, _RATE_COLOURMAP)
    colours = [drawing.GREY if areas[0].is_fallback else scale.get_colour(index) for index, areas in enumerate(classes)]
    labels = list(map(_format_rate_range, classes))
    hectares = sum(area.hectares for area in rate_map.areas)
    mean_rate = sum(area.rate * area.hectares for area in rate_map.areas) / hectares
    product = f" of {rate_map.product}" if rate_map.product else ""
    sentences = [
        f"Apply {sum_product(rate_map.areas, rate_map.unit)}{product} on {hectares:.3g} ha, "
        f"which is {mean_rate:.3g} {rate_map.unit} on average. Ground with no colour gets nothing."
    ]
    table = Table(
        [
            Column(f"Rate, {rate_map.unit}", labels),
            Column("Area", [f"{sum(area.hectares for area in areas):.3f} ha" for areas in classes], "number"),
            Column("Product", [sum_product(areas, rate_map.unit) for areas in classes], "number"),
        ]
    )
    keys = {
        f"{label} {rate_map.unit}": format_css_colour(colour) for label, colour in zip(labels, colours, strict=True)
    }
    figure = renderer.draw_rates(zip(colours, classes, strict=True))._replace(keys=keys)
    remarks = list(dict.fromkeys([*describe_diagnostics(rate_map.diagnostics), CONTROLLER_SENTENCE]))
    return Section("The prescription", sentences, figure, table, remarks=remarks)


def _group_rates(areas: Sequence[RateArea]) -> list[list[RateArea]]:
    """Return the areas of each rate or range of rates, from the highest to the lowest, and then the fallback's."""
    rates = sorted({area.rate for area in areas if not area.is_fallback})
    edges = rates
    if len(rates) > _MAX_RATE_CLASS_COUNT:
        # The least rate is usually that of most of the field, so it is a class of its own.
        edges = [rates[0], *np.linspace(rates[1], rates[-1], _RATE_RANGE_COUNT)[:-1]]
    groups = defaultdict(list)
    for area in areas:
        groups[0 if area.is_fallback else int(np.searchsorted(edges, area.rate, "right"))].append(area)
    return [groups[index] for index in sorted(groups, reverse=True)]


def _format_rate_range(areas: Sequence[RateArea]) -> str:
    rates = [area.rate for area in areas]
    text = " to ".join(dict.fromkeys([f"{min(rates):g}", f"{max(rates):g}"]))
    return f"standard rate, {text}" if areas[0].is_fallback else text
