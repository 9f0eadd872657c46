"""A capture's time, from its tags."""

from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from edge_runtime.sensors.cameras.registry import read_frame
from edge_runtime.sensors.cameras.tags import Tags, read_tags
from tests.support.cameras import (
    FLIGHT_START_TIME,
    CaptureSpec,
    write_dji_capture,
    write_micasense_capture,
    write_sequoia_capture,
)
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("subsecond_tags", "expected_seconds"),
    [
        ({"SubsecTimeOriginal": "972945", "SubsecTime": "1", "SubsecTimeDigitized": "128607"}, 0.972945),
        ({"SubsecTimeOriginal": "05"}, 0.05),
        ({"SubsecTime": "-173676"}, -0.173676),
        ({"SubsecTimeOriginal": "n/a"}, 0),
        ({}, 0),
    ],
)
def test_sequoia_time_includes_subseconds(tmp_path, subsecond_tags, expected_seconds):
    tags = read_tags(write_sequoia_capture(tmp_path, CaptureSpec(seconds=3), with_gps=True)[0])
    frame = read_frame(Tags(tags.path, tags.shape, tags.values | subsecond_tags))
    assert frame.time == FLIGHT_START_TIME + timedelta(seconds=3 + expected_seconds)


@pytest.mark.parametrize(
    "write_capture", [write_dji_capture, write_micasense_capture, partial(write_sequoia_capture, with_gps=True)]
)
def test_unset_clock_gives_no_time(tmp_path, write_capture):
    tags = read_tags(write_capture(tmp_path, CaptureSpec())[0])
    unset = dict.fromkeys(("DateTime", "DateTimeOriginal", "dji:UTCAtExposure"), "1970:01:01 00:02:30")
    assert read_frame(tags).time is not None
    assert read_frame(Tags(tags.path, tags.shape, tags.values | unset)).time is None


@requires_shared_data
def test_real_sequoia_time_matches_exiftool():
    tags = read_tags(SHARED_DATA_DIRECTORY / "drone/sequoia-capture/IMG_180413_080658_0000_GRE.TIF")
    assert tags.get_utc_time() == datetime(2018, 4, 13, 8, 6, 58, 272945, UTC)
