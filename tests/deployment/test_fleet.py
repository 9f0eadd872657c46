"""Two devices, a receiver and a plain subscriber on a real Mosquitto: from flying to each field's table in SPAD."""

import json
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
import shapely

from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.cameras import compute_true_spad, make_flight_line, make_panel_capture_spec, write_dji_capture
from tests.support.commands import run_cli
from tests.support.deployments import compute_sha256, convert_to_position
from tests.support.in_process import run_service
from tests.support.links import BreakingLink
from tests.support.processes import Listener, make_subscriber_process, require_program, wait_until, write_profile

pytestmark = pytest.mark.slow

# By device: the ground's easting in metres, and the distance by which the tags move that ground to another field.
FIELDS = {"west": (0, 0), "east": (40, 3000)}
PLOT_HALF_WIDTH_METRES = 3
MAX_DIFFERENCE_SPAD = 0.5  # a tenth of what a single frame's value may be off


def write_field(directory, ground_east, tag_offset):
    """Write a flight's card, 15 plots, and a reading of each plot."""
    gps_error = (tag_offset, 0)
    for capture_spec in [make_panel_capture_spec(), *make_flight_line(4, east=ground_east, gps_error=gps_error)]:
        write_dji_capture(directory / "card", capture_spec)
    plots = []
    readings = []
    offsets = PLOT_HALF_WIDTH_METRES * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    for index, (column, row) in enumerate(np.ndindex(3, 5)):
        east = ground_east + 9 * (column - 1)
        north = 8 * (row - 2)
        outline = shapely.Polygon([convert_to_position(east + tag_offset + x, north + y) for x, y in offsets])
        plots.append((f"P{index}", outline.wkt))
        readings.append((*convert_to_position(east + tag_offset, north), 1.5, compute_true_spad(east, north)))
    write_rows(directory / "plots.csv", ["id", "wkt"], plots)
    write_rows(directory / "readings.csv", ["longitude", "latitude", "radius", "spad"], readings)


def compute_batch_means(directory):
    """Adapt the starter to the readings, as field.onnx, and return the plot means of `spadmap map` with it."""
    card = directory / "card"
    run_cli("extract", card, panel_reflectance=0.5, samples=directory / "readings.csv", out=directory / "samples.csv")
    run_cli("adapt", "mavic3m", directory / "samples.csv", target="spad", out=directory / "field.onnx")
    run_cli("map", card, panel_reflectance=0.5, model=directory / "field.onnx", out=directory / "batch.tif")
    run_cli(
        "zones", directory / "batch.tif", plots=directory / "plots.csv", crs="EPSG:4326", out=directory / "zones.csv"
    )
    rows = read_rows(directory / "zones.csv")
    return dict(zip([row["id"] for row in rows], get_float_column(rows, "mean"), strict=True))


def find_field_summary(listener, device, **expected):
    """Return the latest field summary of `device` if it has the `expected` values."""
    prefix = f"spadmap/v1/{device}/field/"
    payloads = [payload for topic, payload in list(listener.messages) if topic.startswith(prefix)]
    summaries = [summary for summary in map(json.loads, filter(None, payloads)) if "state" in summary]
    return next((summary for summary in summaries[::-1] if expected.items() <= summary.items()), None)


def test_plain_subscriber_gets_each_fields_table_in_spad(tmp_path, mosquitto, deploy_settings):
    mosquitto_sub = require_program("mosquitto_sub")
    broker = mosquitto()
    batch_means = {}
    with ExitStack() as stack:
        listener = stack.enter_context(Listener(broker.url))
        stack.enter_context(make_subscriber_process(tmp_path, broker.url))
        for device, field in FIELDS.items():
            write_field(tmp_path / device, *field)
            settings = {
                "deploy": deploy_settings,
                "source": {"flight_end_seconds": 1},
                "input": {"panel_reflectance": 0.5},
                "zones": {"plots": "plots.csv", "crs": "EPSG:4326"},
            }
            profile_path = write_profile(tmp_path / device, broker.url, device=device, model=None, **settings)
            stack.enter_context(run_service(profile_path))
        for device in FIELDS:
            batch_means[device] = compute_batch_means(tmp_path / device)
            wait_until(lambda device=device: find_field_summary(listener, device, ranking=True, map_count=4))
        for device in FIELDS:
            model_path = tmp_path / device / "field.onnx"
            with BreakingLink(broker.port, max_bytes=model_path.stat().st_size, max_break_count=2) as link:
                run_cli("deploy", model_path, mqtt=link.url, device=device)
            assert link.break_count == 2
        for device in FIELDS:
            sha256 = compute_sha256((tmp_path / device / "field.onnx").read_bytes())
            wait_until(
                lambda device=device, sha256=sha256: find_field_summary(
                    listener, device, model_sha256=sha256, complete=True, map_count=4
                )
            )
        arguments = ["-h", "127.0.0.1", "-p", str(broker.port), "-t", "spadmap/v1/+/field/#", "-v", "-W", "2"]
        output = subprocess.run([mosquitto_sub, *arguments], capture_output=True, encoding="utf-8").stdout
    messages = dict(line.split(" ", 1) for line in output.splitlines())
    for device, expected in batch_means.items():
        payloads = [json.loads(payload) for topic, payload in messages.items() if f"/{device}/" in topic]
        (summary,) = [payload for payload in payloads if "state" in payload]  # the ranking is gone
        (table,) = [payload for payload in payloads if "rows" in payload]
        assert summary["unit"] == "SPAD"
        assert table["revision"] == summary["revision"]
        actual = {row["id"]: row["mean"] for row in table["rows"]}
        assert actual == pytest.approx(expected, abs=MAX_DIFFERENCE_SPAD)
