"""Groups one device's maps into flights, and keeps the field map of each up to date."""

import logging
import math
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import SpadmapError
from edge_runtime.flight.splitting import TrackPoint, is_same_flight
from edge_runtime.io.truncation import is_truncated
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.field import FieldSummary
from edge_runtime.receiver.field_map import FieldMap, archive_field_map, delete_field_map, list_field_map_paths
from edge_runtime.receiver.field_records import list_record_ids, read_field_summary
from edge_runtime.receiver.field_summary import format_field_id
from edge_runtime.receiver.frame_store import FrameEntry, FrameStore
from edge_runtime.receiver.frames import CorrectedMap, can_blend, get_field_map_path, get_frames_directory
from edge_runtime.receiver.replacements import ReplacementLog, archive_map

log = logging.getLogger(__name__)

MAX_FRAME_COUNT = 3000  # beyond this, the oldest flights' frames are removed and their field maps are final
_STALE_TIMESTAMP = 946_684_800  # 2000-01-01; FAT and exFAT cannot store a time before 1980
_MARKER_SUFFIX = ".written"  # of the empty file whose mtime records when a field map was last written

type _Group = list[FrameEntry]  # the frames of one field map, in time order


class FlightTracker:
    """The frames and field maps in `device_directory`. Construction restores and repairs them from the disk.

    A group of frames is *outdated* once a map by another model has replaced one of them. It keeps all its frames, and
    its field map is not written again, until the new field map takes over.
    """

    def __init__(self, device_directory: Path, errors: ErrorRegistry | None = None) -> None:
        self._device_directory = device_directory
        self._frames_directory = get_frames_directory(device_directory)
        self._errors = errors or ErrorRegistry()
        self._field_maps: dict[str, FieldMap] = {}
        self._provisional_ids: set[str] = set()  # of field maps whose blocks without readings are to be searched again
        self._cached_groups: dict[str, _Group] | None = None
        # The process may have stopped before it copied a map, so maps newer than every frame are added below.
        newest_mtime = max((path.stat().st_mtime for path in self._frames_directory.glob("*.tif")), default=math.inf)
        self._store = FrameStore(device_directory)
        self._replacements = ReplacementLog(self._frames_directory)
        self._changed_ids = {
            group[0].map_id for field_id, group in self._get_groups().items() if self._is_stale(field_id, group)
        }
        self.has_changes = bool(self._store.entries)  # whether `update_field_maps` may have work to do
        for path in [path for path in device_directory.glob("*.tif") if path.stat().st_mtime > newest_mtime]:
            with suppress(SpadmapError, OSError, ValidationError):
                successor_id = self._replacements.successors.get(path.stem)  # set only after a rollback
                self.add_map(MapFile.open(path), [successor_id] if successor_id else [])

    @property
    def cached_frame_count(self) -> int:
        """The number of frames whose memory `release_memory` would free."""
        return self._store.loaded_count

    @property
    def has_provisional_blocks(self) -> bool:
        """Whether `schedule_block_searches` has a field map to search."""
        return bool(self._provisional_ids)

    def has_frame(self, map_id: str) -> bool:
        """Return whether the map `map_id` is a frame."""
        return map_id in self._store.entries

    def find_field_id(self, map_id: str) -> str | None:
        """Return the id of the field map that `map_id` belongs to, or None if it is not a frame."""
        entry = self._store.entries.get(map_id)
        return next((field_id for field_id, group in self._get_groups().items() if entry in group), None)

    def list_field_frames(self, field_id: str) -> list[FrameEntry]:
        """Return the frames of the field map `field_id` in time order, or none if they were removed."""
        return self._get_groups().get(field_id, [])

    def add_map(self, map_file: MapFile, replaced_ids: Collection[str] = ()) -> None:
        """Add `map_file` as a frame if it can be blended. It replaces `replaced_ids`, and other maps of its capture.

        A map that arrives after its replacement is archived.
        """
        map_id = map_file.summary.id
        other_ids = set(replaced_ids) - {map_id}
        if self._replacements.is_obsolete(map_id, other_ids):
            archive_map(self._device_directory, map_id)
            return
        if not can_blend(map_file):
            for other_id in other_ids.intersection(self._store.entries):
                self._remove_replaced_frame(other_id)
            return
        self._changed_ids |= self._store.add_frame(map_file)
        self._invalidate_groups()
        for other_id in other_ids.union(self._store.find_same_capture(map_id)):
            self._replacements.record_replacement(map_id, other_id)
            other = self._store.entries.get(other_id)
            if other and other.compatibility_key.model_sha256 == map_file.summary.model_sha256:
                self._remove_replaced_frame(other_id)

    def update_field_maps(self) -> list[MapFile]:
        """Write the field maps whose frames have changed, and return them. Archive those that they replace."""
        if not self.has_changes:
            return []
        written_maps = self._write_changed_field_maps()
        error_key = f"frames of {self._device_directory.name}"
        try:
            if not self._changed_ids:  # otherwise a successor has failed, and its predecessor must stay
                self._remove_replaced_flights()
            self._remove_oldest_flights()
        except (SpadmapError, OSError) as error:
            self._errors.report_error(error_key, f"cannot remove the old {error_key}: {error}")
            return written_maps
        self._errors.clear_error(error_key)
        self._store.unload_frames({entry.map_id for key in self._field_maps for entry in self.list_field_frames(key)})
        self.has_changes = bool(self._changed_ids)
        return written_maps

    def schedule_block_searches(self) -> None:
        """Have the next update search for blocks without readings in each field map that changed after its search."""
        for field_id in self._provisional_ids:
            if field_map := self._field_maps.get(field_id):
                field_map.blocks.is_search_due = True
            self._changed_ids.update(entry.map_id for entry in self.list_field_frames(field_id)[:1])
            self.has_changes = True
        self._provisional_ids = set()

    def release_memory(self) -> None:
        """Discard what is cached to update a growing field map quickly."""
        self._field_maps = {}
        self._store.unload_frames()

    def _get_groups(self) -> dict[str, _Group]:
        """Return the groups by the id of their field map, oldest first."""
        if self._cached_groups is None:
            groups = group_frames(self._store.entries.values())
            self._cached_groups = {format_field_id(group[0].map_id): group for group in groups}
        return self._cached_groups

    def _invalidate_groups(self) -> None:
        self._cached_groups = None
        self.has_changes = True

    def _get_field_path(self, field_id: str) -> Path:
        return get_field_map_path(self._device_directory, field_id)

    def _get_marker_path(self, field_id: str) -> Path:
        return self._frames_directory / f"{field_id}{_MARKER_SUFFIX}"

    def _list_marked_ids(self) -> set[str]:
        return {path.stem for path in self._frames_directory.glob(f"*{_MARKER_SUFFIX}")}

    def _is_outdated(self, group: _Group) -> bool:
        return any(entry.map_id in self._replacements.successors for entry in group)

    def _can_write(self, field_id: str, group: _Group) -> bool:
        # A field map without a marker has lost its frames, so a new one would cover less ground.
        is_closed = self._get_field_path(field_id).exists() and not self._get_marker_path(field_id).exists()
        return len(group) > 1 and not is_closed and not self._is_outdated(group)

    def _is_stale(self, field_id: str, group: _Group) -> bool:
        """Return whether the field map is damaged or older than a frame. One that was moved away is not stale."""
        if damaged_paths := list(filter(is_truncated, list_field_map_paths(self._get_field_path(field_id)))):
            log.warning("%s is damaged; writing its field map again", damaged_paths[0])
            return True
        marker_path = self._get_marker_path(field_id)
        return not marker_path.exists() or marker_path.stat().st_mtime_ns < self._find_newest_mtime(group)

    def _write_changed_field_maps(self) -> list[MapFile]:
        """Write and return the changed field maps. Those that fail stay in `_changed_ids`, as all do on Ctrl+C."""
        device = self._device_directory.name
        written_maps = []
        field_maps = {}
        failed_ids = set()
        error_message = None
        for field_id, group in self._get_groups().items():
            if not (any(entry.map_id in self._changed_ids for entry in group) and self._can_write(field_id, group)):
                continue
            field_maps[field_id] = self._field_maps.get(field_id) or FieldMap(self._get_field_path(field_id))
            try:
                if map_file := self._write_field_map(field_id, field_maps[field_id], group):
                    written_maps.append(map_file)
            except (SpadmapError, OSError, ValidationError) as error:
                error_message = f"no field map for {device}: {error}"
                failed_ids.add(group[0].map_id)
        self._errors.update_error(f"field map of {device}", error_message)
        self._field_maps = field_maps or self._field_maps
        self._changed_ids = failed_ids
        return written_maps

    def _write_field_map(self, field_id: str, field_map: FieldMap, group: _Group) -> MapFile | None:
        """Write and return the field map of `group`, or return None if none of its frames has data."""
        frames = [self._store.load_frame(entry.map_id) for entry in group]
        marker_path = self._get_marker_path(field_id)
        marker_path.touch()
        os.utime(marker_path, (_STALE_TIMESTAMP, _STALE_TIMESTAMP))  # stale until it is written
        # A field map is named after its first frame, which changes if an earlier frame arrives late.
        renamed_ids = self._list_marked_ids().intersection(format_field_id(entry.map_id) for entry in group[1:])
        map_file = None
        if visible_frames := [frame for frame in frames if frame.outline]:
            previous_summaries = self._read_summaries({field_id, *renamed_ids})
            replaced_ids, omitted_count = self._find_predecessors(group, previous_summaries)
            # Only the earlier record names the field maps that are archived already.
            replaced_ids.update(renamed_ids, *(summary.replaces for summary in previous_summaries))
            map_file = field_map.write_outputs(visible_frames, sorted(replaced_ids - {field_id}), omitted_count)
        for renamed_id in renamed_ids:
            delete_field_map(self._device_directory, renamed_id)
            self._get_marker_path(renamed_id).unlink()
        if field_map.blocks.is_provisional:  # the marker stays stale, so that a restart searches too
            self._provisional_ids.add(field_id)
        else:
            self._provisional_ids.discard(field_id)
            marker_path.touch()
        return map_file

    def _read_summaries(self, field_ids: Iterable[str]) -> list[FieldSummary]:
        """Return the summary of each of `field_ids` that has a record."""
        summaries = (read_field_summary(self._device_directory, field_id) for field_id in field_ids)
        return [summary for summary in summaries if summary]

    def _find_predecessors(self, group: _Group, previous_summaries: list[FieldSummary]) -> tuple[set[str], int]:
        """Return the ids of the field maps that `group` replaces, and how many of their frames have no successor.

        `previous_summaries` are of the earlier revisions of the field map of `group`.
        """
        successors = self._replacements.successors
        groups = self._get_groups()
        map_ids = {entry.map_id for entry in group}
        replaced_ids = {replaced_id for replaced_id, map_id in successors.items() if map_id in map_ids}
        if not replaced_ids:
            return set(), 0
        outdated_groups = {
            field_id: other_group
            for field_id, other_group in groups.items()
            if any(entry.map_id in replaced_ids for entry in other_group)
        }
        omitted_count = sum(entry.map_id not in successors for other in outdated_groups.values() for entry in other)
        marked_ids = self._list_marked_ids()
        field_ids = {*outdated_groups, *map(format_field_id, replaced_ids)} & marked_ids

        # A field map whose frames were removed is known only by its record. After that is deleted, only the record of
        # its successor shows that captures are missing.
        successor_ids = {successors[replaced_id] for replaced_id in replaced_ids}
        remapped_entries = [entry for entry in group if entry.map_id in successor_ids]
        frameless_summaries = [
            summary
            for summary in self._read_summaries(set(list_record_ids(self._device_directory)) - marked_ids)
            if summary.model_sha256 != group[0].compatibility_key.model_sha256
            and any(_is_during_flight(entry, summary) for entry in remapped_entries)
        ]
        partial_summaries = [
            summary
            for summary in (*previous_summaries, *self._read_summaries(field_ids))
            if summary.omitted_map_count and groups.keys().isdisjoint(summary.replaces)
        ]
        for summary in (*frameless_summaries, *partial_summaries):
            mapped_count = sum(entry.map_id in successor_ids or _is_during_flight(entry, summary) for entry in group)
            omitted_count = max(omitted_count, (summary.map_count or 0) + summary.omitted_map_count - mapped_count)
        return field_ids | {summary.id for summary in frameless_summaries}, omitted_count

    def _remove_frames(self, map_ids: list[str]) -> None:
        self._store.remove_frames(map_ids)
        for map_id in map_ids:
            self._replacements.delete_entry(map_id)
        self._invalidate_groups()

    def _remove_replaced_frame(self, map_id: str) -> None:
        """Remove one frame, and mark the frames that could have been blended with it as changed."""
        entry = self._store.entries[map_id]
        self._changed_ids.update(
            other.map_id
            for other in self._store.entries.values()
            if other.compatibility_key is entry.compatibility_key and _is_adjacent(entry.track_point, other.track_point)
        )
        self._remove_frames([map_id])

    def _remove_replaced_flights(self) -> None:
        """Remove each group whose frames all have a successor, and archive the field maps of removed frames."""
        successors = self._replacements.successors
        for group in self._get_groups().values():
            if all(entry.map_id in successors for entry in group):
                self._remove_frames([entry.map_id for entry in group])
        removed_ids = successors.keys() - self._store.entries.keys()
        for field_id in self._list_marked_ids().intersection(map(format_field_id, removed_ids)):
            archive_field_map(self._device_directory, field_id)
            self._get_marker_path(field_id).unlink()

    def _remove_oldest_flights(self) -> None:
        """Remove the frames over `MAX_FRAME_COUNT`, by time of arrival, since an old flight may be mapped again."""
        if len(self._store.entries) <= MAX_FRAME_COUNT:
            return
        groups = sorted(self._get_groups().items(), key=lambda item: self._find_newest_mtime(item[1]))
        for field_id, group in groups[:-1]:
            if len(self._store.entries) > MAX_FRAME_COUNT:
                self._get_marker_path(field_id).unlink(missing_ok=True)
                self._remove_frames([entry.map_id for entry in group])

    def _find_newest_mtime(self, group: _Group) -> int:
        return max(self._store.get_path(entry.map_id).stat().st_mtime_ns for entry in group)


def _is_adjacent(first: TrackPoint, second: TrackPoint) -> bool:
    return is_same_flight([first], second)


def _is_during_flight(entry: FrameEntry, summary: FieldSummary) -> bool:
    """Return whether `entry` was captured between the first and the last capture of the field map of `summary`."""
    time = entry.track_point.time
    return bool(time and summary.captured_at and summary.ended_at and summary.captured_at <= time <= summary.ended_at)


def group_frames[Frame: (FrameEntry, CorrectedMap)](frames: Iterable[Frame]) -> list[list[Frame]]:
    """Return the frames of each field map in time order: those of one flight that have one `compatibility_key`."""
    groups: list[tuple[list[Frame], list[TrackPoint]]] = []
    for frame in sorted(frames, key=lambda frame: (frame.track_point.time, frame.map_id)):
        for members, track in reversed(groups):
            if members[0].compatibility_key == frame.compatibility_key and is_same_flight(track, frame.track_point):
                break
        else:
            members = []
            track = []
            groups.append((members, track))
        members.append(frame)
        track.append(frame.track_point)
    return [members for members, _ in groups]
