"""Reads the raw counts of a band file on demand, in strips of rows.

A memory map would be simpler, but it kills the process if the card is removed, and locks the file on Windows.
"""

from weakref import WeakKeyDictionary

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.sensors.cameras.frame import Frame
from edge_runtime.sensors.cameras.tags import find_counts_offset, read_counts

STRIP_ROW_COUNT = 64

# A mosaic returns to each file many times, and parsing its header takes longer than reading a few strips.
_counts_offsets: WeakKeyDictionary[Frame, int | None] = WeakKeyDictionary()


class FrameCounts:
    """The counts of one frame. A file that is packed or compressed is decoded whole. Thread-safe.

    The constructor and the methods raise InputError if the file is damaged.

    Attributes
    ----------
    values : ndarray of uint16, of shape (row, column)
        Uninitialised in the strips that are not loaded.
    is_loaded : ndarray of bool, of shape (strip,)
        For each strip of `STRIP_ROW_COUNT` rows.
    """

    def __init__(self, frame: Frame) -> None:
        if frame not in _counts_offsets:
            _counts_offsets[frame] = find_counts_offset(frame.path, frame.shape)
        offset = _counts_offsets[frame]
        self._path = frame.path
        self._offset = offset or 0
        self.values = read_counts(frame.path) if offset is None else np.empty(frame.shape, np.uint16)
        self.is_loaded = np.full(-(-len(self.values) // STRIP_ROW_COUNT), offset is None)

    def load_strips(self, first_strip: int, last_strip: int) -> None:
        """Ensure that the strips from `first_strip` to `last_strip`, inclusive, are loaded."""
        missing_strips = first_strip + np.flatnonzero(~self.is_loaded[first_strip : last_strip + 1])
        if not len(missing_strips):
            return
        start, stop = missing_strips[0], missing_strips[-1] + 1
        rows = self.values[start * STRIP_ROW_COUNT : stop * STRIP_ROW_COUNT]
        with self._path.open("rb") as file:
            file.seek(self._offset + start * STRIP_ROW_COUNT * rows[0].nbytes)
            if file.readinto(rows.data) < rows.nbytes:
                raise InputError(f"{self._path}: the file is cut short; copy it again")
        self.is_loaded[start:stop] = True

    def read_all(self) -> np.ndarray:
        """Load all strips, and return `values`."""
        self.load_strips(0, len(self.is_loaded) - 1)
        return self.values
