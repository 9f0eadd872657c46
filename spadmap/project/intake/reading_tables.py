"""Imports a user's table of readings into readings.csv, and decides which survey an undated one belongs to."""

import logging
from collections.abc import Sequence
from pathlib import Path

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.strict_model import validate_model
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.zones.options import ZoneOptions
from spadmap.project.graph import build_schedule
from spadmap.project.options import AddOptions
from spadmap.project.readings import Reading, merge_readings, write_readings
from spadmap.project.results import AddedInput
from spadmap.project.season.reading_files import read_reading_file
from spadmap.project.season.readings import SeasonSurvey
from spadmap.project.settings import change_settings
from spadmap.project.snapshot import Snapshot
from spadmap.project.steps import StepKey
from spadmap.project.survey_records import SurveyRecord

log = logging.getLogger(__name__)
_MIN_REPEAT_COUNT = 3  # rows that equal stored readings in location and value; fewer may be a coincidence
_POSITION_DECIMALS = 6  # of a degree, about 0.1 m, which a spreadsheet keeps


def add_readings(snapshot: Snapshot, path: Path, options: AddOptions, new_survey_ids: Sequence[str]) -> AddedInput:
    """Store the readings of `path`. `new_survey_ids` are the surveys that were given together with it."""
    layout = snapshot.layout
    snapshot.require_survey(options.survey)
    target = options.target or snapshot.settings.target
    if target.casefold() != snapshot.settings.target.casefold() and snapshot.require_readings():
        raise InputError(
            f"--target is {target!r}, but the project's readings are of {snapshot.settings.target!r}; "
            "rename the column, or start another project for another trait"
        ).with_options("target")
    readings = _read_table(snapshot, path, options, target, new_survey_ids)
    with prefix_errors(path):
        for reading in readings:
            reading.check_range(target)
    with layout.lock("edit"):
        stored = Snapshot.read(layout).require_readings()
        stored_keys = {(reading.survey, _get_row_key(reading)) for reading in stored}
        new_readings = [reading for reading in readings if (reading.survey, _get_row_key(reading)) not in stored_keys]
        change_settings(layout.settings, _select_remembered_settings(options))
        if new_readings:
            write_readings(layout.readings, merge_readings(stored, new_readings), target)
    survey_ids = tuple(dict.fromkeys(reading.survey for reading in readings))
    return AddedInput("readings", str(path), f"{len(readings)} readings", survey_ids, bool(new_readings))


def _select_remembered_settings(options: AddOptions) -> dict[str, object]:
    """Return the changes to project.toml for those of `options` that apply to later readings too."""
    changes: dict[str, object] = {}
    if options.target:
        changes["target"] = options.target
    if options.gps_error is not None:
        changes["plan"] = {"gps_error": options.gps_error}
    return changes


def _read_table(
    snapshot: Snapshot, path: Path, options: AddOptions, target: str, new_survey_ids: Sequence[str]
) -> list[Reading]:
    surveys = [_build_season_survey(snapshot, survey) for survey in snapshot.surveys]

    def read_for_survey(survey_id: str | None) -> tuple[list[Reading], list[str]]:
        vector_options = VectorOptions(**options.select_fields(VectorOptions))
        readings, diagnostics = read_reading_file(
            path, surveys, survey_id=survey_id, target=target, options=vector_options, id_column=options.id
        )
        with prefix_errors(path):
            return [validate_model(Reading, reading._asdict()) for reading in readings], list(map(str, diagnostics))

    dated_ids = (survey.id for survey in snapshot.surveys if options.date and survey.date == options.date)
    try:
        readings, notes = read_for_survey(options.survey or next(dated_ids, None))
    except InputError as error:
        if options.survey or "survey" not in error.option_names:
            raise
        readings, notes = read_for_survey(new_survey_ids[-1] if new_survey_ids else snapshot.surveys[-1].id)
        if not (survey_id := _infer_survey(snapshot, path, readings, new_survey_ids)):
            raise error from None
        readings, notes = read_for_survey(survey_id)
    for note in notes:
        log.warning("note: %s", note)
    return readings


def _build_season_survey(snapshot: Snapshot, survey: SurveyRecord) -> SeasonSurvey:
    layout = snapshot.layout
    plots_path = layout.user_plots if snapshot.has_user_plots else layout.visible_plots
    plots = ZoneOptions(plots=plots_path, id="id") if survey.field and plots_path.exists() else None
    return SeasonSurvey(survey.id, survey.date, survey.get_raster_path(layout), plots, survey.shift_metres)


def _infer_survey(
    snapshot: Snapshot, path: Path, readings: Sequence[Reading], new_survey_ids: Sequence[str]
) -> str | None:
    """Return the survey of a table that names none, or None if several are plausible. The evidence is, in order:

    1. Its rows were imported before. If it also has new rows, and a later survey exists, they may be of either.
    2. It is the filled-in plan in a survey's directory, or it came with one survey.
    3. Its positions are those of exactly one survey's plan.
    4. The latest survey is the first of its field since the last one that has readings.
    """
    stored = snapshot.require_readings()
    row_keys = set(map(_get_row_key, readings))
    for survey in reversed(snapshot.surveys):
        repeats = row_keys & {_get_row_key(reading) for reading in stored if reading.survey == survey.id}
        if repeats and len(repeats) >= min(_MIN_REPEAT_COUNT, len(row_keys)):
            return survey.id if repeats == row_keys or survey is snapshot.surveys[-1] else None
    if path.resolve().parent.parent == snapshot.layout.surveys.resolve():
        return path.resolve().parent.name
    if len(new_survey_ids) == 1:
        return new_survey_ids[0]
    schedule = build_schedule(snapshot)
    positions = {_round_position(reading.longitude, reading.latitude) for reading in readings}
    planned_ids = []
    for survey in snapshot.surveys:
        points = schedule.get_data(StepKey("plan", survey.id)).get("points", ())
        if positions <= {_round_position(point["longitude"], point["latitude"]) for point in points}:
            planned_ids.append(survey.id)
    if len(planned_ids) == 1:
        return planned_ids[0]
    latest = snapshot.surveys[-1]
    previous = snapshot.find_previous_survey(latest)
    is_next = previous and snapshot.list_readings(previous.id) and not snapshot.list_readings(latest.id)
    return latest.id if is_next else None


def _get_row_key(reading: Reading) -> tuple[object, ...]:
    return reading.plot, reading.leaf, _round_position(reading.longitude, reading.latitude), reading.values


def _round_position(longitude: float | None, latitude: float | None) -> tuple[float, ...]:
    return tuple(round(degrees, _POSITION_DECIMALS) for degrees in (longitude, latitude) if degrees is not None)
