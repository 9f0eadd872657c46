"""A temporary file of decoded tiles, so that a second pass over a compressed raster does not decode it again."""

import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from io import BufferedRandom
from typing import cast

import numpy as np

from edge_runtime.core.windows import Window

type BandNumbers = tuple[int, ...]
type Decoder = Callable[[Window, BandNumbers], np.ndarray]

MAX_SPOOL_BYTES = 2 * 10**9  # of all spools together
_MAX_FREE_SPACE_FRACTION = 0.25  # of the temporary directory, which may be in memory
_MAX_SPOOL_COUNT = 32  # bounds the open files

# The bytes that each open spool may use, from the oldest spool to the newest.
_reservations: weakref.WeakKeyDictionary[TileSpool, int] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def get_spool_capacity() -> int:
    """Return the number of bytes that all spools may use together, or 0 if there is no temporary directory."""
    try:
        free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
    except OSError:
        return 0
    return min(MAX_SPOOL_BYTES, int(_MAX_FREE_SPACE_FRACTION * free_bytes))


def can_spool(file_sizes: Sequence[int]) -> bool:
    """Return whether files that decode to `file_sizes` bytes can all have a spool at the same time."""
    return len(file_sizes) <= _MAX_SPOOL_COUNT and sum(file_sizes) <= get_spool_capacity()


class TileSpool:
    """The decoded chunks of one raster. The oldest spools are emptied to make room for a newer one.

    Parameters
    ----------
    size : int
        The bytes of the whole raster, once decoded.
    dtype : dtype
        That of its values.
    joint_band_numbers : tuple of int
        The bands that are decoded together, so that all are stored when one is read. It may be empty.

    Attributes
    ----------
    has_failed : bool
        Whether a chunk could not be stored, as on a full disk. The caller should then cache chunks itself.
    """

    def __init__(self, size: int, dtype: np.dtype, joint_band_numbers: BandNumbers) -> None:
        self._size = size
        self._dtype = dtype
        self._joint_band_numbers = joint_band_numbers
        self._file: BufferedRandom | None = None
        self._offsets: dict[tuple[Window, int], int] = {}
        self._chunk_locks: dict[Window, threading.Lock] = {}  # so that two threads do not decode one chunk
        self.has_failed = False

    def read_chunk(self, decode: Decoder, chunk: Window, band_numbers: BandNumbers) -> list[np.ndarray]:
        """Return the raw (row, column) plane of each band of `chunk`, and call `decode` for those not yet stored."""
        with self._chunk_locks.setdefault(chunk, threading.Lock()):
            planes = self._map_planes(chunk, band_numbers)
            if missing_numbers := [number for number in band_numbers if number not in planes]:
                decoded_numbers = tuple(dict.fromkeys([*missing_numbers, *self._joint_band_numbers]))
                decoded = decode(chunk, decoded_numbers)
                planes.update(zip(decoded_numbers, decoded, strict=True))
                with _lock:
                    try:
                        self._write_planes(chunk, decoded_numbers, decoded)
                    except OSError:  # the spool is only a cache, so a full disk must not fail the read
                        self._close_file()
                        self.has_failed = True
        return [planes[number] for number in band_numbers]

    def _map_planes(self, chunk: Window, band_numbers: BandNumbers) -> dict[int, np.ndarray]:
        """Return memory maps of the stored planes of `chunk` among `band_numbers`, by band number.

        Each is unmapped with its last view. A map of the whole file would count towards the resident memory.
        """
        planes = {}
        with _lock, suppress(OSError):
            for number in band_numbers:
                offset = self._offsets.get((chunk, number))
                if self._file and offset is not None:
                    padding = offset % mmap.ALLOCATIONGRANULARITY
                    size = padding + math.prod(chunk.shape) * self._dtype.itemsize
                    memory = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=offset - padding)
                    planes[number] = np.ndarray(chunk.shape, self._dtype, memory, padding)
        return planes

    def _write_planes(self, chunk: Window, band_numbers: BandNumbers, values: np.ndarray) -> None:
        file = self._file or self._open_file()
        file.seek(0, os.SEEK_END)
        for number, plane in zip(band_numbers, values, strict=True):
            if (chunk, number) not in self._offsets:
                self._offsets[chunk, number] = file.tell()
                file.write(plane.data)
        file.flush()

    def _open_file(self) -> BufferedRandom:
        for spool in list(_reservations):
            if can_spool([*_reservations.values(), self._size]):
                break
            spool._close_file()
        # On Windows it is a wrapper with the same methods. It lives as long as the spool.
        self._file = cast(BufferedRandom, tempfile.TemporaryFile())  # noqa: SIM115
        self._finaliser = weakref.finalize(self, self._file.close)
        _reservations[self] = self._size
        return self._file

    def _close_file(self) -> None:
        if self._file:
            with suppress(OSError):  # the flush of a failed write fails again
                self._finaliser()
            del _reservations[self]
        self._file = None
        self._offsets.clear()
