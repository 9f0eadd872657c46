"""The service's main loop, which maps each input once and keeps each map until it is delivered."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from edge_runtime import __version__
from edge_runtime.core.allocator import release_freed_memory
from edge_runtime.core.clock import Clock
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError, OutputError, SpadmapError
from edge_runtime.core.formatting import format_list
from edge_runtime.mqtt.control import MAX_LIST_LENGTH, Status
from edge_runtime.sensors.radiometry.panel import is_panel_capture
from edge_runtime.service.camera import MicaSenseCamera
from edge_runtime.service.deployments import DeploymentHandler
from edge_runtime.service.directory_watcher import DirectoryWatcher, Job
from edge_runtime.service.failures import FailureTracker, triage_job_error
from edge_runtime.service.model_installer import ModelInstaller
from edge_runtime.service.mqtt_worker import MqttWorker
from edge_runtime.service.pipeline import MappingPipeline
from edge_runtime.service.profile import Profile
from edge_runtime.service.remapping import Remapper
from edge_runtime.service.state_store import InputRecord, JobKey
from edge_runtime.service.storage import Storage
from edge_runtime.service.zoning import ZoneTableBuilder

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_RESCAN_SECONDS = 5  # between scans while jobs are pending
_REMAP_SECONDS = 1  # between scans while inputs are mapped again, since new ones go first
_RETRY_SECONDS = 30  # after an I/O error, which may be transient
_MAX_FILES_PER_FETCH = 25
_FILES_PER_CAPTURE = 5
_PAUSE_SECONDS = 2
_IDLE_WAIT_RATIO = 4  # of the idle wait to the duration of the scan
_MAX_IDLE_WAIT_SECONDS = 10
_MAX_REPORTED_JOB_COUNT = 2  # quarantined jobs among the status's problems
_MAX_PROBLEM_LENGTH = 300  # characters


class Service:
    """Watches the source of `profile`, maps its inputs and sends the maps."""

    def __init__(self, profile: Profile, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._profile = profile
        self._errors = ErrorRegistry()
        zone_table_builder = ZoneTableBuilder(profile.zones)
        self._storage = storage = Storage(profile, self._errors)
        try:
            self._pipeline = MappingPipeline(profile, storage, zone_table_builder, self._errors)
        except BaseException:
            storage.close()
            raise
        self._deployments = DeploymentHandler(profile, self._pipeline.models.store, self._errors, clock)
        self._mqtt_worker = MqttWorker(
            profile, storage, zone_table_builder, self._deployments, self._errors, self._get_status, clock
        )
        self._camera = MicaSenseCamera(profile.source.micasense, clock) if profile.source.micasense else None
        settle_seconds = 0 if self._camera else profile.source.settle_seconds  # the inbox gets only whole files
        self._watcher = DirectoryWatcher(
            profile.source.folder or storage.inbox_directory,
            profile.input,
            settle_seconds,
            storage.state_store,
            profile.source.patience_seconds,
            clock,
        )
        self._failures = FailureTracker(storage.state_store, storage.directory, profile.source.patience_seconds, clock)
        self._remapper = Remapper(profile, storage, self._pipeline, self._camera, self._failures, self._errors, clock)
        self._installer = ModelInstaller(profile, self._pipeline.models, storage, self._on_models_changed)
        self._are_models_selected = False
        self._last_input_at = clock()
        self._has_flight_ended = False
        self._ended_sequence: int | None = None
        self._orphan_map_paths = list(storage.orphan_map_paths)
        self._keys_to_map: set[JobKey] = set()
        self._pending_job_count = 0
        self._camera_capture_count = 0
        self._used_bytes = 0
        self._is_paused = False

    def run(self, stop: threading.Event) -> None:
        """Process jobs until `stop` is set. Raise SpadmapError if the MQTT thread or the outbox fails."""
        self._mqtt_worker.start()
        if autopilot := self._pipeline.autopilot:
            autopilot.start()
        log.info("watching %s", self._profile.source.folder or self._profile.source.micasense)
        try:
            while not stop.is_set():
                if not self._mqtt_worker.is_alive():
                    raise SpadmapError("the link to the broker failed; a restart loses nothing")
                if self._storage.database.is_corrupt:
                    raise SpadmapError("the outbox is damaged; a restart rebuilds it from the held maps")
                started_at = self._clock()
                did_work = self._run_iteration(stop)
                if did_work and not self._pending_job_count:
                    release_freed_memory()
                if self._is_paused:
                    stop.wait(_PAUSE_SECONDS)
                elif not did_work:
                    # The wait grows with the scan's duration, to limit the CPU use on a large directory.
                    idle_seconds = min(_IDLE_WAIT_RATIO * (self._clock() - started_at), _MAX_IDLE_WAIT_SECONDS)
                    stop.wait(max(_POLL_SECONDS, idle_seconds))
        finally:
            if autopilot:
                autopilot.stop_event.set()
            self._mqtt_worker.stop()
            self._pipeline.close()
            self._storage.close()

    def _run_iteration(self, stop: threading.Event) -> bool:
        """Scan the source, and process jobs for about `_RESCAN_SECONDS`. Return whether there was any work."""
        did_resend = self._mqtt_worker.resend_next_map()  # also while paused: only delivery frees the disk
        try:
            self._deployments.execute_complete_order(self._installer.execute_order)
            while self._orphan_map_paths and not stop.is_set():
                self._pipeline.requeue_orphan_map(self._orphan_map_paths[0])
                del self._orphan_map_paths[0]
            self._used_bytes = self._storage.used_bytes
            self._storage.evict_maps(is_idle=True)
            if self._pipeline.models.refresh_profile_model() or not self._are_models_selected:
                self._on_models_changed()
            jobs = self._get_pending_jobs(self._scan_source())
            self._failures.update_quarantine()  # directly after the scan, while the file signatures are current
            deadline = self._clock() + _RESCAN_SECONDS
            # Do not prefetch while a pending job has a crash count, so that a crash can be attributed to one job.
            may_prefetch = not any(job.key in self._failures.crash_counts for job in jobs)
            for index, job in enumerate(jobs):
                self._pending_job_count = len(jobs) - index
                if stop.is_set() or (index and self._clock() > deadline):
                    break
                self._storage.evict_maps()
                next_job = jobs[index + 1] if may_prefetch and index + 1 < len(jobs) else None
                self._try_job(job, partial(self._map_job, next_job=next_job))
                self._mqtt_worker.resend_next_map()
            else:
                self._pending_job_count = 0
            did_remap = not jobs and self._remap_inputs(stop)
            if not (self._pending_job_count or self._remapper.pending_count):
                self._pipeline.panel_store.prune_captures()
                self._detect_flight_end()
        except OSError as error:
            self._is_paused = True
            self._errors.report_error("disk", f"intake is paused: {error}")
            return did_resend
        self._is_paused = False
        self._errors.clear_error("disk")
        return did_resend or did_remap or bool(jobs)

    def _on_models_changed(self) -> int:
        """Retry the failed jobs, and return how many inputs are to be mapped again."""
        if self._are_models_selected:
            self._failures.reset_retry_times()
        self._are_models_selected = False
        with suppress(OutputError):  # the disk is full, and the next iteration tries again
            self._remapper.select_models(retry_failures=True)
            self._are_models_selected = True
        return self._remapper.pending_count

    def _remap_inputs(self, stop: threading.Event) -> bool:
        """Map stale inputs again for about `_REMAP_SECONDS`, and return whether there was one."""
        deadline = self._clock() + _REMAP_SECONDS
        did_remap = False
        while not stop.is_set() and self._remapper.remap_next_input():
            did_remap = True
            if self._clock() > deadline:
                break
        return did_remap

    def _detect_flight_end(self) -> None:
        """Once no input has come for `flight_end_seconds`, check the flight's model against its whole track."""
        if self._clock() < self._last_input_at + self._profile.source.flight_end_seconds:
            return
        if not self._has_flight_ended:
            self._remapper.select_models()
            self._has_flight_ended = True
        if not self._remapper.pending_count:
            self._ended_sequence = self._storage.outbox.next_sequence - 1 or None

    def _scan_source(self) -> list[Job]:
        if self._camera and not self._pending_job_count:
            self._fetch_camera_files(self._camera)
        jobs = self._watcher.scan_jobs()
        read_errors = self._watcher.read_errors
        self._errors.update_error(
            "source", read_errors and f"cannot read {read_errors[0].filename}: {read_errors[0].strerror}"
        )
        return jobs

    def _fetch_camera_files(self, camera: MicaSenseCamera) -> None:
        storage = self._storage
        if storage.is_inbox_full:
            self._errors.report_error(
                "camera", f"not fetching: {storage.inbox_directory} is full of captures that were set aside"
            )
            return
        try:
            file_count = camera.fetch_files(storage.inbox_directory, storage.state_store, _MAX_FILES_PER_FETCH)
            self._camera_capture_count = math.ceil(file_count / _FILES_PER_CAPTURE)
            self._errors.update_error(
                "camera", camera.retry_times and f"the camera does not give {format_list(camera.retry_times, 3)}"
            )
        except InputError as error:
            self._errors.report_error("camera", error)

    def _get_pending_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs to map now. Panel captures are registered first, so that they apply to every job."""
        keys = {job.key for job in jobs}
        self._keys_to_map &= keys
        self._failures.retain_keys(keys)
        for job in filter(self._failures.is_due, jobs):
            if job.key not in self._keys_to_map:
                self._try_job(job, self._classify_job)
        pending_jobs = [job for job in jobs if job.key in self._keys_to_map and self._failures.is_due(job)]
        # A job that was running during a crash goes last, in case it was the cause.
        return sorted(pending_jobs, key=lambda job: self._failures.crash_counts.get(job.key, 0))

    def _try_job(self, job: Job, process: Callable[[Job], None]) -> None:
        try:
            process(job)
            self._failures.clear_failure(job)
        except Exception as error:  # no job's failure may stop the other jobs
            triage_job_error(error, job.name, self._storage)
            # I/O errors may be transient, and changes to references outside the source are not detected.
            is_transient = isinstance(error, OSError) or self._profile.input.white is not None
            self._failures.record_failure(job, str(error) or repr(error), _RETRY_SECONDS if is_transient else math.inf)

    def _classify_job(self, job: Job) -> None:
        """Mark `job` for mapping, or complete it now if it produces no map."""
        if not self._storage.state_store.is_job_processed(job.key):
            if job.error:
                raise InputError(job.error)
            if job.capture and is_panel_capture(job.capture):
                self._pipeline.register_panel(job, self._get_input_record(job))
                self._failures.reset_retry_times()
            elif job.capture or job.inputs:
                self._keys_to_map.add(job.key)
                return
        elif not job.error:
            self._storage.flight_log.update_files(job)
        self._storage.state_store.record_input(self._get_input_record(job))
        self._finish_job(job)

    def _map_job(self, job: Job, next_job: Job | None) -> None:
        if job.error:
            raise InputError(job.error)
        with self._failures.track_crash(job):
            self._pipeline.map_job(job, self._get_input_record(job), next_job)
        self._last_input_at = self._clock()
        self._has_flight_ended = False
        self._finish_job(job)

    def _get_input_record(self, job: Job) -> InputRecord:
        return InputRecord(job.key) if self._camera else job.input_record  # the inbox's files are deleted next

    def _finish_job(self, job: Job) -> None:
        self._keys_to_map.discard(job.key)
        if self._camera:
            for path in job.file_signatures:
                path.unlink(missing_ok=True)  # the copy in the inbox

    def _get_status(self) -> Status:
        outbox = self._storage.outbox
        receiver = self._profile.mqtt.receiver
        undelivered = outbox.get_undelivered_sequences()
        quarantined = self._failures.quarantined_jobs
        reports_coarse_only = receiver and self._profile.mqtt.full_when_idle
        retry_count = len(self._failures) - len(quarantined)
        models = self._pipeline.models
        remap_count = self._remapper.pending_count
        new_input_count = self._pending_job_count + len(self._orphan_map_paths) + self._camera_capture_count
        return Status(
            state="paused" if self._is_paused else "online",
            outbox=outbox.name,
            held=outbox.get_sequence_ranges(),
            receiver=receiver,
            awaiting=tuple(undelivered[:MAX_LIST_LENGTH]) if self._profile.mqtt.required_detail else (),
            coarse_only=tuple(outbox.get_coarse_only_sequences()) if reports_coarse_only else (),
            detail=self._profile.mqtt.detail,
            undelivered=len(undelivered),
            backlog=outbox.count_queued_messages(),
            sending=self._mqtt_worker.min_pending_sequence,
            waiting=new_input_count + retry_count + remap_count,
            set_aside=len(quarantined),
            disk_used=self._used_bytes,
            disk_budget=self._storage.budget_bytes,
            model_sha256=models.statuses[0].sha256 if models.statuses else None,
            version=__version__,
            host=self._mqtt_worker.name_conflicts.instance.host,
            models=models.statuses,
            model_count=models.usable_count,
            last_capture=self._pipeline.capture_status,
            panel=self._pipeline.panel_status,
            remapping=remap_count,
            unconfirmed=outbox.count_unconfirmed_maps(),
            ended_sequence=self._ended_sequence,
            name_conflict=self._mqtt_worker.name_conflicts.conflicting_hosts,
            problems=(
                *self._errors.messages,
                *(
                    f"set aside {name}: {reason}"[:_MAX_PROBLEM_LENGTH]
                    for name, _, reason in quarantined[-_MAX_REPORTED_JOB_COUNT:]
                ),
            ),
        )
