"""Detects that a file has changed, without reading it."""

from pathlib import Path

type FileSignature = tuple[int, int, int]


def read_file_signature(path: Path) -> FileSignature:
    """Return the inode, size and modification time of `path`. Raise FileNotFoundError if it is missing."""
    file_stat = path.stat()
    return file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns


def find_file_signature(path: Path | None) -> FileSignature | None:
    """Return the signature of `path`, or None if `path` is None or is missing."""
    try:
        return read_file_signature(path) if path else None
    except FileNotFoundError:
        return None
