"""Which steps a project has, and what each depends on. `jobs` has the code that computes them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from edge_runtime.core.strict_model import StrictModel
from spadmap.project.digests import compute_digest, compute_file_digest, compute_raster_digest
from spadmap.project.readings import Reading
from spadmap.project.register_origin import RegisterOrigin
from spadmap.project.season.fit import MIN_PLANT_COUNT
from spadmap.project.snapshot import Snapshot
from spadmap.project.steps import Schedule, Step, StepKey, StepRecord
from spadmap.project.survey_records import SurveyRecord

READINGS = StepKey("readings")
PLOTS = StepKey("plots")
MODEL = StepKey("model")
PRESCRIPTION = StepKey("prescription")
TABLES = StepKey("tables")

FIRST_PLAN_COUNT = 15  # leaves a margin over `MIN_PLANT_COUNT`
LATER_PLAN_COUNT = 5  # tie a new date to the season's model


def build_schedule(snapshot: Snapshot) -> Schedule:
    """Return the steps of `snapshot`, with their states."""
    return Schedule(snapshot.layout, _Graph(snapshot).iter_steps())


def get_default_plan_count(snapshot: Snapshot, survey: SurveyRecord) -> int:
    """Return the number of points in the plan of `survey`, unless the settings give one."""
    earlier_ids = {
        other.id
        for other in snapshot.surveys
        if other.sequence < survey.sequence and other.has_reflectance and other.field and other.field == survey.field
    }
    locations = {(reading.survey, reading.location) for reading in snapshot.list_readings()}
    earlier_count = sum(survey_id in earlier_ids for survey_id, _ in locations)
    return LATER_PLAN_COUNT if earlier_count >= MIN_PLANT_COUNT else FIRST_PLAN_COUNT


def get_detection_settings(snapshot: Snapshot) -> dict[str, object]:
    """Return the settings that decide which outlines are detected."""
    return snapshot.settings.plots.model_dump(include={"kind", "segment", "spacing", "cell"})


def describe_plot_state(snapshot: Snapshot) -> str:
    """Return a digest of what can invalidate a plan's plots. Outlines that another survey adds cannot."""
    layout = snapshot.layout
    return compute_digest(compute_file_digest(layout.outline_edits), layout.visible_plots.exists())


def _describe_options(options: StrictModel | None) -> dict[str, object] | None:
    if options is None:
        return None
    return {name: value for name, value in options if value != type(options).model_fields[name].default}


def _describe_readings(readings: Sequence[Reading]) -> str:
    """Return a digest that ignores the notes, and how readings.csv is formatted."""
    return compute_digest([(item.id, item.survey, item.values, item.location, item.radius) for item in readings])


def _is_fit_complete(data: Mapping[str, Any]) -> bool:
    """Return false if the trainer was missing for the fit with `data`, and has been installed since."""
    return not (data["is_trainer_missing"] and find_spec("sklearn"))


class _Graph:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._layout = snapshot.layout
        self._settings = snapshot.settings
        self._boundary = compute_file_digest(self._layout.boundary)
        self._map_parameters = (_describe_options(self._settings.map), self._boundary)
        self._base_model = compute_file_digest(self._layout.base_model)
        self._has_plots = any(survey.field for survey in snapshot.surveys)
        self._plots = [PLOTS] if self._has_plots else []
        plot_settings = self._settings.plots
        self._zone_parameters = (plot_settings.below, plot_settings.reference, plot_settings.buffer)

    def iter_steps(self) -> Iterator[Step]:
        """Yield each step after its dependencies. The latest survey comes first, as users wait for its results."""
        snapshot = self._snapshot
        for survey_id, error in snapshot.survey_errors.items():
            yield Step(StepKey("reflectance", survey_id), (str(error),))
        if not snapshot.surveys:
            return
        for survey in snapshot.surveys:
            yield from self._iter_base_steps(survey)
        yield from self._iter_plot_steps()
        yield from self._iter_model_steps()
        for survey in reversed(snapshot.surveys):
            yield self._build_map_step(survey)
            if survey.is_georeferenced_field:
                yield self._build_plan_step(survey)
        for survey in reversed(snapshot.surveys):
            yield from self._iter_zone_steps(survey)
            yield from self._iter_decision_steps(survey)
        zones = [StepKey("zones", survey.id) for survey in snapshot.surveys if survey.field or survey.kind == "leaves"]
        if zones:
            yield Step(TABLES, optional=[*self._plots, *zones])

    def _iter_base_steps(self, survey: SurveyRecord) -> Iterator[Step]:
        survey_settings = self._settings.surveys.get(survey.id)
        options = survey_settings and _describe_options(survey_settings.inputs)
        raster_digest = compute_raster_digest(survey.get_raster_path(self._layout))
        reflectance = StepKey("reflectance", survey.id)
        yield Step(reflectance, (options, survey.options, survey.field, raster_digest))
        parameters = (*self._map_parameters, self._base_model) if survey.has_reflectance else ()
        yield Step(StepKey("base-map", survey.id), parameters, [reflectance])

    def _iter_plot_steps(self) -> Iterator[Step]:
        """Yield the detection for each survey, in the order of adding, and then the outlines with the user's edits."""
        if not self._has_plots:
            return
        has_user_plots = self._snapshot.has_user_plots
        surveys = [] if has_user_plots else [survey for survey in self._snapshot.surveys if survey.field]
        generation = RegisterOrigin.read(self._layout).generation
        keys = []
        for survey in sorted(surveys, key=lambda survey: survey.sequence):
            keys.append(StepKey("outlines", survey.id))
            parameters = (get_detection_settings(self._snapshot), survey.field)
            base_map = StepKey("base-map", survey.id)
            yield Step(keys[-1], parameters, [base_map], is_valid=lambda data: data["generation"] == generation)
        source = self._layout.user_plots if has_user_plots else self._layout.register
        digests = map(compute_file_digest, (source, self._layout.outline_edits))
        yield Step(PLOTS, (has_user_plots, self._boundary, *digests), optional=keys)

    def _iter_model_steps(self) -> Iterator[Step]:
        snapshot = self._snapshot
        readings = snapshot.list_readings()
        yield Step(READINGS, (_describe_readings(readings), bool(error := snapshot.readings_error) and str(error)))
        reflectance = [StepKey("reflectance", survey.id) for survey in snapshot.surveys]
        parameters = (
            _describe_readings(readings),
            self._settings.target,
            self._settings.plan.gps_error,
            self._settings.plots.buffer,
            _describe_options(self._settings.map),
            self._base_model,
        )
        yield Step(MODEL, parameters, [READINGS], [*reflectance, *self._plots], _is_fit_complete)

    def _build_map_step(self, survey: SurveyRecord) -> Step:
        """Return the map's step. A fit that gives the same model file, as after a new date, leaves it current."""

        def select_model_files(record: StepRecord) -> object:
            return record.files if not record.error and survey.id in record.data["survey_ids"] else None

        selectors = {MODEL: select_model_files} if survey.has_reflectance else {}
        base_map = StepKey("base-map", survey.id)
        return Step(StepKey("map", survey.id), self._map_parameters, [base_map], selectors=selectors)

    def _build_plan_step(self, survey: SurveyRecord) -> Step:
        """Return the plan's step. Once the survey has a reading, an edited outline does not move the plan's points."""
        snapshot = self._snapshot
        count = self._settings.plan.count or get_default_plan_count(snapshot, survey)
        plot_source = compute_file_digest(self._layout.user_plots) if snapshot.has_user_plots else None
        parameters = (
            count,
            _describe_options(self._settings.plan),
            self._boundary,
            plot_source or get_detection_settings(snapshot),
        )
        detections = [StepKey("outlines", survey.id)] if survey.field and not snapshot.has_user_plots else []
        step = Step(StepKey("plan", survey.id), parameters, [StepKey("base-map", survey.id)], detections)
        if not survey.field or snapshot.list_readings(survey.id):
            return step
        plot_state = describe_plot_state(snapshot)
        return replace(step, is_valid=lambda data: data.get("plot_state") == plot_state, preceding=self._plots)

    def _iter_zone_steps(self, survey: SurveyRecord) -> Iterator[Step]:
        map_key = StepKey("map", survey.id)
        changes = []
        if previous := self._snapshot.find_previous_survey(survey):
            changes = [StepKey("change", survey.id)]
            yield Step(changes[0], self._zone_parameters, [StepKey("map", previous.id), map_key], self._plots)
        if survey.field or survey.kind == "leaves":
            plots = self._plots if survey.field else []
            yield Step(StepKey("zones", survey.id), self._zone_parameters, [map_key, *plots], changes)

    def _iter_decision_steps(self, survey: SurveyRecord) -> Iterator[Step]:
        """Yield any prescription and report of `survey`. They follow its zones, whose results are still in memory."""
        snapshot = self._snapshot
        has_prescription = bool(self._settings.prescription) and survey is snapshot.find_latest_field_survey()
        if has_prescription:
            parameters = (_describe_options(self._settings.prescription), self._boundary, *self._zone_parameters)
            plots = self._plots if self._settings.plots.reference else []
            # While readings.csv is invalid the map is only a ranking, which must not set rates in place of SPAD.
            model = [MODEL] if survey.has_reflectance else []
            yield Step(PRESCRIPTION, parameters, [*model, StepKey("map", survey.id), *plots])
        if not any(snapshot.find_previous_survey(other) is survey for other in snapshot.surveys):
            yield self._build_report_step(survey, has_prescription=has_prescription)

    def _build_report_step(self, survey: SurveyRecord, *, has_prescription: bool) -> Step:
        snapshot = self._snapshot
        optional = [MODEL, *(self._plots if survey.field else []), *([PRESCRIPTION] if has_prescription else [])]
        if snapshot.find_previous_survey(survey):
            optional.append(StepKey("change", survey.id))
        parameters = (
            self._settings.title,
            survey is snapshot.surveys[-1],
            _describe_readings(snapshot.list_readings(survey.id)),
            *self._zone_parameters,
        )
        return Step(StepKey("report", survey.id), parameters, [StepKey("map", survey.id)], optional)
