"""The words and number formats of one report."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from datetime import datetime

from edge_runtime.field.report.survey import Survey
from edge_runtime.field.report.zones import ReportZone, ZoneCategory
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import Summary
from edge_runtime.model.scope import compute_solar_day
from edge_runtime.model.traits import detect_trait

NO_VALUE = "\N{EN DASH}"
NOT_COMPARED = "not compared"
# English, whatever the locale, like the rest of the report.
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_IRREGULAR_PLURALS = {"leaf": "leaves", "tree or hedge": "trees and hedges"}
_MIN_ONE_DECIMAL_VALUE = 10  # smaller values get three significant digits


class Terms:
    """Words and formats for the zones and values of `survey`.

    Attributes
    ----------
    pale, paler, darker : str
        The adjectives for low and high values, which only for chlorophyll are those of colour.
    subject : str
        What the map shows as a whole.
    is_change_ranked : bool
        Whether the change is of ranks, and so has no unit.
    """

    def __init__(self, survey: Survey) -> None:
        summary = survey.summary
        kind = survey.assessment.kind
        is_chlorophyll = detect_trait(f"{summary.target} {summary.unit}") == "chlorophyll"
        self.pale, self.paler, self.darker = (
            ("pale", "paler", "greener") if is_chlorophyll else ("low", "lower", "higher")
        )
        self.trait = "chlorophyll" if is_chlorophyll else summary.target.removeprefix("relative ")
        self.noun: str = kind
        self.nouns = _IRREGULAR_PLURALS.get(kind, f"{kind}s")
        self.subject = "the leaves" if kind == "leaf" else "the crop"
        self.is_change_ranked = bool(survey.comparison and survey.comparison.is_ranked)
        self._summary = summary
        self._previous_summary = survey.comparison.previous_map.summary if survey.comparison else summary
        zones = survey.assessment.zones
        self._sorted_means = _sort_values(zone.mean for zone in zones)
        self._sorted_previous_values = _sort_values(zone.change.previous for zone in zones if zone.change)
        self._category_labels = {
            ZoneCategory.NO_PLANTS: "nearly bare",
            ZoneCategory.LOW_COVER: "thin",
            ZoneCategory.PALER: f"very {self.pale}",
            ZoneCategory.PALE: self.pale,
            ZoneCategory.FELL: "declining",
            ZoneCategory.SCATTERED: "weeds or a thin crop",
            ZoneCategory.UNKNOWN: "not judged",
            ZoneCategory.MEASURED: "",
            ZoneCategory.UNSAMPLED: "no readings in its block",
            ZoneCategory.OFF_MAP: "outside the survey",
        }
        self._mark_labels = {
            "fell": f"clearly {self.paler}",
            "dipped": f"probably {self.paler}",
            "rose": f"clearly {self.darker}",
            "lost": "lost leaves",
        }

    def get_category_label(self, category: ZoneCategory) -> str:
        """Return the words for a zone of `category`, which are none for an ordinary one."""
        return self._category_labels[category]

    def get_mark_label(self, mark: str) -> str:
        """Return the words for the `mark` of a `ZoneChange`."""
        return self._mark_labels.get(mark, "no clear change")

    def format_count(self, count: int) -> str:
        """Return `count` with the zones' noun, such as "1 tree" or "1,200 trees"."""
        return f"{count:,} {self.noun if count == 1 else self.nouns}"

    def format_quantity(self, value: float, *, is_paler: bool = False) -> str:
        """Return `value` with the map's unit, or the bound that it is under if `is_paler`."""
        text = self._summary.paler_label if is_paler else format_number(value)
        return f"{text} {self._summary.unit}".rstrip()

    def format_value(self, zone: ReportZone) -> str:
        """Return the mean of `zone`, the bound that it is under, or for a ranking its rank from the palest."""
        if zone.mean is None:
            return NO_VALUE
        if self._summary.ranking:
            return _format_rank(zone.mean, self._sorted_means)
        return self._summary.paler_label if zone.is_paler else format_number(zone.mean)

    def format_previous_value(self, zone: ReportZone) -> str:
        """Return the value or the rank of `zone` on the previous map."""
        if not zone.change or zone.change.previous is None:
            return NO_VALUE
        if self.is_change_ranked:
            return _format_rank(zone.change.previous, self._sorted_previous_values)
        return self._previous_summary.paler_label if zone.change.was_paler else format_number(zone.change.previous)

    def compute_difference(self, zone: ReportZone) -> tuple[float, bool] | None:
        """Return the change of `zone` in the map's unit, and whether that is only its least magnitude.

        The result is None if the change is unknown, as it is between two values that are both under a bound.
        """
        change = zone.change
        if self.is_change_ranked or zone.mean is None or not change or None in (change.previous, change.difference):
            return None
        is_paler = zone.is_paler
        was_paler = change.was_paler
        if not (is_paler or was_paler):
            return change.difference or 0, False
        least_fall = (change.previous or 0) - self._summary.paler_bound
        least_rise = zone.mean - self._previous_summary.paler_bound
        if not was_paler and least_fall > 0:
            return -least_fall, True
        return (least_rise, True) if not is_paler and least_rise > 0 else None

    def format_difference(self, zone: ReportZone) -> str:
        """Return the signed change of `zone` in the map's unit."""
        if (result := self.compute_difference(zone)) is None:
            return NO_VALUE
        difference, is_bound = result
        text = format_signed(difference, zone.level)
        return f"{text} or more" if is_bound else text

    def format_mark(self, zone: ReportZone) -> str:
        """Return whether the change of `zone` is clear, in words."""
        if not zone.change or (not zone.change.mark and zone.change.difference is None):
            return NOT_COMPARED
        return self.get_mark_label(zone.change.mark)


def _sort_values(values: Iterable[float | None]) -> list[float]:
    return sorted(value for value in values if value is not None)


def _format_rank(value: float, sorted_values: Sequence[float]) -> str:
    """Return the ordinal of `value` among `sorted_values`, such as "22nd", which nobody takes for a meter's value."""
    rank = bisect_left(sorted_values, value) + 1
    suffix = "th" if rank % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(rank % 10, "th")
    return f"{rank:,}{suffix}"


def format_number(value: float) -> str:
    """Return `value` with one decimal, or with three significant digits if it is small."""
    return format(value, ".1f" if abs(value) >= _MIN_ONE_DECIMAL_VALUE else ".3g")


def format_signed(difference: float, level: float) -> str:
    """Return `difference` with its sign, and with the decimals that suit values near `level`."""
    text = format(difference, "+z.1f" if abs(level) >= _MIN_ONE_DECIMAL_VALUE else "+z.2g")
    return text.replace("-", "\N{MINUS SIGN}")


def format_share(fraction: float) -> str:
    """Return `fraction` as a whole percentage, without rounding a part to none or to all."""
    if 0 < fraction < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def format_area(square_metres: float) -> str:
    """Return an area in square metres, or in hectares from half a hectare."""
    return f"{square_metres:,.0f} m²" if square_metres < 5000 else f"{square_metres / 10_000:,.1f} ha"


def format_day(time: datetime, summary: Summary, *, is_short: bool = False) -> str:
    """Return the day of `time` at the map's longitude, as "15 June 2026" or, if `is_short`, as "15 Jun"."""
    day = compute_solar_day(time, summary.west or 0)
    month = _MONTHS[day.month - 1]
    return f"{day.day} {month[:3]}" if is_short else f"{day.day} {month} {day.year}"


def format_survey_day(map_file: MapFile) -> str | None:
    """Return the day of `map_file`, or None if it states no time."""
    summary = map_file.summary
    return format_day(summary.captured_at, summary) if summary.captured_at else None


def join_words(words: Sequence[str]) -> str:
    """Return `words` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
