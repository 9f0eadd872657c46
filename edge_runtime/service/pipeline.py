"""Maps one job, stores the map and queues its messages."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_runtime.core.allocator import release_freed_memory
from edge_runtime.core.buffered_scene import BufferedScene
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError, SpadmapError
from edge_runtime.core.scene import Scene
from edge_runtime.flight.incremental import CaptureEstimate, IncrementalFlight
from edge_runtime.flight.opening import FlightState, open_flight
from edge_runtime.inputs.loading import apply_date_option, load_panel_captures, open_scenes
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.plan import MapPlan
from edge_runtime.mapping.products import make_map
from edge_runtime.mapping.reading_positions import build_position_tags, select_nearest_positions
from edge_runtime.mapping.summary import Summary
from edge_runtime.mapping.verdict import find_capture_defect
from edge_runtime.mqtt.control import CaptureStatus, Detail, PanelStatus
from edge_runtime.mqtt.messages import compute_overview_level, iter_summary_messages
from edge_runtime.sensors.alignment.warp import load_counts
from edge_runtime.service.autopilot import Autopilot
from edge_runtime.service.corrector import Corrector
from edge_runtime.service.device_status import build_capture_status, build_panel_status
from edge_runtime.service.directory_watcher import Job
from edge_runtime.service.flight_log import Source
from edge_runtime.service.flight_models import FlightModels
from edge_runtime.service.model_store import ModelStore
from edge_runtime.service.models import STARTER_KEY, ModelSet
from edge_runtime.service.panels import PanelCaptureStore
from edge_runtime.service.partial_files import PartialFileTracker
from edge_runtime.service.prefetching import Prefetcher
from edge_runtime.service.profile import Profile
from edge_runtime.service.state_store import AdoptedMap, InputRecord
from edge_runtime.service.storage import Storage
from edge_runtime.service.warm_up import warm_up_kernels
from edge_runtime.service.zoning import ZoneTableBuilder
from edge_runtime.zones.block_sampling import mark_unsampled_blocks

log = logging.getLogger(__name__)

_TEMP_BYTES_PER_PIXEL = 20
_MAX_UNREFERENCED_COUNT = 8
_NO_PANEL_OPTIONS = {"panel_reflectance": None, "panel_region": None}


class _OpenedJob(NamedTuple):
    scene: Scene  # a BufferedScene for a capture, which the searches and the map would otherwise warp three times
    estimates: dict[str, CaptureEstimate]  # of the captures around it, if it is a georeferenced capture


class _PlannedJob(NamedTuple):
    opened: _OpenedJob
    plan: MapPlan
    model_key: str


class MappingPipeline:
    """The models, panel captures and flight state with which the service maps its jobs."""

    def __init__(
        self, profile: Profile, storage: Storage, zone_table_builder: ZoneTableBuilder, errors: ErrorRegistry
    ) -> None:
        self._profile = profile
        self._storage = storage
        self._errors = errors
        self._zone_table_builder = zone_table_builder
        self._options = profile.input
        self.autopilot = Autopilot(profile.mavlink, errors) if profile.mavlink else None
        self._flight = IncrementalFlight(storage.flight_directory)
        self._flight_state = FlightState(self._flight, self.autopilot.recorder.telemetry if self.autopilot else None)
        self._remap_flight_state = self._make_remap_flight_state()
        self._corrector = Corrector(self._flight.store)
        self._unreferenced_jobs: deque[Job] = deque(maxlen=_MAX_UNREFERENCED_COUNT)
        self._prefetcher = Prefetcher(partial(self._open_job, flight_state=self._flight_state), self._plan_job)
        self.models = ModelSet(profile, ModelStore(storage.models_directory), storage.state_store, errors)
        self._flight_models = FlightModels(self.models, storage.flight_log, profile, errors)
        newest_key = self.models.statuses[0].sha256 if self.models.statuses else STARTER_KEY
        warm_up_kernels(self.models.get_model(newest_key), storage.work_directory)
        release_freed_memory()
        self.panel_store = PanelCaptureStore(storage.panels_directory)
        for panel_capture in load_panel_captures(profile.input):
            self.panel_store.register_capture(panel_capture, profile.input)
        if (newest_panel := self.panel_store.newest_capture) and not self.models.band_sets:
            self.models.record_bands(newest_panel.bands)
        self.capture_status: CaptureStatus | None = None
        self.panel_status: PanelStatus | None = None
        self._update_status()

    def close(self) -> None:
        """Stop the background thread, which uses the storage."""
        self._prefetcher.close()

    def _make_remap_flight_state(self) -> FlightState:
        """Share the adjustment with new captures, but not the band alignment or the previous capture's light."""
        return FlightState(self._flight, self._flight_state.telemetry)

    def _update_status(self) -> None:
        latest = self._storage.flight_log.find_latest_details()
        self.capture_status = build_capture_status(latest)
        with suppress(SpadmapError):  # a panel capture of another camera, which `panel_reflectance` does not fit
            self.panel_status = build_panel_status(latest, self.panel_store.newest_capture, self._options)

    def update_flight_models(self) -> None:
        """Select each flight's model again."""
        self._prefetcher.discard_result()
        self._flight_models.update_flight_models()

    def register_panel(self, job: Job, input_record: InputRecord) -> None:
        """Store the panel capture of `job`, and link it to `input_record`."""
        assert job.capture is not None
        self._prefetcher.discard_result()
        self.models.record_bands(job.capture.bands)
        directory = self.panel_store.register_capture(job.capture, self._options)
        self._storage.state_store.link_inputs(directory.name, input_record)
        self._storage.flight_log.put_panel(job)
        self._update_status()
        log.info("%s: took up this panel shot", job.name)

    def map_job(self, job: Job, input_record: InputRecord, next_job: Job | None = None) -> None:
        """Map `job`, and store `input_record` in the transaction that queues the map.

        `next_job` is opened in the background meanwhile. Its pixels are loaded and its map is planned once those of
        `job` are released, since writing and queueing a map keep only one core busy.
        """
        started_at = time.monotonic()
        planned_job = self._prefetcher.take_result(job)
        self._prefetcher.start_opening(next_job)
        if not self._link_adopted_map(job, planned_job, input_record):
            summary = self._map_and_queue_job(job, planned_job, input_record, started_at)
            if self.autopilot and (reason := find_capture_defect(summary)):
                self.autopilot.enqueue_status_text(reason)
            if job.capture and not planned_job.opened.estimates:
                self._unreferenced_jobs.append(job)
        self._update_status()
        # With no height, a flight's first captures get a position only once later ones have given it a scale.
        for previous_job in list(self._unreferenced_jobs):
            if previous_job.capture and previous_job.capture.reference.capture_id in planned_job.opened.estimates:
                self._unreferenced_jobs.remove(previous_job)
                started_at = time.monotonic()
                try:
                    replanned_job = self._prefetcher.take_result(previous_job)
                    self._map_and_queue_job(previous_job, replanned_job, InputRecord(), started_at)
                except (SpadmapError, OSError) as error:
                    log.warning("%s keeps its map without a georeference: %s", previous_job.name, error)

    def remap_job(
        self, job: Job, input_record: InputRecord, source: Source, model_key: str, *, is_flight_start: bool
    ) -> None:
        """Map `job`, which was recorded as `source`, with the model `model_key`. The map replaces its earlier ones."""
        started_at = time.monotonic()
        self._prefetcher.discard_result()
        if is_flight_start:
            self._remap_flight_state = self._make_remap_flight_state()
        opened_job = self._open_job(job, self._remap_flight_state)
        self._load_pixels(opened_job.scene)
        plan = self._flight_models.plan_stale_input(job, opened_job.scene, source, model_key)
        self._map_and_queue_job(job, _PlannedJob(opened_job, plan, model_key), input_record, started_at)

    def _link_adopted_map(self, job: Job, planned_job: _PlannedJob, input_record: InputRecord) -> bool:
        """If `requeue_orphan_map` has queued a map of this capture, record that as its map and return True."""
        storage = self._storage
        metadata = planned_job.plan.metadata
        map_id = job.capture and storage.state_store.get_adopted_map_id(metadata.source, metadata.captured_at)
        if not map_id:
            return False
        with suppress(InputError):  # it was deleted, so its model is not known
            sha256 = MapFile.open(storage.get_map_path(map_id)).summary.model_sha256
            is_current = sha256 == planned_job.plan.model.sha256
            storage.flight_log.add_map_id(job.key, map_id)
            storage.flight_log.set_source_model(job.key, planned_job.model_key if is_current else sha256)
        storage.state_store.record_input(input_record)
        return True

    def _map_and_queue_job(
        self, job: Job, planned_job: _PlannedJob, input_record: InputRecord, started_at: float
    ) -> Summary:
        """Queue the map of `job`, and return its summary. `started_at` is the monotonic time before it was opened."""
        storage = self._storage
        plan = planned_job.plan
        stage_times = [started_at, time.monotonic()]
        partial_file_tracker = PartialFileTracker(storage.state_store, list(job.file_signatures) if job.inputs else [])
        storage.evict_maps(_TEMP_BYTES_PER_PIXEL * plan.grid.shape[0] * plan.grid.shape[1])
        capture_id = job.capture.reference.capture_id if job.capture else None
        corrections, mark_queued = self._corrector.collect_corrections(
            planned_job.opened.estimates, capture_id, plan, storage.outbox.next_sequence
        )
        positions = select_nearest_positions(plan.model.card.scope, plan.grid) if job.capture else []
        draft = make_map(
            plan,
            storage.work_directory / "draft.tif",
            self._options.threads,
            on_computed=lambda: self._release_pixels_and_plan_next_job(planned_job.opened.scene),
            corrections=corrections,
            extra_tags=build_position_tags(positions),
            has_preview=not job.capture,  # it would take a tenth of a capture's time
            revise=None if job.capture else mark_unsampled_blocks,  # one frame shows too little of a block
        )
        stage_times.append(time.monotonic())
        map_id = draft.summary.id
        self._commit_map(job, draft, partial_file_tracker.previous_map_id)
        input_record = replace(input_record, partial_files=partial_file_tracker.build_partial_files(map_id))

        def record_source() -> None:
            storage.flight_log.set_source_model(job.key, planned_job.model_key)

        if storage.outbox.find_map(map_id=map_id):  # the same image under another path, or before a restart
            record_source()
            storage.state_store.record_input(input_record)
            return draft.summary
        map_file = MapFile(storage.get_map_path(map_id), draft.grid, draft.summary)
        needs_full_copy = self._profile.mqtt.detail == "full" and compute_overview_level(map_file, "coarse")
        details: list[Detail] = ["coarse", "full"] if needs_full_copy else ["coarse"]
        sequence = self._queue_map(map_file, details, input_record, record_source)
        mark_queued(map_id)
        verdict = "; ".join([draft.summary.verdict, *draft.summary.notes[:1]])
        timings = "open {:.2f} s, map {:.2f} s, queue {:.2f} s".format(*np.diff([*stage_times, time.monotonic()]))
        log.info("%s: map %d, %s (%s)", job.name, sequence, verdict, timings)
        return draft.summary

    def _commit_map(self, job: Job, draft: MapFile, partial_map_id: str | None) -> None:
        """Move `draft` among the held maps, and delete the earlier maps of its input, which it replaces.

        Both ids are stored first, so that after a kill every map of the input is still replaced by the next one.
        """
        storage = self._storage
        map_id = draft.summary.id
        earlier_ids = [
            *storage.flight_log.get_map_ids(job.key),
            partial_map_id,
            storage.state_store.get_lost_map_id(job.key),
        ]
        replaced_ids = [other_id for other_id in dict.fromkeys(earlier_ids) if other_id and other_id != map_id]
        if replaced_ids:
            storage.state_store.set_replaced_map_ids(map_id, replaced_ids)
        storage.flight_log.add_map_id(job.key, map_id)
        storage.commit_map(draft.path, map_id)
        for replaced_id in replaced_ids:
            storage.delete_map(replaced_id)

    def requeue_orphan_map(self, path: Path) -> None:
        """Queue a map that is on the disk but not in the outbox."""
        try:
            map_file = MapFile.open(path)
            mqtt = self._profile.mqtt
            if map_file.summary.id != path.stem:
                raise InputError(f"{path} is not named after its map: expected {map_file.summary.id}.tif")
            # The state store may be lost too, and mapping a capture again may give another id.
            source = map_file.summary.source
            captured_at = map_file.summary.captured_at
            input_record = InputRecord(adopted_map=AdoptedMap(path.stem, source, captured_at) if captured_at else None)
            # A named receiver asks for full detail by itself.
            sequence = self._queue_map(map_file, ["coarse" if mqtt.receiver else mqtt.detail], input_record)
            log.warning("%s was missing from the outbox, and is queued again as number %d", path.name, sequence)
        except InputError as error:
            self._errors.report_error("adopting", f"cannot queue a held map: {error}")

    def _queue_map(
        self,
        map_file: MapFile,
        details: list[Detail],
        input_record: InputRecord,
        on_transaction: Callable[[], None] = lambda: None,
    ) -> int:
        """Add `map_file` to the outbox in each of `details`, with `on_transaction`. Return its sequence number."""
        storage = self._storage
        device = self._profile.device
        map_id = map_file.summary.id
        serial = storage.build_serial(map_id, storage.outbox.next_sequence)
        map_messages = self._zone_table_builder.build_map_messages(map_file, device, details, serial)
        messages = chain(iter_summary_messages(map_file, device, serial), map_messages)

        def record_inputs() -> None:
            storage.state_store.record_input(input_record)
            storage.state_store.link_inputs(map_id, input_record)
            on_transaction()

        storage.outbox.add_map(map_id, storage.get_map_bytes(map_id), messages, record_inputs)
        return serial.sequence

    def _open_job(self, job: Job, flight_state: FlightState) -> _OpenedJob:
        if job.capture is None:
            scenes = open_scenes(job.inputs, self._options)
        else:
            panel_captures = self.panel_store.find_matching_captures(job.capture)
            options = self._options if panel_captures else self._options.model_copy(update=_NO_PANEL_OPTIONS)
            scenes = open_flight([job.capture], panel_captures, options, state=flight_state)
        if len(scenes) != 1:
            raise InputError(f"expected one scene in the files of {job.name}, got {len(scenes)}")
        scene = apply_date_option(scenes[0], self._options)
        if job.capture is None:
            return _OpenedJob(scene, {})
        return _OpenedJob(BufferedScene(scene), self._flight.estimates if scene.metadata.placement else {})

    def _plan_job(self, job: Job, opened_job: _OpenedJob) -> _PlannedJob:
        self._load_pixels(opened_job.scene)
        return _PlannedJob(opened_job, *self._flight_models.plan_new_input(job, opened_job.scene))

    def _load_pixels(self, scene: Scene) -> None:
        if isinstance(scene, BufferedScene):
            scene.load_pixels(self._options.threads)
        load_counts.cache_clear()

    def _release_pixels_and_plan_next_job(self, scene: Scene) -> None:
        if isinstance(scene, BufferedScene):
            scene.release_pixels()
        self._prefetcher.start_planning()
