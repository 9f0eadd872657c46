"""Detects partly copied files. A copier may allocate the full size first, so the unwritten part reads as zeros."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from edge_runtime.service.state_store import PartialFile, StateStore

_TAIL_BYTES = 4096
_CHUNK_BYTES = 1 << 20


class _Prefix(NamedTuple):
    """The length and SHA-256 of a file's content before its trailing zeros."""

    length: int
    digest: str


def has_trailing_zeros(path: Path) -> bool:
    """Return whether the last `_TAIL_BYTES` are zero, as they also are if a complete image ends in empty rows."""
    with suppress(OSError), path.open("rb") as file:  # the error is reported when the file is mapped
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return file.read() == bytes(_TAIL_BYTES)
    return False


class PartialFileTracker:
    """Relates `paths` to the prefixes that were stored when they were last mapped.

    A file that extends its stored prefix is the same image, and its map replaces `previous_map_id`. Any other new
    content is a new image under the same name, and replaces nothing.
    """

    def __init__(self, state_store: StateStore, paths: list[Path]) -> None:
        self.previous_map_id: str | None = None
        self._prefixes: dict[Path, _Prefix | None] = {}  # None for a file that is complete now, and was not before
        for path in paths:
            previous = state_store.get_partial_file(path)
            if previous and _is_continuation(path, previous):
                self.previous_map_id = previous.map_id
            if has_trailing_zeros(path):
                length = _measure_written_length(path)
                self._prefixes[path] = _Prefix(length, _hash_prefix(path, length))
            elif previous:
                self._prefixes[path] = None

    def build_partial_files(self, map_id: str) -> dict[Path, PartialFile | None]:
        """Return the `InputRecord.partial_files` of the map that was made from these files."""
        return {
            path: PartialFile(map_id, prefix.length, prefix.digest) if prefix else None
            for path, prefix in self._prefixes.items()
        }


def _is_continuation(path: Path, previous: PartialFile) -> bool:
    """Return whether the file starts with the content of `previous`, and has more data after it."""
    return _measure_written_length(path) > previous.length and _hash_prefix(path, previous.length) == previous.digest


def _measure_written_length(path: Path) -> int:
    with path.open("rb") as file:
        for start in reversed(range(0, path.stat().st_size, _CHUNK_BYTES)):
            file.seek(start)
            written_bytes = len(file.read(_CHUNK_BYTES).rstrip(b"\0"))
            if written_bytes:
                return start + written_bytes
    return 0


def _hash_prefix(path: Path, length: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, length, _CHUNK_BYTES):
            digest.update(file.read(min(_CHUNK_BYTES, length - start)))
    return digest.hexdigest()
