"""Records the sequence numbers that a receiver has received from each device, so that it can request the rest."""

import math
from collections.abc import Set
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

from edge_runtime.mqtt.control import MAX_REQUESTED_MAPS, Serial, Status

_FULL_SUFFIX = "F"
_COARSE_SUFFIX = "C"


@dataclass
class _OutboxCache:
    """The entries in the first `read_bytes` of one outbox's file."""

    outbox: str | None
    read_bytes: int = 0
    sequences: set[int] = field(default_factory=set)
    full_sequences: set[int] = field(default_factory=set)


class ReceiptLog:
    """A file for each outbox, with a line for each received map.

    It is separate from the maps, so that a map that a user moves is not requested again.
    """

    def __init__(self, output_directory: Path) -> None:
        self._directory = output_directory / ".ledger"
        self._caches: dict[str, _OutboxCache] = {}  # by device

    def append_entry(self, device: str, serial: Serial, *, is_full: bool) -> None:
        """Record that the map `serial` of `device` was received, in full detail if `is_full`."""
        self._directory.mkdir(parents=True, exist_ok=True)
        with (self._directory / f"{device}.{serial.outbox}").open("a", encoding="utf-8") as file:
            # A truncated line lacks its final letter, and the leading space separates the next line from it.
            file.write(f" {serial.sequence}{_FULL_SUFFIX if is_full else _COARSE_SUFFIX}\n")

    def get_received_sequences(self, device: str, status: Status, *, full_only: bool) -> Set[int]:
        """Return the sequence numbers received from the outbox in `status`; if `full_only`, those in full detail.

        Those below the oldest map that the device holds may be left out.
        """
        cache = self._caches.get(device)
        path = self._directory / f"{device}.{status.outbox}"
        file_bytes = path.stat().st_size if path.exists() else 0
        if not cache or cache.outbox != status.outbox or cache.read_bytes > file_bytes:
            cache = self._caches[device] = _OutboxCache(status.outbox)
        if cache.read_bytes < file_bytes:
            _read_new_entries(path, cache)
        if status.held and min(cache.sequences, default=math.inf) < (oldest_sequence := status.held[0][0]):
            cache.sequences = {sequence for sequence in cache.sequences if sequence >= oldest_sequence}
            cache.full_sequences &= cache.sequences
        return cache.full_sequences if full_only else cache.sequences


def _read_new_entries(path: Path, cache: _OutboxCache) -> None:
    with path.open("rb") as file:
        file.seek(cache.read_bytes)
        content = file.read()
    cache.read_bytes += len(content)
    for entry in content.decode(errors="replace").split():
        if entry.endswith((_FULL_SUFFIX, _COARSE_SUFFIX)) and entry[:-1].isdecimal():
            cache.sequences.add(int(entry[:-1]))
            if entry.endswith(_FULL_SUFFIX):
                cache.full_sequences.add(int(entry[:-1]))


def find_missing_sequences(status: Status, received_sequences: Set[int]) -> tuple[int, ...]:
    """Return the oldest sequence numbers that the device has finished sending, but that were not received."""
    device_sequences = (sequence for first, last in status.held for sequence in range(first, last + 1))
    sent_sequences = takewhile(lambda sequence: sequence < (status.sending or math.inf), device_sequences)
    return tuple(
        islice((sequence for sequence in sent_sequences if sequence not in received_sequences), MAX_REQUESTED_MAPS)
    )
