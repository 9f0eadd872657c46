"""One device's frames and their corrections. Only a small entry of each stays in memory while it is not blended."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from edge_runtime.core.errors import SpadmapError
from edge_runtime.core.geodesy import compute_distance
from edge_runtime.flight.splitting import TrackPoint
from edge_runtime.mapping.corrections import Correction, read_corrections
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.receiver.frames import (
    CompatibilityKey,
    CorrectedMap,
    can_blend,
    copy_frame,
    get_frames_directory,
    repair_frames,
)

log = logging.getLogger(__name__)

_MAX_SAME_CAPTURE_METRES = 30  # between two maps' centres; about twice the position error of an untied capture


class FrameEntry(NamedTuple):
    """What is needed to assign a frame to its flight, and to recognise another map of its capture."""

    map_id: str
    source: str
    track_point: TrackPoint
    compatibility_key: CompatibilityKey


class _StoredCorrection(NamedTuple):
    number: int
    text: str  # as JSON, which takes a fifth of the memory of a `Correction`


class FrameStore:
    """The frames under `device_directory`. Construction repairs them, and fills `entries`, which is keyed by id."""

    def __init__(self, device_directory: Path) -> None:
        self._directory = get_frames_directory(device_directory)
        self.entries: dict[str, FrameEntry] = {}
        self._ids_by_capture: dict[tuple[str, datetime | None], list[str]] = {}
        self._corrections: dict[str, _StoredCorrection] = {}
        self._loaded_frames: dict[str, CorrectedMap] = {}
        self._keys: list[CompatibilityKey] = []
        repair_frames(device_directory)
        for path in self._directory.glob("[!.]*.tif"):
            try:
                frame_file = MapFile.open(path)
                if can_blend(frame_file) and frame_file.summary.id == path.stem:
                    self._register_frame(frame_file)
            except (SpadmapError, OSError, ValidationError) as error:
                log.warning("%s is left out of its field map: %s", path, error)
            self._loaded_frames.clear()

    @property
    def loaded_count(self) -> int:
        """The number of frames that are held in memory."""
        return len(self._loaded_frames)

    def get_path(self, map_id: str) -> Path:
        """Return the path of the frame `map_id`."""
        return self._directory / f"{map_id}.tif"

    def add_frame(self, map_file: MapFile) -> set[str]:
        """Store a copy of `map_file` and the corrections that it carries. Return the ids of the changed frames."""
        return self._register_frame(copy_frame(map_file, self.get_path(map_file.summary.id)))

    def find_same_capture(self, map_id: str) -> list[str]:
        """Return the ids of the other frames of the capture of `map_id`."""
        entry = self.entries[map_id]
        position = entry.track_point.longitude, entry.track_point.latitude
        other_entries = (self.entries[other_id] for other_id in self._ids_by_capture[_get_capture_key(entry)])
        return [
            other.map_id
            for other in other_entries
            if other is not entry
            and compute_distance(position, (other.track_point.longitude, other.track_point.latitude))
            <= _MAX_SAME_CAPTURE_METRES
        ]

    def load_frame(self, map_id: str) -> CorrectedMap:
        """Return the frame `map_id` with its latest correction. It is the same object until either changes."""
        if map_id not in self._loaded_frames:
            self._cache_frame(MapFile.open(self.get_path(map_id)))
        return self._loaded_frames[map_id]

    def unload_frames(self, retained_ids: Collection[str] = ()) -> None:
        """Release the memory of all loaded frames but `retained_ids`."""
        self._loaded_frames = {key: frame for key, frame in self._loaded_frames.items() if key in retained_ids}

    def remove_frames(self, map_ids: Iterable[str]) -> None:
        """Delete the frames `map_ids`, with their plot outlines and corrections."""
        for map_id in map_ids:
            if entry := self.entries.pop(map_id, None):
                capture_ids = self._ids_by_capture[_get_capture_key(entry)]
                capture_ids.remove(map_id)
                if not capture_ids:
                    del self._ids_by_capture[_get_capture_key(entry)]
            self._corrections.pop(map_id, None)
            self._loaded_frames.pop(map_id, None)
            for suffix in (".tif", ".json"):
                self.get_path(map_id).with_suffix(suffix).unlink(missing_ok=True)

    def _register_frame(self, frame_file: MapFile) -> set[str]:
        map_id = frame_file.summary.id
        corrections = read_corrections(frame_file)
        frame = CorrectedMap(frame_file)
        # Equal keys share one object, whose CRS takes more memory than the rest of a frame and is slow to compare.
        if frame.compatibility_key not in self._keys:
            self._keys.append(frame.compatibility_key)
        key = self._keys[self._keys.index(frame.compatibility_key)]
        entry = FrameEntry(map_id, frame_file.summary.source, frame.track_point, key)
        if map_id not in self.entries:
            self._ids_by_capture.setdefault(_get_capture_key(entry), []).append(map_id)
        self.entries[map_id] = entry
        corrected_ids = {correction.id for correction in corrections if self._store_correction(correction)}
        self._cache_frame(frame_file)
        return corrected_ids | {map_id}

    def _store_correction(self, correction: Correction) -> bool:
        """Store `correction` unless a later one is stored, and return whether it was."""
        stored = self._corrections.get(correction.id)
        if stored and stored.number >= correction.number:
            return False
        self._corrections[correction.id] = _StoredCorrection(correction.number, correction.model_dump_json())
        if frame := self._loaded_frames.get(correction.id):
            self._loaded_frames[correction.id] = CorrectedMap(frame.map_file, correction)
        return True

    def _cache_frame(self, frame_file: MapFile) -> None:
        map_id = frame_file.summary.id
        stored = self._corrections.get(map_id)
        grid = replace(frame_file.grid, crs=self.entries[map_id].compatibility_key.crs)
        correction = Correction.model_validate_json(stored.text) if stored else None
        self._loaded_frames[map_id] = CorrectedMap(replace(frame_file, grid=grid), correction)


def _get_capture_key(entry: FrameEntry) -> tuple[str, datetime | None]:
    return entry.source, entry.track_point.time
