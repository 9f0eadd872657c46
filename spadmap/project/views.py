"""Builds what a `Project` returns from the stored records of its steps, without opening any raster."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from edge_runtime.core.formatting import format_list
from edge_runtime.io.outputs import get_ground_image_path
from spadmap.project.graph import MODEL, PLOTS, PRESCRIPTION, build_schedule
from spadmap.project.layout import CHANGE_NAME, PLAN_NAME, ZONE_SHAPES_NAME, ZONE_TABLE_NAME, Layout
from spadmap.project.results import Accuracy, Download, DownloadKind, PlanPoint, State, Status, Survey
from spadmap.project.season.fit import MIN_PLANT_COUNT
from spadmap.project.snapshot import Snapshot
from spadmap.project.steps import StepKey
from spadmap.project.survey_records import SurveyRecord

_STATES_BY_SEVERITY: tuple[State, ...] = ("failed", "pending", "current")
# By a step's name, the kind of its downloads and their suffixes.
_DOWNLOADS: dict[str, dict[str, DownloadKind]] = {
    "report": {".html": "report"},
    "prescription": {".zip": "prescription"},
    "tables": {".csv": "table", ".gpkg": "geopackage"},
    "model": {".onnx": "model"},
    "zones": {".csv": "table"},
    "map": {".tif": "map"},
    "change": {".tif": "map"},
    "plan": {".csv": "plan", ".gpx": "plan", ".kml": "plan"},
}


class ProjectView:
    """The results of the project at `layout`, as they are when this object is made."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.snapshot = Snapshot.read(layout)
        self.schedule = build_schedule(self.snapshot)

    def build_survey(self, record: SurveyRecord) -> Survey:
        """Return the survey of `record` with its results."""
        schedule = self.schedule
        keys = [key for key in schedule.steps if key.survey_id == record.id]
        states = {schedule.states[key] for key in keys}
        directory = self._layout.get_survey_directory(record.id)
        map_path = self._layout.get_map_path(record.id)
        return Survey(
            id=record.id,
            kind=record.kind,
            date=record.date,
            source=record.source,
            state=next(state for state in _STATES_BY_SEVERITY if state in states),
            errors=tuple(failure for failure in schedule.list_failures() if failure.survey_id == record.id),
            notes=tuple(dict.fromkeys(note for key in keys for note in self.list_notes(key))),
            reflectance_path=_keep_existing(record.get_raster_path(self._layout)) if record.has_reflectance else None,
            map_path=_keep_existing(map_path),
            ground_image_path=_keep_existing(get_ground_image_path(map_path)),
            zones_path=_keep_existing(directory / ZONE_SHAPES_NAME),
            table_path=_keep_existing(directory / ZONE_TABLE_NAME),
            change_path=_keep_existing(directory / CHANGE_NAME),
            summary=schedule.get_data(StepKey("map", record.id)).get("summary") if map_path.exists() else None,
            position_error=schedule.get_data(StepKey("plan", record.id)).get("position_error", 0.0),
        )

    def list_notes(self, key: StepKey) -> tuple[str, ...]:
        """Return the notes of the latest run of the step `key`."""
        return self.schedule.records[key].notes if self.schedule.get_data(key) else ()

    def build_plan(self, record: SurveyRecord) -> list[PlanPoint]:
        """Return the points of a survey's plan, each with the readings that are of its plot or at its position."""
        plot_ids = self.schedule.get_data(MODEL).get("plot_ids", {})
        readings = self.snapshot.list_readings(record.id)
        points = (
            PlanPoint(**fields) for fields in self.schedule.get_data(StepKey("plan", record.id)).get("points", ())
        )
        return [replace(point, reading_ids=point.list_reading_ids(readings, plot_ids)) for point in points]

    def build_accuracy(self) -> Accuracy:
        """Return the figures of the latest fit."""
        if not (fields := self.schedule.get_data(MODEL).get("accuracy")):
            return Accuracy(0, MIN_PLANT_COUNT)
        history = tuple((count, rmse) for count, rmse in fields["history"])
        return Accuracy(**fields | {"history": history}, notes=self.list_notes(MODEL))

    def get_plot_kind(self) -> str | None:
        """Return what most outlines are, or None if there are none."""
        return next(iter(self.schedule.get_data(PLOTS).get("counts", ())), None)

    def iter_downloads(self) -> Iterator[Download]:
        """Yield the files of the current steps, the most useful first."""
        for step_name, kinds in _DOWNLOADS.items():
            for key in self.schedule.list_keys("current"):
                for name in self.schedule.records[key].files if key.name == step_name else ():
                    if kind := kinds.get(PurePosixPath(name).suffix):
                        yield Download(name, self._layout.directory / name, kind, key.survey_id)

    def build_status(self) -> Status:
        """Return the state of each step, with the notes on the whole project and the next action."""
        steps = tuple(map(self.schedule.get_step_state, self.schedule.steps))
        notes = [note for key in (MODEL, PRESCRIPTION) for note in self.list_notes(key)]
        surveys = self.snapshot.surveys
        undated_ids = [
            survey.id
            for survey in surveys
            if survey.field and not survey.date and sum(other.field == survey.field for other in surveys) > 1
        ]
        if undated_ids:
            notes.append(f"{format_list(undated_ids)} has no date, so it is not compared; add it again with --date")
        is_current = all(step.state == "current" for step in steps)
        return Status(is_current, steps, tuple(notes), self._describe_next_action())

    def _describe_next_action(self) -> str:
        if not self.snapshot.surveys:
            return "Add a card, a mosaic or a scan."
        if failures := self.schedule.list_failures():
            return f"Correct the error of the step {StepKey(failures[0].step, failures[0].survey_id)}."
        if self.schedule.list_keys("pending"):
            return "Update the project."
        survey = self.snapshot.surveys[-1]
        if self.schedule.get_data(MODEL)["is_trainer_missing"]:
            return 'Install the trainer, as in pip install "spadmap[train]", so that the readings calibrate the maps.'
        if action := self._describe_missing_readings(survey):
            return action
        if survey.is_georeferenced_field and not self.snapshot.settings.prescription:
            return "Read the report, or set rates for a prescription."
        return "Read the report, and add the next survey when you have it."

    def _describe_missing_readings(self, survey: SurveyRecord) -> str | None:
        if not survey.has_reflectance:
            return "Add this flight's card: readings can calibrate a map only through its reflectance."
        accuracy = self.build_accuracy()
        missing_count = accuracy.min_reading_count - accuracy.reading_count
        if accuracy.is_adapted and self.snapshot.list_readings(survey.id):
            return None
        if survey.kind == "leaves":
            return (
                None if accuracy.is_adapted else f"Read {max(missing_count, 1)} or more leaves, and add the readings."
            )
        points = [point for point in self.build_plan(survey) if not point.is_done]
        if points:
            plan_name = (self._layout.get_survey_directory(survey.id) / PLAN_NAME).relative_to(self._layout.directory)
            return f"Take readings at {len(points)} points of the plan ({plan_name.as_posix()}), and add them."
        if survey.is_georeferenced_field and missing_count > 0:
            return f"Take at least {missing_count} more readings, and add them."
        return None


def _keep_existing(path: Path) -> Path | None:
    return path if path.exists() else None
