"""Tests of the incremental flight adjustment, by itself and through the service and the receiver."""

import numpy as np
import pytest

from edge_runtime.flight import frame_store, incremental
from edge_runtime.flight.incremental import IncrementalFlight
from edge_runtime.flight.opening import FlightState, open_flight
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.sensors.cameras.registry import CAMERAS
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import make_identity_model, write_file
from tests.support.cameras import CaptureSpec, make_flight_line, write_dji_capture, write_micasense_capture
from tests.support.captures import read_captures
from tests.support.flight_checks import HILLY_CROP, write_survey_directory
from tests.support.flights import run_service_and_subscriber, wait_for_field_map
from tests.support.mosaic_measures import measure_position_errors
from tests.support.processes import list_received_maps, wait_until
from tests.support.surveys import MICASENSE_FIELD_OF_VIEW, make_capture_specs
from trainer.simulation.rendering import write_survey
from trainer.simulation.survey import GpsModel, SurveyErrors, SurveyPlan, simulate_survey

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def card_directory(tmp_path_factory):
    return write_survey_directory(tmp_path_factory.mktemp("flight"), SurveyPlan(3, 4, take_off_elevation=-20))


def open_in_sequence(captures, state_directory):
    """Open each capture as the service does after a start, and return the latest estimate of each."""
    flight = IncrementalFlight(state_directory)
    state = FlightState(flight)
    estimates = {}
    for capture in captures:
        open_flight([capture], [], InputOptions(), state=state)
        estimates |= flight.estimates
    return estimates


def compute_corner_errors(estimates, card_directory):
    """Return how far the estimates put each frame's corners from where the batch does, in metres."""
    (scene,) = open_scenes([card_directory], InputOptions())
    errors = []
    for frame in scene.frames:
        if estimate := estimates.get(frame.source.capture.reference.capture_id):
            corners = frame.camera.intrinsics.corners
            points = [estimate.terrain.locate_pixels(camera, corners) for camera in (estimate.camera, frame.camera)]
            errors.append(np.linalg.norm(points[0] - points[1], axis=1).mean())
    return np.array(errors)


def test_restart_changes_no_estimate(card_directory, tmp_path):
    captures = read_captures([card_directory])
    expected = open_in_sequence(captures, tmp_path / "uninterrupted")
    open_in_sequence(captures[:6], tmp_path / "restarted")
    actual = open_in_sequence(captures[6:], tmp_path / "restarted")
    assert len(actual) == len(captures)
    for capture_id, estimate in expected.items():
        np.testing.assert_allclose(actual[capture_id].camera.position, estimate.camera.position, atol=1e-6, rtol=0)
    assert compute_corner_errors(actual, card_directory).max() < 0.1


@pytest.mark.parametrize("suffix", ["json", "npz"])
@pytest.mark.parametrize("size_fraction", [0, 0.5])
def test_corrupt_state_file_drops_only_its_capture(card_directory, tmp_path, suffix, size_fraction):
    captures = read_captures([card_directory])[:7]
    open_in_sequence(captures[:6], tmp_path)
    path = tmp_path / f"3.{suffix}"
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    estimates = open_in_sequence(captures[6:], tmp_path)
    assert estimates[captures[6].reference.capture_id].is_tied
    assert captures[2].reference.capture_id not in estimates
    assert len(estimates) == 6


def test_window_and_store_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(incremental, "WINDOW_FRAME_COUNT", 14)
    for module in (incremental, frame_store):
        monkeypatch.setattr(module, "MAX_ARRAY_FILE_COUNT", 20)
    card_directory = write_survey_directory(tmp_path, SurveyPlan(3, 10))
    estimates = open_in_sequence(read_captures([card_directory]), tmp_path / "state")
    assert len(list(tmp_path.glob("state/*.npz"))) == 20
    assert np.percentile(compute_corner_errors(estimates, card_directory), 90) < 0.3


def test_stray_fix_does_not_end_the_flight(tmp_path):
    capture_specs = make_flight_line(4)
    capture_specs[2] = CaptureSpec(3, seconds=4, gps_error=(9000, 0))
    for capture_spec in capture_specs:
        write_dji_capture(tmp_path / "card", capture_spec)
    estimates = open_in_sequence(read_captures([tmp_path / "card"]), tmp_path / "state")
    tied_ids = {capture_id for capture_id, estimate in estimates.items() if estimate.is_tied}
    assert tied_ids == {"capture1", "capture2", "capture4"}


def test_field_map_of_hills_is_accurate_across_service_restart(tmp_path, mosquitto):
    write_file(make_identity_model("100 * nir", unit="%"), tmp_path / "model.onnx")
    survey = simulate_survey(
        HILLY_CROP, SurveyPlan(3, 5, take_off_elevation=-20), SurveyErrors(attitude_bias=(15, 0, 0))
    )
    with run_service_and_subscriber(tmp_path, mosquitto().url) as (_, service):
        write_survey(survey, tmp_path / "card", range(2))
        wait_for_field_map(tmp_path, 2)
        service.kill()
        service.start()
        write_survey(survey, tmp_path / "card", range(2, 15))
        field_map = wait_for_field_map(tmp_path, 15)
    assert measure_position_errors(list_received_maps(tmp_path)[0], HILLY_CROP).compute_percentile(90) > 3
    true_error = measure_position_errors(field_map.path, HILLY_CROP).compute_percentile(90)
    assert true_error < 0.3
    assert field_map.summary.tied_frame_count == 15
    assert field_map.summary.position_error < 0.5


def test_first_captures_without_a_height_are_mapped_again(tmp_path, mosquitto):
    write_file(make_identity_model("100 * nir", bands=CAMERAS["rededge"], unit="%"), tmp_path / "model.onnx")
    plan = SurveyPlan(2, 4, field_of_view=MICASENSE_FIELD_OF_VIEW)
    survey = simulate_survey(HILLY_CROP, plan, SurveyErrors(GpsModel(0.1, 0.1, rtk_flag=16)))
    with run_service_and_subscriber(tmp_path, mosquitto().url):
        for capture_spec in make_capture_specs(survey):
            write_micasense_capture(tmp_path / "card", capture_spec)
        field_map = wait_for_field_map(tmp_path, 8)
        wait_until(lambda: len(list_received_maps(tmp_path)) == 8)
    assert all(MapFile.open(path).grid.crs for path in list_received_maps(tmp_path))
    assert measure_position_errors(field_map.path, HILLY_CROP).compute_percentile(90) < 0.8
