"""Receives maps from a broker, acknowledges them, and requests the missing ones."""

import hashlib
import logging
import queue
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from edge_runtime.core.clock import Clock
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import DeliveryError, SpadmapError, UnreachableError
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.connection import Connection
from edge_runtime.mqtt.control import MAX_CONTROL_BYTES, Detail, Ping, Pong, Receipt, Request, Status
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES, MapTopic, build_device_topic, split_topic
from edge_runtime.receiver.assembler import Assembler, ReceivedMap
from edge_runtime.receiver.name_conflicts import NameConflictDetector
from edge_runtime.receiver.receipt_log import ReceiptLog
from edge_runtime.receiver.retransmission import RetransmissionScheduler

log = logging.getLogger(__name__)

MAX_DEVICE_COUNT = 200
_RECONNECT_SECONDS = 1
_RETRANSMISSION_CHECK_SECONDS = 1
_PROBE_SECONDS = 4
_IDLE_WAIT_SECONDS = 0.2
_MAX_OUTGOING_COUNT = 10 * MAX_DEVICE_COUNT


class Subscriber:
    """Receives the maps of `devices`, or of all devices, into `output_directory`. Use it as a context manager.

    The network thread only stores messages, because assembling maps there would let the broker's queue overflow.
    Receipts carry `receiver_name`. If `detail` is "full", every coarse map is requested in full detail.
    """

    def __init__(
        self,
        broker: Broker,
        output_directory: Path,
        devices: Sequence[str] = (),
        receiver_name: str = "receiver",
        detail: Detail | None = None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._clock = clock
        self.statuses: dict[str, Status] = {}
        self.last_seen_at: dict[str, float] = {}  # the monotonic time of each device's last message
        self.broker_last_seen_at: float | None = None
        self.status_times: dict[str, float] = {}  # on `clock`, of each device's last status that was not retained
        self.named_receivers: dict[str, str | None] = {}  # by device; a will does not repeat the name
        self.name_conflicts = NameConflictDetector(clock)
        self.is_connected = False
        self.errors = ErrorRegistry()
        self._broker = broker
        self._receiver_name = receiver_name
        self._detail = detail
        self._devices = devices
        device_filters = sorted(set(devices)) or ["+"]
        self._topic_filters = [
            build_device_topic(device, subtopic) for device in device_filters for subtopic in ("map/#", "status")
        ]
        self._ping_filters = [build_device_topic(device, "ping") for device in device_filters]
        # The client id is stable across restarts, to resume the session, and unique to this subscriber.
        identity = socket.gethostname(), output_directory.absolute(), ",".join(sorted(set(devices))) or None
        digest = hashlib.sha256(ascii(identity).encode()).hexdigest()
        self.client_id = f"spadmap-{receiver_name}-{digest[:6]}"
        self._assembler = Assembler(output_directory)
        self._receipt_log = ReceiptLog(output_directory)
        self._candidates: OrderedDict[MapTopic, None] = OrderedDict.fromkeys(self._list_incomplete_topics())
        self._outgoing: queue.Queue[tuple[str, StrictModel]] = queue.Queue(_MAX_OUTGOING_COUNT)
        self._scheduler = RetransmissionScheduler(self._assembler, self._receipt_log, receiver_name, detail, clock)
        self._candidates_lock = threading.Lock()
        self._stop_event = threading.Event()
        self._wake_event = threading.Event()

    def __enter__(self) -> Subscriber:
        """Subscribe, and start the network thread. If the broker is unreachable, that thread keeps trying."""
        try:
            connection = self._open_connection()
        except UnreachableError as error:
            connection = None
            self.errors.report_error("broker", error)
        self.is_connected = connection is not None
        self._thread = threading.Thread(target=self._run_network_loop, args=[connection], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        for topic in self._list_incomplete_topics():
            log.warning("map %s from %s is not yet whole", topic.map_id, topic.device)

    def iter_received_maps(self, timeout_seconds: float | None = None) -> Iterator[ReceivedMap | None]:
        """Yield each new map once it is assembled, and None about once a second, until `timeout_seconds` pass."""
        started_at = checked_at = self._clock()
        while timeout_seconds is None or self._clock() < started_at + timeout_seconds:
            self._wake_event.clear()
            if self._candidates:
                with self._candidates_lock:
                    topic, _ = self._candidates.popitem(last=False)
                received_map = self._assemble_and_confirm(topic)
                if received_map and received_map.is_new:
                    yield received_map
            else:
                self._wake_event.wait(_IDLE_WAIT_SECONDS)
            if self._clock() > checked_at + _RETRANSMISSION_CHECK_SECONDS:
                self._send_due_messages()
                checked_at = self._clock()
                yield None

    @property
    def backlog_count(self) -> int:
        """The number of maps whose messages are stored, and that wait to be assembled."""
        return len(self._candidates)

    def get_backlog_devices(self) -> set[str]:
        """Return the devices that have a map which waits to be assembled."""
        with self._candidates_lock:
            return {topic.device for topic in self._candidates}

    def get_received_sequences(self, device: str, status: Status) -> Set[int]:
        """Return the sequence numbers of the maps in `status` that have arrived, in any detail."""
        return self._receipt_log.get_received_sequences(device, status, full_only=False)

    def _list_incomplete_topics(self) -> list[MapTopic]:
        return [topic for device in self._devices or ["*"] for topic in self._assembler.list_incomplete_topics(device)]

    def _send_due_messages(self) -> None:
        backlog_devices = self.get_backlog_devices()  # their maps would be requested although they are here
        for device, status in self.statuses.copy().items():
            if device not in backlog_devices:
                for message in self._scheduler.iter_due_messages(device, status):
                    self._enqueue_message(device, message)

    def _assemble_and_confirm(self, topic: MapTopic) -> ReceivedMap | None:
        try:
            received_map = self._assembler.assemble_map(topic)
            if received_map and (serial := received_map.serial):
                detail: Detail = "full" if received_map.map_file.summary.reduction == 1 else "coarse"
                self._receipt_log.append_entry(topic.device, serial, is_full=detail == "full")
                if self._detail in (None, detail):
                    sequences = (serial.sequence,)
                    self._enqueue_message(
                        topic.device,
                        Receipt(receiver=self._receiver_name, outbox=serial.outbox, sequences=sequences, detail=detail),
                    )
        except OSError as error:
            self.errors.report_error("disk", f"cannot store a map: {error}")
            return None
        except SpadmapError as error:
            log.warning("map %s from %s was not rebuilt: %s", topic.map_id, topic.device, error)
            return None
        if received_map:
            self.errors.clear_error("disk")
        return received_map

    def _enqueue_message(self, device: str, message: Receipt | Request | Pong) -> None:
        with suppress(queue.Full):  # the retransmission scheduler repeats it
            self._outgoing.put_nowait((build_device_topic(device, type(message).__name__.lower()), message))

    def _open_connection(self) -> Connection:
        connection = Connection(self._broker, self.client_id, self._on_message, persistent=True)
        refusals = list[str | None]()
        try:
            connection.subscribe_topics(self._topic_filters, refusals.append)
            while not refusals:
                connection.poll_network()
            connection.subscribe_topics(self._ping_filters, self._on_ack)
            while connection.in_flight_count:
                connection.poll_network()
            if refusals[0]:
                raise DeliveryError(f"the broker at {self._broker} refused {self._topic_filters[0]} ({refusals[0]})")
        except DeliveryError:
            connection.abort_connection()
            raise
        return connection

    def _run_network_loop(self, connection: Connection | None) -> None:
        while connection or not self._stop_event.wait(_RECONNECT_SECONDS):
            try:
                connection = connection or self._open_connection()
                self.errors.clear_error("broker")
                self.is_connected = True
                while not self._stop_event.is_set() or not self._outgoing.empty():
                    while not self._outgoing.empty() and connection.has_capacity:
                        topic, message = self._outgoing.get()
                        connection.publish_message(topic, message.model_dump_json().encode(), self._on_ack)
                    # A repeated subscription has no effect, but its acknowledgement shows that the broker is up.
                    if (
                        not connection.in_flight_count
                        and time.monotonic() > (self.broker_last_seen_at or 0) + _PROBE_SECONDS
                    ):
                        connection.subscribe_topics(self._ping_filters[:1], self._on_probe)
                    connection.poll_network()
                connection.close()
            except SpadmapError as error:
                self.errors.report_error("broker", error)
            self.is_connected = False
            if connection:
                connection.abort_connection()
            connection = None

    def _on_probe(self, _: str | None) -> None:
        self.broker_last_seen_at = time.monotonic()

    def _on_ack(self, refusal: str | None) -> None:
        self.broker_last_seen_at = time.monotonic()
        self.errors.update_error("answers", refusal and f"the broker refused a receipt, a request or pings ({refusal})")

    def _store_status(self, device: str, status: Status, retained: bool) -> None:
        if status.outbox:
            self.named_receivers[device] = status.receiver
        self.name_conflicts.add_status(device, status)
        self.statuses[device] = status
        if not retained:
            self.status_times[device] = self._clock()

    def _on_message(self, topic_name: str, payload: bytes, retained: bool) -> None:
        device, subtopic = split_topic(topic_name)
        self.broker_last_seen_at = time.monotonic()
        if device and not retained and (device in self.last_seen_at or len(self.last_seen_at) < MAX_DEVICE_COUNT):
            self.last_seen_at[device] = self.broker_last_seen_at
        try:
            if (
                subtopic == "status"
                and len(payload) <= MAX_MESSAGE_BYTES
                and (device in self.statuses or len(self.statuses) < MAX_DEVICE_COUNT)
            ):
                self._store_status(device, Status.model_validate_json(payload), retained)
            elif subtopic == "ping" and len(payload) <= MAX_CONTROL_BYTES:
                ping = Ping.model_validate_json(payload)
                missing_ids = tuple(
                    map_id for map_id in ping.ids if not self._assembler.has_all_parts(MapTopic(device, map_id))
                )
                self._enqueue_message(
                    device,
                    Pong(receiver=self._receiver_name, sender=ping.sender, count=ping.count, lacking=missing_ids),
                )
            elif topic := MapTopic.from_topic(topic_name):
                copies = self._assembler.store_message(topic, payload)
                if copies:
                    with self._candidates_lock:
                        self._candidates.update(dict.fromkeys(copies))
                    self._wake_event.set()
        except OSError as error:
            self.errors.report_error("disk", f"cannot store a message: {error}")
        except ValidationError:
            log.warning("ignored a %s from %s that is not valid", subtopic, device)
        except SpadmapError as error:
            log.warning("ignored a message on %s: %s", topic_name, error)
