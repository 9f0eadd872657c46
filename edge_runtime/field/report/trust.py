"""The sentences of a report that say how far its values and positions can be trusted."""

from collections.abc import Iterator

from edge_runtime.field.report.survey import Survey
from edge_runtime.field.report.terms import Terms, format_share
from edge_runtime.field.report.wording import describe_diagnostics
from edge_runtime.mapping.position_errors import format_distance, read_position_errors
from edge_runtime.mapping.summary import MIN_DISPLAYED_FRACTION
from edge_runtime.model.traits import is_spad

# These doubt that the map fits this crop and day, which a report with its readings shows directly.
_UNKNOWN_SCOPE_CODES = ("scope-unrecorded", "scope-uncompared")
_MIN_UNJUDGED_FRACTION = 0.005  # of the plants; fewer do not show on the map


def list_trust_sentences(survey: Survey, terms: Terms, *, has_readings: bool) -> list[str]:
    """Return the limits of `survey`, values first. An unusable map gets only its reasons, and promises nothing."""
    summary = survey.summary
    diagnostics = [item for item in summary.diagnostics if not (has_readings and item.code in _UNKNOWN_SCOPE_CODES)]
    remarks = [*_iter_flag_sentences(survey, terms), *describe_diagnostics(diagnostics)]
    if not survey.is_usable:
        return remarks
    sentences = [*_iter_value_sentences(survey, terms), *remarks, *_iter_position_sentences(survey)]
    if terms.trait == "chlorophyll":
        sentences.append(
            "Pale leaves may lack nitrogen, but a lack of iron or water, waterlogging and disease look the same from "
            "above. Find the cause before you treat."
            if survey.assessment.kind != "leaf"
            else "Pale leaves may lack nitrogen, but age, a lack of iron and disease have the same effect."
        )
    return sentences


def _iter_value_sentences(survey: Survey, terms: Terms) -> Iterator[str]:
    summary = survey.summary
    assessment = survey.assessment
    if summary.ranking:
        yield "The colours and ranks hold only within this survey. They cannot be compared with a meter's values."
    elif summary.uncertainty:
        error = f"{summary.uncertainty:.2g} {summary.unit}".rstrip()
        measurements = "meter readings" if is_spad(summary.unit) else "direct measurements"
        yield f"The values are estimated from the images. Nine {measurements} in ten should lie within {error} of them."
    else:
        yield "The values are estimated from the images, and their error is not known."
    if assessment.zones:
        margin = "clearly" if summary.ranking else f"more than {assessment.margin:.2g} {summary.unit}".rstrip()
        part = "An area" if assessment.kind == "square" else f"A {terms.noun}"
        standard = "the well-fertilised crop" if assessment.reference else f"the better part of {terms.subject}"
        yield f"{part} counts as {terms.pale} if it is {margin} below {standard}. Smaller differences may be chance."


def _iter_flag_sentences(survey: Survey, terms: Terms) -> Iterator[str]:
    summary = survey.summary
    unjudged_fraction = summary.outside_domain - summary.paler
    if unjudged_fraction >= _MIN_UNJUDGED_FRACTION:
        reason = "too thin, or too unlike" if summary.thin else "too unlike"
        share = format_share(unjudged_fraction).capitalize()
        yield f"{share} of the leaf area could not be judged: it is {reason} the plants that the method knows."
    if survey.is_usable and summary.paler >= MIN_DISPLAYED_FRACTION:
        share = format_share(summary.paler).capitalize()
        value = "" if summary.ranking else f", so it is only known to be {terms.format_quantity(0, is_paler=True)}"
        yield f"{share} of the leaf area is {terms.paler} than any plant that the method knows{value}."


def _iter_position_sentences(survey: Survey) -> Iterator[str]:
    position_errors = read_position_errors(survey.map_file)
    error = position_errors.base_error
    if not position_errors.is_measured:
        if error:
            yield "Positions come from the drone's GPS, and may be several metres off. Check them against the picture."
        return
    sentence = f"Nine spots in ten are drawn within {format_distance(error)} of where they are in the field."
    relative_error = survey.summary.position_error or 0
    if relative_error < error / 2:
        sentence += (
            f" Measured from a landmark in the picture, they are within about {format_distance(relative_error)}."
        )
    yield sentence
    if position_errors.region_errors:
        yield f"The ground outlined in purple may be {format_distance(max(position_errors.region_errors))} off."
