"""The service over a slow link and through long flights, with a real Mosquitto on loopback."""

import socket
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from benchmarks.size import select_size
from edge_runtime.mapping.corrections import read_corrections
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.sensors.cameras.registry import CAMERAS
from tests.support.builders import make_forest_model, make_identity_model, write_file
from tests.support.cameras import CaptureSpec, make_panel_capture_spec, write_micasense_capture
from tests.support.fault_injection import add_capture
from tests.support.flights import measure_max_position_error, run_service_and_subscriber, wait_for_field_map
from tests.support.processes import Listener, Mosquitto, make_service_process, wait_until

LINK_BYTES_PER_SECOND = 12_500
LINK_CAPTURE_COUNT = select_size(12, tiny=2)
MEMORY_BATCH_COUNT = select_size(10, tiny=2)
MEMORY_BATCH_SIZE = select_size(100, tiny=2)
FLIGHT_BATCH_COUNT = select_size(6, tiny=3)
FLIGHT_BATCH_SIZE = select_size(50, tiny=2)


@contextmanager
def run_throttled_proxy(port):
    """Yield the URL of a loopback proxy to `port` that forwards LINK_BYTES_PER_SECOND in each direction."""

    def forward_bytes(source, target):
        with suppress(OSError):
            while data := source.recv(1250):
                time.sleep(len(data) / LINK_BYTES_PER_SECOND)
                target.sendall(data)

    def accept_connection():
        client_socket = server.accept()[0]
        broker_socket = socket.create_connection(("127.0.0.1", port))
        for endpoints in ((client_socket, broker_socket), (broker_socket, client_socket)):
            threading.Thread(target=forward_bytes, args=endpoints, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept_connection, daemon=True).start()
        yield f"mqtt://127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def set_up_broker_and_model():
    """Yield a temporary directory that contains model.onnx, and a running broker."""
    with tempfile.TemporaryDirectory() as name, Mosquitto(Path(name)) as broker:
        write_file(make_forest_model("NDRE", "GCI"), Path(name, "model.onnx"))
        yield Path(name), broker


def benchmark_link() -> bool:
    """Check that a summary arrives within 3 s over a slow link, ahead of the backlog of tiles."""
    print("\nOver 100 kbit/s with a backlog of tiles: seconds from a map's being computed to its summary's arrival")
    delays = []
    with (
        set_up_broker_and_model() as (directory, broker),
        run_throttled_proxy(broker.port) as url,
        Listener(broker.url) as listener,
        make_service_process(directory, url, mqtt={"detail": "full"}),
    ):
        for number in range(1, LINK_CAPTURE_COUNT + 1):
            add_capture(directory / "card", number)
            summary = wait_until(lambda n=number: listener.get_json_payloads("/summary")[n - 1 :])[0]
            delays.append(time.time() - (directory / "state/maps" / f"{summary['id']}.tif").stat().st_mtime)
            time.sleep(0.4 * number)
        backlog = listener.get_json_payloads("/status")[-1]["backlog"]
    print(f"  at most {max(delays[1:]):.1f} s over {len(delays) - 1} captures, with {backlog} messages still waiting")
    return max(delays[1:]) <= 3


def benchmark_memory() -> bool:
    """Check that the service's memory does not grow over many captures."""
    capture_count = MEMORY_BATCH_COUNT * MEMORY_BATCH_SIZE
    print(f"\nThe service's resident memory over {capture_count:,} simulated captures, on a 200 MB disk budget")
    megabytes_by_key = {"VmRSS": [], "VmHWM": []}
    with (
        set_up_broker_and_model() as (directory, broker),
        make_service_process(directory, broker.url, disk_budget_mb=200, mqtt={"delivery": "broker"}) as service,
    ):
        for start in range(0, capture_count, MEMORY_BATCH_SIZE):
            numbers = range(start + 1, start + MEMORY_BATCH_SIZE + 1)
            paths = [path for number in numbers for path in add_capture(directory / "card", number)]
            service.wait_for_log(f": map {numbers[-1]},")
            time.sleep(select_size(3, tiny=0))  # until it has ended the batch and is idle
            for key, series in megabytes_by_key.items():
                series.append(service.read_memory_megabytes(key))
            for path in paths:
                path.unlink()
    for label, series in zip(("idle", "peak so far"), megabytes_by_key.values(), strict=True):
        print(f"  MB after each {MEMORY_BATCH_SIZE}, {label}:", *map(round, series))
    half = MEMORY_BATCH_COUNT // 2
    return all(max(series[half:]) < 1.05 * max(series[:half]) for series in megabytes_by_key.values())


def benchmark_long_flight() -> bool:
    """Check the field map's position error over a long flight, and that CPU time and memory stay level."""
    capture_count = FLIGHT_BATCH_COUNT * FLIGHT_BATCH_SIZE
    print(f"\nA simulated flight of {capture_count} captures with compass and GPS errors, by {FLIGHT_BATCH_SIZE}:")
    rng = np.random.default_rng(0)
    seconds = []
    megabytes = []
    with set_up_broker_and_model() as (directory, broker):
        write_file(make_identity_model("100 * nir", bands=CAMERAS["rededge"], unit="%"), directory / "model.onnx")
        write_micasense_capture(directory / "card", make_panel_capture_spec(code="RP02-1234567-SC"))
        profile = {"input": {"panel_reflectance": 0.5, "height": 40}, "map": {"mask": "none", "support": "0"}}
        with run_service_and_subscriber(directory, broker.url, **profile) as (subscriber, service):
            for start in range(0, capture_count, FLIGHT_BATCH_SIZE):
                stop = start + FLIGHT_BATCH_SIZE
                for number in range(start, stop):
                    line, step = divmod(number, 25)
                    north = (7 * step - 84) * (-1) ** line
                    errors = rng.normal(0, 1, 3)
                    tag_errors = {"gps_error": errors[:2], "yaw_error": 15 + 3 * errors[2]}
                    capture_spec = CaptureSpec(
                        number + 1, 14 * line - 77, north, yaw=180 * (line % 2), seconds=2 * number, **tag_errors
                    )
                    write_micasense_capture(directory / "waiting", capture_spec)
                started = service.read_cpu_seconds()
                (directory / "waiting").rename(directory / "card" / str(start))
                service.wait_for_log(f": map {stop},")
                seconds.append((service.read_cpu_seconds() - started) / FLIGHT_BATCH_SIZE)
                field_map = wait_for_field_map(directory, stop)
                megabytes.append([process.read_memory_megabytes("VmRSS") for process in (service, subscriber)])
                service_megabytes, receiver_megabytes = megabytes[-1]
                memory_text = f"service {service_megabytes:.0f} MB, receiver {receiver_megabytes:.0f} MB"
                print(f"  {seconds[-1]:.2f} CPU s each; {memory_text}", flush=True)
        corrections = [read_corrections(MapFile.open(path)) for path in directory.glob("state/maps/*.tif")]
        error = measure_max_position_error(field_map)
        mean_correction_count = np.mean(list(map(len, corrections)))
        print(f"  {mean_correction_count:.1f} corrections with each map; the field map is {error:.2f} m off at most")
    # The service caches 100 captures, so the third batch is the first at its steady state.
    return error <= 1 and seconds[-1] < 1.15 * seconds[2] and all(np.divide(megabytes[-1], megabytes[2]) < 1.1)
