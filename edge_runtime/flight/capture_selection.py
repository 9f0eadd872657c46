"""Selects the captures to map, with their poses and their lighting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from edge_runtime.core.diagnostics import Diagnostic
from edge_runtime.core.errors import InputError
from edge_runtime.core.progress import track_progress
from edge_runtime.core.windows import map_threaded
from edge_runtime.flight.reporting import describe_omission
from edge_runtime.sensors.autopilot.mavlink import read_telemetry_log
from edge_runtime.sensors.autopilot.telemetry import Telemetry
from edge_runtime.sensors.cameras.frame import make_axis_rotation
from edge_runtime.sensors.cameras.registry import complete_bands
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.radiometry.irradiance import Lighting, select_lighting
from edge_runtime.sensors.radiometry.panel import is_panel_capture

# Twice a walker's speed, so that carrying the drone to its panel is no transit. The distance exceeds GPS noise.
_MIN_TRANSIT_SPEED = 3.0  # metres per second
_MIN_TRANSIT_METRES = 3.0


class CaptureSelection(NamedTuple):
    """The captures to map, the panel captures and the lighting. `notes` name the omitted captures."""

    captures: list[Capture]
    panel_captures: list[Capture]
    lighting: Lighting
    notes: list[Diagnostic]


def read_each_capture[Result](
    read_capture: Callable[[Capture], Result], captures: Sequence[Capture], threads: int | None, label: str
) -> tuple[dict[Capture, Result], list[Diagnostic]]:
    """Return the result for each capture whose pixels can be read, and a note that names the others.

    Raises
    ------
    InputError
        If no capture can be read.
    """

    def try_capture(capture: Capture) -> Result | InputError:
        try:
            return read_capture(capture)
        except InputError as error:
            return error

    results: dict[Capture, Result] = {}
    errors: dict[str, InputError] = {}
    outcomes = track_progress(map_threaded(try_capture, captures, threads), len(captures), label)
    for capture, outcome in zip(captures, outcomes, strict=True):
        if isinstance(outcome, InputError):
            errors[capture.name] = outcome
        else:
            results[capture] = outcome
    first_error = next(iter(errors.values()), None)
    if first_error and not results:
        raise first_error
    return results, describe_omission(list(errors), str(first_error))


def select_captures(
    captures: Sequence[Capture],
    explicit_panel_captures: Sequence[Capture],
    options: InputOptions,
    telemetry: Telemetry | None,
    *,
    allow_panel_only: bool,
) -> CaptureSelection:
    """Separate the panel captures and the unusable captures from those to map.

    Parameters
    ----------
    captures : sequence of Capture
        In time order.
    explicit_panel_captures : sequence of Capture
        Panel captures that the user named, in addition to those among `captures`.
    options : InputOptions
    telemetry : Telemetry or None
        Live telemetry, which takes precedence over the log in `options`.
    allow_panel_only : bool
        Whether a single panel capture is selected like any other capture.

    Raises
    ------
    InputError
        If there is no capture to map, or an option does not apply to these captures.
    """
    options.reject_options("a raw capture, whose tags say it", "bands", "scale")
    options.reject_options("a raw capture", "white", "dark", "no_dark", "white_dark")
    _check_camera(captures, options.camera)
    explicit_ids = {panel_capture.reference.capture_id for panel_capture in explicit_panel_captures}
    candidates = [capture for capture in captures if capture.reference.capture_id not in explicit_ids]
    in_transit = find_captures_in_transit(candidates)
    is_panel, notes = read_each_capture(
        lambda capture: is_panel_capture(capture, is_in_transit=capture in in_transit),
        candidates,
        options.threads,
        "looking for panels",
    )
    panel_captures = [*explicit_panel_captures, *(capture for capture, flag in is_panel.items() if flag)]
    selected = [capture for capture, flag in is_panel.items() if not flag]
    if not selected and notes:
        raise InputError(str(notes[0]))
    if not selected and not (allow_panel_only and len(captures) == 1):
        raise InputError(
            f"{captures[0].name} is a panel shot, which is never mapped; give it as --panel beside a capture"
        )
    selected = selected or list(captures)
    selected, band_notes = _filter_captures(selected, _find_complete_captures(selected), "band files are missing")
    notes += band_notes
    selected = _apply_pose_options(selected, options, telemetry)
    lighting = select_lighting(selected, panel_captures, options)
    if lighting.method != "panel":
        with_reading = {capture for capture in selected if all(frame.irradiance for frame in capture.frames)}
        selected, light_notes = _filter_captures(selected, with_reading, "no light sensor reading")
        notes += light_notes
    return CaptureSelection(selected, panel_captures, lighting, notes)


def find_captures_in_transit(captures: Sequence[Capture]) -> set[Capture]:
    """Return those of `captures`, which are in time order, that the camera both reached and left at flying speed."""
    is_fast = [_is_flying_speed(first, second) for first, second in pairwise(captures)]
    return {capture for capture, legs in zip(captures[1:-1], pairwise(is_fast), strict=True) if all(legs)}


def _is_flying_speed(first: Capture, second: Capture) -> bool:
    if not (first.pose and second.pose and first.time and second.time):
        return False
    seconds = abs(second.time.timestamp() - first.time.timestamp())
    is_same_camera = first.reference.serial == second.reference.serial
    min_distance = max(_MIN_TRANSIT_METRES, _MIN_TRANSIT_SPEED * seconds)
    return is_same_camera and seconds > 0 and first.pose.compute_distance(second.pose) > min_distance


def _filter_captures(
    captures: list[Capture], valid_captures: set[Capture], reason: str
) -> tuple[list[Capture], list[Diagnostic]]:
    """Return those in `valid_captures`, and a note of the others. If there are none, return all captures.

    A later error then names what is missing.
    """
    if not valid_captures:
        return captures, []
    omitted_names = [capture.name for capture in captures if capture not in valid_captures]
    return [capture for capture in captures if capture in valid_captures], describe_omission(omitted_names, reason)


def _find_complete_captures(captures: Sequence[Capture]) -> set[Capture]:
    """Return the captures with all of their camera's bands. Half of a Dual's capture is complete by its own tags."""
    complete = sorted((capture for capture in captures if capture.is_complete), key=lambda capture: capture.band_count)
    max_band_counts = {capture.reference.serial: capture.band_count for capture in complete}
    return {capture for capture in complete if capture.band_count == max_band_counts[capture.reference.serial]}


def _apply_pose_options(captures: list[Capture], options: InputOptions, telemetry: Telemetry | None) -> list[Capture]:
    if any(capture.pose and capture.pose.is_stabilised for capture in captures) and options.camera_turn:
        options.reject_options("a camera whose gimbal states its heading", "camera_turn")
    if not telemetry and options.telemetry:
        telemetry = read_telemetry_log(options.telemetry)
    if telemetry:
        captures = [telemetry.apply_pose(capture, options) for capture in captures]
    else:
        options.reject_options("captures with no --telemetry", "gimbal")
    if options.camera_turn:
        return [_apply_camera_yaw(capture, options.camera_turn) for capture in captures]
    return captures


def _apply_camera_yaw(capture: Capture, degrees: float) -> Capture:
    pose = capture.pose
    if pose is None or pose.rotation is None:
        return capture
    rotated_pose = replace(pose, rotation=pose.rotation @ make_axis_rotation(2, math.radians(degrees)))
    return Capture(tuple(replace(frame, pose=rotated_pose) for frame in capture.frames))


def _check_camera(captures: Sequence[Capture], camera: str | None) -> None:
    """Raise BandError if the bands in the tags of `captures` are not those of `camera`."""
    for bands in {capture.bands for capture in captures}:
        complete_bands(bands, camera)
