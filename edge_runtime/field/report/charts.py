"""The two small charts of a report, as coordinates that the page draws in SVG."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.field.report.survey import Survey
from edge_runtime.field.report.terms import Terms, format_day
from edge_runtime.render.decorations import round_scale_length

# In the units of the SVG's view box, which report.html states.
_LEFT = 34
_RIGHT = 330
_TOP = 22
_BOTTOM = 186
_DATE_INSET = 18
_MIN_DATE_DISTANCE = 46
_MIN_TICK_COUNT = 3
_MIN_SPAN_FRACTION = 0.25  # of the values' level, so that noise does not fill the chart
_BAND_PERCENTILES = (10, 90)


class Tick(NamedTuple):
    """A label of an axis, and its coordinate."""

    label: str
    position: float


class Line(NamedTuple):
    """A line through `points`, with its CSS class and its entry in the legend."""

    name: str
    label: str
    points: Sequence[tuple[float, float]]


class Chart(NamedTuple):
    """Axes with `lines`, `dots`, and a shaded polygon `band`."""

    x_title: str
    y_title: str
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    lines: Sequence[Line]
    band: Line | None = None
    dots: Sequence[tuple[float, float]] = ()


def build_trend_chart(survey: Survey, terms: Terms) -> Chart | None:
    """Return the zones' median and spread on each date, and the median of those that declined. None for ranks."""
    series = survey.series
    if not series or terms.is_change_ranked or any(rows[0].unit != survey.summary.unit for rows in series):
        return None
    values = [[row.value for row in rows if row.value is not None] for rows in series]
    if not all(values):
        return None
    medians = {("all", f"the middle {terms.noun}"): [float(np.median(day_values)) for day_values in values]}
    fallen_ids = {zone.name for zone in survey.list_marked_zones("fell", "dipped")}
    fallen = [[row.value for row in rows if row.id in fallen_ids and row.value is not None] for rows in series]
    if all(fallen):
        label = f"the {terms.format_count(len(fallen_ids))} that got {terms.paler}"
        medians["fell", label] = [float(np.median(day_values)) for day_values in fallen]
    lows, highs = np.array([np.percentile(day_values, _BAND_PERCENTILES) for day_values in values]).T
    y_title = survey.summary.label
    bound = survey.summary.paler_bound
    if survey.summary.paler and min(*lows, *map(min, medians.values())) < bound:
        # A value under the bound is only a rank.
        medians = {key: np.maximum(day_values, bound).tolist() for key, day_values in medians.items()}
        lows, highs = np.maximum([lows, highs], bound)
        y_title += f"; {bound:.3g} stands for {bound:.3g} or less"
    levels = _select_ticks([*lows, *highs, *np.ravel(list(medians.values()))])
    times = [rows[0].captured_at for rows in series]
    seconds = [time.timestamp() for time in times if time]
    if len(set(seconds)) < len(series):
        seconds = list(range(len(series)))
    xs = _scale_values(seconds, seconds, _LEFT + _DATE_INSET, _RIGHT - _DATE_INSET)
    x_ticks: list[Tick] = []
    for index in reversed(range(len(series))):
        time = times[index]
        if not x_ticks or x_ticks[-1].position - xs[index] >= _MIN_DATE_DISTANCE:
            x_ticks.append(Tick(format_day(time, survey.summary, is_short=True) if time else str(index + 1), xs[index]))

    def locate_points(day_values: Sequence[float] | np.ndarray) -> list[tuple[float, float]]:
        return list(zip(xs, _scale_values(day_values, levels, _BOTTOM, _TOP), strict=True))

    return Chart(
        x_title="",
        y_title=y_title,
        x_ticks=x_ticks,
        y_ticks=_build_ticks(levels, _BOTTOM, _TOP),
        lines=[Line(name, label, locate_points(day_values)) for (name, label), day_values in medians.items()],
        band=Line("band", f"eight {terms.nouns} in ten", [*locate_points(lows), *locate_points(highs)[::-1]]),
    )


def build_agreement_chart(pairs: Sequence[tuple[float, float]], label: str) -> Chart:
    """Return a dot for each (meter, map) pair, and the line on which the two are equal."""
    meter_values, map_values = np.transpose(pairs)
    levels = _select_ticks([*meter_values, *map_values])
    xs = _scale_values(meter_values, levels, _LEFT, _RIGHT)
    ys = _scale_values(map_values, levels, _BOTTOM, _TOP)
    return Chart(
        x_title=f"meter, {label}",
        y_title=f"map, {label}",
        x_ticks=_build_ticks(levels, _LEFT, _RIGHT),
        y_ticks=_build_ticks(levels, _BOTTOM, _TOP),
        lines=[Line("equal", "map and meter agree", [(_LEFT, _BOTTOM), (_RIGHT, _TOP)])],
        dots=list(zip(xs, ys, strict=True)),
    )


def _select_ticks(values: Sequence[float]) -> list[float]:
    """Return round, evenly spaced values that enclose `values`."""
    centre = (min(values) + max(values)) / 2
    span = max(max(values) - min(values), _MIN_SPAN_FRACTION * abs(centre)) or 1.0
    step = round_scale_length(span / _MIN_TICK_COUNT)
    multiples = np.arange(np.floor((centre - span / 2) / step), np.ceil((centre + span / 2) / step) + 1)
    return list((step * multiples).tolist())


def _scale_values(values: Sequence[float] | np.ndarray, domain: Sequence[float], start: int, end: int) -> list[float]:
    return list(np.ravel(np.interp(values, (min(domain), max(domain)), (start, end))).round(1).tolist())


def _build_ticks(levels: Sequence[float], start: int, end: int) -> list[Tick]:
    positions = _scale_values(levels, levels, start, end)
    return [Tick(f"{level:g}", position) for level, position in zip(levels, positions, strict=True)]
