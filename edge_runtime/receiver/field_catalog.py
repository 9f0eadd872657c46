"""The current field maps of every device, and the state of each one's flight."""

import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from edge_runtime.core.clock import Clock
from edge_runtime.core.errors import SpadmapError
from edge_runtime.io.file_signature import FileSignature, read_file_signature
from edge_runtime.receiver.field_map import archive_field_map
from edge_runtime.receiver.field_records import (
    FieldRecord,
    find_remapping_pairs,
    get_record_path,
    list_record_ids,
    read_field_records,
    select_current_records,
)

log = logging.getLogger(__name__)


class _Entry(NamedTuple):
    record: FieldRecord
    file_signature: FileSignature
    changed_at: float  # on the catalog's clock
    is_finished: bool


class FieldCatalog:
    """The records of the devices under `directory`, which `refresh_device` reads.

    Other threads may call the methods that return values. Each device's dictionary is replaced, never changed.
    """

    def __init__(self, directory: Path, clock: Clock = time.monotonic) -> None:
        self._directory = directory
        self._clock = clock
        self._entries: dict[str, dict[str, _Entry]] = {}
        self._current_records: dict[str, dict[str, FieldRecord]] = {}

    def get_records(self) -> dict[str, dict[str, FieldRecord]]:
        """Return the current records by device and then by id, oldest capture first.

        A device's dictionary is the same object for as long as nothing in it has changed.
        """
        return self._current_records.copy()

    def get_record(self, device: str, field_id: str) -> FieldRecord | None:
        """Return the record of a current field map, or None if `device` has none with the id `field_id`."""
        return self._current_records.get(device, {}).get(field_id)

    def refresh_device(self, device: str) -> None:
        """Read the device's records that have changed."""
        previous_entries = self._entries.get(device, {})
        entries = {}
        for field_id in list_record_ids(self._directory / device):
            try:
                entries[field_id] = self._load_entry(device, field_id, previous_entries.get(field_id))
            except (SpadmapError, OSError) as error:
                log.warning("%s; restart the receiver to restore it", error)
        self._entries[device] = entries
        records = {record.summary.id: record for record in select_current_records(_list_records(entries.values()))}
        if records != self._current_records.get(device):
            self._current_records[device] = records

    def has_open_flights(self, device: str) -> bool:
        """Return whether a flight of `device` is growing or is being mapped again."""
        return any(not entry.is_finished for entry in self._entries.get(device, {}).values())

    def finish_flights(self, device: str, changed_before: float) -> bool:
        """Mark the device's flights as finished, unless they changed after `changed_before` on the catalog's clock.

        A finished field map replaces its predecessors, even if some captures were not mapped again. Return whether
        any flight was marked.
        """
        entries = self._entries.get(device, {}).values()
        records = [entry.record for entry in entries if not entry.is_finished and entry.changed_at <= changed_before]
        if not records:
            return False
        for outdated, successor in find_remapping_pairs(_list_records(entries)):
            if successor in records:
                archive_field_map(self._directory / device, outdated.summary.id)
        for record in records:
            if record.path.exists():
                record.mark_finished()
                log.info("the flight of %s from %s has finished", record.summary.id, device)
        self.refresh_device(device)
        return True

    def _load_entry(self, device: str, field_id: str, previous: _Entry | None) -> _Entry:
        signature = read_file_signature(get_record_path(self._directory / device, field_id))
        if previous and previous.file_signature == signature:
            return previous._replace(is_finished=previous.is_finished or previous.record.is_finished())
        record = FieldRecord.from_id(self._directory / device, field_id)
        return _Entry(record, signature, self._clock(), record.is_finished())


def _list_records(entries: Iterable[_Entry]) -> list[FieldRecord]:
    return [entry.record for entry in entries]


def list_field_records(directory: Path) -> list[tuple[str, FieldRecord]]:
    """Return (device, record) for each current field map in a receiver's output `directory`. Nothing is written.

    An earlier release's directory has records once `spadmap subscribe` has run on it.
    """
    return [
        (device_directory.name, record)
        for device_directory in sorted(directory.glob("[!.]*/"))
        for record in select_current_records(read_field_records(device_directory))
    ]
