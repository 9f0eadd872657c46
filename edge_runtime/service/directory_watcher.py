"""Finds the jobs in a watched directory: captures, orthomosaics and cubes whose files have stopped changing."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from edge_runtime.core.clock import Clock
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.inputs.discovery import (
    INPUT_SUFFIXES,
    DiscoveredInput,
    FileContent,
    find_inputs,
    identify_file,
    iter_directory_files,
)
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES
from edge_runtime.sensors.capture import Capture, group_captures
from edge_runtime.sensors.cubes.reference_names import is_reference
from edge_runtime.sensors.options import InputOptions
from edge_runtime.service.partial_files import has_trailing_zeros
from edge_runtime.service.state_store import (
    FileSignature,
    InputRecord,
    JobKey,
    StateStore,
    build_capture_key,
    build_image_key,
    build_unreadable_key,
)


@dataclass
class Job:
    """The input files of one map. `key` identifies the same input across scans and restarts."""

    key: JobKey
    name: str
    file_signatures: dict[Path, FileSignature]  # of every file that the map depends on
    inputs: tuple[Path, ...] = ()
    capture: Capture | None = None
    error: str | None = None

    def __post_init__(self) -> None:
        self.name = escape_surrogates(self.name)

    @property
    def input_record(self) -> InputRecord:
        """The record to store on completion. It lists each band file, so that its tags are not read again."""
        if self.inputs:
            return InputRecord(self.key)
        band_files = {
            path: signature for path, signature in self.file_signatures.items() if path.suffix.lower() in TIFF_SUFFIXES
        }
        return InputRecord(self.key, file_signatures=band_files)


@dataclass
class _WatchedFile:
    signature: FileSignature
    changed_at: float
    content: FileContent = "unread"


class DirectoryWatcher:
    """Scans `directory`, read-only, for inputs that `state_store` does not record as processed.

    A file must be unchanged for `settle_seconds`. A mosaic or cube that may be partly copied must be unchanged for
    `incomplete_timeout_seconds`.
    """

    def __init__(
        self,
        directory: Path,
        options: InputOptions,
        settle_seconds: float,
        state_store: StateStore | None = None,
        incomplete_timeout_seconds: float = 0,
        clock: Clock = time.monotonic,
    ) -> None:
        self._directory = directory
        self._options = options
        self._settle_seconds = settle_seconds
        self._state_store = state_store
        self._incomplete_timeout_seconds = incomplete_timeout_seconds
        self._clock = clock
        self._files: dict[Path, _WatchedFile] = {}
        self.read_errors: list[OSError] = []

    def scan_jobs(self) -> list[Job]:
        """Return the unprocessed jobs whose files are stable. Captures are in time order."""
        now = self._clock()
        previous_files = self._files
        self.read_errors = []
        # Age is measured from the last observed change, since a copy keeps the mtime of its source.
        self._files = {
            path: previous_files[path]
            if path in previous_files and previous_files[path].signature == signature
            else _WatchedFile(signature, now)
            for path, signature in self._iter_file_signatures()
            if not (self._state_store and self._state_store.is_file_processed(path, signature))
        }
        stable_files = {
            path: file for path, file in self._files.items() if now - file.changed_at >= self._settle_seconds
        }
        for path, file in stable_files.items():
            with suppress(OSError):  # it is read again at the next scan, and opening it meanwhile gives the reason
                if file.content == "unread":
                    file.content = identify_file(path)
        # A camera writes the raw scan first, so prefer_raw selects the file that arrives first.
        discovered_inputs = find_inputs(
            {path: file.content for path, file in self._files.items()}, self._options, prefer_raw=True
        )
        jobs = (
            _build_job(discovered, {path: self._files[path].signature for path in discovered.files})
            for discovered in discovered_inputs
            if stable_files.keys() >= set(discovered.files)
        )
        new_jobs = (job for job in jobs if job.capture or not self._is_job_processed(job))
        return [job for job in new_jobs if not (job.inputs and self._may_be_incomplete(job, now))]

    def _is_job_processed(self, job: Job) -> bool:
        return self._state_store is not None and self._state_store.is_job_processed(job.key)

    def _may_be_incomplete(self, job: Job, now: float) -> bool:
        return any(
            now - self._files[path].changed_at < self._incomplete_timeout_seconds and has_trailing_zeros(path)
            for path in job.file_signatures
        )

    def _iter_file_signatures(self) -> Iterator[tuple[Path, FileSignature]]:
        for path in iter_directory_files(self._directory, self.read_errors):
            with suppress(FileNotFoundError):  # renamed or removed meanwhile
                if path.suffix.lower() in INPUT_SUFFIXES and path.is_file():
                    yield path, FileSignature.from_path(path)


def build_jobs(paths: Sequence[Path], options: InputOptions) -> list[Job]:
    """Return the jobs that the files `paths` make up, processed or not."""
    discovered_inputs = find_inputs({path: identify_file(path) for path in paths}, options, prefer_raw=True)
    return [
        _build_job(discovered, {path: FileSignature.from_path(path) for path in discovered.files})
        for discovered in discovered_inputs
    ]


def _build_job(discovered: DiscoveredInput, signatures: dict[Path, FileSignature]) -> Job:
    name = discovered.name
    if discovered.frames:
        # A card copied twice contains each frame twice.
        frames_by_band = {frame.band: frame for frame in sorted(discovered.frames, key=lambda frame: frame.path)}
        (capture,) = group_captures(frames_by_band.values())
        error = None
        if not capture.is_complete:
            error = f"only {len(capture.frames)} of its {capture.band_count} band files came"
        key = build_capture_key(capture.reference.capture_id)
        return Job(key, capture.name, signatures, capture=capture, error=error)
    if discovered.error:
        return Job(build_unreadable_key(name), name.name, signatures, error=str(discovered.error))
    # A cube is not new when only its references change.
    image_signatures = [signature for path, signature in signatures.items() if not is_reference(path)]
    inputs = () if discovered.input_type == "side file" else discovered.paths
    if name.suffix.lower() == ".hdr":
        return Job(build_image_key("cube", name, image_signatures), name.stem, signatures, inputs)
    return Job(build_image_key("mosaic", name, image_signatures), name.name, signatures, inputs)
