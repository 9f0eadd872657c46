"""Solves the geometry and the radiometry of a set of frames. The batch and the incremental driver both call this."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from rasterio.crs import CRS

from edge_runtime.core.bands import Band
from edge_runtime.core.progress import track_progress
from edge_runtime.core.windows import map_threaded
from edge_runtime.flight.accuracy import AccuracyModel
from edge_runtime.flight.block_adjustment import adjust_blocks
from edge_runtime.flight.camera import Camera, change_heading
from edge_runtime.flight.cell_observations import CellObservations, compute_cell_size, sample_cells
from edge_runtime.flight.geometry import FlightGeometry, build_adjusted_geometry, build_tagged_geometry
from edge_runtime.flight.heading_check import estimate_camera_yaw
from edge_runtime.flight.matching import Matches
from edge_runtime.flight.priors import FramePrior
from edge_runtime.flight.radiometry import FrameCorrection, RadiometricAdjustment
from edge_runtime.flight.surface import Surface
from edge_runtime.sensors.options import InputOptions

type ThumbnailLoader = Callable[[int], np.ndarray]

UNKNOWN_ATTITUDE = "not corrected, as the camera's attitude is unknown"

_NOMINAL_HEIGHT = 30.0  # metres; view angles do not depend on it
_HEADING_CHECK_FRAME_COUNT = 12
_CONTRADICTED_HEADING = (
    "the sunlight contradicts the light sensor's compass; give --camera-turn, or map overlapping captures together"
)


@dataclass(frozen=True)
class FlightInputs:
    """The inputs of a FlightSolution. Each sequence has one entry for each frame, in time order.

    Attributes
    ----------
    keypoint_rays : sequence of ndarray
        It may be empty if there are no `matches`.
    load_thumbnail : callable or None
        From a frame's index to its `make_thumbnail`. None if the bands cannot find plants.
    """

    bands: Sequence[Band]
    crs: CRS
    priors: Sequence[FramePrior]
    keypoint_rays: Sequence[np.ndarray]
    matches: Matches
    load_thumbnail: ThumbnailLoader | None


class FlightSolution:
    """The geometry of a set of frames, solved on construction, and their radiometry and accuracy, solved on demand.

    Attributes
    ----------
    geometry : FlightGeometry
    camera_yaw : int or None
        The result of `estimate_camera_yaw`, which has been applied. It is 0 if any frame is tied.
    """

    def __init__(self, inputs: FlightInputs, options: InputOptions) -> None:
        self.crs = inputs.crs
        self._inputs = inputs
        self._options = options
        self.camera_yaw: int | None = 0
        if adjusted := adjust_blocks(inputs.priors, inputs.keypoint_rays, inputs.matches):
            self.geometry = build_adjusted_geometry(inputs.priors, adjusted)
        else:
            self.camera_yaw = self._check_heading() if options.camera_turn is None else 0
            self.geometry = self._build_yaw_corrected_geometry()

    @cached_property
    def accuracy(self) -> AccuracyModel:
        """The position accuracy model. It needs at least one georeferenced frame."""
        return AccuracyModel(self.geometry, self.crs)

    @property
    def uncorrected_reason(self) -> str | None:
        """Why no frame's radiometry is corrected, or None."""
        if self._options.view_angle == "none":
            return "not corrected, as asked"
        return None if self._inputs.load_thumbnail else "not corrected, as plants cannot be found in these bands"

    @cached_property
    def radiometry(self) -> RadiometricAdjustment | None:
        """The adjustment of the georeferenced frames, in the order of `geometry.cameras`, or None."""
        load_thumbnail = self._inputs.load_thumbnail
        geometry = self.geometry
        if self.uncorrected_reason or not load_thumbnail or not geometry.cameras:
            return None
        cell_size = compute_cell_size(geometry.compute_footprint_width())

        footprints = dict(zip(geometry.cameras, geometry.footprints, strict=True))

        def sample_frame(frame: int) -> CellObservations:
            return sample_cells(
                load_thumbnail(frame), geometry.cameras[frame], geometry.terrain, footprints[frame], cell_size
            )

        observations = map_threaded(sample_frame, geometry.cameras, self._options.threads)
        return RadiometricAdjustment(
            self._inputs.bands,
            list(track_progress(observations, len(geometry.cameras), "comparing frames")),
            [geometry.priors[frame].sun for frame in geometry.cameras],
            [geometry.blocks.get(frame) for frame in geometry.cameras],
        )

    def correct_single_frame(self, frame: int) -> tuple[FrameCorrection | None, str]:
        """Return the view-angle correction of a frame that is not georeferenced, and what was done."""
        prior = self.geometry.priors[frame]
        if self.uncorrected_reason or prior.rotation is None or self.geometry.adjusted:
            return None, self.uncorrected_reason or UNKNOWN_ATTITUDE
        adjustment = RadiometricAdjustment(
            self._inputs.bands, [self._sample_lone_frame(frame, prior)], [prior.sun], [None]
        )
        return adjustment.corrections[0], adjustment.method

    def _sample_lone_frame(self, frame: int, prior: FramePrior) -> CellObservations:
        assert self._inputs.load_thumbnail is not None
        assert prior.rotation is not None
        height = prior.height.height if prior.height else _NOMINAL_HEIGHT
        camera = Camera(prior.intrinsics, np.array([0, 0, height]), prior.rotation)
        cell_size = compute_cell_size(height * prior.intrinsics.relative_width)
        ground = Surface.from_height(0.0)
        (footprint,) = ground.compute_footprints([camera])
        return sample_cells(self._inputs.load_thumbnail(frame), camera, ground, footprint, cell_size)

    def _check_heading(self) -> int | None:
        priors = self._inputs.priors
        suns = {
            frame: prior.sun
            for frame, prior in enumerate(priors)
            if prior.sun is not None and prior.rotation is not None and not prior.is_stabilised
        }
        if not (suns and self._inputs.load_thumbnail):
            return 0
        frames = list(suns)[:: math.ceil(len(suns) / _HEADING_CHECK_FRAME_COUNT)]
        observations = [self._sample_lone_frame(frame, priors[frame]) for frame in frames]
        return estimate_camera_yaw(self._inputs.bands, observations, [suns[frame] for frame in frames])

    def _build_yaw_corrected_geometry(self) -> FlightGeometry:
        priors = list(self._inputs.priors)
        compass_rotations = {
            frame: prior.rotation
            for frame, prior in enumerate(priors)
            if prior.rotation is not None and not prior.is_stabilised
        }
        for frame, rotation in compass_rotations.items():
            corrected_rotation = (
                None if self.camera_yaw is None else change_heading(rotation, -math.radians(self.camera_yaw))
            )
            priors[frame] = replace(priors[frame], rotation=corrected_rotation)
        geometry = build_tagged_geometry(priors)
        if self.camera_yaw is None:
            return replace(
                geometry, rejections=geometry.rejections | dict.fromkeys(compass_rotations, _CONTRADICTED_HEADING)
            )
        return geometry
