"""The incremental driver's per-capture state, stored on disk so that a flight survives a restart.

A capture has a small JSON record and a file of arrays. A file that is missing or damaged costs only its ties.
"""

import logging
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.flight.keypoints import Keypoints
from edge_runtime.flight.priors import FramePrior
from edge_runtime.flight.splitting import MAX_CAPTURE_COUNT

log = logging.getLogger(__name__)

MAX_ARRAY_FILE_COUNT = 500  # about 100 MB, and more than two lines of any survey
_CACHE_SIZE = 100
_MATCHES_PREFIX = "matches_"


class FrameRecord(StrictModel):
    """A stored capture. `number` counts all captures, and `flight` is the number of the flight's first.

    All captures of a flight have the same `setup`.
    """

    number: int
    flight: int
    capture_id: str
    setup: str  # the camera and its calibration
    epsg: int
    prior: FramePrior
    tied_numbers: tuple[int, ...]  # of the previous captures that it matches


class FrameArrays(NamedTuple):
    """A stored capture's arrays.

    `matches` are with previous frames, by their numbers. `thumbnail` is empty if the bands cannot detect plants.
    """

    keypoints: Keypoints
    thumbnail: np.ndarray
    matches: dict[int, np.ndarray]


class FrameStore:
    """The latest captures in `directory`. Any other file there that starts with a capture's number expires with it."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.load_arrays = lru_cache(_CACHE_SIZE)(self._read_arrays)
        self.records: list[FrameRecord] = []
        numbers = [int(prefix) for path in directory.iterdir() if (prefix := path.name.split(".")[0]).isdecimal()]
        self.next_number = max(numbers, default=0) + 1
        for number in sorted(set(numbers)):
            try:
                self.records.append(FrameRecord.model_validate_json(self.get_path(number, "json").read_bytes()))
            except (OSError, ValueError) as error:
                log.warning("deleting the damaged flight record %d in %s: %.200s", number, directory, error)
                self._delete_frame(number)

    def get_path(self, number: int, suffix: str) -> Path:
        """Return the path of capture `number`'s file with `suffix`."""
        return self.directory / f"{number}.{suffix}"

    def add_frame(self, record: FrameRecord, arrays: FrameArrays) -> None:
        """Store the frame whose number is `next_number`."""
        matches = {f"{_MATCHES_PREFIX}{number}": indices for number, indices in arrays.matches.items()}
        named_arrays = {**arrays.keypoints._asdict(), "thumbnail": arrays.thumbnail, **matches}
        np.savez(self.get_path(record.number, "npz"), allow_pickle=False, **named_arrays)
        self.get_path(record.number, "json").write_text(record.model_dump_json(), encoding="utf-8")
        self.records.append(record)
        self.next_number = record.number + 1
        if len(self.records) > MAX_ARRAY_FILE_COUNT:
            self.get_path(self.records[-MAX_ARRAY_FILE_COUNT - 1].number, "npz").unlink(missing_ok=True)
        while len(self.records) > MAX_CAPTURE_COUNT:
            self._delete_frame(self.records.pop(0).number)

    def _delete_frame(self, number: int) -> None:
        for path in self.directory.glob(f"{number}.*"):
            path.unlink()

    def _read_arrays(self, number: int) -> FrameArrays | None:
        path = self.get_path(number, "npz")
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                matches = {
                    int(name.removeprefix(_MATCHES_PREFIX)): arrays[name]
                    for name in arrays
                    if name.startswith(_MATCHES_PREFIX)
                }
                return FrameArrays(Keypoints(arrays["rays"], arrays["descriptors"]), arrays["thumbnail"], matches)
        except Exception as error:  # a damaged archive raises errors of many types
            log.warning("%s cannot be read, so its capture is not tied again: %s", path, error)
            return None
