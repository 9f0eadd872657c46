"""The ids of the operations on readings that have been applied, so that each takes effect once.

Storing a reading twice is harmless, but a phone that never got its response repeats the request later. By then
another user may have corrected or deleted the reading, and the repeat must not undo that.
"""

import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

OPERATION_ID_PATTERN = r"^[A-Za-z0-9-]{8,64}$"


class OperationLog:
    """A text file of ids, which threads and processes share."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path.with_suffix(".lock"))

    def apply_once(self, operation_id: str, apply_operation: Callable[[], None]) -> None:
        """Call `apply_operation` unless `operation_id` is in the log, and then add it.

        A kill between the two steps leads to a second call, so `apply_operation` must be idempotent.
        """
        with self._lock, self._path.open("a+", encoding="ascii", errors="replace") as stream:
            stream.seek(0)
            if operation_id in stream.read().split():
                return
            apply_operation()
            stream.write(f"\n{operation_id}")  # the separator first, in case a kill cut the last line short
            stream.flush()
            os.fsync(stream.fileno())
