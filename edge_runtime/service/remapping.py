"""Maps the inputs of a flight again after its model has changed."""

import logging
import math
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edge_runtime.core.clock import Clock
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError
from edge_runtime.service.camera import MicaSenseCamera
from edge_runtime.service.directory_watcher import Job, build_jobs
from edge_runtime.service.failures import FailureTracker, triage_job_error
from edge_runtime.service.flight_log import Source
from edge_runtime.service.panels import is_within_panel_age
from edge_runtime.service.pipeline import MappingPipeline
from edge_runtime.service.profile import Profile
from edge_runtime.service.state_store import FileSignature, InputRecord, JobKey
from edge_runtime.service.storage import Storage

log = logging.getLogger(__name__)

# A few deleted captures do not hold a flight back, but part of a flight would only split its field map in two.
MIN_AVAILABLE_FRACTION = 0.8
_REPLAN_SECONDS = 30  # a card may have been put back


class _SourceUnavailableError(InputError):
    """An input cannot be read at present."""


class Remapper:
    """The queue of stale inputs whose files are in the source directory, or on the card of `camera`."""

    def __init__(
        self,
        profile: Profile,
        storage: Storage,
        pipeline: MappingPipeline,
        camera: MicaSenseCamera | None,
        failures: FailureTracker,
        errors: ErrorRegistry,
        clock: Clock,
    ) -> None:
        self._profile = profile
        self._storage = storage
        self._pipeline = pipeline
        self._camera = camera
        self._failures = failures
        self._errors = errors
        self._clock = clock
        self._queue: deque[tuple[Source, str]] = deque()  # with the key of each one's new model
        self._failed_keys: set[JobKey] = set()
        self._planned_at = -math.inf
        self._current_flight_number: int | None = None

    @property
    def pending_count(self) -> int:
        """The number of inputs in the queue."""
        return len(self._queue)

    def select_models(self, *, retry_failures: bool = False) -> None:
        """Select each flight's model again, and rebuild the queue."""
        if retry_failures:
            self._failed_keys.clear()
            self._errors.clear_error("remapping")
        if self._profile.deploy.remap:
            self._pipeline.update_flight_models()
        self._plan_queue()

    def _plan_queue(self) -> None:
        """Queue the stale inputs of each flight that is available, the newest flight first."""
        flight_log = self._storage.flight_log
        queue: deque[tuple[Source, str]] = deque()
        warnings = []
        for flight in flight_log.list_flights() if self._profile.deploy.remap else ():
            stale_sources = flight_log.list_stale_sources(flight)
            sources = list(filter(self._is_available, stale_sources))
            if not (sources and self._pipeline.models.is_held(flight.model_key)):
                continue
            missing_count = len(stale_sources) - len(sources)
            total_count = sum(flight_log.count_sources_by_model(flight.number).values())
            if total_count - missing_count >= MIN_AVAILABLE_FRACTION * total_count:
                queue.extend((source, flight.model_key) for source in sources if source.key not in self._failed_keys)
            else:
                warnings.append(
                    f"the flight of {stale_sources[0].details.name} keeps its earlier maps, since {missing_count} of "
                    f"its {total_count} captures are no longer in the source"
                )
        self._errors.update_error("missing sources", next(iter(warnings), None))
        self._queue = queue
        self._planned_at = self._clock()
        self._current_flight_number = None

    def _is_available(self, source: Source) -> bool:
        if self._camera:
            inbox_directory = self._storage.inbox_directory
            return all(self._camera.find_card_path(path, inbox_directory) for path in source.file_signatures)
        try:
            return all(
                _is_same_file(FileSignature.from_path(path), signature, is_raw=source.details.is_raw)
                for path, signature in source.file_signatures.items()
            )
        except OSError:
            return False

    def remap_next_input(self) -> bool:
        """Map the first input of the queue, and return whether there was one. Raise OSError if the disk is full."""
        if not self._queue and self._clock() > self._planned_at + _REPLAN_SECONDS:
            self._plan_queue()
        if not self._queue:
            return False
        source, model_key = self._queue[0]
        try:
            self._remap_source(source, model_key)
        except _SourceUnavailableError as error:
            log.warning("%s is not mapped again yet: %s", source.details.name, error)
        except Exception as error:  # no input's failure may stop the others
            triage_job_error(error, source.details.name, self._storage)
            if self._is_available(source):
                self._failed_keys.add(source.key)
                self._errors.report_error("remapping", f"{source.details.name} keeps its earlier map: {error}")
        self._queue.popleft()
        return True

    def _remap_source(self, source: Source, model_key: str) -> None:
        if reason := self._failures.describe_repeated_crashes(source.key):
            raise InputError(reason)
        is_flight_start = source.flight_number != self._current_flight_number
        if is_flight_start:
            self._restore_panels(source)
            self._current_flight_number = source.flight_number
        with self._open_job(source) as job, self._failures.track_crash(job):
            input_record = InputRecord(job.key) if self._camera else job.input_record
            self._pipeline.remap_job(job, input_record, source, model_key, is_flight_start=is_flight_start)

    def _restore_panels(self, source: Source) -> None:
        """Copy the panel captures of the time of `source` again, if the store has pruned them."""
        panel_store = self._pipeline.panel_store
        for panel in self._storage.flight_log.list_panels() if source.details.is_raw else ():
            is_needed = is_within_panel_age(panel.details.captured_at, source.details.captured_at)
            if is_needed and not panel_store.has_capture(panel.key) and self._is_available(panel):
                with self._open_job(panel) as job:
                    assert job.capture is not None
                    panel_store.register_capture(job.capture, self._profile.input)

    @contextmanager
    def _open_job(self, source: Source) -> Iterator[Job]:
        """Yield the job of `source`. A camera's files are fetched into a temporary directory."""
        with tempfile.TemporaryDirectory(dir=self._storage.work_directory, ignore_cleanup_errors=True) as directory:
            if not self._is_available(source):
                raise _SourceUnavailableError("its files are no longer in the source")
            paths = [self._fetch_file(path, Path(directory)) for path in source.file_signatures]
            job = next((job for job in build_jobs(paths, self._profile.input) if job.key == source.key), None)
            if not job or job.error:
                raise InputError("its files have been replaced or damaged")
            yield job

    def _fetch_file(self, path: Path, temp_directory: Path) -> Path:
        if not self._camera:
            return path
        try:
            return self._camera.fetch_copy(path, self._storage.inbox_directory, temp_directory)
        except InputError as error:
            raise _SourceUnavailableError(str(error)) from error


def _is_same_file(signature: FileSignature, recorded_signature: FileSignature, *, is_raw: bool) -> bool:
    """A raw capture is identified by its tags once it is opened, so its files may have a new mtime."""
    return signature.size == recorded_signature.size if is_raw else signature == recorded_signature
