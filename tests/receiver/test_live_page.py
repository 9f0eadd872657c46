"""The receiver's live page in a real browser, behind a real service, broker and subscriber."""

import http.client
import re
import shutil
import signal
import ssl
from contextlib import closing
from urllib.parse import urlsplit

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.web.receiver_source import STALE_SECONDS
from edge_runtime.zones.leaf_table import read_leaf_zones
from tests.support.browser import PHONE_VIEWPORT, open_page, record_canvas_texts, tap_position
from tests.support.builders import make_identity_model, write_file, write_rows
from tests.support.cameras import CaptureSpec, make_flight_line, make_panel_capture_spec, write_dji_capture
from tests.support.commands import run_cli
from tests.support.flights import run_service_and_subscriber, wait_for_field_map
from tests.support.processes import list_received_maps, make_subscriber_process, wait_until
from trainer.simulation.scans import simulate_leaf_scan, write_specim

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=120_000)


def wait_for_url(subscriber):
    subscriber.wait_for_log("listening")
    return re.findall(r"https?://127.0.0.1:\S+", subscriber.log)[-1]


def fetch_status_code(url, path, host="localhost"):
    url_parts = urlsplit(url)
    if url_parts.scheme == "https":
        connection = http.client.HTTPSConnection(url_parts.netloc, context=ssl._create_unverified_context())
    else:
        connection = http.client.HTTPConnection(url_parts.netloc)
    connection.request("GET", path, headers={"Host": host})
    with closing(connection):
        return connection.getresponse().status


def assert_picture_has_leaf_numbers(picture_path, map_file):
    """Assert that the picture has text at the middle of each leaf, where the map itself is even."""
    plain_image = map_file.render_image()
    zoom = plain_image.shape[1] / map_file.grid.shape[1]
    picture = cv2.imread(str(picture_path))
    for leaf in read_leaf_zones(map_file):
        x, y = np.rint(zoom * np.array(leaf.outline.centroid.coords[0])).astype(int)
        patch = np.s_[y - 8 : y + 8, x - 8 : x + 8]
        assert cv2.absdiff(picture[patch], plain_image[patch]).max() > 100


def test_page_follows_field_map_with_its_plots_and_marks_single_frames(tmp_path, mosquitto):
    write_file(make_identity_model("100 * nir", target=MARKUP, unit="%"), tmp_path / "model.onnx")
    write_dji_capture(tmp_path / "card", make_panel_capture_spec())
    plots_path = write_rows(
        tmp_path / "t.csv",
        ["id", "latitude", "longitude"],
        [(MARKUP, *CaptureSpec().position), ("T2", *CaptureSpec(east=5).position)],
    )
    geolocation = dict(zip(("latitude", "longitude"), CaptureSpec(north=-10).position, strict=True))
    profile = {"input": {"panel_reflectance": 0.5}, "zones": {"plots": str(plots_path), "radius": 2}}
    with (
        run_service_and_subscriber(tmp_path, mosquitto().url, **profile) as (subscriber, _),
        open_page(wait_for_url(subscriber), geolocation=geolocation, permissions=["geolocation"]) as page,
    ):
        for count, capture in enumerate(make_flight_line(4), 1):
            write_dji_capture(tmp_path / "card", capture)
            expect(page.locator("#title")).to_contain_text(f"_{count:04}")
        field_map = wait_for_field_map(tmp_path, 4)
        expect(page.locator("#technical-notes")).to_contain_text("Blended from 4 maps")
        expect(page.locator("#mean")).to_have_text(f"{field_map.summary.mean:.1f} ± 3.4")
        expect(page.locator("#subtitle")).to_have_text(re.compile(r"drone · \d+ \w{3} \d{4}, \d\d:\d\d"))
        expect(page.locator("#verdict")).not_to_contain_text("uncorrected")

        page.click("#locate")
        expect(page.locator(".user-position")).to_be_visible()
        estimates = field_map.read()[0]
        row, column = min(
            np.argwhere(np.isfinite(estimates)), key=lambda pixel: np.hypot(*pixel - np.array(estimates.shape) / 2)
        )
        position = convert_pixels_to_degrees(field_map.grid, np.array([column, row]) + 0.5)[0]
        tap_position(page, *position)
        expect(page.locator("#value")).to_contain_text(f"{estimates[row, column]:.1f} ± ")
        expect(page.locator("#bearing")).to_have_text(re.compile(r"(9|10|11) m north of you"))
        latitude, longitude = re.findall(r"-?\d+\.\d{5,}", page.inner_text("#coordinates"))
        assert [float(longitude), float(latitude)] == pytest.approx(position, abs=1e-5)

        for label, path in (("Map", field_map.path), ("Table", field_map.path.with_suffix(".zones.csv"))):
            with page.expect_download() as download:
                page.get_by_role("link", name=label).click()
            assert download.value.suggested_filename == path.name
            assert download.value.path().read_bytes() == path.read_bytes()

        page.get_by_role("tab", name="Plots").click()
        assert sorted(page.locator("#zone-table td:first-child").all_inner_texts()) == [MARKUP, "T2"]
        page.click("td >> text=T2")
        expect(page.locator(".selected-zone")).to_be_visible()
        expect(page.locator("#bearing")).to_have_text("11 m north-east of you")

        page.get_by_role("tab", name="Maps").click()
        expect(page.locator("#map-list button")).to_have_count(5)
        page.locator("#map-list button").last.click()
        expect(page.locator("#title")).to_have_text(re.compile(r"^DJI_\d+_0001$"))
        expect(page.locator("#verdict")).to_contain_text("Its position is uncorrected")
        tap_position(page, *CaptureSpec().position[::-1])
        expect(page.locator("#coordinates")).to_have_text(re.compile(r"\.\d{5}, -?\d+\.\d{5}\b.*uncorrected"))
        list_received_maps(tmp_path)[0].unlink()
        expect(page.locator("#placeholder")).to_contain_text("moved away")
        expect(page.locator("#map-list button")).to_have_count(4)

        (tmp_path / "card/damaged.tif").write_bytes(b"II*\0 damaged")
        expect(page.locator("#statuses .caution").first).to_have_text("drone: 1 set aside")
        expect(page.locator("#problem-summary")).to_contain_text("damaged.tif")
        expect(page.locator("#problem-summary")).to_be_in_viewport()
        assert page.faults == []
        assert page.locator("img").count() == 0
        assert all(address.startswith(wait_for_url(subscriber)) for address in page.fetched)


def test_silent_device_broker_or_subscriber_is_shown_as_stale(tmp_path, mosquitto):
    broker = mosquitto()
    with (
        run_service_and_subscriber(tmp_path, broker.url, model=None) as (subscriber, service),
        open_page(wait_for_url(subscriber), PHONE_VIEWPORT) as page,
    ):
        links = page.locator("#statuses")
        for name, process in (("drone", service), ("broker", broker)):
            expect(links).to_contain_text(f"{name} online")
            process.popen.send_signal(signal.SIGSTOP)  # its connection stays open, as when a radio is out of range
            expect(links).to_contain_text(re.compile(f"{name} stale, [1-9][0-9] s ago"))
        assert STALE_SECONDS < 15
        broker.popen.send_signal(signal.SIGCONT)
        service.kill()
        expect(links).to_have_text(re.compile("drone offline.*broker online"))
        subscriber.kill()
        expect(links).to_contain_text("does not answer")


def test_secret_protects_numbered_leaves_and_older_maps(tmp_path, mosquitto):
    broker = mosquitto()
    write_specim(tmp_path / "tray", "leaves", simulate_leaf_scan()[0])
    run_cli("map", tmp_path / "tray", out=tmp_path / "m.tif")
    device_directory = tmp_path / "received/drone"
    device_directory.mkdir(parents=True)
    for number in range(60):
        shutil.copy(tmp_path / "m.tif", device_directory / f"old{number}.tif")
    with make_subscriber_process(tmp_path, broker.url, serve=0, secret=True) as subscriber:
        url = wait_for_url(subscriber)
        assert "▀" in subscriber.log
        run_cli("publish", tmp_path / "m.tif", mqtt=broker.url, device="drone")
        wait_until(lambda: len(list_received_maps(tmp_path)) == 61)
        with open_page(url, ignore_https_errors=True) as page:
            record_canvas_texts(page)
            expect(page.locator("#panel-overview")).to_contain_text("Lowest of 6 leaves")
            assert set(page.evaluate("drawnTexts")) == set("123456")
            expect(page.locator("#locate")).to_be_hidden()
            with page.expect_download() as download:
                page.get_by_role("link", name="Picture").click()
            assert_picture_has_leaf_numbers(download.value.path(), MapFile.open(tmp_path / "m.tif"))
            page.get_by_role("tab", name="Leaves").click()
            assert sorted(page.locator("#zone-table td:first-child").all_inner_texts()) == list("123456")

            page.get_by_role("tab", name="Maps").click()
            page.click("text=Show older maps")
            expect(page.locator("#map-list button")).to_have_count(61)
            page.fill("#map-search", "old5")
            expect(page.locator("#map-list button")).to_have_count(11)
            page.locator("#map-list button").first.click()
            expect(page.locator("#zone-table td")).to_have_count(0)
            page.fill("#map-search", "no such name")
            expect(page.locator("#map-list button")).to_have_count(0)
            page.fill("#map-search", page.inner_text("#title"))
            expect(page.locator("#map-list button")).to_have_count(50)
        key = urlsplit(url).query
        expected_statuses = {
            "/": 403,
            "/viewer/state": 403,
            "/viewer/download?id=drone/old1&label=Map+(GeoTIFF)": 403,
            f"/viewer/download?id=drone/old1&label=Map+(GeoTIFF)&{key}": 200,
            f"/viewer/map?id=../m&{key}": 404,
            f"/viewer/map?id=drone/../../m&{key}": 404,
            f"/viewer/state?{key}": 200,
        }
        assert {path: fetch_status_code(url, path) for path in expected_statuses} == expected_statuses
        subscriber.kill()
        subscriber.start()
        subscriber.wait_for_log("listening", 2)
        assert urlsplit(wait_for_url(subscriber)).query == key


def test_page_without_secret_rejects_foreign_host_header(tmp_path, mosquitto):
    with make_subscriber_process(tmp_path, mosquitto().url, serve=0) as subscriber:
        assert [
            fetch_status_code(wait_for_url(subscriber), "/", host) for host in ("localhost", "elsewhere.example")
        ] == [200, 403]
