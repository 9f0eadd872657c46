"""The paths of a project's files, its locks, and atomic writes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

from edge_runtime.io.outputs import stage_outputs

type LockName = Literal["add", "update", "edit"]

# The files in a survey's directory.
RECORD_NAME = "survey.json"
REFLECTANCE_NAME = "reflectance.tif"
RECEIVED_MAP_NAME = "received.tif"
MAP_NAME = "map.tif"
PLAN_NAME = "plan.csv"
ZONE_TABLE_NAME = "zones.csv"
ZONE_SHAPES_NAME = "zones.geojson"
CHANGE_NAME = "change.tif"
REPORT_NAME = "report.html"

_STAGING_PATTERN = ".spadmap-*"  # the temporary directories of `stage_outputs`


class Layout:
    """The paths under `directory`, which is a project, or a staging directory with the same structure.

    Everything in `.spadmap` can be recomputed from the other files.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.settings = directory / "project.toml"
        self.readings = directory / "readings.csv"
        self.surveys = directory / "surveys"

        self.inputs = directory / "inputs"
        self.boundary = self.inputs / "boundary.geojson"
        self.user_plots = self.inputs / "plots.geojson"
        self.base_model = self.inputs / "model.onnx"
        self.outline_edits = self.inputs / "outline-edits.json"
        self.register = self.inputs / "detected-outlines.geojson"
        self.register_origin = self.inputs / "detected-outlines.json"

        self.model = directory / "model.onnx"
        self.zone_table = directory / ZONE_TABLE_NAME
        self.geopackage = directory / "plots.gpkg"
        self.prescription = directory / "prescription"
        self.prescription_archive = directory / "prescription.zip"
        self.report = directory / REPORT_NAME

        self.cache = directory / ".spadmap"
        self.step_records = self.cache / "steps"
        self.model_cache = self.cache / "model"
        self.visible_plots = self.cache / "plots.geojson"

    def list_entries(self) -> list[Path]:
        """Return the files and directories that a project may write directly in `directory`."""
        return [path for path in vars(self).values() if path != self.directory and path.parent == self.directory]

    def get_survey_directory(self, survey_id: str) -> Path:
        """Return the directory of a survey's reflectance and results."""
        return self.surveys / survey_id

    def get_survey_cache(self, survey_id: str) -> Path:
        """Return the directory of a survey's intermediate results."""
        return self.cache / "surveys" / survey_id

    def get_map_path(self, survey_id: str) -> Path:
        """Return the path of the map that users see."""
        return self.get_survey_directory(survey_id) / MAP_NAME

    def get_base_map_path(self, survey_id: str) -> Path:
        """Return the path of the base model's map, which does not change as readings arrive."""
        return self.get_survey_cache(survey_id) / MAP_NAME

    def lock(self, name: LockName) -> AbstractContextManager[object]:
        """Return the lock `name`, which excludes other threads and processes, and is freed if its holder is killed.

        A holder takes further locks only in the order "update", "add", "edit". "edit" is held for milliseconds.
        """
        from filelock import FileLock  # an update with nothing to do takes no lock

        self.cache.mkdir(exist_ok=True)
        return FileLock(self.cache / f"{name}.lock")

    @contextmanager
    def open_staging_directory(self, lock_name: LockName) -> Iterator[Path]:
        """Yield an empty directory for the holder of the lock `lock_name`. It deletes what a killed holder left."""
        directory = self.cache / f"staging-{lock_name}"
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(exist_ok=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def sync_file(path: Path) -> None:
    """Make the content of `path` durable, so that a power failure after its rename leaves no empty file."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once the block has succeeded.

    All writers in the directory of `path` must hold one lock, since what a killed writer left there is deleted.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(_STAGING_PATTERN):
        shutil.rmtree(leftover, ignore_errors=True)
    with stage_outputs(path.parent) as temp_directory:
        yield temp_directory / path.name


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` in UTF-8, through `write_atomically`."""
    with write_atomically(path) as temp_path:
        temp_path.write_text(text, "utf-8", newline="")
