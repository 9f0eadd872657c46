"""Opens maps once for as long as their files do not change."""

from functools import lru_cache
from pathlib import Path

from edge_runtime.io.file_signature import FileSignature, read_file_signature
from edge_runtime.mapping.map_file import MapFile

_MAX_CACHED_MAP_COUNT = 1000


def open_cached_map(path: Path) -> MapFile:
    """Return the map at `path`. Raise OSError or InputError if it is missing or not valid."""
    return _open_map(path, read_file_signature(path))


@lru_cache(maxsize=_MAX_CACHED_MAP_COUNT)
def _open_map(path: Path, _signature: FileSignature) -> MapFile:
    """Open `path`. `_signature` only invalidates the cache."""
    return MapFile.open(path)
