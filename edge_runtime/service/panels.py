"""The service's panel captures. They are copied to the state directory, since the card may be removed."""

import hashlib
import shutil
from datetime import datetime
from pathlib import Path

from edge_runtime.core.errors import InputError
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.sensors.cameras.registry import read_frame
from edge_runtime.sensors.cameras.tags import read_counts, read_tags
from edge_runtime.sensors.capture import Capture, group_captures
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.radiometry.panel import measure_panel, resolve_panel_reflectances
from edge_runtime.service.state_store import JobKey, build_capture_key

_SECONDS_PER_HOUR = 3600
MAX_PANEL_CAPTURE_COUNT = 6
MAX_PANEL_AGE_HOURS = 3  # beyond this a capture is calibrated without the panel, and so is only a ranking


def check_panel_capture(panel_capture: Capture, options: InputOptions) -> None:
    """Raise if `options` would calibrate with `panel_capture`, and its panel cannot be measured."""
    if options.light == "sensor":
        return
    reflectances = resolve_panel_reflectances(panel_capture, options.panel_reflectance)
    if reflectances:
        measure_panel(panel_capture, reflectances, options.panel_region)


def is_within_panel_age(panel_time: datetime | None, capture_time: datetime | None) -> bool:
    """Return whether both times are known, and are at most `MAX_PANEL_AGE_HOURS` apart."""
    if not (panel_time and capture_time):
        return False
    return abs(panel_time.timestamp() - capture_time.timestamp()) <= _SECONDS_PER_HOUR * MAX_PANEL_AGE_HOURS


def _check_frame_readable(path: Path) -> None:
    """Raise `InputError` if the tags or the pixels of the frame at `path` cannot be read."""
    read_frame(read_tags(path))
    read_counts(path)


def find_corrupt_panel_captures(directory: Path) -> dict[Path, str]:
    """Return the subdirectory of each stored capture that cannot be read, with an error that names the file."""
    errors = {}
    for capture_directory in sorted(directory.glob("[!.]*/")):
        try:
            for path in sorted(capture_directory.glob("[!.]*")):
                _check_frame_readable(path)
        except InputError as error:
            errors[capture_directory] = str(error)
    return errors


class PanelCaptureStore:
    """The panel captures in `directory`, with one subdirectory for each."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._captures = self._load_captures()

    def _load_captures(self) -> list[Capture]:
        frames = (read_frame(read_tags(path)) for path in sorted(self._directory.glob("[!.]*/[!.]*")))
        return [panel_capture for panel_capture in group_captures(filter(None, frames)) if panel_capture.is_complete]

    @property
    def newest_capture(self) -> Capture | None:
        """The latest stored panel capture."""
        return self._captures[-1] if self._captures else None

    def has_capture(self, key: JobKey) -> bool:
        """Return whether the panel capture of the job `key` is stored."""
        return any(build_capture_key(capture.reference.capture_id) == key for capture in self._captures)

    def register_capture(self, panel_capture: Capture, options: InputOptions) -> Path:
        """Copy `panel_capture` if it passes `check_panel_capture`, and return the directory of the copy."""
        check_panel_capture(panel_capture, options)
        capture_directory = (
            self._directory / hashlib.sha256(panel_capture.reference.capture_id.encode()).hexdigest()[:16]
        )
        with stage_outputs(capture_directory) as temp_directory:
            for path in panel_capture.paths:
                shutil.copyfile(path, temp_directory / path.name)
        self._captures = self._load_captures()
        return capture_directory

    def prune_captures(self) -> None:
        """Delete all but the latest `MAX_PANEL_CAPTURE_COUNT`. Call it only when no pending job could need them."""
        while len(self._captures) > MAX_PANEL_CAPTURE_COUNT:
            shutil.rmtree(self._captures.pop(0).reference.path.parent)

    def find_matching_captures(self, capture: Capture) -> list[Capture]:
        """Return the panel captures from the camera of `capture` that are within `MAX_PANEL_AGE_HOURS` of it."""
        same_camera_captures = [
            panel_capture
            for panel_capture in self._captures
            if panel_capture.reference.serial == capture.reference.serial and panel_capture.bands == capture.bands
        ]
        return [
            panel_capture
            for panel_capture in same_camera_captures
            if is_within_panel_age(panel_capture.time, capture.time)
        ]
