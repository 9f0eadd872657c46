"""Raw captures to scenes: a mosaic for each flight, and a scene for each capture that cannot be georeferenced."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

from edge_runtime.core.allocator import release_freed_memory
from edge_runtime.core.diagnostics import Diagnostic
from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Scene
from edge_runtime.flight.batch import solve_batch
from edge_runtime.flight.capture_selection import CaptureSelection, read_each_capture, select_captures
from edge_runtime.flight.cell_observations import fit_plant_mask
from edge_runtime.flight.incremental import IncrementalFlight
from edge_runtime.flight.keypoints import Keypoints, detect_keypoints
from edge_runtime.flight.priors import estimate_height, get_track_point
from edge_runtime.flight.reporting import describe_omission
from edge_runtime.flight.scene_builder import SceneBuilder
from edge_runtime.flight.solution import UNKNOWN_ATTITUDE
from edge_runtime.flight.splitting import find_stray_fixes, split_flights
from edge_runtime.sensors.alignment.aligner import Aligner, BandFit
from edge_runtime.sensors.autopilot.telemetry import Telemetry
from edge_runtime.sensors.calibrated_capture import CalibratedCapture
from edge_runtime.sensors.cameras.frame import Frame
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.quality import compute_saturated_fraction
from edge_runtime.sensors.radiometry.irradiance import PANEL_REFLECTANCE_UNKNOWN

_NO_FIX = "no GPS position"


@dataclass
class FlightState:
    """The state that persists between captures. With `incremental`, captures must be opened one at a time."""

    incremental: IncrementalFlight | None = None
    telemetry: Telemetry | None = None
    aligner: Aligner = field(default_factory=Aligner)
    recent_captures: tuple[Capture, ...] = ()

    def record_capture(self, capture: Capture) -> Capture | None:
        """Remember `capture` and return the one before it, also if it is opened a second time."""
        capture_id = capture.reference.capture_id
        previous = [other for other in self.recent_captures if other.reference.capture_id != capture_id][-1:]
        self.recent_captures = (*previous, capture)
        return previous[0] if previous else None


def open_flight(
    captures: Sequence[Capture],
    explicit_panel_captures: Sequence[Capture],
    options: InputOptions,
    notes: Sequence[Diagnostic] = (),
    *,
    allow_panel_only: bool = False,
    require_known_panel: bool = False,
    state: FlightState | None = None,
) -> list[Scene]:
    """Open `captures`, which are in time order. `notes` go into every scene's cautions. See `select_captures`.

    With `require_known_panel`, a panel shot of unknown reflectance raises `InputError` before any capture is aligned.
    """
    state = state or FlightState()
    selection = select_captures(
        captures, explicit_panel_captures, options, state.telemetry, allow_panel_only=allow_panel_only
    )
    for caution in selection.lighting.cautions:
        if require_known_panel and caution.code == PANEL_REFLECTANCE_UNKNOWN.code:
            message = f"{caution}, or --light sensor to do without the panel"
            raise InputError(message).with_options("panel_reflectance", "light")
    previous_capture = state.record_capture(selection.captures[-1])
    builder = SceneBuilder(selection.lighting, options, [*notes, *selection.notes], previous_capture)
    if options.no_warp:
        return [builder.build_unwarped_scene(capture) for capture in selection.captures]
    scenes = []
    for _, same_camera in groupby(sorted(selection.captures, key=_get_camera_key), key=_get_camera_key):
        scenes += _open_camera(list(same_camera), selection, builder, state)
    if len(selection.captures) > 1:
        release_freed_memory()  # that of the keypoints and the adjustments, before the map
    return scenes


def _get_camera_key(capture: Capture) -> tuple[str, ...]:
    return capture.reference.camera, capture.reference.serial, str(capture.bands), str(capture.reference.shape)


def _open_camera(
    captures: Sequence[Capture], selection: CaptureSelection, builder: SceneBuilder, state: FlightState
) -> list[Scene]:
    """Open the captures of one camera. Those with no usable GPS fix are left out if any other has one."""
    with_fix = [capture for capture in captures if capture.pose]
    if not with_fix:
        sources, _, builder = _prepare_captures(captures, builder, state, detects_keypoints=False)
        heights = [
            estimate_height(source.capture, selection.panel_captures, builder.options.height) for source in sources
        ]
        return [
            builder.build_frame_scene(source, height, _NO_FIX, None, UNKNOWN_ATTITUDE)
            for source, height in zip(sources, heights, strict=True)
        ]
    stray_indices = find_stray_fixes([get_track_point(capture) for capture in with_fix])
    notes = [
        *builder.notes,
        *describe_omission([with_fix[index].name for index in sorted(stray_indices)], "a stray GPS fix"),
        *describe_omission([capture.name for capture in captures if not capture.pose], _NO_FIX),
    ]
    builder = replace(builder, notes=notes)
    valid_captures = [capture for index, capture in enumerate(with_fix) if index not in stray_indices]
    scenes = []
    for indices in split_flights([get_track_point(capture) for capture in valid_captures]):
        scenes += _open_single_flight([valid_captures[index] for index in indices], selection, builder, state)
    return scenes


def _open_single_flight(
    captures: Sequence[Capture], selection: CaptureSelection, builder: SceneBuilder, state: FlightState
) -> list[Scene]:
    options = builder.options
    lighting = builder.lighting
    detects_keypoints = len(captures) > 1 or state.incremental is not None
    sources, keypoints, builder = _prepare_captures(captures, builder, state, detects_keypoints=detects_keypoints)
    heights = [estimate_height(source.capture, selection.panel_captures, options.height) for source in sources]
    mask = fit_plant_mask(sources, is_level_known=lighting.is_level_known(captures[0]))
    if state.incremental:
        setup = str((_get_camera_key(captures[0]), lighting.radiometry, lighting.get_panel_reflectances(captures[0])))
        solution, frame = state.incremental.solve_capture(sources[0], heights[0], keypoints[0], mask, setup, options)
        frames = [frame]
    else:
        solution = solve_batch(sources, heights, keypoints, mask, options)
        frames = list(range(len(sources)))
        if len(sources) > 1:
            release_freed_memory()  # that of the bundle adjustment, before the radiometric one
    if any(frame in solution.geometry.cameras for frame in frames):
        return [builder.build_mosaic_scene(solution, dict(zip(frames, sources, strict=True)))]
    return [
        builder.build_frame_scene(
            source, height, solution.geometry.rejections[frame], *solution.correct_single_frame(frame)
        )
        for frame, source, height in zip(frames, sources, heights, strict=True)
    ]


def _prepare_captures(
    captures: Sequence[Capture], builder: SceneBuilder, state: FlightState, *, detects_keypoints: bool
) -> tuple[list[CalibratedCapture], list[Keypoints], SceneBuilder]:
    """Align each capture's bands and detect its keypoints, while its pixels are in memory.

    Unreadable captures are left out, and the returned builder has a note that names them.
    """
    scales = {capture: builder.lighting.compute_scales(capture) for capture in captures}
    middle_capture = captures[len(captures) // 2]  # the first may be of the climb, which has more parallax
    precomputed_fits = {}
    with suppress(InputError):  # it is reported below
        precomputed_fits[middle_capture] = state.aligner.measure_band_fits(middle_capture)
        state.aligner.set_warm_start(precomputed_fits[middle_capture])

    def measure_capture(capture: Capture) -> tuple[dict[Frame, BandFit], float, Keypoints | None]:
        fits = precomputed_fits[capture] if capture in precomputed_fits else state.aligner.measure_band_fits(capture)
        return fits, compute_saturated_fraction(capture), detect_keypoints(capture) if detects_keypoints else None

    results, notes = read_each_capture(measure_capture, captures, builder.options.threads, "aligning bands")
    # In time order, so that the last good alignment does not depend on which thread finished first.
    sources = [
        CalibratedCapture(capture, scales[capture], state.aligner.resolve_alignment(capture, fits), saturation)
        for capture, (fits, saturation, _) in results.items()
    ]
    all_keypoints = [keypoints for _, _, keypoints in results.values() if keypoints]
    return sources, all_keypoints, replace(builder, notes=[*builder.notes, *notes])
