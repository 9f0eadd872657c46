"""Checks a light sensor's compass against the sunlight, for frames that no overlap orients.

The compass does not record how the camera is mounted. A canopy is brightest with the sun behind the
camera, so a frame shows where the sun is.
"""

import math
from collections.abc import Sequence

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.flight.cell_observations import CellObservations
from edge_runtime.flight.view_angle import NO_SUN_EFFECT, measure_sun_effect

_CONTRADICTING_SUN_EFFECT = 0.35
_CLEAR_SUN_EFFECT = 0.5
_MIN_TAGGED_FRACTION = 1 / 3  # of the best mounting's sun effect
_MIN_LEAD_RATIO = 1.5  # of the best mounting's sun effect to the second best's


def estimate_camera_yaw(
    bands: Sequence[Band], observations: Sequence[CellObservations], sun_directions: Sequence[np.ndarray]
) -> int | None:
    """Return the degrees clockwise by which the camera is turned against its tags: 0, 90, 180 or 270.

    It is 0 unless the tagged heading shows hardly any sun and another does. It is None if the light then contradicts
    the tags, but singles out no other heading.
    """
    weights = [len(frame.pixels) + 1e-9 for frame in observations]
    effects = {}
    for degrees in (0, 90, 180, 270):
        frame_effects = [
            measure_sun_effect(bands, frame, sun, -math.radians(degrees))
            for frame, sun in zip(observations, sun_directions, strict=True)
        ]
        effects[degrees] = float(np.average(frame_effects, weights=weights))
    best, second_best = sorted(effects, key=effects.__getitem__, reverse=True)[:2]
    is_tag_plausible = effects[0] > max(NO_SUN_EFFECT, _MIN_TAGGED_FRACTION * effects[best])
    if is_tag_plausible or effects[best] < _CONTRADICTING_SUN_EFFECT:
        return 0
    is_clear = effects[best] > max(_CLEAR_SUN_EFFECT, _MIN_LEAD_RATIO * effects[second_best])
    return best if is_clear else None
