"""The `Project`, through which the commands and the app use a project's directory."""

from __future__ import annotations  # so that reading a signature does not need the names that load NumPy

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.strict_model import validate_model
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.io.file_signature import find_file_signature
from edge_runtime.io.outputs import replace_file
from spadmap.project.digests import compute_digest
from spadmap.project.layout import RECORD_NAME, Layout, write_text_atomically
from spadmap.project.options import AddOptions
from spadmap.project.progress import ProgressReporter
from spadmap.project.readings import Reading, merge_readings, write_readings
from spadmap.project.results import (
    Accuracy,
    AddedInput,
    Download,
    PlanPoint,
    ProgressCallback,
    Status,
    Survey,
    UpdateResult,
)
from spadmap.project.runner import update_project
from spadmap.project.settings import TEMPLATE, Settings, change_settings, read_settings
from spadmap.project.snapshot import Snapshot
from spadmap.project.views import ProjectView

if TYPE_CHECKING:
    from edge_runtime.field.prescription.result import Prescription


class Project:
    """A directory with the surveys, readings and results of a farm or an experiment. Use `Project.open` to get one.

    It keeps nothing in memory, so threads may share it, and it sees what other processes and users change. Only
    `update` computes results: call it after `add` or any edit. Edits do not wait for a running update, which includes
    them. The methods that need numerical libraries import them, so that an update with nothing to do starts quickly.

    Examples
    --------
    >>> project = spadmap.Project.open("farm", create=True)
    >>> [added.kind for added in project.add(["orchard.tif", "readings.csv"])]
    ['survey', 'readings']
    >>> project.update().failed
    ()
    >>> summary = project.get_survey().summary
    >>> summary and summary["unit"]
    'SPAD'
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._layout = Layout(directory)

    @classmethod
    def open(cls, directory: Path | str, *, create: bool = False) -> Project:
        """Open the project in `directory`.

        Parameters
        ----------
        directory : path
        create : bool
            Whether to create the project if `directory` is not one.

        Raises
        ------
        InputError
            If `directory` is not a project, its settings are invalid or of a newer format, or a new project would
            replace one of its files.
        """
        project = cls(Path(directory).absolute())
        if not project._layout.settings.exists():
            if not create:
                raise InputError(f"{directory} is not a project: it has no project.toml; spadmap project add makes one")
            project._create_directory()
        project.get_settings()
        return project

    def _create_directory(self) -> None:
        layout = self._layout
        if self.directory.is_file():
            raise InputError(f"{self.directory} is a file; give the project's directory first, and then its inputs")
        taken_names = [path.name for path in layout.list_entries() if path.exists() and path != layout.cache]
        if taken_names and not layout.settings.exists():
            raise InputError(
                f"{self.directory} has {format_list(taken_names)}, which a project would replace; give a new directory"
            )
        self.directory.mkdir(parents=True, exist_ok=True)
        with layout.lock("edit"):
            if not layout.settings.exists():
                write_text_atomically(layout.settings, TEMPLATE)

    def add(
        self,
        inputs: Iterable[Path | str],
        options: AddOptions | Mapping[str, Any] | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> list[AddedInput]:
        """Recognise `inputs` and store them, so that they are not needed again. Imagery is stored as reflectance.

        Parameters
        ----------
        inputs : iterable of paths
            Cards, mosaics, scans, finished maps, a receiver's directory, readings, plots, a boundary or a model.
        options : AddOptions or mapping, optional
            Those that describe a camera or a workflow are remembered for later inputs of the same type.
        on_progress : callable, optional
            Called with each `Progress`. An exception from it cancels the call.

        Raises
        ------
        SpadmapError
            If an input cannot be used. Its `option_names` say what to ask the user before another attempt. Nothing of
            that input is stored, but the inputs before it are.
        """
        from spadmap.project.intake.inputs import add_inputs

        add_options = validate_model(AddOptions, dict(options or {}), Path.cwd())
        return add_inputs(self._layout, list(map(Path, inputs)), add_options, ProgressReporter(on_progress))

    def update(self, on_progress: ProgressCallback | None = None) -> UpdateResult:
        """Compute what is out of date. A step's failure is in the result, and does not stop the steps beside it.

        `on_progress` is called with each `Progress`, and an exception from it cancels the call. If another update is
        running, this one waits for it.
        """
        return update_project(self._layout, on_progress)

    def get_revision(self) -> str:
        """Return a text that changes whenever the project's inputs or results do."""
        layout = self._layout
        paths = [layout.settings, layout.readings, *layout.inputs.glob("[!.]*"), *layout.step_records.glob("*.json")]
        paths += layout.surveys.glob(f"*/{RECORD_NAME}")
        return compute_digest([(path, find_file_signature(path)) for path in sorted(paths)])

    def get_status(self) -> Status:
        """Return the state of each step, and what to do next."""
        return ProjectView(self._layout).build_status()

    def get_surveys(self) -> list[Survey]:
        """Return the surveys, oldest first."""
        view = ProjectView(self._layout)
        return list(map(view.build_survey, view.snapshot.surveys))

    def get_survey(self, survey_id: str | None = None) -> Survey:
        """Return one survey, by default the latest."""
        view = ProjectView(self._layout)
        return view.build_survey(view.snapshot.require_survey(survey_id))

    def remove_survey(self, survey_id: str) -> None:
        """Delete a survey's directory. Its readings stay, and apply again if a survey gets the same id."""
        layout = self._layout
        snapshot = Snapshot.read(layout)
        if survey_id not in snapshot.survey_errors:
            snapshot.require_survey(survey_id)
        with layout.lock("add"), layout.open_staging_directory("add") as staging_directory, layout.lock("edit"):
            replace_file(layout.get_survey_directory(survey_id), staging_directory / survey_id)
            change_settings(layout.settings, {"surveys": {survey_id: None}})

    def get_plan(self, survey_id: str | None = None) -> list[PlanPoint]:
        """Return the points at which to take readings for a survey, by default the latest, in walking order."""
        view = ProjectView(self._layout)
        return view.build_plan(view.snapshot.require_survey(survey_id))

    def get_accuracy(self) -> Accuracy:
        """Return how well the model fitted the readings at the latest update."""
        return ProjectView(self._layout).build_accuracy()

    def get_downloads(self) -> list[Download]:
        """Return the result files that are current."""
        return list(ProjectView(self._layout).iter_downloads())

    def get_readings(self, survey_id: str | None = None) -> list[Reading]:
        """Return the readings of one survey or of all. There are none while the step "readings" fails."""
        return Snapshot.read(self._layout).list_readings(survey_id)

    def put_readings(self, readings: Iterable[Reading]) -> None:
        """Store all of `readings` or none, each in place of any with the same id.

        A reading that gives only its `point` gets the plot, position and radius of that point of its survey's plan.
        """
        with self._layout.lock("edit"):
            snapshot = Snapshot.read(self._layout)
            stored = snapshot.require_readings()
            merged = merge_readings(stored, [self._complete_reading(snapshot, reading) for reading in readings])
            if merged != stored:
                write_readings(self._layout.readings, merged, snapshot.settings.target)

    def _complete_reading(self, snapshot: Snapshot, reading: Reading) -> Reading:
        survey = snapshot.require_survey(reading.survey)
        reading.check_range(snapshot.settings.target)
        if any(field not in ("", None) for field in reading.location):
            return reading
        # A repeat or a correction stays where it was taken, even if the plan has changed since.
        stored = [other for other in snapshot.list_readings(survey.id) if other.id == reading.id]
        sources: list[Reading | PlanPoint] = [other for other in stored if other.point == reading.point]
        sources = sources or [point for point in self.get_plan(survey.id) if point.id == reading.point]
        if not sources:
            raise InputError(f"the plan of {survey.id} has no point {reading.point}")
        location = {name: getattr(sources[0], name) for name in ("plot", "longitude", "latitude", "radius")}
        return reading.model_copy(update=location)

    def delete_reading(self, reading_id: str) -> None:
        """Delete the reading `reading_id`, if there is one."""
        with self._layout.lock("edit"):
            snapshot = Snapshot.read(self._layout)
            stored = snapshot.require_readings()
            remaining = [reading for reading in stored if reading.id != reading_id]
            if remaining != stored:
                write_readings(self._layout.readings, remaining, snapshot.settings.target)

    def get_plots_path(self) -> Path | None:
        """Return the GeoJSON file of the outlines as of the latest update, or None if there are none."""
        return self._layout.visible_plots if self._layout.visible_plots.exists() else None

    def get_plot_kind(self) -> str | None:
        """Return what most outlines are: "trees", "rows", "cells", "blocks" or "file". None if there are none."""
        return ProjectView(self._layout).get_plot_kind()

    def get_boundary(self) -> dict[str, Any] | None:
        """Return the boundary as a GeoJSON FeatureCollection, or None."""
        try:
            return dict(json.loads(self._layout.boundary.read_bytes()))
        except FileNotFoundError:
            return None

    def set_boundary(self, geometries: Sequence[dict[str, Any]]) -> None:
        """Limit every map to `geometries`: GeoJSON polygons in degrees, or Features that may name their `block`."""
        from spadmap.project import edits

        edits.set_boundary(self._layout, geometries)

    def clear_boundary(self) -> None:
        """Delete the boundary, if there is one."""
        self._layout.boundary.unlink(missing_ok=True)

    def add_outline(self, geometry: dict[str, Any]) -> str:
        """Add the GeoJSON polygon `geometry`, in longitude and latitude, as a plot. Return its id."""
        from spadmap.project import edits

        return edits.add_outline(self._layout, geometry)

    def delete_outline(self, outline_id: str) -> None:
        """Delete a plot, and whatever a later survey finds in its place."""
        from spadmap.project import edits

        edits.delete_outline(Snapshot.read(self._layout), outline_id)

    def undo_outline_edit(self) -> bool:
        """Reverse the latest addition or deletion of an outline, and return whether there was one."""
        from spadmap.project import edits

        return edits.undo_outline_edit(self._layout)

    def get_settings(self) -> Settings:
        """Return the content of project.toml."""
        return read_settings(self._layout.settings)

    def change_settings(self, changes: Mapping[str, Any]) -> Settings:
        """Merge the nested `changes` into project.toml, unless the result is invalid. None deletes a key."""
        with self._layout.lock("edit"):
            return change_settings(self._layout.settings, changes)

    def set_prescription(self, options: Mapping[str, Any] | None) -> None:
        """Store the `PrescriptionOptions` with which each update prescribes for the latest survey. None stops that."""
        self.change_settings(
            {"prescription": None if options is None else validate_model(PrescriptionOptions, options)}
        )

    def preview_prescription(self, options: Mapping[str, Any], survey_id: str | None = None) -> Prescription:
        """Return the prescription that the `PrescriptionOptions` in `options` give, without writing anything.

        It is for the latest georeferenced field survey, unless `survey_id` is given.
        """
        from spadmap.project.prescriptions import preview_prescription

        return preview_prescription(Snapshot.read(self._layout), options, survey_id)
