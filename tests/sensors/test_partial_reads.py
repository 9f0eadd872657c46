"""A flight's shortcuts: frames that are read by strips, alignments that are only verified, and skipped searches."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile

from edge_runtime.core.errors import InputError
from edge_runtime.core.windows import Window
from edge_runtime.flight.capture_selection import find_captures_in_transit
from edge_runtime.sensors.alignment.aligner import Aligner
from edge_runtime.sensors.alignment.warp import load_counts, read_raw_signal, warp_signal
from edge_runtime.sensors.cameras.counts import STRIP_ROW_COUNT, FrameCounts
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.radiometry.panel import is_panel_capture
from tests.support.cameras import make_panel_capture_spec, write_dji_capture
from tests.support.captures import read_captures
from trainer.simulation import dji_writer
from trainer.simulation.landscape import Landscape
from trainer.simulation.survey import SurveyPlan, simulate_survey

SHAPE = (400, 520)
FOCAL_LENGTH = 450
CAPTURE_TAGS = [capture.tags for capture in simulate_survey(Landscape(), SurveyPlan(1, 5)).captures]


def write_capture(directory, index=0, affine=((1, 0, 0), (0, 1, 0))):
    """Write a capture of random texture, in which all bands but green are transformed by `affine`."""
    noise = np.random.default_rng(index).uniform(0.1, 0.9, SHAPE).astype(np.float32)
    green = cv2.GaussianBlur(noise, (0, 0), 1.2)
    moved = cv2.warpAffine(green, np.array(affine, float), SHAPE[::-1], flags=cv2.INTER_LANCZOS4, borderValue=0.5)
    planes = np.array([green, moved, moved, moved])
    (capture,) = read_captures(dji_writer.write_dji_capture(directory, planes, CAPTURE_TAGS[index], FOCAL_LENGTH))
    return capture


@pytest.fixture
def frame(tmp_path):
    return write_capture(tmp_path).reference


@pytest.mark.parametrize("degrees", [0, 35, 90, 180])
def test_warp_of_partly_loaded_frame_equals_warp_of_whole_frame(frame, degrees):
    rotation = np.vstack([cv2.getRotationMatrix2D((260, 200), degrees, 1), [0, 0, 1]])
    to_rays = np.linalg.inv(frame.lens.matrix) @ rotation
    whole_window = Window.from_shape(SHAPE)
    expected = warp_signal(frame, to_rays, whole_window, 1.0, np.empty(SHAPE, np.float32))
    for window in whole_window.split_tiles((STRIP_ROW_COUNT, 65)):
        load_counts.cache_clear()
        counts = load_counts(frame)
        counts.values[:] = 65535  # a pixel from a strip that is not loaded is then saturated
        actual = warp_signal(frame, to_rays, window, 1.0, np.empty(window.shape, np.float32))
        np.testing.assert_array_equal(actual, expected[window.slices])
        assert counts.is_loaded.sum() <= 3


def test_saturated_pixel_does_not_affect_neighbours_with_zero_weight(frame):
    counts = tifffile.memmap(frame.path)
    counts[-2, -2] = counts[100, 100] = counts[0, -1] = 65535
    counts.flush()
    signal = read_raw_signal(frame, Window.from_shape(SHAPE))
    np.testing.assert_allclose(signal, np.where(counts == 65535, np.nan, counts * frame.response.gain), rtol=1e-6)


@pytest.mark.parametrize("layout", [{"byteorder": ">"}, {"compression": "zlib"}, {"tile": (64, 64)}])
def test_other_layouts_are_decoded_whole(frame, layout):
    expected = tifffile.imread(frame.path)
    tifffile.imwrite(frame.path, expected, **layout)
    np.testing.assert_array_equal(FrameCounts(frame).read_all(), expected)


def test_file_truncated_after_opening_is_rejected(frame):
    counts = FrameCounts(frame)
    frame.path.write_bytes(frame.path.read_bytes()[:100_000])
    with pytest.raises(InputError, match="cut short"):
        counts.read_all()


def test_frame_of_one_row_is_rejected(frame):
    tifffile.imwrite(frame.path, np.ones((1, 9), np.uint16))
    with pytest.raises(InputError, match="not one band of raw counts"):
        FrameCounts(replace(frame, shape=(1, 9)))


@pytest.mark.parametrize(
    ("affine", "is_shifted"),
    [
        (((1, 0, 0.25), (0, 1, -0.5)), True),
        (((1, 0, 4.5), (0, 1, 3.25)), True),
        (((1, 0, 25), (0, 1, -14)), False),
        (((1, 0.001, 0), (-0.001, 1, 0)), False),
        (((1.004, 0, 1), (0, 1.004, 0)), False),
    ],
)
def test_warm_start_follows_moved_band_within_tenth_of_pixel(tmp_path, affine, is_shifted):
    aligner = Aligner()
    aligner.set_warm_start(aligner.measure_band_fits(write_capture(tmp_path)))
    capture = write_capture(tmp_path, 1, affine)
    fits = aligner.measure_band_fits(capture)
    assert [fit.is_shifted for fit in fits.values()] == [is_shifted] * 3
    points = np.array([[(60.0, 50), (460, 50), (260, 200), (60, 350), (460, 350)]])
    for frame, fit in fits.items():
        actual = cv2.perspectiveTransform(points, frame.lens.matrix @ fit.to_rays)
        np.testing.assert_allclose(actual, cv2.transform(points, np.array(affine, float)), atol=0.1)


def test_only_captures_between_two_fast_legs_are_in_transit(tmp_path):
    captures = [write_capture(tmp_path, index) for index in range(5)]
    assert find_captures_in_transit(captures) == set(captures[1:4])
    # One stale GPS fix next to a stationary capture does not put that capture in transit.
    stationary = Capture(tuple(replace(frame, pose=captures[1].pose) for frame in captures[2].frames))
    assert find_captures_in_transit([*captures[:2], stationary, captures[3]]) == set()


@pytest.mark.parametrize(("height", "is_searched"), [("-30", True), ("+12", True), ("+40", False)])
def test_panel_search_is_skipped_far_above_take_off(tmp_path, height, is_searched):
    capture_spec = make_panel_capture_spec(code="RP02-1234567-SC")
    (capture,) = read_captures(write_dji_capture(tmp_path, capture_spec, RelativeAltitude=height))
    assert is_panel_capture(capture) == is_searched
    assert load_counts(capture.reference).is_loaded.any() == is_searched
