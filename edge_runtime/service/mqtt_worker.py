"""The service's MQTT thread, which sends the outbox and handles receipts, requests and deployments."""

import threading
from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from edge_runtime.core.clock import Clock
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError, OutputError, SpadmapError
from edge_runtime.core.formatting import format_list
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.connection import AckCallback, Connection
from edge_runtime.mqtt.control import MAX_CONTROL_BYTES, Detail, Instance, Inventory, Receipt, Request, Status
from edge_runtime.mqtt.deployment import (
    CHUNK_FILTER,
    ORDER_SUBTOPIC,
    QUERY_SUBTOPIC,
    REPORT_SUBTOPIC,
    ChunkAddress,
    Query,
)
from edge_runtime.mqtt.home_assistant import build_discovery_message
from edge_runtime.mqtt.inventory import TileLookup
from edge_runtime.mqtt.messages import Message, Priority, compute_overview_level
from edge_runtime.mqtt.pacing import Pacer
from edge_runtime.mqtt.sender import Sender
from edge_runtime.mqtt.topics import MapTopic, build_device_topic, split_topic
from edge_runtime.service.deployments import DeploymentHandler
from edge_runtime.service.name_conflicts import NameConflictDetector
from edge_runtime.service.profile import Profile
from edge_runtime.service.storage import Storage
from edge_runtime.service.zoning import ZoneTableBuilder

MAX_PENDING_RESEND_COUNT = 20  # requested maps that are not yet sent; further requests are dropped
_INSTANCE_SUBTOPIC = "instance"
_MIN_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 8


class MqttWorker(threading.Thread):
    """A thread that runs a `Sender`, and reconnects with exponential backoff until it is stopped."""

    def __init__(
        self,
        profile: Profile,
        storage: Storage,
        zone_table_builder: ZoneTableBuilder,
        deployments: DeploymentHandler,
        errors: ErrorRegistry,
        get_status: Callable[[], Status],
        clock: Clock,
    ) -> None:
        super().__init__(daemon=True)
        self._profile = profile
        self._storage = storage
        self._errors = errors
        self._zone_table_builder = zone_table_builder
        self._deployments = deployments
        self.name_conflicts = NameConflictDetector(storage.outbox.name, clock)
        broker = profile.mqtt.model_copy(update={"client_id": None})  # `_get_client_id` applies it
        self._sender = Sender(
            storage.outbox, broker, profile.device, errors, get_status, Pacer(profile.mqtt.receiver, clock), clock
        )
        self._pending_requests: dict[tuple[int, str, Detail], tuple[Inventory, ...]] = {}
        self._stop_event = threading.Event()
        self._retry_seconds = _MIN_RETRY_SECONDS

    @property
    def min_pending_sequence(self) -> int | None:
        """The lowest sequence number that is requested or has queued map messages, or None."""
        requested = {
            sequence for sequence, _, _ in self._pending_requests.copy()
        }  # read first, as they move to the outbox
        queued = (
            self._storage.outbox.get_queued_sequences(priority) for priority in Priority if priority >= Priority.ZONES
        )
        return min(requested.union(*queued), default=None)

    def run(self) -> None:
        """Run sender sessions until `stop` is called."""
        while not self._stop_event.is_set():
            try:
                self._sender.run_session(
                    self._get_client_id(), self._stop_event.is_set, self._on_connected, self._on_message, self._on_poll
                )
            except SpadmapError as error:
                self._errors.report_error("broker", error)
                self._stop_event.wait(self._retry_seconds)
                self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _get_client_id(self) -> str:
        """A broker disconnects a client when another connects with its id, so in a conflict each takes its own."""
        client_id = self._profile.mqtt.client_id or f"spadmap-{self._profile.device}"
        return f"{client_id}-{self.name_conflicts.instance.id}" if self.name_conflicts.conflicting_hosts else client_id

    def stop(self) -> None:
        """End the session, and wait for the thread to exit."""
        self._stop_event.set()
        self.join()

    def resend_next_map(self) -> bool:
        """Queue the oldest requested map, and return whether there was one. Call it from the mapping thread."""
        request = next(iter(self._pending_requests.copy()), None)
        if not request:
            return False
        sequence, map_id, detail = request
        outbox = self._storage.outbox
        is_lost = False
        try:
            if outbox.find_map(sequence) and sequence not in outbox.get_queued_sequences(Priority[detail.upper()]):
                outbox.requeue_messages(sequence, self._iter_missing_messages(*request))
            self._errors.clear_error("resend")
        except InputError as error:
            self._errors.report_error("lost", f"map {sequence} is no longer held: {error}")
            is_lost = True
        except (SpadmapError, OSError) as error:
            self._errors.report_error("resend", f"cannot send map {sequence} again: {error}")
        del self._pending_requests[request]
        if is_lost:  # after the handler, whose traceback keeps the file open
            self._storage.quarantine_map(map_id)  # otherwise the receiver would request it indefinitely
        return True

    def _iter_missing_messages(self, sequence: int, map_id: str, detail: Detail) -> Iterator[Message]:
        """Yield the messages of a requested map, without the tiles that the receiver's inventory lists."""
        map_file = MapFile.open(self._storage.get_map_path(map_id))
        serial = self._storage.build_serial(map_id, sequence)
        copy_key = (map_id, compute_overview_level(map_file, detail))
        inventories = self._pending_requests[sequence, map_id, detail]
        received_tiles: Container[object] = next(
            (TileLookup(inventory) for inventory in inventories if (inventory.id, inventory.level) == copy_key), ()
        )
        for message in self._zone_table_builder.build_map_messages(map_file, self._profile.device, [detail], serial):
            topic = MapTopic.from_topic(message.topic)
            if topic and topic.tile not in received_tiles:
                yield message

    def _on_connected(self, connection: Connection) -> None:
        self._retry_seconds = _MIN_RETRY_SECONDS
        topics = [build_device_topic(self._profile.device, subtopic) for subtopic in ("receipt", "request")]
        connection.subscribe_topics(topics, self._make_ack_callback("receipts and requests"))
        # A broker whose rules predate these topics may refuse them, which stops no delivery.
        subtopics = (_INSTANCE_SUBTOPIC, QUERY_SUBTOPIC, ORDER_SUBTOPIC, CHUNK_FILTER)
        topics = [build_device_topic(self._profile.device, subtopic) for subtopic in subtopics]
        connection.subscribe_topics(topics, self._make_deployment_ack_callback())
        self.name_conflicts.schedule_announcement()
        if self._profile.mqtt.home_assistant:
            connection.publish_message(
                *build_discovery_message(self._profile.device),
                self._make_ack_callback("Home Assistant's discovery"),
                retain=True,
            )

    def _on_poll(self, connection: Connection) -> None:
        device = self._profile.device
        hosts = self.name_conflicts.conflicting_hosts
        self._errors.update_error(
            "name",
            hosts and f"{len(hosts)} devices are named {device}, on {format_list(hosts)}; give each its own name",
        )
        if connection.has_capacity and (instance := self.name_conflicts.poll_announcement()):
            topic = build_device_topic(device, _INSTANCE_SUBTOPIC)
            connection.publish_message(topic, instance.model_dump_json().encode(), lambda _: None, retain=True)
        if connection.has_capacity and (report := self._deployments.poll_report()):
            topic = build_device_topic(device, REPORT_SUBTOPIC)
            connection.publish_message(topic, report.model_dump_json().encode(), self._make_deployment_ack_callback())

    def _make_deployment_ack_callback(self) -> AckCallback:
        return self._make_ack_callback("the deploy/ topics") if self._profile.deploy.keys else lambda _: None

    def _make_ack_callback(self, description: str) -> AckCallback:
        return lambda refusal: self._errors.update_error(
            description, refusal and f"the broker refused {description} ({refusal})"
        )

    def _on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        _, subtopic = split_topic(topic)
        if address := ChunkAddress.from_subtopic(subtopic):
            self._deployments.handle_chunk(address, payload)
        elif len(payload) > MAX_CONTROL_BYTES:
            return
        elif subtopic == _INSTANCE_SUBTOPIC:
            self._on_instance(Instance.model_validate_json(payload), retained)
        elif retained:  # it would repeat on each reconnection
            return
        elif subtopic == "receipt":
            self._on_receipt(Receipt.model_validate_json(payload))
        elif subtopic == "request":
            self._on_request(Request.model_validate_json(payload))
        elif subtopic == QUERY_SUBTOPIC:
            self._deployments.handle_query(Query.model_validate_json(payload))
        elif subtopic == ORDER_SUBTOPIC:
            self._deployments.handle_order(payload)

    def _on_instance(self, instance: Instance, retained: bool) -> None:
        outbox = self._storage.outbox
        # A cloned disk has the same outbox name, so one device would take the other's receipts for its own.
        if self.name_conflicts.handle_announcement(instance) and not retained and instance.outbox == outbox.name:
            with suppress(OutputError):  # the next announcement tries again
                outbox.reset_name()

    def _on_receipt(self, receipt: Receipt) -> None:
        if self._profile.mqtt.receiver in (None, receipt.receiver) and receipt.outbox == self._storage.outbox.name:
            with suppress(OutputError):  # the receiver repeats it while the status still awaits it
                self._storage.outbox.record_receipt(receipt.sequences, receipt.detail)

    def _on_request(self, request: Request) -> None:
        outbox = self._storage.outbox
        detail = request.detail or self._profile.mqtt.detail
        queued = outbox.get_queued_sequences(Priority[detail.upper()])
        matches = [outbox.find_map(sequence) for sequence in request.sequences]
        matches += [outbox.find_map(map_id=map_id) for map_id in request.ids]
        for sequence, map_id in filter(None, matches):
            if sequence not in queued and len(queued) + len(self._pending_requests) < MAX_PENDING_RESEND_COUNT:
                self._pending_requests[sequence, map_id, detail] = request.has
