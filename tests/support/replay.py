"""A device that replays prepared messages, so that a receiver is tested without mapping any image."""

import inspect
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import shapely
from affine import Affine
from paho.mqtt import publish

from edge_runtime import __version__
from edge_runtime.core.geodesy import apply_affine
from edge_runtime.mqtt.control import Serial, Status
from edge_runtime.mqtt.messages import iter_map_messages
from edge_runtime.mqtt.topics import TOPIC_ROOT, build_device_topic, split_topic
from edge_runtime.mqtt.zones import PlotOutline
from edge_runtime.zones.zonal_statistics import Zone, ZoneSettings, compute_zone_rows
from tests.support.corrected_maps import ORIGIN, TIED_SUMMARY_FIELDS, MapSpec, convert_to_degrees
from tests.support.processes import TIMEOUT_SECONDS, require_program, wait_until

OUTBOX = "outbox-1"
PLOTS = {"west": shapely.box(-4, -2, 0, 2), "=east": shapely.box(8, -2, 12, 2)}


def prepare_messages(map_file, plots, sequence, replaces=None):
    """Return the (subtopic, payload) pairs of a map. `plots` has each plot's polygon by id, in metres from ORIGIN."""
    to_pixels = ~map_file.grid.transform @ Affine.translation(ORIGIN.real, ORIGIN.imag)
    zones = [Zone(plot_id, apply_affine(shape, to_pixels)) for plot_id, shape in plots.items()]
    extent = shapely.box(0, 0, *map_file.grid.shape[::-1])
    zones = [zone for zone in zones if zone.outline.intersects(extent)]
    rows = [row for row in compute_zone_rows(map_file, zones, ZoneSettings()) if row.on_map]
    outlines = [
        PlotOutline(id=zone.id, wkt=shapely.to_wkt(convert_to_degrees(plots[zone.id]), 7), role="plot")
        for zone in zones
        if map_file.summary.placement
    ]
    serial = Serial(outbox=OUTBOX, sequence=sequence, replaces=replaces)
    messages = iter_map_messages(map_file, rows, "any", ["full"], serial, outlines)
    return [(split_topic(message.topic)[1], message.payload) for message in messages]


class ReplayDevice:
    """Publishes under the device name `name` through `client`, a paho client whose loop is running."""

    def __init__(self, client, name="drone"):
        self._client = client
        self.name = name
        self.map_count = 0

    def send_messages(self, messages):
        """Publish one map's result of `prepare_messages`, whose sequence number must be `map_count` + 1."""
        self.map_count += 1
        for subtopic, payload in messages:
            self._client.publish(build_device_topic(self.name, subtopic), payload, qos=1)

    def send_flight(self, flight):
        """Publish the result of `prepare_flight`."""
        for messages in flight:
            self.send_messages(messages)

    def send_status(self, *, has_ended=False, **overrides):
        """Publish a status that holds every map that was sent."""
        fields = {
            "state": "online",
            "version": __version__,
            "outbox": OUTBOX,
            "held": [(1, self.map_count)] if self.map_count else [],
            "ended_sequence": self.map_count if has_ended else None,
        }
        payload = Status(**fields | overrides).model_dump_json(exclude_unset=True)
        self._client.publish(build_device_topic(self.name, "status"), payload, qos=1, retain=True)


def prepare_flight(directory, model="a", frame_count=3, replaces=None, first_sequence=1, plots=PLOTS):
    """Return the messages of each map of a short flight. Model "a" gives a ranking of 1.3, and others 40 SPAD.

    The maps' ids are ``<model>-<index>``, and they replace those of the model `replaces`.
    """
    flight = []
    for index in range(frame_count):
        map_file = write_frame(directory, model, index)
        flight.append(prepare_messages(map_file, plots, first_sequence + index, replaces and f"{replaces}-{index}"))
    return flight


def write_frame(directory, model, index, **summary_fields):
    """Write the map of the capture `index` by `model`; see `prepare_flight`."""
    value = 1.3 if model == "a" else 40
    fields = {"id": f"{model}-{index}", "model_sha256": model * 64, "minimum": 0, "p02": 0, "p98": value}
    fields |= {"maximum": 2 * value, "mean": value}
    if model == "a":
        fields |= {"ranking": True, "unit": "", "target": "relative chlorophyll"}
    spec = MapSpec(index, 6 * index, (40, 60), summary_fields=TIED_SUMMARY_FIELDS | fields | summary_fields)
    return spec.write_map_file(directory, value)


def run_until(receiver, condition):
    """Run the loop of `receiver` until `condition()` is true, and return that value."""

    def run_step():
        receiver.process_next()
        return condition()

    return wait_until(
        run_step, 90, lambda: f"{inspect.getsource(condition)}errors: {receiver.subscriber.errors.messages}"
    )


def read_retained_fields(broker):
    """Return the JSON of each retained field message that a new mosquitto_sub gets, by topic after the root."""
    # --retained-only exits at the first live message, so a client that sends some marks the end.
    address = ["-h", "127.0.0.1", "-p", str(broker.port), "-q", "1"]
    filters = ["-t", f"{TOPIC_ROOT}/+/field/#", "-t", "end"]
    command = [require_program("mosquitto_sub"), *address, *filters, "-v", "--retained-only"]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(subprocess.run, command, capture_output=True, check=True, timeout=TIMEOUT_SECONDS)
        while not wait([future], 0.05).done:
            publish.single("end", "end", qos=1, hostname="127.0.0.1", port=broker.port)
    lines = (line.partition(" ") for line in future.result().stdout.decode().splitlines())
    return {topic.removeprefix(f"{TOPIC_ROOT}/"): json.loads(payload) for topic, _, payload in lines}
