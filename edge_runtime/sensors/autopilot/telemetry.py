"""Buffers the aircraft's recent positions and attitudes, and interpolates the pose of a capture from them."""

import math
import threading
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import cv2
import numpy as np

from edge_runtime.sensors.cameras.frame import NADIR_CAMERA_TO_BODY, Pose, make_attitude_rotation, make_axis_rotation
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.options import InputOptions

MAX_GAP_SECONDS = 1.5  # samples further apart are not interpolated
_MIN_STEP_SECONDS = 0.045
_MAX_SAMPLE_COUNT = 150_000  # two hours of the fastest streams
_MAX_MATCH_METRES = 6  # a tagged position this near the autopilot's supports a clock offset
_MAX_DISAGREEMENT_METRES = 20  # a tagged position further from the autopilot's is kept
_GPS_UTC_OFFSET_SECONDS = 18  # GPS time minus UTC
_OTHER_RECEIVER_FACTOR = 3  # inflates the error of a camera's fix, whose bias and delay differ from the autopilot's
_POSE_SOURCE = "the autopilot's position and attitude"
_POSITION_ERROR = 1.0  # metres; the autopilot's fixes are smoothed and have no delay


class TelemetrySample(NamedTuple):
    """The values of one message, with their time."""

    time: float  # UTC, in Unix seconds
    values: tuple[float, ...]


class TelemetryStream:
    """The time series of one message type. One thread may add samples while another reads."""

    def __init__(self) -> None:
        self.samples: list[TelemetrySample] = []
        self._lock = threading.Lock()

    def add_sample(self, sample: TelemetrySample) -> None:
        """Append `sample`, unless it follows the last within `_MIN_STEP_SECONDS`."""
        with self._lock:
            # If the autopilot's clock stepped back, discard the samples at or after sample.time.
            del self.samples[bisect_left(self.samples, (sample.time,)) :]
            if not self.samples or sample.time >= self.samples[-1].time + _MIN_STEP_SECONDS:
                self.samples.append(sample)
            if len(self.samples) > _MAX_SAMPLE_COUNT:
                del self.samples[: _MAX_SAMPLE_COUNT // 10]

    def find_bracketing_values(self, time: float) -> tuple[np.ndarray, np.ndarray, float] | None:
        """Return the values before and after `time`, and the fraction of their interval that has elapsed.

        Return None if `time` is outside the samples, or in a gap of more than `MAX_GAP_SECONDS`.
        """
        with self._lock:
            next_index = bisect_left(self.samples, (time,))
            if not 0 < next_index < len(self.samples):
                return None
            first, second = self.samples[next_index - 1 : next_index + 1]
        interval = second.time - first.time
        if interval > MAX_GAP_SECONDS:
            return None
        return np.array(first.values), np.array(second.values), (time - first.time) / interval


class Telemetry:
    """The positions and attitudes of one autopilot.

    A position is the latitude and longitude in degrees, and the metres above sea level and above home. An attitude is
    the yaw, pitch and roll in radians.
    """

    def __init__(self) -> None:
        self.positions = TelemetryStream()
        self.attitudes = TelemetryStream()
        # The number of captures that matched the track, by the camera's clock offset in seconds.
        self._match_counts: Counter[int] = Counter()

    def interpolate_pose(self, time: float) -> Pose | None:
        """Return the airframe's pose at the Unix `time`, or None if either stream has no samples around it."""
        positions = self.positions.find_bracketing_values(time)
        attitudes = self.attitudes.find_bracketing_values(time)
        if not positions or not attitudes:
            return None
        start, end, position_fraction = positions
        latitude, longitude, altitude, height = (start + position_fraction * (end - start)).tolist()
        start_angles, end_angles, attitude_fraction = attitudes
        start_rotation = make_attitude_rotation(*start_angles)
        end_rotation = make_attitude_rotation(*end_angles)
        rotation_vector = cv2.Rodrigues(start_rotation.T @ end_rotation)[0]
        body_rotation = start_rotation @ cv2.Rodrigues(attitude_fraction * rotation_vector)[0]
        return Pose(
            latitude,
            longitude,
            altitude,
            body_rotation,
            is_stabilised=True,
            height_above_take_off=height,
            position_error=_POSITION_ERROR,
            source=_POSE_SOURCE,
        )

    def apply_pose(self, capture: Capture, options: InputOptions) -> Capture:
        """Return `capture` with the autopilot's pose at its time, or else with its tagged pose and the reason."""
        tagged_pose = capture.pose
        time = capture.time
        reason = "the capture has no UTC time to match the autopilot's"
        if time and time.tzinfo:
            clock_offset = self._estimate_clock_offset(time.timestamp(), tagged_pose) if tagged_pose else 0
            pose = self.interpolate_pose(time.timestamp() - clock_offset)
            if pose and (not tagged_pose or pose.compute_distance(tagged_pose) < _MAX_DISAGREEMENT_METRES):
                camera_pose = _compute_camera_pose(pose, tagged_pose, options)
                return _replace_frame_fields(capture, pose=camera_pose, time=time - timedelta(seconds=clock_offset))
            if pose:
                reason = "the autopilot was somewhere else at that moment"
            else:
                reason = "the autopilot gave nothing for that moment"
        if tagged_pose and self._match_counts and tagged_pose.position_error >= _POSITION_ERROR:
            tagged_pose = replace(tagged_pose, position_error=_OTHER_RECEIVER_FACTOR * tagged_pose.position_error)
        return _replace_frame_fields(
            capture, pose=tagged_pose and replace(tagged_pose, source=f"the camera's tags, as {reason}")
        )

    def _estimate_clock_offset(self, time: float, tagged_pose: Pose) -> int:
        """Return the seconds by which the camera's clock leads UTC. Some cameras write GPS time instead.

        Near a turn both offsets may fit one capture, so the result is the majority over all captures so far.
        """
        poses = {
            clock_offset: self.interpolate_pose(time - clock_offset) for clock_offset in (0, _GPS_UTC_OFFSET_SECONDS)
        }
        distances = {
            clock_offset: pose.compute_distance(tagged_pose) if pose else math.inf
            for clock_offset, pose in poses.items()
        }
        best_offset = min(distances, key=distances.__getitem__)
        if distances[best_offset] < _MAX_MATCH_METRES:
            self._match_counts[best_offset] += 1
        return max(distances, key=self._match_counts.__getitem__)


def _compute_camera_pose(airframe_pose: Pose, tagged_pose: Pose | None, options: InputOptions) -> Pose:
    """Return the camera's pose. A gimbal's tagged rotation is kept, as is its fix if that is more accurate."""
    if tagged_pose and tagged_pose.is_stabilised:
        has_better_fix = tagged_pose.position_error < airframe_pose.position_error
        return tagged_pose if has_better_fix else replace(airframe_pose, rotation=tagged_pose.rotation)
    body_rotation = airframe_pose.rotation
    assert body_rotation is not None
    if options.gimbal:
        body_rotation = make_axis_rotation(2, math.atan2(body_rotation[1, 0], body_rotation[0, 0]))
    return replace(airframe_pose, rotation=body_rotation @ NADIR_CAMERA_TO_BODY)


def _replace_frame_fields(capture: Capture, **fields: Any) -> Capture:
    return Capture(tuple(replace(frame, **fields) for frame in capture.frames))
