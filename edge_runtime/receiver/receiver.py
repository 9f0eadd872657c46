"""The receiver's loop: it assembles maps, updates field maps, and feeds the database and the field topics."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

from edge_runtime.core.allocator import release_freed_memory
from edge_runtime.core.clock import Clock
from edge_runtime.core.errors import SpadmapError
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.control import Detail
from edge_runtime.receiver.assembler import ReceivedMap
from edge_runtime.receiver.completion import find_finish_time
from edge_runtime.receiver.database import DATABASE_NAME, FieldDatabase
from edge_runtime.receiver.field_catalog import FieldCatalog
from edge_runtime.receiver.field_publisher import FieldPublisher
from edge_runtime.receiver.map_index import MapIndex
from edge_runtime.receiver.record_import import import_missing_records, is_whole_field, record_whole_field
from edge_runtime.receiver.subscriber import Subscriber
from edge_runtime.receiver.update_schedule import UpdateSchedule

_MAX_UPDATE_SECONDS = 1  # after which no further update starts before the next map is assembled
_CACHE_EXPIRY_SECONDS = 120  # after a device's last update; rebuilding its caches costs one full blend
# The network thread must regain the GIL after each of about 20 system calls for a message. At Python's default of 5 ms,
# it would store too few messages while a field map is written, and the broker would drop the others.
_GIL_SWITCH_SECONDS = 0.0002
_MAX_CACHED_FRAME_COUNT = 15_000  # of all devices together, at about 10 kB each


class Receiver:
    """Receives the maps of `devices`, or of all devices, into `output_directory`. Use it as a context manager.

    Receipts carry `name`. If `detail` is "full", every coarse map is requested in full detail.

    Attributes
    ----------
    subscriber : Subscriber
        The connection, the devices' statuses and the current errors.
    map_index : MapIndex
        The maps on the disk.
    catalog : FieldCatalog
        The current field maps and their states.
    map_counts : Counter of str
        The number of maps and finer copies that each device has delivered since the start.
    update_count, update_seconds
        The number of field maps that were written since the start, and the time that this took.
    stepped_at : float
        The time on `clock` at which the loop last completed a step.
    """

    def __init__(
        self,
        broker: Broker,
        output_directory: Path,
        devices: Sequence[str] = (),
        name: str = "receiver",
        detail: Detail | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self.output_directory = output_directory
        self.name = name
        self.clock = clock
        self.subscriber = Subscriber(broker, output_directory, devices, name, detail, clock)
        errors = self.subscriber.errors
        self.map_index = MapIndex(output_directory, devices, errors)
        self.catalog = FieldCatalog(output_directory, clock)
        self.map_counts = Counter[str]()
        self.update_count = 0
        self.update_seconds = 0.0
        self.stepped_at = clock()
        self._detail = detail
        self._was_interrupted = False
        self._database = FieldDatabase(output_directory / DATABASE_NAME, devices, errors, clock)
        self._publisher = FieldPublisher(broker, output_directory, self.catalog, self.subscriber, name, clock)
        self._schedule = UpdateSchedule(clock)
        self._updated_at: dict[str, float] = {}  # of the devices that have caches
        self._received_maps = self.subscriber.iter_received_maps()

    def __enter__(self) -> Self:
        """Subscribe, restore the records and the database, and start to publish."""
        with ExitStack() as stack:
            stack.callback(sys.setswitchinterval, sys.getswitchinterval())
            sys.setswitchinterval(_GIL_SWITCH_SECONDS)
            stack.enter_context(self.subscriber)
            self.output_directory.mkdir(parents=True, exist_ok=True)
            for device, tracker in self.map_index.trackers.items():
                with self._report_record_errors(device):
                    import_missing_records(self.output_directory / device, tracker)
                self.catalog.refresh_device(device)
            stack.enter_context(closing(self._database))
            self._database.synchronise_fields(self.catalog.get_records())
            stack.enter_context(self._publisher)
            self._exit_stack = stack.pop_all()
        self.stepped_at = self.clock()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        with self._exit_stack:
            if exception_type is None:
                self.flush_field_maps()

    def receive_maps(
        self, count: int | None = None, timeout: float | None = None, on_map: Callable[[MapFile], None] = lambda _: None
    ) -> int:
        """Run until `count` maps have arrived, `timeout` seconds have passed or the user interrupts.

        `on_map` is called for each map and each finer copy. Return the number of distinct maps that count towards
        `count`, which are only those in full detail if that is required.
        """
        deadline = math.inf if timeout is None else self.clock() + timeout
        counted_paths = set[Path]()
        try:
            while len(counted_paths) != count and self.clock() < deadline:
                if map_file := self.process_next():
                    on_map(map_file)
                    if count and (self._detail != "full" or map_file.summary.reduction == 1):
                        counted_paths.add(map_file.path)
        except KeyboardInterrupt:
            self._was_interrupted = True
        return len(counted_paths)

    def process_next(self) -> MapFile | None:
        """Wait up to about a second for a map, do the work that is due, and return that map if one arrived."""
        received_map = next(self._received_maps)
        if received_map:
            self._add_map(received_map)
        deadline = self.clock() + _MAX_UPDATE_SECONDS
        while device := self._schedule.select_device(self.list_pending_devices(), self.subscriber.backlog_count > 0):
            with self._schedule.measure_update(device):
                self._update_device(device)
            if self.clock() > deadline:
                break
        if not received_map:  # about once a second
            self._finish_flights()
            self._release_caches()
            self._database.synchronise_fields(self.catalog.get_records())
        self.stepped_at = self.clock()
        return received_map.map_file if received_map else None

    def flush_field_maps(self) -> None:
        """Write every changed field map now, and bring the database up to date."""
        for tracker in self.map_index.trackers.values():
            tracker.schedule_block_searches()
        for device in self.list_pending_devices():
            self._update_device(device)
        if not self._was_interrupted:  # otherwise a confirmed map may not be a frame yet; the next start adds it
            self._finish_flights()
        self._database.synchronise_fields(self.catalog.get_records())

    def list_pending_devices(self) -> list[str]:
        """Return the devices whose field maps lack a map that has arrived."""
        return [device for device, tracker in self.map_index.trackers.copy().items() if tracker.has_changes]

    def _add_map(self, received_map: ReceivedMap) -> None:
        device = received_map.device
        map_file = received_map.map_file
        self.map_counts[device] += 1
        self.map_index.add_map(device, map_file, received_map.replaced_ids)
        if is_whole_field(map_file):
            with self._report_record_errors(device):
                records = self.catalog.get_records().get(device, {}).values()
                record_whole_field(map_file, received_map.rows, records, received_map.replaced_ids)
            self.catalog.refresh_device(device)

    def _update_device(self, device: str) -> None:
        started_at = self.clock()
        self.update_count += len(self.map_index.update_field_maps([device]))
        self.catalog.refresh_device(device)
        self._updated_at[device] = self.clock()
        self.update_seconds += self.clock() - started_at

    def _finish_flights(self) -> None:
        subscriber = self.subscriber
        # The statuses are copied first, so that each map which was sent before one is in the backlog or was added.
        status_times = subscriber.status_times.copy()
        statuses = subscriber.statuses.copy()
        unsettled_devices = {
            *subscriber.get_backlog_devices(),
            *self.list_pending_devices(),
            *subscriber.name_conflicts.list_conflicts(),
        }
        for device, status in statuses.items():
            tracker = self.map_index.trackers.get(device)
            if not tracker or device in unsettled_devices:
                continue
            if tracker.has_provisional_blocks or self.catalog.has_open_flights(device):
                with self._report_record_errors(device):
                    received_sequences = subscriber.get_received_sequences(device, status)
                    finish_time = find_finish_time(status, status_times.get(device), received_sequences, self.clock())
                    if finish_time > -math.inf and tracker.has_provisional_blocks:
                        tracker.schedule_block_searches()
                    elif self.catalog.finish_flights(device, finish_time):
                        self.map_index.remove_missing_field_maps(device)

    def _release_caches(self) -> None:
        """Release the caches of idle devices, and of the least recently updated ones while over the limit."""
        trackers = self.map_index.trackers
        cached_count = sum(tracker.cached_frame_count for tracker in trackers.values())
        for device, updated_at in sorted(self._updated_at.items(), key=lambda item: item[1]):
            is_expired = self.clock() > updated_at + _CACHE_EXPIRY_SECONDS
            if is_expired:  # as when the device went offline before the end of its flight
                trackers[device].schedule_block_searches()
            is_idle = is_expired and not trackers[device].has_changes
            if is_idle or cached_count > _MAX_CACHED_FRAME_COUNT:
                cached_count -= trackers[device].cached_frame_count
                trackers[device].release_memory()
                del self._updated_at[device]
                release_freed_memory()

    @contextmanager
    def _report_record_errors(self, device: str) -> Iterator[None]:
        """Report a failure to write the records of `device` instead of raising it, so that maps are still received."""
        try:
            yield
        except (SpadmapError, OSError) as error:
            self.subscriber.errors.report_error(f"records of {device}", f"cannot record a field of {device}: {error}")
        else:
            self.subscriber.errors.clear_error(f"records of {device}")
