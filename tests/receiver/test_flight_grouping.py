"""The grouping of frames into flights."""

from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
from rasterio.crs import CRS

from edge_runtime.flight.splitting import MAX_CAPTURE_COUNT, split_flights
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.receiver.flights import group_frames
from edge_runtime.receiver.frames import CorrectedMap
from tests.support.corrected_maps import START_TIME, UTM_CRS, MapSpec


def build_frame(index, centre, seconds, **summary_fields):
    spec = MapSpec(
        index, centre, summary_fields={"captured_at": START_TIME + timedelta(seconds=seconds)} | summary_fields
    )
    return CorrectedMap(MapFile(Path("unused.tif"), spec.grid, spec.build_summary()))


@pytest.mark.parametrize(
    ("centres", "seconds", "expected"),
    [
        ([0, 10, 20], [0, 600, 1201], [[0, 1], [2]]),
        ([0, 290, 600], [0, 10, 20], [[0, 1], [2]]),
        ([0, 250, 500, 20j], [0, 10, 20, 60], [[0, 1, 2, 3]]),  # the second line starts where the first did
        (
            [0] * (MAX_CAPTURE_COUNT + 1),
            range(MAX_CAPTURE_COUNT + 1),
            [list(range(MAX_CAPTURE_COUNT)), [MAX_CAPTURE_COUNT]],
        ),
    ],
)
def test_receiver_and_device_end_flight_at_same_capture(centres, seconds, expected):
    frames = [build_frame(index, centre, seconds[index]) for index, centre in enumerate(centres)]
    assert [[frames.index(frame) for frame in group] for group in group_frames(frames[::-1])] == expected
    assert split_flights([frame.track_point for frame in frames]) == expected


@pytest.mark.parametrize("difference", [{"model_sha256": "1" * 64}, {"radiometry": "sensor-only"}])
def test_other_model_or_radiometry_gives_another_group(difference):
    frames = [build_frame(0, 0, 0), build_frame(1, 10, 2, **difference), build_frame(2, 20, 4)]
    assert group_frames(frames) == [[frames[0], frames[2]], [frames[1]]]


def test_crs_from_manifest_and_crs_from_file_give_one_group():
    reopened = build_frame(0, 0, 0)
    map_file = build_frame(1, 10, 2).map_file
    manifest_crs = CRS.from_wkt(UTM_CRS.to_wkt(version="WKT2_2019"))
    received = CorrectedMap(replace(map_file, grid=replace(map_file.grid, crs=manifest_crs)))
    assert group_frames([reopened, received]) == [[reopened, received]]
