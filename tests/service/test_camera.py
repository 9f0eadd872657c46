"""The directories and files that are fetched from a MicaSense camera's card."""

from contextlib import closing

import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.io.database import Database
from edge_runtime.service.camera import MicaSenseCamera
from edge_runtime.service.state_store import StateStore
from tests.support.camera_server import serve_card
from tests.support.cameras import CaptureSpec, write_micasense_capture
from tests.support.captures import read_captures
from tests.support.clocks import ManualClock


def write_card(card, *paths):
    for path in paths:
        (card / path).parent.mkdir(parents=True, exist_ok=True)
        (card / path).write_text(path)


@pytest.mark.slow
@pytest.mark.parametrize(("has_second_camera", "expected_band_count"), [(False, 5), (True, 10)])
def test_dual_captures_arrive_complete(tmp_path, has_second_camera, expected_band_count):
    write_micasense_capture(tmp_path / "card/SYNC0003SET/000", CaptureSpec(1), dual=has_second_camera)
    with serve_card(tmp_path / "card", []) as url, closing(Database(tmp_path / "db")) as database:
        camera = MicaSenseCamera(url)
        for _ in range(2):
            camera.fetch_files(tmp_path / "inbox", StateStore(database), 20)
    (capture,) = read_captures(sorted(tmp_path.glob("inbox/**/*.tif")))
    assert len(capture.frames) == expected_band_count
    assert capture.is_complete is True


@pytest.mark.parametrize(
    ("last_band", "expected"), [(6, [1, 2, 3, 4, 5]), (7, [1, 2, 3, 4, 5]), (11, [1, 2, 3, 4, 5, 7, 8, 9, 10, 11])]
)
def test_panchromatic_and_thermal_files_are_not_fetched(tmp_path, last_band, expected):
    write_card(tmp_path, *(f"SYNC0000SET/000/IMG_0001_{band}.tif" for band in range(1, last_band + 1)))
    with serve_card(tmp_path, []) as url:
        actual = {path for path, _ in MicaSenseCamera(url).list_band_files()}
    assert actual == {f"SYNC0000SET/000/IMG_0001_{band}.tif" for band in expected}


@pytest.mark.parametrize("active_set", ["0002SET", "SYNC0007SET"])
def test_newest_set_of_each_series_is_watched(tmp_path, active_set):
    write_card(tmp_path, "0002SET/000/IMG_0001_1.tif", "SYNC0007SET/000/IMG_0001_1.tif")
    with serve_card(tmp_path, []) as url:
        camera = MicaSenseCamera(url)
        for _ in range(3):
            camera.list_band_files()
        write_card(tmp_path, f"{active_set}/000/IMG_0002_1.tif")
        assert f"{active_set}/000/IMG_0002_1.tif" in dict(camera.list_band_files())


@pytest.mark.parametrize(
    ("path", "expected"),
    [("FLIGHT_1/IMG_0001_1.tif", "FLIGHT_1/"), ("0000SET/000/IMG_0001_1.jpg", "0000SET/000/IMG_0001_1.jpg")],
)
def test_card_with_only_unknown_names_is_reported(tmp_path, path, expected):
    write_card(tmp_path, path)
    requests = []
    with serve_card(tmp_path, requests) as url, pytest.raises(InputError, match=f"only {expected};"):
        MicaSenseCamera(url).list_band_files()
    assert not any(expected in request for request in requests)


def test_card_without_captures_lists_no_files(tmp_path):
    write_card(tmp_path, "0000SET/diag.dat", "System Volume Information/IndexerVolumeGuid")
    with serve_card(tmp_path, []) as url:
        assert MicaSenseCamera(url).list_band_files() == []


def fetch_two_sets(url, directory, state_store):
    """Write two sets to `directory`/card, fetch both, and return the camera client."""
    write_card(directory / "card", "0000SET/000/IMG_0001_1.tif", "0001SET/000/IMG_0001_1.tif")
    camera = MicaSenseCamera(url)
    for _ in range(3):
        camera.fetch_files(directory / "inbox", state_store, 1)
    return camera


def test_newest_set_is_fetched_first(tmp_path, state_store):
    requests = []
    with serve_card(tmp_path / "card", requests) as url:
        fetch_two_sets(url, tmp_path, state_store)
    assert [path.split("/")[2] for path in requests if path.endswith(".tif")] == ["0001SET", "0000SET"]


def test_stable_older_set_is_not_listed_again(tmp_path, state_store):
    requests = []
    with serve_card(tmp_path / "card", requests) as url:
        camera = fetch_two_sets(url, tmp_path, state_store)
        requests.clear()
        camera.fetch_files(tmp_path / "inbox", state_store, 1)
    assert requests == ["/files/", "/files/0001SET/", "/files/0001SET/000/"]


def test_busy_camera_does_not_count_as_a_new_card(tmp_path, state_store):
    is_busy = []
    with serve_card(tmp_path / "card", [], is_busy) as url:
        fetch_two_sets(url, tmp_path, state_store)
        camera = MicaSenseCamera(url)
        is_busy.append(True)
        with pytest.raises(InputError, match="at the moment"):
            camera.fetch_files(tmp_path / "inbox", state_store, 1)
        is_busy.clear()
        assert camera.fetch_files(tmp_path / "inbox", state_store, 1) == 0


def test_refused_file_is_requested_again_after_the_retry_interval(tmp_path, state_store):
    write_card(tmp_path / "card", "0000SET/000/IMG_0001_1.tif")
    clock = ManualClock()
    is_busy = [True]
    with serve_card(tmp_path / "card", [], is_busy) as url:
        camera = MicaSenseCamera(url, clock)
        for _ in range(2):
            camera.fetch_files(tmp_path / "inbox", state_store, 1)
        is_busy.clear()
        assert camera.fetch_files(tmp_path / "inbox", state_store, 1) == 1
        clock.advance(31)
        assert camera.fetch_files(tmp_path / "inbox", state_store, 1) == 0
    assert (tmp_path / "inbox/1/0000SET/000/IMG_0001_1.tif").exists()
