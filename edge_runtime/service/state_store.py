"""The service's persistent record of processed inputs, so that no input is mapped twice.

The record is the key-value table `taken` of the outbox's database, so one transaction can queue a map and record its
input. Only this module builds or parses its keys and values. Deployed devices store them, so they must not change.

=================================  ===========================================================
Key                                Value
=================================  ===========================================================
``capture CAPTURE_ID``             empty (a job key)
``mosaic PATH SIGNATURES``         empty (a job key)
``cube PATH SIGNATURES``           empty (a job key)
``unreadable PATH``                empty (a job key)
``file PATH``                      ``MTIME_NS SIZE`` of a processed band file
``partial HEX_PATH``               ``MAP_ID LENGTH SHA256``, or empty once the file is complete
``adopted SOURCE TIMESTAMP``       the id of a map that was queued again after an outbox was lost
``inputs PRODUCT_ID``              a JSON list of the keys that record the product's input
``lost KEY``                       the id of the corrupt map that was made from that input
``replaces MAP_ID``                the ids of the maps that it replaces, newest first, with spaces between
``bands``                          a JSON list of the bands of the latest cameras
``camera card``                    the number of the camera's current card
``camera CARD_NUMBER PATH``        ``SIZE DIGEST`` of a fetched file
``deaths``                         a JSON object of crash counts by job key
=================================  ===========================================================
"""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple, NewType

from pydantic import TypeAdapter

from edge_runtime.core.bands import Band
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.io.database import Database

JobKey = NewType("JobKey", str)

_CRASH_COUNTS_KEY = "deaths"
_CARD_NUMBER_KEY = "camera card"
_BAND_SETS_KEY = "bands"
_BAND_SETS_ADAPTER = TypeAdapter(list[tuple[Band, ...]])
_FINGERPRINT_DIGEST_LENGTH = 16  # hexadecimal digits


class FileSignature(NamedTuple):
    """The attributes by which a change to a file is detected without reading it."""

    mtime_ns: int
    size: int

    @classmethod
    def from_path(cls, path: Path) -> FileSignature:
        """Return the current signature of the file `path`."""
        file_stat = path.stat()
        return cls(file_stat.st_mtime_ns, file_stat.st_size)


class FileFingerprint(NamedTuple):
    """The size in bytes and the truncated SHA-256 of a file that was fetched from a camera."""

    size: int
    digest: str

    @classmethod
    def from_content(cls, content: bytes) -> FileFingerprint:
        """Return the fingerprint of a file with this `content`."""
        return cls(len(content), hashlib.sha256(content).hexdigest()[:_FINGERPRINT_DIGEST_LENGTH])


class PartialFile(NamedTuple):
    """A file that ended in zeros when it was mapped. `digest` is the SHA-256 of its first `length` bytes."""

    map_id: str
    length: int
    digest: str


class AdoptedMap(NamedTuple):
    """A stored map that was missing from the outbox, with the source and time that identify its capture."""

    map_id: str
    source: str
    captured_at: datetime


@dataclass(frozen=True)
class InputRecord:
    """Everything that marks one input as processed.

    Attributes
    ----------
    job_key : JobKey or None
        The job that is complete.
    file_signatures : mapping of Path to FileSignature
        Files that are skipped while their signature is unchanged.
    partial_files : mapping of Path to PartialFile or None
        Files that may have been partly copied. None clears a file's previous entry.
    adopted_map : AdoptedMap or None
        Stands for the input where its job key is not known.
    """

    job_key: JobKey | None = None
    file_signatures: Mapping[Path, FileSignature] = field(default_factory=dict)
    partial_files: Mapping[Path, PartialFile | None] = field(default_factory=dict)
    adopted_map: AdoptedMap | None = None


def build_capture_key(capture_id: str) -> JobKey:
    """Return the job key of a raw capture. It is independent of the paths of the capture's files."""
    return JobKey(escape_surrogates(f"capture {capture_id}"))


def build_image_key(image_type: Literal["cube", "mosaic"], path: Path, signatures: Iterable[FileSignature]) -> JobKey:
    """Return the job key of an image. It changes whenever one of its files' `signatures` does."""
    encoded_signatures = [_encode_fields(signature) for signature in signatures]
    return JobKey(escape_surrogates(f"{image_type} {path} {encoded_signatures}"))


def build_unreadable_key(path: Path) -> JobKey:
    """Return the job key of a file that cannot be identified."""
    return JobKey(escape_surrogates(f"unreadable {path}"))


class StateStore:
    """Typed access to the table. A write joins the database's open transaction, if there is one."""

    def __init__(self, database: Database) -> None:
        self._database = database
        with database.begin_transaction() as connection:
            connection.execute(
                "CREATE TABLE IF NOT EXISTS taken (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID"
            )

    def record_input(self, record: InputRecord) -> None:
        """Mark an input as processed."""
        self._put_entries(_encode_record(record))

    def is_job_processed(self, job_key: JobKey) -> bool:
        """Return whether the job `job_key` is recorded as complete."""
        return self._get_value(job_key) is not None

    def is_file_processed(self, path: Path, signature: FileSignature) -> bool:
        """Return whether the band file was processed when it had this `signature`."""
        return self._get_value(_build_file_key(path)) == _encode_fields(signature)

    def get_adopted_map_id(self, source: str, captured_at: datetime | None) -> str | None:
        """Return the id of this capture's `AdoptedMap`, if one is recorded."""
        return self._get_value(_build_adopted_key(source, captured_at))

    def get_partial_file(self, path: Path) -> PartialFile | None:
        """Return the stored prefix of `path`, or None if it was complete when it was last mapped."""
        if not (value := self._get_value(_build_partial_key(path))):
            return None
        map_id, length, digest = value.split()
        return PartialFile(map_id, int(length), digest)

    def link_inputs(self, product_id: str, record: InputRecord) -> None:
        """Store that the product, a map or a panel capture, was made from the input of `record`."""
        self._put_entries({_build_inputs_key(product_id): json.dumps(list(_encode_record(record)))})

    def unlink_inputs(self, product_id: str) -> None:
        """Delete the link of `link_inputs`. The input remains marked as processed."""
        self._delete_entries([_build_inputs_key(product_id)])

    def release_inputs(self, product_id: str) -> None:
        """Delete the link and the record of a corrupt product's input, so that the input is processed again."""
        self._delete_entries([_build_inputs_key(product_id), *self._get_linked_keys(product_id)])

    def record_lost_map(self, map_id: str) -> None:
        """Release the inputs of a corrupt map, and store its id for `get_lost_map_id`."""
        keys = self._get_linked_keys(map_id)
        with self._database.begin_transaction(durable=False):
            self.release_inputs(map_id)
            self._put_entries({_build_lost_key(key): map_id for key in keys})

    def get_lost_map_id(self, job_key: JobKey) -> str | None:
        """Return the id of the job's corrupt map, of which receivers may have a coarse copy."""
        return self._get_value(_build_lost_key(job_key))

    def set_replaced_map_ids(self, map_id: str, replaced_map_ids: Sequence[str]) -> None:
        """Store that `map_id` replaces `replaced_map_ids`, of which the newest is first."""
        self._put_entries({_build_replaces_key(map_id): " ".join(replaced_map_ids)})

    def get_replaced_map_ids(self, map_id: str) -> list[str]:
        """Return the ids of the maps that `map_id` replaces, newest first."""
        return (self._get_value(_build_replaces_key(map_id)) or "").split()

    def set_band_sets(self, band_sets: list[tuple[Band, ...]]) -> None:
        """Store the bands of the latest cameras."""
        self._put_entries({_BAND_SETS_KEY: _BAND_SETS_ADAPTER.dump_json(band_sets).decode()})

    def get_band_sets(self) -> list[tuple[Band, ...]]:
        """Return the bands of the latest cameras."""
        return _BAND_SETS_ADAPTER.validate_json(self._get_value(_BAND_SETS_KEY) or "[]")

    def set_crash_counts(self, crash_counts: Mapping[JobKey, int]) -> None:
        """Replace the stored crash counts with `crash_counts`."""
        self._put_entries({_CRASH_COUNTS_KEY: json.dumps(dict(crash_counts))})

    def get_crash_counts(self) -> dict[JobKey, int]:
        """Return how often the process ended while it was mapping each job."""
        crash_counts: dict[JobKey, int] = json.loads(self._get_value(_CRASH_COUNTS_KEY) or "{}")
        return crash_counts

    def set_card_number(self, card_number: int) -> None:
        """Store the number of the camera's current card."""
        self._put_entries({_CARD_NUMBER_KEY: str(card_number)})

    def get_card_number(self) -> int:
        """Return the number of the camera's current card, or 0 before the first card."""
        return int(self._get_value(_CARD_NUMBER_KEY) or 0)

    def set_file_fingerprint(self, card_number: int, card_path: str, fingerprint: FileFingerprint) -> None:
        """Record that `card_path` was fetched from the card `card_number`."""
        self._put_entries({_build_camera_key(card_number, card_path): _encode_fields(fingerprint)})

    def get_file_fingerprint(self, card_number: int, card_path: str) -> FileFingerprint | None:
        """Return the fingerprint of a file on the camera's card, or None if it was not fetched."""
        if not (value := self._get_value(_build_camera_key(card_number, card_path))):
            return None
        size, digest = value.split()
        return FileFingerprint(int(size), digest)

    def _get_linked_keys(self, product_id: str) -> list[str]:
        keys: list[str] = json.loads(self._get_value(_build_inputs_key(product_id)) or "[]")
        return keys

    def _get_value(self, key: str) -> str | None:
        value: str | None = self._database.fetch_scalar("SELECT value FROM taken WHERE key = ?", key)
        return value

    def _put_entries(self, entries: Mapping[str, str]) -> None:
        with self._database.begin_transaction(durable=False) as connection:
            connection.executemany("REPLACE INTO taken VALUES (?, ?)", entries.items())

    def _delete_entries(self, keys: Collection[str]) -> None:
        with self._database.begin_transaction(durable=False) as connection:
            connection.executemany("DELETE FROM taken WHERE key = ?", [(key,) for key in keys])


def _encode_record(record: InputRecord) -> dict[str, str]:
    entries: dict[str, str] = {}
    if record.job_key is not None:
        entries[record.job_key] = ""
    for path, signature in record.file_signatures.items():
        entries[_build_file_key(path)] = _encode_fields(signature)
    for path, partial_file in record.partial_files.items():
        entries[_build_partial_key(path)] = _encode_fields(partial_file) if partial_file else ""
    if adopted_map := record.adopted_map:
        entries[_build_adopted_key(adopted_map.source, adopted_map.captured_at)] = adopted_map.map_id
    return entries


def _encode_fields(fields: FileSignature | FileFingerprint | PartialFile) -> str:
    """Join the fields with spaces. Their order is therefore part of the stored format."""
    return " ".join(map(str, fields))


def _build_file_key(path: Path) -> str:
    return f"file {escape_surrogates(path)}"


def _build_partial_key(path: Path) -> str:
    return f"partial {os.fsencode(path).hex()}"


def _build_adopted_key(source: str, captured_at: datetime | None) -> str:
    return f"adopted {escape_surrogates(source)} {captured_at and captured_at.timestamp()}"


def _build_inputs_key(product_id: str) -> str:
    return f"inputs {product_id}"


def _build_lost_key(input_key: str) -> str:
    return f"lost {input_key}"


def _build_replaces_key(map_id: str) -> str:
    return f"replaces {map_id}"


def _build_camera_key(card_number: int, card_path: str) -> str:
    return f"camera {card_number} {card_path}"
