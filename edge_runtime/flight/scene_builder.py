"""Builds scenes, with their metadata, from captures and their flight's solution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.scene import Grid, Scene, SceneMetadata
from edge_runtime.flight.bilinear_field import BilinearField
from edge_runtime.flight.camera import compute_tilt
from edge_runtime.flight.priors import MIN_HEIGHT, HeightPrior
from edge_runtime.flight.radiometry import FrameCorrection
from edge_runtime.flight.reporting import describe_georeferencing, describe_omission, iter_position_cautions
from edge_runtime.flight.scenes import FrameScene, MosaicFrame, MosaicScene, UnwarpedScene, build_covering_grid
from edge_runtime.flight.solution import FlightSolution
from edge_runtime.sensors.alignment.aligner import Alignment
from edge_runtime.sensors.calibrated_capture import CalibratedCapture
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.quality import assess_capture_quality
from edge_runtime.sensors.radiometry.irradiance import Lighting

_TILT_PERCENTILE = 90
_GAIN_NODES_PER_FRAME = 16

NOT_GEOREFERENCED = DiagnosticType("not-georeferenced", Severity.CAUTION, "not georeferenced: {reason}")


@dataclass(frozen=True)
class SceneBuilder:
    """Builds scenes under one `lighting`.

    `notes` are added to every scene's cautions. `previous_capture` is set if captures are opened one at a time.
    """

    lighting: Lighting
    options: InputOptions
    notes: Sequence[Diagnostic]
    previous_capture: Capture | None

    def build_unwarped_scene(self, capture: Capture) -> Scene:
        """Build the scene of a capture whose bands are calibrated but not aligned."""
        metadata = replace(self._build_metadata([capture], [], 0.0, _get_tagged_tilt(capture)), bands_aligned=False)
        return UnwarpedScene(capture, self.lighting.compute_scales(capture), metadata)

    def build_frame_scene(
        self,
        source: CalibratedCapture,
        height: HeightPrior | None,
        reason: str,
        correction: FrameCorrection | None,
        view_angle: str,
    ) -> Scene:
        """Build the scene of a capture that, for `reason`, is not georeferenced."""
        capture = source.capture
        metadata = self._build_metadata([capture], [source.alignment], source.saturation, _get_tagged_tilt(capture))
        metadata = replace(
            metadata, view_angle=view_angle, cautions=(*metadata.cautions, NOT_GEOREFERENCED(reason=reason))
        )
        gains = None
        if correction:
            spacing = capture.reference.shape[1] / _GAIN_NODES_PER_FRAME
            rows, columns = (np.arange(0, length + spacing, spacing) for length in capture.reference.shape)
            log_gains = correction.compute_log_gains(np.stack(np.meshgrid(columns, rows), axis=-1))
            gains = BilinearField(np.exp(np.moveaxis(log_gains, -1, 0), dtype=np.float32, order="C"), (0, 0), spacing)
        pixel_size = height.height / capture.reference.lens.fx if height and height.height >= MIN_HEIGHT else None
        return FrameScene(source, gains, pixel_size, metadata)

    def build_mosaic_scene(self, solution: FlightSolution, sources: Mapping[int, CalibratedCapture]) -> Scene:
        """Build one scene of the georeferenced frames among `sources`: all of the solution's frames, or one."""
        geometry = solution.geometry
        frames = [frame for frame in geometry.cameras if frame in sources]
        is_mosaic = len(frames) > 1
        cameras = [geometry.cameras[frame] for frame in frames]
        # Untied frames include those of the climb, which would make the pixels too small.
        scale_cameras = [geometry.cameras[frame] for frame in frames if frame in geometry.blocks] or cameras
        flight_height = float(np.median([geometry.terrain.compute_clearance(camera) for camera in scale_cameras]))
        corners = geometry.terrain.compute_footprints(cameras)
        grid = build_covering_grid(corners, flight_height / cameras[0].intrinsics.focal_length, solution.crs)
        gains = _build_gain_fields(solution, frames, grid, level_seams=is_mosaic)
        return MosaicScene(
            [MosaicFrame(sources[frame], geometry.cameras[frame], gains.get(frame)) for frame in frames],
            geometry.surface,
            geometry.selector if is_mosaic else None,
            grid,
            self._build_mosaic_metadata(solution, sources, frames, flight_height),
            solution.radiometry.sample_overlaps() if solution.radiometry and is_mosaic else None,
        )

    def _build_mosaic_metadata(
        self,
        solution: FlightSolution,
        sources: Mapping[int, CalibratedCapture],
        frames: Sequence[int],
        flight_height: float,
    ) -> SceneMetadata:
        geometry = solution.geometry
        captures = [sources[frame].capture for frame in frames]
        is_mosaic = len(frames) > 1
        # Weight each frame's saturation and tilt by the area that it contributes to the mosaic.
        areas = np.array([solution.accuracy.count_mosaic_nodes(frame) if is_mosaic else 1 for frame in frames])
        tilts = [compute_tilt(geometry.cameras[frame].rotation) for frame in frames]
        metadata = self._build_metadata(
            captures,
            [sources[frame].alignment for frame in frames],
            float(np.average([sources[frame].saturation for frame in frames], weights=areas)),
            float(np.percentile(tilts, _TILT_PERCENTILE, weights=areas, method="inverted_cdf")),
        )
        accuracy = solution.accuracy.summarise_mosaic() if is_mosaic else solution.accuracy.summarise_frame(frames[0])
        tagged_height = captures[0].pose.height_above_take_off if captures[0].pose else None
        cautions = [*metadata.cautions, *iter_position_cautions(solution, accuracy, tagged_height, self.options.height)]
        rejected_names: dict[str, list[str]] = {}
        for frame, reason in geometry.rejections.items():
            if frame in sources:
                rejected_names.setdefault(reason, []).append(sources[frame].capture.name)
        for reason, names in rejected_names.items():
            cautions += describe_omission(names, reason)
        return replace(
            metadata,
            cautions=tuple(cautions),
            placement=describe_georeferencing(accuracy, [geometry.priors[frame] for frame in frames], flight_height),
            position_accuracy=accuracy,
            view_angle=solution.radiometry.method if solution.radiometry else solution.uncorrected_reason,
        )

    def _build_metadata(
        self, captures: Sequence[Capture], alignments: Sequence[Alignment], saturation: float, tilt: float | None
    ) -> SceneMetadata:
        first = captures[0]
        cautions = [caution for alignment in alignments for caution in alignment.cautions]
        if len(captures) > 1 and cautions:
            affected_count = sum(bool(alignment.cautions) for alignment in alignments)
            cautions = [_add_capture_counts(cautions[0], affected_count, len(captures))]
        quality = assess_capture_quality(
            captures, self.previous_capture, saturation, self.lighting.max_light_change, tilt
        )
        alignment_errors = [alignment.error for alignment in alignments if alignment.error is not None]
        return SceneMetadata(
            source=first.name if len(captures) == 1 else f"{first.name} to {captures[-1].name}",
            radiometry=self.lighting.radiometry,
            calibration=self.lighting.description,
            captured_at=first.time if first.time and first.time.tzinfo else None,
            cautions=(*self.lighting.cautions, *cautions, *quality.cautions, *self.notes),
            position=(first.pose.longitude, first.pose.latitude) if first.pose else None,
            panel=self.lighting.get_panel_reflectances(first),
            saturation=quality.saturation,
            light_change=quality.light_change,
            tilt=quality.tilt,
            level_known=self.lighting.is_level_known(first),
            alignment_error=max(alignment_errors, default=None),
        )


def _add_capture_counts(diagnostic: Diagnostic, affected_count: int, capture_count: int) -> Diagnostic:
    """Return one capture's `diagnostic` as that of a mosaic, in which `affected_count` captures have one."""
    return replace(
        diagnostic,
        template="{affected_count} of {capture_count} captures: " + diagnostic.template,
        parameters={**diagnostic.parameters, "affected_count": affected_count, "capture_count": capture_count},
    )


def _get_tagged_tilt(capture: Capture) -> float | None:
    return capture.pose.tilt if capture.pose else None


def _build_gain_fields(
    solution: FlightSolution, frames: Sequence[int], grid: Grid, *, level_seams: bool
) -> dict[int, BilinearField]:
    """Return the radiometric correction of `frames` on `grid`, at the centres of each frame's cells."""
    if not (radiometry := solution.radiometry):
        return {}
    seams = radiometry.compute_seam_corrections() if level_seams else None
    indices = {frame: index for index, frame in enumerate(solution.geometry.cameras)}
    fields = {}
    for frame in frames:
        correction = radiometry.corrections[indices[frame]]
        lattice = radiometry.observations[indices[frame]].lattice
        pixels = correction.camera.project_points(solution.geometry.terrain.append_heights(lattice.compute_points()))
        log_gains = np.moveaxis(correction.compute_log_gains(pixels), -1, 0)
        if seams:
            log_gains += seams[indices[frame]]
        fields[frame] = BilinearField.from_lattice(np.exp(log_gains, order="C"), lattice, grid)
    return fields
