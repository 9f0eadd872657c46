"""Temporary files that are deleted with the last reference to their path."""

import re
import shutil
import tempfile
import weakref
from os import PathLike, getpid
from pathlib import Path
from typing import Any, Self

_DIRECTORY_PREFIX = "spadmap-memory-"


class _Directory:
    """A private temporary directory that is deleted when this object is collected, or at exit."""

    def __init__(self) -> None:
        self.name = tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX)
        weakref.finalize(self, _delete_directory, self.name, getpid())


def _delete_directory(name: str, owner_process_id: int) -> None:
    if getpid() == owner_process_id:  # a forked worker must not delete its parent's files
        shutil.rmtree(name, ignore_errors=True)


class TemporaryPath(Path):
    """A path in a temporary directory, which exists as long as this path or one derived from it does."""

    _directory: _Directory

    @classmethod
    def create(cls, file_name: str) -> Self:
        """Return the path of `file_name` in a new, empty directory."""
        directory = _Directory()
        path = cls(directory.name, file_name)
        path._directory = directory
        return path

    def with_segments(self, *segments: str | PathLike[str]) -> Self:
        """Return a derived path that shares the directory."""
        path = type(self)(*segments)
        path._directory = self._directory
        return path

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Path], tuple[str]]:
        return Path, (str(self),)  # another process can read the file, but does not keep it


def strip_temporary_directories(message: str) -> str:
    """Return `message` with the path of each `TemporaryPath` shortened to its file name."""
    return re.sub(rf"{re.escape(tempfile.gettempdir())}[/\\]{_DIRECTORY_PREFIX}\w+[/\\]", "", message)
