"""Sends captures through the service while the service, the broker and the subscriber are killed and restarted."""

import random
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.tiles import Quantisation
from tests.support.builders import make_forest_model, read_raster, write_file
from tests.support.cameras import CaptureSpec, write_dji_capture
from tests.support.processes import (
    Listener,
    Mosquitto,
    list_received_maps,
    make_service_process,
    make_subscriber_process,
    wait_until,
)


@cache
def _render_template_capture():
    """Return the content of each band file of one simulated capture, by file name suffix."""
    with tempfile.TemporaryDirectory() as directory:
        return {
            path.name.partition("_MS_")[2]: path.read_bytes()
            for path in write_dji_capture(Path(directory), CaptureSpec(100_000))
        }


def add_capture(card_directory, number):
    """Write a copy of the template capture with the id and name of `number`, and return its paths."""
    paths = [card_directory / f"DJI_{number:04}_MS_{suffix}" for suffix in _render_template_capture()]
    for path, content in zip(paths, _render_template_capture().values(), strict=True):
        path.write_bytes(content.replace(b"capture100000", b"capture%d" % (100_000 + number)))
    return paths


def inject_faults(directory, capture_count, kill_count, restart_count):
    """Assert that `capture_count` captures each arrive once, despite service kills and broker restarts."""
    rng = random.Random(0)
    write_file(make_forest_model("NDRE", "GCI"), directory / "model.onnx")
    with (
        Mosquitto(directory) as broker,
        make_service_process(directory, broker.url, mqtt={"receiver": "office", "detail": "full"}) as service,
        make_subscriber_process(directory, broker.url, name="office", full=True) as subscriber,
    ):
        subscriber.wait_for_log("listening")
        for round_index, numbers in enumerate(np.array_split(range(1, capture_count + 1), kill_count)):
            map_count = service.log.count(": map ")
            for number in numbers.tolist():
                add_capture(directory / "card", number)
            # Kill the service while captures are pending, at a different stage in each round.
            service.wait_for_log(": map ", min(map_count + max(1, len(numbers) - 2), numbers[0] + len(numbers) // 2))
            time.sleep(rng.uniform(0, 0.3))
            if round_index * restart_count // kill_count != (round_index + 1) * restart_count // kill_count:
                broker.restart()
            service.kill()
            service.start()
            if round_index == kill_count // 4:
                subscriber.kill()
            if round_index == kill_count // 2:
                subscriber.start()
        with Listener(broker.url) as listener:
            wait_until(lambda: len(list_received_maps(directory)) == capture_count, 180 + capture_count)
            listener.wait_for_status(
                lambda status: status["held"] == [[1, capture_count]] and status["undelivered"] == 0
            )
    sources = sorted(MapFile.open(path).summary.source for path in list_received_maps(directory))
    assert sources == [f"DJI_{number:04}" for number in range(1, capture_count + 1)]
    assert_received_maps_match(directory)
    assert "Traceback" not in service.log + subscriber.log


def assert_received_maps_match(directory):
    """Assert that every map of the service was received, equal to within half a quantisation step."""
    sent_paths = sorted((directory / "state" / "maps").glob("*.tif"))
    assert [path.name for path in list_received_maps(directory)] == [path.name for path in sent_paths]
    for sent_path, received_path in zip(sent_paths, list_received_maps(directory), strict=True):
        step = Quantisation.from_summary(MapFile.open(sent_path).summary).step
        np.testing.assert_allclose(read_raster(received_path), read_raster(sent_path), rtol=1e-6, atol=step / 2)
