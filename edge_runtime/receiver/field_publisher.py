"""Keeps the broker's retained field messages equal to the catalog.

It has its own connection and thread, because some brokers disconnect a client whose message they refuse.
"""

import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from edge_runtime.core.clock import Clock
from edge_runtime.core.errors import DeliveryError, InputError, SpadmapError
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.connection import Connection
from edge_runtime.mqtt.field import FieldSummary, build_field_topic, encode_field_parts
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES, split_topic
from edge_runtime.receiver.field_catalog import FieldCatalog
from edge_runtime.receiver.field_records import FieldRecord
from edge_runtime.receiver.publication_log import MAX_RETAINED_FIELD_COUNT, PublicationLog
from edge_runtime.receiver.subscriber import Subscriber

_ERROR_KEY = "field topics"
_POLL_SECONDS = 0.2
_MIN_RETRY_SECONDS = 1  # after a lost connection; it doubles with each further failure
_MAX_RETRY_SECONDS = 30  # also after a refused message
_GROWING_INTERVAL_SECONDS = 10  # between two tables of a growing field map, each of which is sent whole
_FLUSH_TIMEOUT_SECONDS = 10
_MAX_PART_COUNT = 10_000  # that are cleared on the word of a retained summary; a part has about 80 plots
_UNUSED_FIELD_ID = "-"  # not a valid id, so its topic has no retained message


class _RefusedError(DeliveryError):
    """The broker refused a message, and kept the connection open."""


@dataclass
class _DeviceSession:
    """What is known on one connection about one device's field topics."""

    log: PublicationLog
    retained: dict[str, FieldSummary] = field(default_factory=dict)  # the broker's summaries, by id
    published_at: dict[str, float] = field(default_factory=dict)
    synchronised_records: dict[str, FieldRecord] | None = None
    retry_at: float = -math.inf


class FieldPublisher:
    """Publishes the newest field maps in `catalog`, and clears those that are superseded. Use it as a context manager.

    A table's summary is published after its parts, and a complete one is withdrawn before they change. So a retained
    summary that equals the catalog's shows that the broker has the whole table, and nothing needs to be sent again.
    A device whose status names another receiver than `receiver_name` is left to that receiver.
    """

    def __init__(
        self,
        broker: Broker,
        output_directory: Path,
        catalog: FieldCatalog,
        subscriber: Subscriber,
        receiver_name: str,
        clock: Clock = time.monotonic,
    ) -> None:
        # A configured client id overrides the one that is passed, and two connections cannot share one.
        self._client_id = f"{broker.client_id or subscriber.client_id}-field"
        self._broker = broker.model_copy(update={"client_id": None})
        self._output_directory = output_directory
        self._catalog = catalog
        self._subscriber = subscriber
        self._errors = subscriber.errors
        self._receiver_name = receiver_name
        self._clock = clock
        self._sessions: dict[str, _DeviceSession] = {}
        self._retry_seconds = _MIN_RETRY_SECONDS
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Wait a limited time for the last changes to be published. The next start publishes any remainder."""
        self._stop_event.set()
        self._thread.join(_FLUSH_TIMEOUT_SECONDS)

    def _run_loop(self) -> None:
        is_last_attempt = False
        while not is_last_attempt:
            is_last_attempt = self._stop_event.is_set()
            if not (self._subscriber.is_connected and any(self._catalog.get_records().values())):
                self._stop_event.wait(_POLL_SECONDS)
                continue
            try:
                self._run_session()
                return
            except (SpadmapError, OSError) as error:
                if self._retry_seconds > _MIN_RETRY_SECONDS:  # the subscriber reports an outage, which fails only once
                    self._errors.report_error(_ERROR_KEY, f"cannot publish the fields' tables: {error}")
            self._stop_event.wait(self._retry_seconds)
            self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)

    def _run_session(self) -> None:
        """Connect, and publish each change until the receiver stops."""
        self._sessions = {}
        connection = Connection(self._broker, self._client_id, self._on_message)
        try:
            is_stopping = False
            while not is_stopping:
                connection.poll_network(_POLL_SECONDS)
                is_stopping = self._stop_event.is_set()
                for device, records in self._catalog.get_records().items():
                    self._synchronise_device(connection, device, records)
                self._errors.clear_error(_ERROR_KEY)
                self._retry_seconds = _MIN_RETRY_SECONDS
            connection.close()
        finally:
            connection.abort_connection()

    def _synchronise_device(self, connection: Connection, device: str, records: dict[str, FieldRecord]) -> None:
        session = self._sessions.get(device) or self._open_device_session(connection, device)
        if device in self._subscriber.named_receivers:
            session.log.set_named_receiver(self._subscriber.named_receivers[device])
        if session.log.named_receiver not in (None, self._receiver_name):
            session.synchronised_records = None
            return
        if records is session.synchronised_records or self._clock() < session.retry_at:
            return
        current_records = dict(list(records.items())[-MAX_RETAINED_FIELD_COUNT:])
        try:
            for field_id in self._find_superseded_ids(session, current_records):
                self._clear_field(connection, device, field_id)
            results = [self._publish_field(connection, device, record) for record in reversed(current_records.values())]
        except _RefusedError as error:
            self._errors.report_error(f"{_ERROR_KEY} of {device}", error)
            session.retry_at = self._clock() + _MAX_RETRY_SECONDS
            return
        self._errors.clear_error(f"{_ERROR_KEY} of {device}")
        session.synchronised_records = records if all(results) else None

    def _open_device_session(self, connection: Connection, device: str) -> _DeviceSession:
        """Read the device's retained summaries. If the broker withholds them, everything is published again."""
        session = self._sessions[device] = _DeviceSession(PublicationLog(self._output_directory / device))
        connection.subscribe_topics([build_field_topic(device, "+")], lambda _: None)
        # MQTT does not mark the last retained message, so wait for a round trip in which none arrives.
        summary_count = None
        while summary_count != len(session.retained):
            summary_count = len(session.retained)
            connection.subscribe_topics([build_field_topic(device, _UNUSED_FIELD_ID)], lambda _: None)
            _wait_for_acks(connection)
        return session

    def _on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        device, _ = split_topic(topic)
        if retained and device in self._sessions and len(payload) <= MAX_MESSAGE_BYTES:
            with suppress(ValidationError):
                summary = FieldSummary.model_validate_json(payload)
                if topic == build_field_topic(device, summary.id):
                    self._sessions[device].retained[summary.id] = summary

    def _find_superseded_ids(self, session: _DeviceSession, records: dict[str, FieldRecord]) -> list[str]:
        """Return the fields to clear. Those of which this receiver knows nothing are another receiver's."""
        replaced_ids = {field_id for record in records.values() for field_id in record.summary.replaces}
        returned_ids = session.retained.keys() & {*replaced_ids, *session.log.cleared}
        return sorted({*session.log.published, *returned_ids} - records.keys())

    def _clear_field(self, connection: Connection, device: str, field_id: str) -> None:
        session = self._sessions[device]
        part_count = self._count_retained_parts(session, field_id)
        _publish_messages(connection, device, [(build_field_topic(device, field_id), b"")])
        _publish_messages(connection, device, _iter_part_messages(device, field_id, [], part_count))
        session.log.record_clearing(field_id, part_count)
        session.retained.pop(field_id, None)
        session.published_at.pop(field_id, None)

    def _publish_field(self, connection: Connection, device: str, record: FieldRecord) -> bool:
        """Publish what the broker lacks of `record`. Return false if that is left for a later call."""
        session = self._sessions[device]
        summary = record.summary
        retained = session.retained.get(summary.id)
        if retained == summary:
            return True
        is_still_growing = retained and retained.state == summary.state == "growing" and not self._stop_event.is_set()
        due_at = session.published_at.get(summary.id, -math.inf) + _GROWING_INTERVAL_SECONDS
        if is_still_growing and self._clock() < due_at:
            return False
        if not retained or retained.revision != summary.revision:
            try:
                rows = record.read_plots()
            except InputError, OSError:  # the catalog is about to have a newer record
                return False
            self._publish_table(connection, device, summary, encode_field_parts(summary, rows))
        _publish_summary(connection, device, summary)
        session.log.record_publication(summary.id, summary.parts, summary.revision)
        session.retained[summary.id] = summary
        session.published_at[summary.id] = self._clock()
        return True

    def _publish_table(self, connection: Connection, device: str, summary: FieldSummary, payloads: list[bytes]) -> None:
        session = self._sessions[device]
        retained = session.retained.get(summary.id)
        previous = session.log.published.get(summary.id)
        part_count = max(self._count_retained_parts(session, summary.id), len(payloads))
        if retained and retained.state != "growing":
            _publish_summary(connection, device, retained.with_state("growing"))
        elif not retained and previous and previous.revision not in (None, summary.revision):
            # The broker may hold a complete summary which this receiver is not allowed to read.
            _publish_messages(connection, device, [(build_field_topic(device, summary.id), b"")])
        session.retained.pop(summary.id, None)  # until the new summary is published, the parts may be of any revision
        session.log.record_publication(summary.id, part_count, None)
        _publish_messages(connection, device, _iter_part_messages(device, summary.id, payloads, part_count))

    def _count_retained_parts(self, session: _DeviceSession, field_id: str) -> int:
        retained = session.retained.get(field_id)
        return max(session.log.get_part_count(field_id), min(retained.parts, _MAX_PART_COUNT) if retained else 0)


def _iter_part_messages(device: str, field_id: str, payloads: list[bytes], count: int) -> Iterable[tuple[str, bytes]]:
    """Yield `count` (topic, payload) pairs: first `payloads`, and then the empty ones that clear a topic."""
    for index in range(count):
        yield build_field_topic(device, field_id, index), payloads[index] if index < len(payloads) else b""


def _publish_summary(connection: Connection, device: str, summary: FieldSummary) -> None:
    _publish_messages(connection, device, [(build_field_topic(device, summary.id), summary.model_dump_json().encode())])


def _publish_messages(connection: Connection, device: str, messages: Iterable[tuple[str, bytes]]) -> None:
    """Publish `messages` retained, and wait until the broker has accepted all. Raise `_RefusedError` otherwise."""
    refusals: list[str | None] = []
    for topic, payload in messages:
        connection.publish_message(topic, payload, refusals.append, retain=True)
        _wait_for_acks(connection, connection.max_in_flight - 1)
        if any(refusals):
            break
    _wait_for_acks(connection)
    if reason := next(filter(None, refusals), None):
        raise _RefusedError(f"the broker refused {build_field_topic(device, '#')} ({reason})")


def _wait_for_acks(connection: Connection, max_in_flight_count: int = 0) -> None:
    while connection.in_flight_count > max_in_flight_count:
        connection.poll_network()
