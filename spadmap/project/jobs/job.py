"""What the code of a step is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.detection.canopy import CanopyReader
from edge_runtime.zones.detection.planting import Planting
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import CachingPlots, Plots
from spadmap.project.digests import compute_file_digest
from spadmap.project.graph import PLOTS
from spadmap.project.layout import Layout
from spadmap.project.settings import Settings
from spadmap.project.snapshot import Snapshot
from spadmap.project.steps import Schedule, StepKey
from spadmap.project.survey_records import SurveyRecord


@dataclass(frozen=True)
class Job:
    """One run of the step `key`. It reads the project, and writes its files under `staging`, with the same paths.

    The jobs of one update share `cache`, which has the key and the value of the latest `reuse_result` of each name.
    """

    snapshot: Snapshot
    schedule: Schedule
    key: StepKey
    staging: Layout
    cache: dict[str, tuple[object, Any]]

    @property
    def layout(self) -> Layout:
        """The project's paths."""
        return self.snapshot.layout

    @property
    def settings(self) -> Settings:
        """The project's settings."""
        return self.snapshot.settings

    @property
    def survey(self) -> SurveyRecord:
        """The step's survey."""
        return self.snapshot.require_survey(self.key.survey_id)

    @property
    def boundary(self) -> Path | None:
        """The project's boundary file, if it has one."""
        return self.layout.boundary if self.layout.boundary.exists() else None

    def reuse_result[Result](self, name: str, key: object, compute: Callable[[], Result]) -> Result:
        """Return the result of `compute`, which is called unless the update's latest result of `name` has `key`."""
        if name not in self.cache or self.cache[name][0] != key:
            self.release_result(name)
            self.cache[name] = key, compute()
        return cast("Result", self.cache[name][1])

    def release_result(self, name: str) -> None:
        """Free the memory of any result of `name` that `reuse_result` keeps."""
        self.cache.pop(name, None)

    def stage_path(self, path: Path) -> Path:
        """Return the path in `staging` at which to write the project's file `path`, and create its directory."""
        staged_path = self.staging.directory / path.relative_to(self.layout.directory)
        staged_path.parent.mkdir(parents=True, exist_ok=True)
        return staged_path

    def stage_survey_file(self, name: str) -> Path:
        """Return the path in `staging` at which to write the file `name` of the step's survey."""
        return self.stage_path(self.layout.get_survey_directory(self.survey.id) / name)

    def open_map(self, survey: SurveyRecord) -> MapFile:
        """Open the map of `survey`."""
        return MapFile.open(self.layout.get_map_path(survey.id))

    def open_base_map(self) -> MapFile:
        """Open the base model's map of the step's survey."""
        return MapFile.open(self.layout.get_base_map_path(self.survey.id))

    def open_planting(self, boundary: Path | None) -> Planting:
        """Return the blocks and trees of the base map of the step's survey, within any `boundary`."""
        map_digest = self.schedule.records[StepKey("base-map", self.survey.id)].digest
        key = map_digest, boundary and compute_file_digest(boundary)
        return self.reuse_result("planting", key, lambda: Planting(CanopyReader(self.open_base_map()), boundary))

    def read_plots(self, options: ZoneOptions | None) -> Plots | None:
        """Return the plots of a result of `get_zone_options` or `get_sampling_options`, if it names any."""
        if not (options and options.plots):
            return None
        key = self.schedule.records[PLOTS].digest, options.model_dump()
        return self.reuse_result("plots", key, lambda: CachingPlots.from_options(options))

    def get_zone_options(self, survey: SurveyRecord) -> ZoneOptions:
        """Return the options that measure the zones of `survey`. They name no plot file if it has no outlines."""
        settings = self.settings.plots
        has_plots = survey.field and self.schedule.is_current(PLOTS) and self.layout.visible_plots.exists()
        if not has_plots:
            return ZoneOptions(below=settings.below, reference=settings.reference if survey.kind == "leaves" else None)
        return ZoneOptions(
            plots=self.layout.visible_plots,
            id="id",
            below=settings.below,
            reference=settings.reference,
            buffer=settings.buffer,
        )

    def get_sampling_options(self, survey: SurveyRecord) -> ZoneOptions | None:
        """Return the plots to which the readings of `survey` can be joined, or None if it has none."""
        options = self.get_zone_options(survey)
        return options.model_copy(update={"below": None, "reference": None}) if options.plots else None
