"""Temporary copies of the files that a user chose in the browser.

The browser first declares each file's relative path and size, and then sends each file by its index. So every name and
limit is checked before a byte is stored, and no later request carries a path.
"""

import ntpath
import re
import secrets
import shutil
import threading
import time
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import anyio
from filelock import FileLock, Timeout
from pydantic import Field

from edge_runtime.core.errors import InputError, OutputError
from edge_runtime.core.strict_model import StrictModel

MAX_FILE_COUNT = 50_000  # 5,000 captures of a ten-band camera
_MAX_PATH_DEPTH = 16
_MAX_NAME_BYTES = 255  # of ext4, NTFS and APFS
_RESERVED_DISK_BYTES = 200 * 10**6  # left free for the project's own files
_STALL_TIMEOUT_SECONDS = 900  # far longer than the page keeps retrying
_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f"*:<>?\\|\ud800-\udfff]|[. ]$')  # that Windows forbids in a name
# Large files that are on cards and among stitchers' outputs, and that spadmap never reads.
_UNUSED_SUFFIXES = (".jpg", ".jpeg", ".png", ".mp4", ".mov", ".lrf", ".las", ".laz", ".ply", ".obj", ".pdf")
# GDAL opens these beside a raster in any format, including one that names other files.
_INDIRECT_SUFFIXES = (".ovr", ".msk", ".vrt")


class DeclaredFile(StrictModel):
    """A file that the browser is about to send. `path` is relative to the user's selection, and `size` is in bytes."""

    path: str = Field(min_length=1, max_length=1024)
    size: int = Field(ge=0)


@dataclass
class Upload:
    """The files of one selection, under `directory`.

    Attributes
    ----------
    files : dict of int to DeclaredFile
        The files that are needed, with their safe paths, by their index in the declaration.
    missing_indices : set of int
        Of the files that have not arrived completely.
    answers : dict
        The options of the latest attempt to add the files.
    received_at : float
        The monotonic time of the latest data, in seconds.
    """

    id: str
    directory: Path
    files: dict[int, DeclaredFile]
    missing_indices: set[int]
    answers: dict[str, Any] = field(default_factory=dict)
    received_at: float = field(default_factory=time.monotonic)

    @property
    def title(self) -> str:
        """The first name that the user chose, and the number of others."""
        first_path, *other_paths = self.list_inputs()
        return f"{first_path.name} and {len(other_paths)} more" if other_paths else first_path.name

    def list_inputs(self) -> list[Path]:
        """Return the files and directories that the user chose."""
        names = dict.fromkeys(PurePosixPath(file.path).parts[0] for file in self.files.values())
        return [self.directory / name for name in names]

    def get_path(self, relative_path: str) -> Path:
        """Return the stored copy of `relative_path`, which must be one of `files`."""
        if all(file.path != relative_path for file in self.files.values()):
            raise InputError(f"{relative_path!r} is not among the files that were chosen")
        return self.directory / relative_path

    async def receive_file(self, index: int, chunks: AsyncIterable[bytes]) -> None:
        """Write `chunks` to the file `index`. It counts as received only if its size is the declared one."""
        declared = self.files[index]
        path = self.directory / declared.path
        byte_count = 0
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            async with await anyio.open_file(path, "wb") as stream:
                async for chunk in chunks:
                    self.received_at = time.monotonic()
                    byte_count += len(chunk)
                    if byte_count > declared.size:
                        break
                    await stream.write(chunk)
        except OSError as error:
            raise OutputError(f"cannot store {declared.path}: {error.strerror}") from error
        if byte_count != declared.size:
            raise InputError(f"{declared.path} changed while it was copied: expected {declared.size:,} bytes")
        self.missing_indices.discard(index)


class UploadStore:
    """The uploads of one server, in a locked subdirectory of `root_directory`.

    It removes the subdirectories that killed servers left, and `close` removes its own.
    """

    def __init__(self, root_directory: Path) -> None:
        self._root_directory = root_directory
        self._directory = root_directory / secrets.token_hex(4)
        self._directory_lock = FileLock(self._directory.with_suffix(".lock"), thread_local=False)
        self._uploads: dict[str, Upload] = {}
        self._lock = threading.Lock()
        for lock_path in root_directory.glob("*.lock"):
            with suppress(Timeout):
                _remove_locked_directory(FileLock(lock_path, blocking=False))

    def create_upload(self, declared_files: Sequence[DeclaredFile]) -> Upload:
        """Return a new upload for the needed ones of `declared_files`.

        Raises
        ------
        SpadmapError
            If a path leaves the selection or is a duplicate, no file is needed, or the files exceed a limit.
        """
        files = _select_files(declared_files)
        with self._lock:
            self._directory_lock.acquire()
            self._directory.mkdir(exist_ok=True)
            self._check_disk_space(sum(file.size for file in files.values()))
            upload_id = secrets.token_hex(8)
            upload = Upload(upload_id, self._directory / upload_id, files, missing_indices=set(files))
            self._uploads[upload_id] = upload
        return upload

    def find_upload(self, upload_id: str) -> Upload | None:
        """Return the upload `upload_id`, or None if it has been removed."""
        return self._uploads.get(upload_id)

    def remove_upload(self, upload_id: str) -> None:
        """Delete the files of the upload `upload_id`, if it exists."""
        if upload := self._uploads.pop(upload_id, None):
            shutil.rmtree(upload.directory, ignore_errors=True)

    def remove_abandoned_uploads(self) -> None:
        """Delete the incomplete uploads that have stalled, as when their page was closed."""
        for upload in list(self._uploads.values()):
            if upload.missing_indices and time.monotonic() - upload.received_at > _STALL_TIMEOUT_SECONDS:
                self.remove_upload(upload.id)

    def close(self) -> None:
        """Delete all uploads."""
        self._uploads.clear()
        if self._directory_lock.is_locked:
            _remove_locked_directory(self._directory_lock)
        with suppress(OSError):  # another server may still use it
            self._root_directory.rmdir()

    def _check_disk_space(self, byte_count: int) -> None:
        pending_bytes = sum(
            upload.files[index].size for upload in list(self._uploads.values()) for index in set(upload.missing_indices)
        )
        available_bytes = max(0, shutil.disk_usage(self._directory).free - pending_bytes - _RESERVED_DISK_BYTES)
        if byte_count > available_bytes:
            raise OutputError(
                f"the files need {byte_count / 1e9:.2f} GB, but the project's disk has room for "
                f"{available_bytes / 1e9:.2f} GB; free some space, or choose one flight at a time"
            )


def _remove_locked_directory(lock: FileLock) -> None:
    """Delete the directory that `lock` guards, and the lock's file."""
    lock_path = Path(lock.lock_file)
    lock.acquire()
    shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)
    lock.release(force=True)
    lock_path.unlink(missing_ok=True)


def _select_files(declared_files: Sequence[DeclaredFile]) -> dict[int, DeclaredFile]:
    """Return the needed files by their index, with safe paths."""
    if len(declared_files) > MAX_FILE_COUNT:
        raise InputError(f"{len(declared_files):,} files were chosen; expected at most {MAX_FILE_COUNT:,} at a time")
    files = {}
    file_keys: set[PurePosixPath] = set()
    directory_keys: set[PurePosixPath] = set()
    for index, declared in enumerate(declared_files):
        path = _make_safe_path(declared.path)
        is_hidden = any(name.startswith(".") for name in path.parts)
        if is_hidden or path.suffix.lower() in (*_UNUSED_SUFFIXES, *_INDIRECT_SUFFIXES):
            continue
        key = PurePosixPath(str(path).casefold())
        if key in file_keys or key in directory_keys or not file_keys.isdisjoint(key.parents):
            raise InputError(f"two of the chosen files are called {str(path)!r}; choose the folder that holds them")
        file_keys.add(key)
        directory_keys.update(key.parents)
        files[index] = DeclaredFile(path=str(path), size=declared.size)
    if not files:
        raise InputError(
            "none of the chosen files can be used; expected TIFF captures, a mosaic, a scan, a table or outlines, "
            "not colour photographs or videos"
        )
    return files


def _make_safe_path(declared_path: str) -> PurePosixPath:
    """Return `declared_path` with names that are valid on every system, or raise if it is not a plain relative path."""
    names = declared_path.split("/")
    if len(names) > _MAX_PATH_DEPTH or any(name in ("", ".", "..") for name in names):
        raise InputError(f"{declared_path!r} is not a relative path of at most {_MAX_PATH_DEPTH} names")
    names = [_UNSAFE_CHARACTERS.sub("_", name) for name in names]
    if any(len(name.encode()) >= _MAX_NAME_BYTES for name in names):
        raise InputError(f"{declared_path!r} has a name that is too long; expected under {_MAX_NAME_BYTES} bytes")
    return PurePosixPath(*(f"_{name}" if ntpath.isreserved(name) else name for name in names))
