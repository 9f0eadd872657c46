"""Groups band files into captures, by their tags and never by their names."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.errors import InputError
from edge_runtime.sensors.cameras.frame import Frame, Pose

_REFERENCE_WAVELENGTH = 560  # nm, green


@dataclass(frozen=True, eq=False)
class Capture:
    """The frames of one exposure, in wavelength order."""

    frames: tuple[Frame, ...]

    @cached_property
    def reference(self) -> Frame:
        """The frame that the others are aligned to. Green resembles both the visible bands and the red edge."""
        return min(self.frames, key=lambda frame: abs(frame.band.centre - _REFERENCE_WAVELENGTH))

    @property
    def bands(self) -> tuple[Band, ...]:
        """The band of each frame."""
        return tuple(frame.band for frame in self.frames)

    @property
    def paths(self) -> list[Path]:
        """The path of each frame."""
        return [frame.path for frame in self.frames]

    @property
    def name(self) -> str:
        """The file name that the frames share, without the band."""
        return min(frame.capture_name for frame in self.frames)

    @property
    def time(self) -> datetime | None:
        """The reference frame's exposure time."""
        return self.reference.time

    @property
    def pose(self) -> Pose | None:
        """The reference frame's pose."""
        return self.reference.pose

    @property
    def band_count(self) -> int:
        """The least number of frames that a complete capture of this camera has."""
        return max(frame.band_count for frame in self.frames)

    @property
    def is_complete(self) -> bool:
        """Whether the capture has at least `band_count` frames."""
        return len(self.frames) >= self.band_count

    @property
    def pixels_to_rays(self) -> np.ndarray:
        """The homography from the reference frame's undistorted pixels to the rig's rays."""
        return np.linalg.inv(self.reference.lens.matrix @ self.reference.from_rig)


def group_captures(frames: Iterable[Frame]) -> list[Capture]:
    """Group `frames` by capture id, and return the captures in chronological order.

    Identical copies of a file count once. Raises InputError if two different files are the same band of one capture.
    """
    groups: dict[str, dict[Band, Frame]] = {}
    for frame in frames:
        first_frame = groups.setdefault(frame.capture_id, {}).setdefault(frame.band, frame)
        if first_frame is not frame and first_frame.path.read_bytes() != frame.path.read_bytes():
            raise InputError(
                f"{first_frame.path} and {frame.path} differ, but both are tagged as {frame.band} "
                f"of capture {frame.capture_id}"
            )
    captures = [
        Capture(tuple(sorted(group.values(), key=lambda frame: frame.band.centre))) for group in groups.values()
    ]
    return sorted(captures, key=lambda capture: (str(capture.time), capture.reference.path))
