"""A SQLite database that is safe to share between threads."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from edge_runtime.core.errors import OutputError

_MAX_EMPTY_FILE_BYTES = 1  # SQLite regards a file of one byte as empty
_PRIMARY_CODE_MASK = 0xFF  # the low byte of an extended result code is its primary code
# `fullfsync` is for macOS, whose plain fsync leaves the data in the drive's cache.
_PRAGMAS = """
PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 1000000; PRAGMA fullfsync = ON;
"""


def is_database_corrupt(path: Path) -> bool:
    """Return whether the file exists but is not a valid database. The file is not changed."""
    if not path.exists():
        return False
    try:
        with closing(_connect_read_only(path)) as connection:
            # SQLite reads the missing part of a truncated page as zeros.
            if path.stat().st_size % connection.execute("PRAGMA page_size").fetchone()[0]:
                return True
            return bool(connection.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok")
    except sqlite3.DatabaseError as error:
        return _is_corruption_error(error)


def _connect_read_only(path: Path) -> sqlite3.Connection:
    # With no write-ahead log, no process has the file open, and `mode=ro` would create a log and not remove it.
    # Beside an empty file, it would delete the log.
    has_log = path.with_name(f"{path.name}-wal").exists() and path.stat().st_size > _MAX_EMPTY_FILE_BYTES
    mode = "mode=ro" if has_log else "immutable=1"
    # Not `Path.as_uri`, which makes the server of a UNC path the URI's authority: SQLite rejects that.
    return sqlite3.connect(f"file:{quote(os.fsencode(path), safe='')}?{mode}", uri=True)


def _is_corruption_error(error: sqlite3.DatabaseError) -> bool:
    primary_code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Database:
    """A connection to the SQLite file `path`, guarded by `lock`. SQLite's errors are raised as `OutputError`.

    A durable transaction is checkpointed into the main file before other threads see it, so a corrupt write-ahead log
    cannot undo it. `is_corrupt` becomes True once a query reports corruption.
    """

    def __init__(self, path: Path, *, read_only: bool = False) -> None:
        self.path = path
        self.lock = threading.RLock()
        self.is_corrupt = False
        try:
            self._connection = _connect_read_only(path) if read_only else sqlite3.connect(path, check_same_thread=False)
        except sqlite3.DatabaseError as error:
            raise OutputError(f"cannot open {path}: {error}") from error
        if not read_only:
            with self.begin_transaction() as connection:
                connection.executescript(_PRAGMAS)

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    @contextmanager
    def begin_transaction(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """Yield the connection in a new transaction, or in the one that is already open.

        A power failure may undo a transaction that is not `durable`.
        """
        try:
            with self.lock:
                if self._connection.in_transaction:
                    yield self._connection
                    return
                self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
                with self._connection:
                    yield self._connection
                if durable:
                    self.truncate_log()
        except sqlite3.DatabaseError as error:
            self.is_corrupt |= _is_corruption_error(error)
            raise OutputError(f"cannot write {self.path}; is the disk full? ({error})") from error

    def truncate_log(self) -> None:
        """Move the write-ahead log's transactions into the main file, and empty the log."""
        # The commit stands even if a full disk fails this, and deleting maps must then still work.
        with self.lock, suppress(sqlite3.OperationalError):
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()

    def fetch_all(self, query: str, *values: Any) -> list[Any]:
        """Return all rows of `query`, whose parameters are `values`."""
        try:
            with self.lock:
                return self._connection.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            self.is_corrupt |= _is_corruption_error(error)
            raise OutputError(f"cannot read {self.path}: {error}") from error

    def fetch_scalar(self, query: str, *values: Any) -> Any:
        """Return the first column of the first row of `query`, or None if it has no rows."""
        return next((row[0] for row in self.fetch_all(query, *values)), None)
