"""numba's disk cache, made safe against damaged files: any fault in it is a cache miss.

numba neither syncs nor verifies its files. After a power cut it would raise `EOFError` on an empty one, or execute
machine code that is partly zeros.
"""

import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

log = logging.getLogger(__name__)

_TRAILER_MAGIC = b"CRC32"
_CRC_BYTES = 4


def _build_trailer(content: bytes) -> bytes:
    return _TRAILER_MAGIC + zlib.crc32(content).to_bytes(_CRC_BYTES)


def _has_valid_trailer(path: str) -> bool:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    trailer_start = len(content) - len(_TRAILER_MAGIC) - _CRC_BYTES
    is_valid = content[trailer_start:] == _build_trailer(content[:trailer_start])
    if not is_valid:
        log.debug("%s has no valid checksum; compiling its kernel again", path)
    return is_valid


class _ChecksummedFiles(IndexDataCacheFile):
    """Index (.nbi) and data (.nbc) files that end in a checksum, which `pickle` ignores."""

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # on a full disk the kernel still runs, and is compiled again at the next start
            super().save(key, (self._source_stamp, key, data))

    def load(self, key: Any) -> Any:
        """Return the data saved under `key`, or None.

        A rebuilt index reuses the data files' numbers, and is written first. So a data file states its own key.
        """
        entry = super().load(key)
        if not entry or entry[:2] != (self._source_stamp, key):
            return None
        _, _, data = entry
        return data

    def _load_index(self) -> Any:
        if not _has_valid_trailer(self._index_path):
            return {}
        try:
            return super()._load_index()
        except AttributeError, ImportError:
            # numba unpickles the signatures before it compares source stamps, and an upgrade may rename their classes.
            return {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _has_valid_trailer(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[BytesIO]:
        buffer = BytesIO()
        yield buffer
        content = buffer.getvalue()
        with super()._open_for_write(filepath) as file:
            file.write(content + _build_trailer(content))


class VerifiedCache(FunctionCache):
    """A function's cache. A damaged file costs one compilation, which replaces it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # The suffix keeps these files apart from those in numba's own format.
        filename_base = f"{self._impl.filename_base}.crc"
        self._cache_file = _ChecksummedFiles(self.cache_path, filename_base, self._impl.locator.get_source_stamp())


class LazyCache(VerifiedCache):
    """A cache for code without numba's runtime (NRT).

    It skips loading the compiler, which takes a quarter of a small map's time.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached code for the signature `sig`, without refreshing `target_context`."""
        return self._load_overload(sig, target_context)

    def _index_key(self, sig: Any, codegen: Any) -> Any:
        """Code that was compiled with the NRT would crash if it were loaded without it."""
        return *super()._index_key(sig, codegen), "without NRT"
