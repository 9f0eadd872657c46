"""The cameras of a whole flight: adjusted where frames are tied, and from the tags where they are not."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_runtime.flight.block_adjustment import AdjustedBlocks
from edge_runtime.flight.camera import Camera, change_heading, compute_heading
from edge_runtime.flight.frame_selection import FrameSelector
from edge_runtime.flight.priors import MAX_TILT_DEGREES, MIN_HEIGHT, FramePrior
from edge_runtime.flight.surface import Surface

_MAX_COMPASS_SCATTER = np.radians(25)
_MIN_COMPASS_AGREEMENT = 0.9  # of the tied frames

_NO_ATTITUDE = f"not tied to other captures, with no tagged attitude within {MAX_TILT_DEGREES} degrees of straight down"
_NO_HEIGHT = (
    "the height above the ground is unknown, as overlapping captures along a track of some length would be needed; "
    "give --height, or a panel shot from this field with --panel"
)
_UNRELIABLE_HEADING = "not tied to other captures, and the tied ones show that the tagged headings are unreliable"
_TOO_LOW = f"not tied to other captures, and under {MIN_HEIGHT:g} m above the ground"


@dataclass(frozen=True)
class FlightGeometry:
    """The cameras and the terrain of a flight. Frames are indexed as in `priors`.

    Attributes
    ----------
    cameras : dict
        The camera of each frame that can be georeferenced, by ascending index.
    rejections : dict
        For each other frame, the reason.
    adjusted : AdjustedBlocks or None
        None if no frame is tied.
    """

    priors: Sequence[FramePrior]
    cameras: dict[int, Camera]
    rejections: dict[int, str]
    terrain: Surface
    adjusted: AdjustedBlocks | None

    @property
    def surface(self) -> Surface:
        """`terrain` with the detail of crowns and rows, through which pixels are projected."""
        return self.adjusted.surface if self.adjusted else self.terrain

    @cached_property
    def blocks(self) -> dict[int, int]:
        """The block of each tied frame, where 0 is the main block."""
        return dict(zip(self.adjusted.frames, self.adjusted.blocks.tolist(), strict=True)) if self.adjusted else {}

    @cached_property
    def footprints(self) -> np.ndarray:
        """The outline on the terrain of each of `cameras`, as (camera, point, 2)."""
        return self.terrain.compute_footprints(self.cameras.values())

    @cached_property
    def selector(self) -> FrameSelector:
        """Prefers larger blocks, and uses an untied frame last. It returns indices into `cameras`' values."""
        ranks = [self.blocks.get(frame, len(self.priors)) for frame in self.cameras]
        return FrameSelector(list(self.cameras.values()), self.footprints, ranks, self.terrain)

    def compute_footprint_width(self) -> float:
        """Return the median width of a frame on the ground, in metres."""
        cameras = self.adjusted.cameras if self.adjusted else list(self.cameras.values())
        widths = [self.terrain.compute_clearance(camera) * camera.intrinsics.relative_width for camera in cameras]
        return float(np.median(widths))


def build_tagged_geometry(priors: Sequence[FramePrior]) -> FlightGeometry:
    """Put each frame over level ground by its tags, for a flight in which no frame is tied."""
    cameras = {}
    rejections = {}
    for frame, prior in enumerate(priors):
        if prior.rotation is None:
            rejections[frame] = _NO_ATTITUDE
        elif prior.height is None:
            rejections[frame] = _NO_HEIGHT
        else:
            position = np.append(prior.position[:2], prior.height.height)
            cameras[frame] = Camera(prior.intrinsics, position, prior.rotation)
    return FlightGeometry(priors, cameras, rejections, Surface.from_height(0.0), None)


def build_adjusted_geometry(priors: Sequence[FramePrior], adjusted: AdjustedBlocks) -> FlightGeometry:
    """Add the untied frames to the adjusted ones, by their tags and the compass offset that the tied frames show."""
    cameras = dict(zip(adjusted.frames, adjusted.cameras, strict=True))
    compass_offsets = {flag: _measure_compass_offset(priors, cameras, is_stabilised=flag) for flag in (False, True)}
    rejections = {}
    for frame, prior in enumerate(priors):
        if frame in cameras:
            continue
        compass_offset = compass_offsets[prior.is_stabilised]
        if prior.rotation is None:
            rejections[frame] = _NO_ATTITUDE
        elif compass_offset is None:
            rejections[frame] = _UNRELIABLE_HEADING
        elif prior.position[2] - adjusted.terrain.sample_heights(prior.position) < MIN_HEIGHT:
            rejections[frame] = _TOO_LOW
        else:
            cameras[frame] = Camera(
                prior.intrinsics,
                prior.position,
                change_heading(prior.rotation, compass_offset),
                adjusted.cameras[0].radial_term,
            )
    return FlightGeometry(priors, dict(sorted(cameras.items())), rejections, adjusted.terrain, adjusted)


def _measure_compass_offset(
    priors: Sequence[FramePrior], cameras: dict[int, Camera], *, is_stabilised: bool
) -> float | None:
    """Return the adjusted minus the tagged heading in radians, or None if it is unknown or differs between frames.

    A gimbal or an autopilot has a compass of its own, so only frames of the same `is_stabilised` count.
    """
    offsets = np.array(
        [
            np.exp(1j * (compute_heading(camera.rotation) - compute_heading(rotation)))
            for frame, camera in cameras.items()
            if (rotation := priors[frame].rotation) is not None and priors[frame].is_stabilised == is_stabilised
        ]
    )
    if not len(offsets):
        return 0.0 if is_stabilised else None
    mean_offset = float(np.angle(offsets.mean()))
    is_consistent = np.abs(np.angle(offsets * np.exp(-1j * mean_offset))) < _MAX_COMPASS_SCATTER
    return mean_offset if is_consistent.mean() >= _MIN_COMPASS_AGREEMENT else None
