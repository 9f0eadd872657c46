"""Flights through the real service, broker and subscriber, and a mock autopilot on loopback."""

import shutil
import struct
from contextlib import contextmanager

import cv2
import numpy as np
import shapely
from pymavlink.dialects.v20 import common as mavlink

from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.core.windows import Window
from edge_runtime.field.change.coregistration import coregister_map
from edge_runtime.mapping.map_file import MapFile
from spadmap import zone_table
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.cameras import FLIGHT_START_TIME, CaptureSpec, compute_true_reflectance
from tests.support.light import RANKING_SCALE, VINEYARD_DIRECTORY, write_vineyard_map
from tests.support.processes import list_received_maps, make_service_process, make_subscriber_process, wait_until

_BOOT_SECONDS = 600  # the autopilot's uptime at FLIGHT_START_TIME
_SUBSECOND_OFFSET = 0.173676  # the simulated RedEdge's SubSecTime


@contextmanager
def run_service_and_subscriber(directory, url, **profile):
    """Start a subscriber and a service as processes, and yield them in that order."""
    with (
        make_subscriber_process(directory, url, serve=0) as subscriber,
        make_service_process(directory, url, **profile) as service,
    ):
        subscriber.wait_for_log("listening")
        yield subscriber, service


def wait_for_field_map(directory, map_count):
    """Wait until the receiver's field map is blended from `map_count` maps, and return it."""

    def find_field_map():
        for path in directory.glob("received/drone/mosaics/*.tif"):
            field_map = MapFile.open(path)
            if field_map.summary.notes[-1].endswith(f"from {map_count} maps"):
                return field_map
        return None

    return wait_until(find_field_map)


def measure_max_position_error(map_file, patch_size_metres=12):
    """Return the largest offset in metres between a square patch of a NIR map and the simulated ground."""
    values = map_file.read()[0]
    patch_size = round(patch_size_metres / map_file.grid.pixel_size)
    height, width = values.shape
    padded_window = Window(-patch_size, height + patch_size, -patch_size, width + patch_size)
    truth = compute_true_reflectance(map_file.grid.crop_to_window(padded_window), [850])[0].astype(np.float32)
    errors = []
    for row, column in np.ndindex(height // patch_size, width // patch_size):
        patch = values[row * patch_size : (row + 1) * patch_size, column * patch_size : (column + 1) * patch_size]
        if np.isfinite(patch).all():
            *_, (match_x, match_y) = cv2.minMaxLoc(cv2.matchTemplate(truth, patch, cv2.TM_CCOEFF_NORMED))
            offset_pixels = np.hypot(match_x - (column + 1) * patch_size, match_y - (row + 1) * patch_size)
            errors.append(offset_pixels * map_file.grid.pixel_size)
    return max(errors)


def iter_autopilot_messages(start, stop, speed=6.0, yaw=0.0):
    """Yield (UTC microseconds, MAVLink packet) at 5 Hz, from `start` to `stop` seconds after FLIGHT_START_TIME.

    The drone flies north at `speed` m/s, and passes the origin 3 s after FLIGHT_START_TIME.
    """
    sender = mavlink.MAVLink(None, 7, 1)
    for seconds in np.arange(start, stop, 0.2) + 0.07:
        boot_milliseconds = round(1000 * (_BOOT_SECONDS + seconds))
        utc_microseconds = round(1e6 * (FLIGHT_START_TIME.timestamp() + seconds))
        latitude, longitude = (
            round(1e7 * degrees) for degrees in CaptureSpec(north=speed * (seconds + _SUBSECOND_OFFSET - 3)).position
        )
        for message in (
            sender.heartbeat_encode(2, 3, 0, 0, 4),
            sender.system_time_encode(utc_microseconds, boot_milliseconds),
            sender.global_position_int_encode(boot_milliseconds, latitude, longitude, 140_000, 40_000, 0, 0, 0, 0),
            sender.attitude_encode(boot_milliseconds, 0, 0, np.radians(yaw), 0, 0, 0),
        ):
            yield utc_microseconds, message.pack(sender)


def write_tlog(path, messages):
    """Write `messages` as a telemetry log whose recorder's clock is 17 s fast, and return `path`."""
    path.write_bytes(
        b"".join(struct.pack(">Q", utc_microseconds + 17_000_000) + packet for utc_microseconds, packet in messages)
    )
    return path


def compare_vineyard_field_map(directory, url, detail="coarse"):
    """Compare the receiver's field map of the real vineyard with `spadmap map` of its directory, over 6 m plots.

    Return their offset in metres, the RMS difference of the plot means, the batch map's repeat SD, and the rows of the
    receiver's zone table.
    """
    batch_map = write_vineyard_map(directory / "whole.tif")
    plot_size = 6 / batch_map.grid.pixel_size
    squares = [
        shapely.box(x, y, x + plot_size, y + plot_size)
        for x in np.arange(0, batch_map.grid.shape[1], plot_size)
        for y in np.arange(0, batch_map.grid.shape[0], plot_size)
    ]
    plots_path = write_rows(
        directory / "plots.csv",
        ["id", "wkt"],
        enumerate(shapely.to_wkt(convert_shapes_to_degrees(squares, batch_map.grid))),
    )
    profile = {
        "input": {"panel_reflectance": 0.5},
        "zones": {"plots": str(plots_path), "crs": "EPSG:4326"},
        "mqtt": {"detail": detail},
    }
    with run_service_and_subscriber(directory, url, model=None, **profile):
        for count, number in enumerate([0, 8, 9, 10, 11]):
            for path in VINEYARD_DIRECTORY.glob(f"IMG_{number:04}_*"):
                shutil.copy(path, directory / "card")
            wait_until(lambda count=count: len(list_received_maps(directory)) == count)
        field_map = wait_for_field_map(directory, 4)
        table_path = field_map.path.with_suffix(".zones.csv")
        wait_until(lambda: any(row["looks"] == "4" for row in read_rows(table_path)))
        rows = read_rows(table_path)
    expected = {
        row.id: row.mean
        for row in zone_table(batch_map, plots_path, crs="EPSG:4326")
        if row.on_map > 0.99 and row.cover > 0.1
    }
    means = dict(zip([row["id"] for row in rows], get_float_column(rows, "mean"), strict=True))
    differences = np.array([means[name] - mean for name, mean in expected.items()])
    return (
        coregister_map(field_map, batch_map)[1],
        RANKING_SCALE * np.sqrt(np.mean(differences**2)),
        RANKING_SCALE * batch_map.summary.repeat_sd,
        rows,
    )
