"""Raw captures cropped from an orthomosaic, as a small camera with DJI's tags and a poor GPS would take them."""

from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np

from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.core.scene import ArrayScene
from trainer.simulation.dji_writer import write_dji_capture
from trainer.simulation.orchard import PIXEL_SIZE_METRES
from trainer.simulation.survey import Attitude, CaptureTags

_ROW_COUNT = 300
_COLUMN_COUNT = 400
_HEIGHT_METRES = 25
_GPS_ERROR_METRES = 0.7
_CAPTURE_INTERVAL_SECONDS = 2


def simulate_flight(
    scene: ArrayScene, output_directory: Path, line_count: int = 3, captures_per_line: int = 5, first_number: int = 1
) -> Iterator[int]:
    """Write vertical captures of level ground, one at a time.

    Parameters
    ----------
    scene : ArrayScene
        A simulated orchard in the Mavic 3M's bands.
    output_directory : Path
        An existing directory.
    line_count, captures_per_line : int
        The number of flight lines, and of captures in each. They are spaced to cover `scene`.
    first_number : int
        The number in the first capture's name and id. It also seeds the GPS errors.

    Yields
    ------
    int
        The number of captures written so far.
    """
    assert scene.metadata.captured_at is not None
    rng = np.random.default_rng(first_number - 1)
    tops = np.linspace(0, scene.grid.shape[0] - _ROW_COUNT, line_count).astype(int)
    lefts = np.linspace(0, scene.grid.shape[1] - _COLUMN_COUNT, captures_per_line).astype(int)
    corners = [(top, left) for line, top in enumerate(tops) for left in lefts[:: -1 if line % 2 else 1]]
    for count, (top, left) in enumerate(corners, 1):
        centre = np.array([left + _COLUMN_COUNT / 2, top + _ROW_COUNT / 2])
        gps_error_pixels = rng.normal(0, _GPS_ERROR_METRES / PIXEL_SIZE_METRES, 2)
        longitude, latitude = convert_pixels_to_degrees(scene.grid, centre + gps_error_pixels)[0]
        tags = CaptureTags(
            number=first_number + count - 1,
            time=scene.metadata.captured_at + timedelta(seconds=_CAPTURE_INTERVAL_SECONDS * count),
            longitude=longitude,
            latitude=latitude,
            absolute_altitude=_HEIGHT_METRES,
            relative_altitude=_HEIGHT_METRES,
            attitude=Attitude(),
        )
        reflectance = scene.values[:, top : top + _ROW_COUNT, left : left + _COLUMN_COUNT]
        write_dji_capture(output_directory, reflectance, tags, _HEIGHT_METRES / PIXEL_SIZE_METRES)
        yield count
