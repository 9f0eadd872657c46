"""The demo's flight: the device service and a receiver in one process, with an incremental field map."""

import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from edge_runtime.core.errors import DeliveryError
from edge_runtime.core.strict_model import validate_model
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.broker import Broker
from edge_runtime.receiver.map_index import MapIndex
from edge_runtime.receiver.subscriber import Subscriber
from edge_runtime.service.profile import Profile
from edge_runtime.service.service import Service
from trainer.simulation.flight import simulate_flight
from trainer.simulation.orchard import simulate_orchard

FLIGHT_DEVICE_NAME = "demo-drone"
_RECEIVE_TIMEOUT_SECONDS = 180


def run_demo_flight(
    output_directory: Path, broker: Broker, subscriber: Subscriber, map_index: MapIndex
) -> Iterator[tuple[int, MapFile]]:
    """Simulate a flight over the orchard, and map it through the device service and `broker`.

    Yields (capture_count, field_map) each time that `map_index` updates the field map.
    """
    device_directory = output_directory / FLIGHT_DEVICE_NAME
    card_directory = device_directory / "card"
    shutil.rmtree(device_directory, ignore_errors=True)
    card_directory.mkdir(parents=True)
    settings = {
        "device": FLIGHT_DEVICE_NAME,
        "state": device_directory / "state",
        "source": {"folder": card_directory, "settle_seconds": 0.3},
        "zones": {"plots": output_directory / "trees.csv"},
        "mqtt": {"url": str(broker), "version": broker.version},
    }
    stop_event = threading.Event()
    service_thread = threading.Thread(target=Service(validate_model(Profile, settings)).run, args=[stop_event])
    service_thread.start()
    try:
        for capture_count in simulate_flight(simulate_orchard().scene, card_directory):
            received = next(filter(None, subscriber.iter_received_maps(_RECEIVE_TIMEOUT_SECONDS)), None)
            if not received:
                raise DeliveryError(
                    f"the map of capture {capture_count} was not received from the embedded broker "
                    f"within {_RECEIVE_TIMEOUT_SECONDS} s"
                )
            map_index.add_map(received.device, received.map_file)
            for field_map in map_index.update_field_maps():
                yield capture_count, field_map
    finally:
        stop_event.set()
        service_thread.join()
