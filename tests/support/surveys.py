"""Simulated surveys as the files of other cameras, and meter readings of their trees."""

import csv

import numpy as np
from rasterio.warp import transform

from tests.support.cameras import FLIGHT_START_TIME, CaptureSpec, write_micasense_capture, write_sequoia_capture
from trainer.simulation.landscape import LOCAL_CRS, convert_to_degrees
from trainer.simulation.survey import DATUM_ALTITUDE

# Values of SurveyPlan.field_of_view with which these cameras have the planned overlaps.
MICASENSE_FIELD_OF_VIEW = 49.0
SEQUOIA_FIELD_OF_VIEW = 70.0


def make_capture_specs(survey):
    """Return a CaptureSpec for each capture, for `write_micasense_capture` and `write_sequoia_capture`."""
    capture_specs = []
    for capture in survey.captures:
        tags = capture.tags
        east, north, up = capture.position.tolist()
        (tagged_east,), (tagged_north,) = transform("EPSG:4326", LOCAL_CRS, [tags.longitude], [tags.latitude])
        capture_spec = CaptureSpec(
            number=tags.number,
            east=east,
            north=north,
            height=up,
            seconds=(tags.time - FLIGHT_START_TIME).total_seconds(),
            gps_error=(tagged_east - east, tagged_north - north),
            altitude_error=tags.absolute_altitude - DATUM_ALTITUDE - up,
            gps_accuracy=tags.gps_sd,
            drift=0,
            landscape=survey.landscape,
            capture=capture,
        )
        capture_specs.append(capture_spec)
    return capture_specs


def write_micasense_survey(survey, output_directory):
    """Write RedEdge captures of 640 x 480, whatever the plan's frame_shape, and return their paths."""
    return [
        path
        for capture_spec in make_capture_specs(survey)
        for path in write_micasense_capture(output_directory, capture_spec)
    ]


def write_sequoia_survey(survey, output_directory):
    """Write Sequoia captures of 640 x 480 with GPS tags, whatever the plan's frame_shape, and return their paths."""
    return [
        path
        for capture_spec in make_capture_specs(survey)
        for path in write_sequoia_capture(output_directory, capture_spec, with_gps=True)
    ]


def write_tree_readings(survey, output_path, radius=0.7):
    """Write the exact position and SPAD of each tree under the survey as CSV, and return (tree, east-north-SPAD)."""
    trees = survey.get_trees()
    longitudes, latitudes = convert_to_degrees(trees[:, 0], trees[:, 1])
    with output_path.open("w", newline="") as output_file:
        writer = csv.writer(output_file)
        writer.writerow(["tree", "longitude", "latitude", "radius", "spad"])
        for number, (longitude, latitude, spad) in enumerate(np.column_stack([longitudes, latitudes, trees[:, 2]]), 1):
            writer.writerow([f"T{number:04}", f"{longitude:.9f}", f"{latitude:.9f}", radius, f"{spad:.2f}"])
    return trees
