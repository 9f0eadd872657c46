"""The one rule for where a flight ends. The batch, the device and the receiver all apply it."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from edge_runtime.core.geodesy import compute_distance

MAX_PAUSE_SECONDS = 600
MAX_DISTANCE_METRES = 300
MAX_CAPTURE_COUNT = 1500
_MAX_SPEED_METRES_PER_SECOND = 35.0
_MAX_STRAY_COUNT = 3  # a longer sequence of consistent fixes is another flight


class TrackPoint(NamedTuple):
    """The time of one capture, and its position in degrees."""

    time: datetime | None
    longitude: float
    latitude: float


def is_same_flight(track: Sequence[TrackPoint], point: TrackPoint) -> bool:
    """Return whether `point` continues the flight whose captures so far, in time order, are the non-empty `track`."""
    if len(track) >= MAX_CAPTURE_COUNT or (_compute_interval(track[-1], point) or 0) > MAX_PAUSE_SECONDS:
        return False
    return any(_compute_track_distance(previous, point) <= MAX_DISTANCE_METRES for previous in reversed(track))


def split_flights(track: Sequence[TrackPoint]) -> list[list[int]]:
    """Return the indices of each flight's points. `track` is in time order."""
    flights: list[list[int]] = []
    current_track: list[TrackPoint] = []
    for index, point in enumerate(track):
        if not (current_track and is_same_flight(current_track, point)):
            flights.append([])
            current_track = []
        flights[-1].append(index)
        current_track.append(point)
    return flights


def find_stray_fixes(track: Sequence[TrackPoint]) -> set[int]:
    """Return the indices of the GPS fixes that no drone could have reached from the longest consistent segment."""
    segments: list[list[int]] = []
    for index, point in enumerate(track):
        if not (segments and _is_reachable(track[index - 1], point)):
            segments.append([])
        segments[-1].append(index)
    longest = max(segments, key=len)
    if len(longest) == 1:
        return set()
    longest_index = segments.index(longest)
    previous_segments = [segment[::-1] for segment in reversed(segments[:longest_index])]
    stray_indices: set[int] = set()
    for last_valid, outward_segments in ((longest[0], previous_segments), (longest[-1], segments[longest_index + 1 :])):
        for segment in outward_segments:
            if len(segment) > _MAX_STRAY_COUNT or _is_reachable(track[last_valid], track[segment[0]]):
                last_valid = segment[-1]
            else:
                stray_indices.update(segment)
    return stray_indices


def _compute_track_distance(first: TrackPoint, second: TrackPoint) -> float:
    return compute_distance((first.longitude, first.latitude), (second.longitude, second.latitude))


def _compute_interval(first: TrackPoint, second: TrackPoint) -> float | None:
    return abs(second.time.timestamp() - first.time.timestamp()) if first.time and second.time else None


def _is_reachable(first: TrackPoint, second: TrackPoint) -> bool:
    seconds = _compute_interval(first, second)
    max_distance = MAX_DISTANCE_METRES if seconds is None else _MAX_SPEED_METRES_PER_SECOND * (seconds + 1)
    return _compute_track_distance(first, second) <= max_distance
