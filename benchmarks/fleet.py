"""One receiver under a fleet of simulated devices: `python -m benchmarks.fleet --help`.

Every device replays the same prepared flight, so the load generator needs little CPU time. A map has the size of a
Mavic 3M frame's coarse copy from about 40 m, with its 6 m plots and the corrections of earlier maps.
"""

import re
import time
from pathlib import Path
from urllib.request import urlopen

import click
import numpy as np
import shapely
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.inputs import make_temp_directory
from benchmarks.size import select_size
from edge_runtime.mqtt.broker import Broker
from tests.support.corrected_maps import TIED_SUMMARY_FIELDS, MapSpec, make_shifts
from tests.support.processes import Mosquitto, make_subscriber_process, wait_until
from tests.support.replay import ReplayDevice, prepare_messages

DEVICE_COUNT = select_size(50, tiny=2)
MAP_COUNT = select_size(60, tiny=3)  # of each device
INTERVAL_SECONDS = select_size(5.0, tiny=0.2)  # between a device's maps; at 5 s they take over 200 kbit/s
MAX_LAG_SECONDS = 10  # from the last map's being sent to its being written
MAX_MEMORY_MB = 1000
_FRAME_SHAPE = (122, 162)
_PIXEL_SIZE_METRES = 0.3
_LINE_LENGTH = 20  # captures
_CAPTURE_SPACING_METRES = 8  # about 80 % forward overlap
_LINE_SPACING_METRES = 15  # about 70 % side overlap
_PLOT_SIZE_METRES = 6
_CORRECTION_COUNT = 8  # in each map


def prepare_flight(directory: Path, map_count: int) -> list[list[tuple[str, bytes]]]:
    """Return the messages of each map of a flight along parallel lines."""
    rng = np.random.default_rng(0)

    def compute_canopy(positions: np.ndarray) -> np.ndarray:
        return 40 + 5 * np.sin(positions.real / 9) * np.cos(positions.imag / 13) + rng.normal(0, 1, positions.shape)

    specs = []
    messages = []
    for index in range(map_count):
        line, step = divmod(index, _LINE_LENGTH)
        north = _CAPTURE_SPACING_METRES * (_LINE_LENGTH - 1 - step if line % 2 else step)
        summary_fields = TIED_SUMMARY_FIELDS | {"minimum": 20, "p02": 33, "mean": 40, "p98": 47, "maximum": 60}
        centre = complex(_LINE_SPACING_METRES * line, north)
        spec = MapSpec(index, centre, _FRAME_SHAPE, summary_fields=summary_fields, pixel_size=_PIXEL_SIZE_METRES)
        spec.shifts = make_shifts(0.3, index)
        corrections = [earlier.build_correction(number=index) for earlier in specs[-_CORRECTION_COUNT:]]
        specs.append(spec)
        map_file = spec.write_map_file(directory, compute_canopy, corrections)
        messages.append(prepare_messages(map_file, _make_plots(centre), index + 1))
    return messages


def _make_plots(centre: complex) -> dict[str, shapely.Geometry]:
    """Return the cells of the plot grid around `centre`."""
    size = _PLOT_SIZE_METRES
    radius = round(max(_FRAME_SHAPE) * _PIXEL_SIZE_METRES / size)
    columns, rows = (
        range(int(middle // size) - radius, int(middle // size) + radius) for middle in (centre.real, centre.imag)
    )
    return {
        f"P{column}_{row}": shapely.box(size * column, size * row, size * (column + 1), size * (row + 1))
        for column in columns
        for row in rows
    }


def _sum_metric(page_url: str, name: str, **labels: str) -> float:
    with urlopen(f"{page_url}/metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def _replay_flight(devices: list[ReplayDevice], flight: list[list[tuple[str, bytes]]], interval_seconds: float) -> None:
    """Send each map from every device, with the devices spread evenly over `interval_seconds`."""
    started_at = time.monotonic()
    for map_index, messages in enumerate(flight):
        for device_index, device in enumerate(devices):
            due_at = started_at + interval_seconds * (map_index + device_index / len(devices))
            time.sleep(max(due_at - time.monotonic(), 0))
            device.send_messages(messages)
            device.send_status(has_ended=map_index == len(flight) - 1)


def benchmark_fleet(
    device_count: int = DEVICE_COUNT, map_count: int = MAP_COUNT, interval_seconds: float = INTERVAL_SECONDS
) -> bool:
    """Check that one receiver writes the maps of `device_count` devices as they arrive, in bounded memory."""
    print(f"\nOne receiver, {device_count} simulated devices, {map_count} maps from each, {interval_seconds:g} s apart")
    total_count = device_count * map_count
    with make_temp_directory() as directory:
        flight = prepare_flight(directory / "prepared", map_count)
        # A replay ignores flow control, so the broker's queue takes the place of the devices' outboxes.
        with (
            Mosquitto(directory, "max_queued_messages 0") as broker,
            make_subscriber_process(directory, broker.url, serve=0) as receiver,
        ):
            receiver.wait_for_log("listening")
            page_url = re.findall(r"http://127\.0\.0\.1:\d+", receiver.log)[0]
            client = Broker(url=broker.url).create_client()
            Broker(url=broker.url).connect_client(client)
            client.loop_start()
            initial_cpu_seconds = receiver.read_cpu_seconds()
            _replay_flight(
                [ReplayDevice(client, f"drone-{index}") for index in range(device_count)], flight, interval_seconds
            )
            sent_at = time.monotonic()
            timeout_seconds = 60 + total_count
            wait_until(lambda: receiver.log.count(".tif\n") >= total_count, timeout_seconds)
            lag_seconds = time.monotonic() - sent_at
            wait_until(lambda: receiver.log.count("has finished") >= device_count, timeout_seconds)
            finish_seconds = time.monotonic() - sent_at
            cpu_seconds = receiver.read_cpu_seconds() - initial_cpu_seconds
            peak_megabytes = receiver.read_memory_megabytes("VmHWM")
            complete_count = _sum_metric(page_url, "spadmap_fields", state="complete")
            update_count = _sum_metric(page_url, "spadmap_field_updates_total")
            update_seconds = _sum_metric(page_url, "spadmap_field_update_seconds_total")
            client.disconnect()
            client.loop_stop()
    map_bytes = np.mean([sum(len(payload) for _, payload in messages) for messages in flight])
    print(f"  {total_count} maps of {map_bytes / 1000:.0f} kB, at {device_count / interval_seconds:.1f} a second")
    print(f"  the last map was written {lag_seconds:.1f} s after it was sent (target {MAX_LAG_SECONDS} s)")
    print(f"  {complete_count:.0f} of {device_count} flights were complete {finish_seconds:.0f} s after it was sent")
    print(
        f"  {cpu_seconds / total_count:.3f} CPU s a map; {update_count:.0f} field updates took {update_seconds:.0f} s"
    )
    print(f"  peak memory {peak_megabytes:.0f} MB (target {MAX_MEMORY_MB} MB)")
    return lag_seconds <= MAX_LAG_SECONDS and peak_megabytes <= MAX_MEMORY_MB and complete_count == device_count


@click.command()
@click.option("--devices", type=click.IntRange(1), default=DEVICE_COUNT, show_default=True)
@click.option("--maps", type=click.IntRange(2), default=MAP_COUNT, show_default=True, help="For each device.")
@click.option("--interval", type=click.FloatRange(0, min_open=True), default=INTERVAL_SECONDS, show_default=True)
def main(devices: int, maps: int, interval: float) -> None:
    """Measure one receiver. The exit status is 1 if it does not keep up."""
    raise SystemExit(0 if benchmark_fleet(devices, maps, interval) else 1)


if __name__ == "__main__":
    main()
