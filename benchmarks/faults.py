"""Every type of fault in one run, in a seeded order, with a real Mosquitto on loopback."""

import math
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from benchmarks.inputs import make_temp_directory, report_missing_dependency
from benchmarks.size import select_size
from edge_runtime.mapping.map_file import MapFile
from tests.support.builders import make_identity_model, read_raster, write_file
from tests.support.fault_injection import add_capture
from tests.support.processes import (
    Listener,
    Mosquitto,
    list_received_maps,
    make_service_process,
    make_subscriber_process,
    mount_tmpfs,
    require_program,
    wait_until,
)

CAPTURE_COUNT = select_size(500, tiny=2)
ROUND_COUNT = select_size(25, tiny=1)
# For each chunk that the proxy forwards.
_DISCONNECT_PROBABILITY = 0.0003
_STALL_PROBABILITY = 0.002
FAULTS = ("service killed", "subscriber killed", "broker restarted", "disk full", "clock jumped")


@contextmanager
def run_unreliable_proxy(port, rng):
    """Yield the URL of a loopback proxy to `port` that stalls and drops connections at random.

    Over TCP, packet loss appears as stalls and, at worst, as a disconnection in the middle of a message.
    """

    def forward_bytes(source, target):
        with suppress(OSError):
            while (data := source.recv(65536)) and (draw := rng.random()) > _DISCONNECT_PROBABILITY:
                time.sleep(0.3 if draw < _STALL_PROBABILITY else 0.001)
                target.sendall(data)
        for endpoint in (source, target):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)

    def accept_connections():
        with suppress(OSError):
            while client_socket := server.accept()[0]:
                try:
                    broker_socket = socket.create_connection(("127.0.0.1", port))
                except OSError:
                    client_socket.close()
                    continue
                for endpoints in ((client_socket, broker_socket), (broker_socket, client_socket)):
                    endpoints[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=forward_bytes, args=endpoints, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield f"mqtt://127.0.0.1:{server.getsockname()[1]}"


def wrap_with_faketime(process, offset_file):
    """Make the wall clock of `process` follow the offset in `offset_file`, with libfaketime. Return `process`."""
    settings = f"FAKETIME_TIMESTAMP_FILE={offset_file}", "FAKETIME_CACHE_DURATION=1", "DONT_FAKE_MONOTONIC=1"
    library = subprocess.check_output(
        [require_program("faketime"), "-m", "-f", "+0", "printenv", "LD_PRELOAD"], text=True
    )
    process.arguments = ["env", f"LD_PRELOAD={library.strip()}", *settings, *process.arguments]
    return process


def _wait_for_map(service, min_number):
    wait_until(lambda: any(int(number) >= min_number for number in re.findall(r": map (\d+),", service.log)))


def benchmark_faults() -> bool:
    """Check that every capture's map arrives complete and exactly once, despite FAULTS."""
    print(f"\n{CAPTURE_COUNT} simulated captures over a link that stalls and breaks, with {ROUND_COUNT} other faults")
    if not shutil.which("faketime"):
        return report_missing_dependency("Debian's faketime")
    try:
        return _check_delivery()
    except pytest.skip.Exception as reason:  # as from `mount_tmpfs` without root
        return report_missing_dependency(str(reason))


def _check_delivery() -> bool:
    rng = random.Random(0)
    started = time.monotonic()
    fault_sequence = rng.sample(FAULTS * math.ceil(ROUND_COUNT / len(FAULTS)), ROUND_COUNT)
    with (
        make_temp_directory() as directory,
        Mosquitto(directory) as broker,
        mount_tmpfs(directory / "disk", select_size(1500, tiny=100)) as disk,
        run_unreliable_proxy(broker.port, random.Random(1)) as url,
    ):
        write_file(make_identity_model("100 * NDRE"), directory / "model.onnx")
        (disk / "state").mkdir()
        (directory / "state").symlink_to(disk / "state")
        clock_path = directory / "clock"
        clock_path.write_text("+0")
        settings = {"mqtt": {"receiver": "office", "detail": "full"}, "map": {"gsd": 0.15, "shade": "none"}}
        with (
            wrap_with_faketime(make_service_process(directory, url, **settings), clock_path) as service,
            wrap_with_faketime(make_subscriber_process(directory, url, name="office"), clock_path) as subscriber,
        ):
            for round_index, fault in enumerate(fault_sequence):
                first_number = round_index * CAPTURE_COUNT // ROUND_COUNT + 1
                for number in range(first_number, (round_index + 1) * CAPTURE_COUNT // ROUND_COUNT + 1):
                    add_capture(directory / "card", number)
                _wait_for_map(service, first_number + rng.randrange(select_size(10, tiny=1)))
                time.sleep(rng.uniform(0, 0.3))
                if fault == "clock jumped":
                    clock_path.write_text(f"{rng.randint(-400, 400):+}d")
                elif fault == "disk full":
                    subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1M"], capture_output=True)
                    time.sleep(2)
                    (disk / "filler").unlink()
                else:
                    process = {"service killed": service, "subscriber killed": subscriber, "broker restarted": broker}[
                        fault
                    ]
                    process.kill()
                    process.start()
            with Listener(broker.url) as listener:
                wait_until(lambda: len(list_received_maps(directory)) >= CAPTURE_COUNT, 600)
                listener.wait_for_status(lambda status: not status["undelivered"] and not status["waiting"])
        summaries = {path: MapFile.open(path).summary for path in list_received_maps(directory)}
        sources = Counter(summary.source for summary in summaries.values())
        # A full disk makes the device discard what was delivered, so each map is compared with its own summary.
        for path, summary in summaries.items():
            assert summary.reduction == 1
            assert np.isclose(np.nanmean(read_raster(path)[0]), summary.mean, rtol=0.02)
            assert np.isfinite(read_raster(path)[0]).sum() > 0.98 * np.isfinite(read_raster(max(summaries))[0]).sum()
        seconds = time.monotonic() - started
        print(f"  {len(sources)} arrived whole, {sources.total() - len(sources)} doubled, in {seconds:.0f} s")
        return len(sources) == sources.total() == CAPTURE_COUNT and "Traceback" not in service.log + subscriber.log
