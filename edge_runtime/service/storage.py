"""The state directory, and its disk budget."""

import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError, OutputError
from edge_runtime.io.database import Database
from edge_runtime.io.outputs import replace_file, sync_directory
from edge_runtime.mqtt.control import MAX_REPLACED_COUNT, Serial
from edge_runtime.mqtt.outbox import Outbox
from edge_runtime.service.flight_log import FlightLog
from edge_runtime.service.profile import Profile
from edge_runtime.service.state_inspection import (
    MAPS_DIRECTORY,
    MARKER_FILE,
    MODELS_DIRECTORY,
    OUTBOX_FILE,
    PANELS_DIRECTORY,
    check_state_directory,
    inspect_state,
)
from edge_runtime.service.state_store import StateStore

RESERVE_BYTES = 20_000_000  # kept free, so that the outbox can still record deliveries
MAX_INBOX_BYTES = 500_000_000
_LOCK_FILE = "service.lock"  # not the marker, since a lock file may be deleted on release


class Storage:
    """The state directory, which contains every file that the service writes or deletes.

    Opening it takes an exclusive lock, and repairs what `inspect_state` finds. The caller must queue
    `orphan_map_paths`.
    """

    def __init__(self, profile: Profile, errors: ErrorRegistry) -> None:
        self._errors = errors
        self.directory = profile.state
        self.budget_bytes = int(profile.disk_budget_mb * 1e6)
        self.maps_directory = self.directory / MAPS_DIRECTORY
        self.panels_directory = self.directory / PANELS_DIRECTORY
        self.models_directory = self.directory / MODELS_DIRECTORY
        self.work_directory = self.directory / "work"
        self.inbox_directory = self.directory / "inbox"
        self.flight_directory = self.directory / "flight"
        self._lock = _lock_directory(self.directory)
        shutil.rmtree(self.work_directory, ignore_errors=True)
        for directory in (
            self.maps_directory,
            self.models_directory,
            self.work_directory,
            self.panels_directory,
            self.inbox_directory,
        ):
            directory.mkdir(exist_ok=True)
        report = inspect_state(profile)
        for index, warning in enumerate(report.format_warnings()):
            errors.report_error(f"damage {index}", warning)
        if report.is_outbox_corrupt:
            self._move_to_quarantine(sorted(self.directory.glob(f"{OUTBOX_FILE}*"), reverse=True))  # its journals first
        self.database = Database(self.directory / OUTBOX_FILE)
        self.outbox = Outbox(self.database, profile.mqtt.required_detail)
        self.state_store = StateStore(self.database)
        self.flight_log = FlightLog(self.database)
        self.orphan_map_paths = report.orphan_map_paths
        for path in report.corrupt_orphan_paths:
            self.quarantine_map(path.stem)
        for directory in report.corrupt_panel_captures:
            self.state_store.release_inputs(directory.name)
            self._move_to_quarantine([directory])

    def _move_to_quarantine(self, paths: Iterable[Path]) -> None:
        prefix = f"damaged-{secrets.token_hex(4)}-"
        for path in paths:
            replace_file(path, self.directory / f"{prefix}{path.name}")

    def quarantine_map(self, map_id: str) -> None:
        """Remove an unreadable map. Unless its file was deleted, its input is released to be mapped again."""
        path = self.get_map_path(map_id)
        if path.exists():
            self._move_to_quarantine([path])
            self.state_store.record_lost_map(map_id)
        self.delete_map(map_id)

    def delete_map(self, map_id: str) -> None:
        """Delete the map `map_id` from the outbox and from the disk."""
        self.outbox.delete_map(map_id)
        for path in self.maps_directory.glob(f"{map_id}.*"):
            path.unlink()
        self.state_store.unlink_inputs(map_id)

    def build_serial(self, map_id: str, sequence: int) -> Serial:
        """Return the serial of the map `map_id` with the number `sequence`."""
        replaced_ids = self.state_store.get_replaced_map_ids(map_id)
        return Serial(
            outbox=self.outbox.name,
            sequence=sequence,
            replaces=next(iter(replaced_ids), None),
            also_replaces=tuple(replaced_ids[1:][:MAX_REPLACED_COUNT]) or None,
        )

    def close(self) -> None:
        """Close the database and release the lock."""
        self.database.close()
        self._lock.release()

    def get_map_path(self, map_id: str) -> Path:
        """Return the path of the GeoTIFF of the map `map_id`."""
        return self.maps_directory / f"{map_id}.tif"

    def commit_map(self, temp_path: Path, map_id: str) -> None:
        """Move the map at `temp_path` and its sidecar files into `maps_directory`, under the name `map_id`."""
        for path in list(temp_path.parent.glob(f"{temp_path.stem}.*")):
            replace_file(path, self.maps_directory / path.name.replace(temp_path.stem, map_id, 1))
        sync_directory(self.maps_directory)  # before the outbox lists the map

    def get_map_bytes(self, map_id: str) -> int:
        """Return the total size of the map `map_id` and its sidecar files."""
        return _sum_file_sizes(self.maps_directory.glob(f"{map_id}.*"))

    @property
    def used_bytes(self) -> int:
        """The bytes that count against the budget. The inbox is excluded, or a full one could never be processed."""
        return self.outbox.get_total_map_bytes() + _sum_file_sizes(
            [*self.directory.glob(f"{OUTBOX_FILE}*"), *self.panels_directory.rglob("*")]
        )

    @property
    def is_inbox_full(self) -> bool:
        """Whether the inbox exceeds `MAX_INBOX_BYTES`."""
        return _sum_file_sizes(self.inbox_directory.rglob("*")) > MAX_INBOX_BYTES

    def evict_maps(self, required_bytes: int = 0, *, is_idle: bool = False) -> None:
        """Delete delivered maps until the budget is met and `required_bytes` are free, or raise OutputError.

        If `is_idle`, a map without a receipt for full detail is deleted only when the disk itself is full. The budget
        never stops a device that holds no map, since no delivery could then free any space.
        """
        if required_bytes and required_bytes + RESERVE_BYTES > self._get_max_available_bytes():
            raise OutputError(
                f"mapping it needs {required_bytes / 1e6:.0f} MB, which the disk of {self.directory} cannot give"
            )
        if self.describe_space_shortage(required_bytes):
            self.database.truncate_log()
        while shortage := self.describe_space_shortage(required_bytes):
            candidate = self.outbox.find_eviction_candidate()
            if not (candidate or self.outbox.get_map_ids() or self._is_disk_full(required_bytes)):
                return
            if candidate is None:
                raise OutputError(f"{shortage}, and no map that is left has been delivered")
            map_id, received_in_full = candidate
            if is_idle and not received_in_full and not self._is_disk_full(required_bytes):
                return
            self.delete_map(map_id)
            if not received_in_full:
                self._errors.report_error(
                    "discarded", f"{shortage}: discarded {map_id}, which nobody confirmed in full"
                )

    def _get_max_available_bytes(self) -> int:
        """Return the free space that the disk would have without any map."""
        return shutil.disk_usage(self.directory).free + self.outbox.get_total_map_bytes()

    def _is_disk_full(self, required_bytes: int) -> bool:
        return shutil.disk_usage(self.directory).free < RESERVE_BYTES + required_bytes

    def describe_space_shortage(self, required_bytes: int = 0) -> str | None:
        """Return a message if the disk lacks `required_bytes` or the budget is used up, or else None."""
        if self._is_disk_full(required_bytes):
            return f"the disk of {self.directory} is full"
        if self.used_bytes >= self.budget_bytes:
            return f"the disk budget of {self.budget_bytes / 1e6:g} MB is used up"
        return None


def _sum_file_sizes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _lock_directory(directory: Path) -> FileLock:
    """Create the state directory if necessary, and return its acquired lock."""
    check_state_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MARKER_FILE).touch()
    lock = FileLock(directory / _LOCK_FILE, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{directory} is in use by another spadmap run") from None
    return lock
