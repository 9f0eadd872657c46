"""Moves an outbox's messages to the broker. A message leaves the outbox only once the broker has accepted it."""

import logging
import time
from collections.abc import Callable
from functools import partial

from pydantic import ValidationError

from edge_runtime.core.clock import Clock
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import DeliveryError, OutputError
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.connection import Connection, MessageCallback
from edge_runtime.mqtt.control import MAX_CONTROL_BYTES, Pong, Status
from edge_runtime.mqtt.messages import Priority
from edge_runtime.mqtt.outbox import Outbox, QueuedMessage
from edge_runtime.mqtt.pacing import Pacer
from edge_runtime.mqtt.topics import build_device_topic

log = logging.getLogger(__name__)

# Messages in flight delay a new summary. This many bytes take 2.6 s at 100 kbit/s.
_MAX_BYTES_IN_FLIGHT = 32_000
_RETRY_SECONDS = 5
_STATUS_CHECK_SECONDS = 1
_HEARTBEAT_SECONDS = 5


class Sender:
    """Publishes the messages of `outbox` in order of priority, and the device's status."""

    def __init__(
        self,
        outbox: Outbox,
        broker: Broker,
        device: str,
        error_registry: ErrorRegistry,
        get_status: Callable[[], Status],
        pacer: Pacer,
        clock: Clock = time.monotonic,
    ) -> None:
        self._clock = clock
        self._outbox = outbox
        self._broker = broker
        self._device = device
        self._errors = error_registry
        self._get_status = get_status
        self._pacer = pacer
        self._accepted_ids: set[int] = set()  # remembered in case a full disk prevents their deletion
        self._in_flight: dict[int, QueuedMessage] = {}
        self._backoff_until: dict[Priority, float] = {}

    def run_session(
        self,
        client_id: str,
        should_stop: Callable[[], bool],
        on_connect: Callable[[Connection], None] = lambda _: None,
        on_message: MessageCallback = lambda *_: None,
        on_poll: Callable[[Connection], None] = lambda _: None,
    ) -> None:
        """Connect, and send until `should_stop` returns true. Raise DeliveryError if the connection fails.

        `on_poll` runs in each iteration, before the outbox's messages take the connection's capacity.
        """
        topic = build_device_topic(self._device, "status")
        will = topic, _encode_status(Status(state="offline"))
        connection = Connection(self._broker, client_id, partial(self._on_message, on_message), will=will)
        self._errors.clear_error("broker")
        self._in_flight.clear()
        last_status = b""
        published_at = 0.0
        checked_at = 0.0
        try:
            # If this subscription is refused, no pong arrives and there is no flow control.
            connection.subscribe_topics([build_device_topic(self._device, "pong")], lambda _: None)
            on_connect(connection)
            while not should_stop():
                on_poll(connection)
                now = self._clock()
                if now > checked_at + _STATUS_CHECK_SECONDS and connection.has_capacity:
                    self._report_oversized_messages(connection)
                    status = _encode_status(self._get_status())
                    checked_at = now
                    if status != last_status or now > published_at + _HEARTBEAT_SECONDS:
                        connection.publish_message(topic, status, partial(self._on_status_ack, topic), retain=True)
                        last_status = status
                        published_at = now
                self._publish_queued_messages(connection)
                connection.poll_network()
                self._delete_accepted_messages()
            final_status = _encode_status(self._get_status().model_copy(update={"state": "stopped"}))
            connection.publish_message(topic, final_status, partial(self._on_status_ack, topic), retain=True)
            connection.close()
        except DeliveryError as error:
            # Some brokers disconnect on an oversized message, so the other messages are tried first next time.
            for queued in self._in_flight.values():
                self._errors.report_error(queued.message.priority.name, error)
                self._schedule_retry(queued)
            raise
        finally:
            connection.abort_connection()
            self._delete_accepted_messages()

    def _on_message(self, on_message: MessageCallback, topic: str, payload: bytes, retained: bool) -> None:
        try:
            if topic != build_device_topic(self._device, "pong"):
                on_message(topic, payload, retained)
            elif not retained and len(payload) <= MAX_CONTROL_BYTES:
                self._pacer.handle_pong(Pong.model_validate_json(payload))
        except ValidationError:
            log.warning("ignored a message on %s that is not valid", topic)

    def _publish_queued_messages(self, connection: Connection) -> None:
        """Publish queued messages until the connection, the pacer or the byte limit allows no more."""
        if connection.has_capacity and (ping := self._pacer.poll_ping()):
            connection.publish_message(
                build_device_topic(self._device, "ping"), ping.model_dump_json().encode(), lambda _: None
            )
        for priority in Priority:
            while connection.has_capacity and self._clock() > self._backoff_until.get(priority, 0):
                if priority >= Priority.ZONES and not self._pacer.can_send:
                    return
                queued = self._outbox.get_next_message(
                    priority, connection.max_message_bytes, self._in_flight.keys() | self._accepted_ids
                )
                if queued is None:
                    break
                bytes_in_flight = sum(len(other.message.payload) for other in self._in_flight.values())
                exceeds_limit = bytes_in_flight + len(queued.message.payload) > _MAX_BYTES_IN_FLIGHT
                if bytes_in_flight and priority != Priority.SUMMARY and exceeds_limit:
                    return
                self._in_flight[queued.message_id] = queued
                message = queued.message
                if not message.retain:
                    self._pacer.increment_sent_count()
                connection.publish_message(
                    message.topic, message.payload, partial(self._on_message_ack, queued), retain=message.retain
                )

    def _on_message_ack(self, queued: QueuedMessage, refusal: str | None) -> None:
        del self._in_flight[queued.message_id]
        priority = queued.message.priority
        if refusal is None:
            self._accepted_ids.add(queued.message_id)
            self._errors.clear_error(priority.name)
            return
        subtopic = "map/#" if priority >= Priority.ZONES else priority.name.lower()
        self._errors.report_error(
            priority.name, f"the broker refused {build_device_topic(self._device, subtopic)} ({refusal})"
        )
        self._schedule_retry(queued)

    def _schedule_retry(self, queued: QueuedMessage) -> None:
        """Schedule `queued` for a retry. Retained messages keep their order, so the broker retains the newest."""
        if queued.message.priority != Priority.SUMMARY or queued.message_id not in self._in_flight:
            self._backoff_until[queued.message.priority] = self._clock() + _RETRY_SECONDS
        if not queued.message.retain:
            self._try_outbox_write(partial(self._outbox.increment_refusals, queued.message_id))

    def _on_status_ack(self, topic: str, refusal: str | None) -> None:
        self._errors.update_error(topic, refusal and f"the broker refused {topic} ({refusal})")

    def _report_oversized_messages(self, connection: Connection) -> None:
        if self._outbox.count_queued_messages(larger_than_bytes=connection.max_message_bytes):
            self._errors.report_error(
                "size",
                f"messages wait that are over the broker's size limit of about {connection.max_message_bytes} bytes",
            )
        else:
            self._errors.clear_error("size")

    def _delete_accepted_messages(self) -> None:
        if self._accepted_ids and self._try_outbox_write(partial(self._outbox.delete_messages, self._accepted_ids)):
            self._accepted_ids.clear()

    def _try_outbox_write(self, write: Callable[[], None]) -> bool:
        """Call `write`, and return whether it succeeded. A failure is reported, and is not raised."""
        try:
            write()
        except OutputError as error:
            self._errors.report_error("outbox", error)
            return False
        self._errors.clear_error("outbox")
        return True


def _encode_status(status: Status) -> bytes:
    return status.model_dump_json(exclude_unset=True).encode()
