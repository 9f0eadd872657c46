"""What the commands print about a project."""

from collections.abc import Iterator
from pathlib import Path

from edge_runtime.core.formatting import format_list
from spadmap.project.graph import MODEL, PLOTS, PRESCRIPTION
from spadmap.project.layout import Layout
from spadmap.project.results import AddedInput, UpdateResult
from spadmap.project.steps import StepKey
from spadmap.project.survey_records import SurveyRecord
from spadmap.project.views import ProjectView

_INTERNAL_STEPS = ("reflectance", "base-map", "outlines", "readings")  # each only prepares another that is named
_MAX_REASON_COUNT = 5  # of unused readings; more would bury the results
_PLOT_NOUNS = {"trees": "tree", "rows": "row segment", "cells": "cell", "blocks": "block", "file": "plot"}


def format_added_input(added: AddedInput) -> str:
    """Return one line on what an input was taken for."""
    surveys = f", survey {format_list(added.survey_ids)}" if added.survey_ids else ""
    return f"{added.source}: {added.description}{surveys}{'' if added.is_new else '; the project has this already'}"


def format_update(directory: Path, result: UpdateResult) -> str:
    """Return what an update of the project `directory` did, its results and the next action."""
    view = ProjectView(Layout(directory))
    names = dict.fromkeys(
        step.step for step in result.computed if step.state == "current" and step.step not in _INTERNAL_STEPS
    )
    lines = [f"updated: {', '.join(names)}" if names else "nothing to update"]
    if result.computed:
        lines += _iter_result_lines(view, result)
    lines += [
        f"{item.kind}: {item.path}"
        for item in view.iter_downloads()
        if item.path.parent == directory and item.kind in ("report", "prescription")
    ]
    return "\n".join([*lines, f"next: {view.build_status().next_action}"])


def _iter_result_lines(view: ProjectView, result: UpdateResult) -> Iterator[str]:
    schedule = view.schedule
    if counts := schedule.get_data(PLOTS).get("counts"):
        phrases = (f"{count} {_PLOT_NOUNS[kind]}{'' if count == 1 else 's'}" for kind, count in counts.items())
        yield f"plots: {', '.join(phrases)}"
    added_ids = {step.survey_id for step in result.computed if step.step == "reflectance"}
    for survey in view.snapshot.surveys:
        if survey.id in added_ids or survey is view.snapshot.surveys[-1]:
            yield from _iter_survey_lines(view, survey)
    accuracy = view.build_accuracy()
    if accuracy.rmse is not None:
        plateau = "; more readings have stopped lowering it" if accuracy.has_plateaued else ""
        yield f"model: {accuracy.reading_count} readings, error {accuracy.rmse:.2g} {accuracy.unit} RMS{plateau}"
    elif schedule.is_current(MODEL) and schedule.get_data(MODEL)["is_trainer_missing"]:
        yield "model: none yet"
    elif view.snapshot.list_readings() and schedule.is_current(MODEL):
        yield f"model: none yet; {accuracy.reading_count} usable readings of {accuracy.min_reading_count} needed"
    reasons = list(dict.fromkeys(accuracy.unused.values()))[:_MAX_REASON_COUNT]
    for reason in reasons:
        yield f"  - not used: {format_list(key for key, other in accuracy.unused.items() if other == reason)}: {reason}"
    if other_ids := [key for key, reason in accuracy.unused.items() if reason not in reasons]:
        yield f"  - also not used: {format_list(other_ids)}; the app lists each reason"
    if summary := schedule.get_data(PRESCRIPTION).get("summary"):
        yield summary
    yield from (f"  - {note}" for note in view.build_status().notes)


def _iter_survey_lines(view: ProjectView, survey: SurveyRecord) -> Iterator[str]:
    # These load NumPy, which an update with nothing to do does not need.
    from edge_runtime.mapping.summary import Summary
    from edge_runtime.model.applicability import RANKING_UNADAPTED

    if not (fields := view.schedule.get_data(StepKey("map", survey.id)).get("summary")):
        return
    summary = Summary.model_validate(fields)
    headline, *_ = summary.format_text().splitlines()
    yield f"{survey.id}: {headline}; verdict {summary.verdict}"
    # The advice of that note is for the separate commands, and the next action takes its place.
    map_notes = [diagnostic for diagnostic in summary.diagnostics if diagnostic.code != RANKING_UNADAPTED.code]
    yield from (f"  - {note}" for note in (*survey.notes, *map_notes))
    if change := view.schedule.get_data(StepKey("change", survey.id)).get("summary"):
        marks = view.schedule.get_data(StepKey("zones", survey.id)).get("marks", {})
        counts = ", ".join(f"{count} {mark}" for mark, count in marks.items())
        yield f"change: {change}" + (f" Plots: {counts}." if counts else "")
