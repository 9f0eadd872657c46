"""The first lines of a report: its headline, its key figures, and the sentences that say what was found."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import shapely

from edge_runtime.field.report.survey import Survey
from edge_runtime.field.report.terms import (
    Terms,
    format_area,
    format_share,
    format_survey_day,
    join_words,
)
from edge_runtime.field.report.zones import ReportZone, ZoneCategory
from edge_runtime.mapping.planes import is_paler_mean
from edge_runtime.mapping.summary import Summary
from edge_runtime.model.file import read_model_file
from edge_runtime.model.starters import STARTERS, resolve_model_path

type Tone = Literal["calm", "attention", "unusable"]

_PALE_CATEGORIES = (ZoneCategory.PALER, ZoneCategory.PALE)
_SPARSE_CATEGORIES = (ZoneCategory.NO_PLANTS, ZoneCategory.LOW_COVER)
_MAX_NAMED_BLOCK_COUNT = 5
_MIN_WHOLE_FALL = 3  # smaller falls are stated with a decimal


class KeyFigure(NamedTuple):
    """A number or a word, and its caption."""

    value: str
    caption: str


class Findings(NamedTuple):
    """What a report opens with."""

    headline: str
    tone: Tone
    sentences: Sequence[str] = ()
    key_figures: Sequence[KeyFigure] = ()


def build_findings(survey: Survey, terms: Terms, *, has_readings: bool) -> Findings:
    """Return the findings of `survey`. The headline is the gravest: a decline, then pale or bare zones, then none."""
    summary = survey.summary
    if summary.verdict == "empty":
        return Findings("No plants were found in this survey.", "unusable")
    if not survey.is_usable:
        reason = "It gives no values, locations or rates. The reasons are listed below."
        return Findings("This survey is unfit for use, so do not act on it.", "unusable", [reason])
    concerns = [*_iter_declines(survey, terms), *_iter_concerns(survey, terms)]
    calm_sentences = [] if survey.all_stops or survey.assessment.pale_blocks else [_describe_evenness(survey, terms)]
    headline, *sentences = [*concerns, *calm_sentences]
    sentences += _iter_level_sentences(survey, terms, has_readings=has_readings)
    return Findings(headline, "attention" if concerns else "calm", sentences, list(_iter_key_figures(survey, terms)))


def format_since(survey: Survey) -> str:
    """Return "since" and the day of the previous map."""
    day = format_survey_day(survey.comparison.previous_map) if survey.comparison else None
    return f"since {day or 'the previous survey'}"


def format_extent(zones: Sequence[ReportZone], survey: Survey, terms: Terms) -> str:
    """Return the number of `zones`, or their area if they are squares."""
    if survey.assessment.kind != "square":
        return terms.format_count(len(zones))
    pixel_area = (survey.map_file.grid.pixel_size or 0) ** 2
    return format_area(shapely.area([zone.outline for zone in zones]).sum() * pixel_area)


def _list_stop_zones(survey: Survey, *categories: ZoneCategory) -> list[ReportZone]:
    return [zone for stop in survey.all_stops for zone in stop.zones if zone.category in categories]


def _format_subject(zones: Sequence[ReportZone], survey: Survey, terms: Terms) -> str:
    """Return the subject and verb of a sentence about `zones`, such as "3 of 200 trees are"."""
    assessment = survey.assessment
    if assessment.kind == "square":
        share = format_share(len(zones) / len(assessment.zones))
        return f"About {format_extent(zones, survey, terms)} ({share} of the crop) is"
    total_count = len(assessment.zones) - assessment.count_zones(ZoneCategory.OFF_MAP)
    return f"{len(zones):,} of {terms.format_count(total_count)} {'is' if len(zones) == 1 else 'are'}"


def _iter_declines(survey: Survey, terms: Terms) -> Iterator[str]:
    day = format_survey_day(survey.comparison.previous_map) if survey.comparison else None
    than_before = f"than on {day}" if day else "than in the previous survey"
    if fallen := survey.list_marked_zones("fell", "dipped"):
        is_clear = not survey.list_marked_zones("dipped")
        adjective = f"clearly {terms.paler}" if is_clear else terms.paler
        amount = ", against the rest of the field" if terms.is_change_ranked else _format_falls(fallen, survey, terms)
        yield f"{_format_subject(fallen, survey, terms)} {adjective} {than_before}{amount}."
    if lost := survey.list_marked_zones("lost"):
        yield f"{format_extent(lost, survey, terms)} lost leaves {format_since(survey)}."


def _format_falls(zones: Sequence[ReportZone], survey: Survey, terms: Terms) -> str:
    """Return the range of the falls of `zones`, such as ", by 9 to 12 SPAD", or nothing if none is known."""
    differences = [result for zone in zones if (result := terms.compute_difference(zone))]
    if not differences:
        return ""
    falls = [abs(difference) for difference, _ in differences]
    least = min((abs(difference) for difference, is_bound in differences if not is_bound), default=min(falls))
    number_format = ".0f" if least >= _MIN_WHOLE_FALL else ".2g"
    text = " to ".join(dict.fromkeys(format(fall, number_format) for fall in (least, max(falls))))
    suffix = " or more" if any(is_bound for _, is_bound in differences) else ""
    return f", by {text} {survey.summary.unit}".rstrip() + suffix


def _iter_concerns(survey: Survey, terms: Terms) -> Iterator[str]:
    summary = survey.summary
    assessment = survey.assessment
    is_mostly_paler = is_paler_mean(summary.mean or 0, summary.paler, summary.paler_bound)
    if survey.threshold is not None and (summary.mean or 0) < survey.threshold:
        threshold = f"{survey.threshold:g} {summary.unit}".rstrip()
        yield f"As a whole, {terms.subject} {_conjugate(terms)} {terms.pale}: the average is under {threshold}."
    elif is_mostly_paler:
        yield f"As a whole, {terms.subject} {_conjugate(terms)} very {terms.pale}."
    if pale_zones := _list_stop_zones(survey, *_PALE_CATEGORIES):
        comparison = f"clearly {terms.paler} than the {'well-fertilised crop' if assessment.reference else 'rest'}"
        yield f"{_format_subject(pale_zones, survey, terms)} {f'very {terms.pale}' if is_mostly_paler else comparison}."
    if sparse_zones := _list_stop_zones(survey, *_SPARSE_CATEGORIES):
        labels = map(terms.get_category_label, sorted({zone.category for zone in sparse_zones}, reverse=True))
        yield f"{_format_subject(sparse_zones, survey, terms)} {' or '.join(labels)}."
    if names := assessment.pale_blocks:
        subject = f"{len(names)} blocks are"
        if len(names) <= _MAX_NAMED_BLOCK_COUNT:
            subject = f"Block {names[0]} is" if len(names) == 1 else f"Blocks {join_words(names)} are"
        yield f"{subject} {terms.paler} than the best block, which is normal for another crop, variety or age."
    if scattered_zones := _list_stop_zones(survey, ZoneCategory.SCATTERED):
        yield f"{_format_subject(scattered_zones, survey, terms)} {terms.pale} but sparse, and may be weeds."
    if unknown_zones := _list_stop_zones(survey, ZoneCategory.UNKNOWN):
        yield f"{_format_subject(unknown_zones, survey, terms)} too thin or too unusual to judge."


def _conjugate(terms: Terms) -> str:
    return "are" if terms.noun == "leaf" else "is"


def _describe_evenness(survey: Survey, terms: Terms) -> str:
    kind = survey.assessment.kind
    part = "part" if kind == "square" else terms.noun
    if not survey.assessment.zones:
        return f"The map shows where {terms.subject} {_conjugate(terms)} {terms.paler} or {terms.darker}."
    if survey.is_even:
        subject = "The leaves are alike" if kind == "leaf" else "The field is even"
        return f"{subject}: no {part} is clearly {terms.paler} than the rest."
    return f"No {part} stands out as clearly {terms.paler} than the rest."


def _iter_level_sentences(survey: Survey, terms: Terms, *, has_readings: bool) -> Iterator[str]:
    summary = survey.summary
    if survey.change and not any(_iter_declines(survey, terms)):
        yield f"Nothing has clearly declined {format_since(survey)}."
    if survey.reference_name and not survey.assessment.reference:
        yield (
            f"The well-fertilised reference, {survey.reference_name}, could not be measured or is itself very "
            f"{terms.pale}, so the {terms.nouns} are compared with each other instead."
        )
    if summary.ranking:
        basis = "The meter readings were not used for this map" if has_readings else "No leaf was measured for this map"
        yield (
            f"{basis}, so it is a ranking: it shows which plants are {terms.paler} than others, but not by how much, "
            "nor whether they have enough."
        )
        return
    if _is_unadapted_starter(summary):
        yield "No leaf was measured with a meter or in a laboratory to check these values."
    if survey.assessment.kind == "square" or len(survey.assessment.zones) == 1:
        low, high = (_format_level(value or 0, survey, terms) for value in (summary.p02, summary.p98))
        if low != high:
            yield f"Most leaves are between {low.removesuffix(f' {summary.unit}')} and {high}."
    elif zones := sorted((zone for zone in survey.assessment.zones if zone.mean is not None), key=_get_mean):
        low, high = terms.format_value(zones[0]), terms.format_value(zones[-1])
        if low != high:
            yield f"The {terms.nouns} range from {low} to {high} {summary.unit}".rstrip() + "."


def _is_unadapted_starter(summary: Summary) -> bool:
    starter = summary.model_starter
    return starter in STARTERS and read_model_file(resolve_model_path(starter)).sha256 == summary.model_sha256


def _get_mean(zone: ReportZone) -> float:
    return zone.mean or 0


def _format_level(value: float, survey: Survey, terms: Terms) -> str:
    summary = survey.summary
    return terms.format_quantity(value, is_paler=is_paler_mean(value, summary.paler, summary.paler_bound))


def _iter_key_figures(survey: Survey, terms: Terms) -> Iterator[KeyFigure]:
    summary = survey.summary
    assessment = survey.assessment
    if summary.ranking:
        yield KeyFigure("Ranking", "not meter values")
    else:
        error = f"; error about \N{PLUS-MINUS SIGN}{summary.uncertainty:.2g}" if summary.uncertainty else ""
        yield KeyFigure(_format_level(summary.mean or 0, survey, terms), f"on average{error}")
    if assessment.zones:
        zones = [zone for stop in survey.all_stops for zone in stop.zones]
        yield (
            KeyFigure(format_extent(zones, survey, terms), "to look at")
            if zones
            else KeyFigure("No spot", "stands out")
        )
    if survey.change:
        zones = survey.list_marked_zones("fell", "dipped", "lost")
        yield KeyFigure(format_extent(zones, survey, terms) if zones else "Nothing", f"declined {format_since(survey)}")
