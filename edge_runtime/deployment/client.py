"""Sends one order to a device, with its model, and waits for the outcome.

The device reports how many bytes it has stored. The broker keeps the order of messages, so the answer to a query shows
that everything sent before the query has arrived or is lost, and the transfer resumes from the reported offset.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ValidationError

from edge_runtime.core.errors import DeliveryError, UnreachableError
from edge_runtime.core.formatting import format_list
from edge_runtime.deployment.keys import get_default_key_path, read_private_key
from edge_runtime.deployment.orders import DeploymentRefusedError, sign_order
from edge_runtime.model.file import read_model_file
from edge_runtime.model.starters import resolve_model_path
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.connection import Connection, ConnectionLostError
from edge_runtime.mqtt.control import Status
from edge_runtime.mqtt.deployment import (
    ORDER_SUBTOPIC,
    QUERY_SUBTOPIC,
    REPORT_SUBTOPIC,
    ChunkAddress,
    Order,
    Query,
    Report,
)
from edge_runtime.mqtt.topics import build_device_topic, resolve_device_name, split_topic

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT_SECONDS = 600
_MAX_CHUNK_BYTES = 8000  # 0.6 s at 100 kbit/s, so that a broken link loses little
_MIN_CHUNK_BYTES = 1000  # about one IP packet
_WINDOW_CHUNK_COUNT = 8  # sent and not yet reported as stored
_QUERY_SECONDS = 2
_RECONNECT_SECONDS = 1

Stage = Literal["waiting", "sending", "checking"]


class DeploymentProgress(NamedTuple):
    """The stage of a deployment, the bytes that the device has stored of the total, and a description."""

    stage: Stage
    received_bytes: int
    total_bytes: int
    message: str


class DeploymentResult(NamedTuple):
    """A finished order: the device, the SHA-256 of the model that it installed or removed, and a description."""

    device: str
    sha256: str
    message: str


ProgressCallback = Callable[[DeploymentProgress], None]


def deploy_model(
    model: Path | str,
    broker: Broker | str,
    device: str,
    *,
    key_path: Path | str | None = None,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    on_progress: ProgressCallback | None = None,
    stop_event: threading.Event | None = None,
) -> DeploymentResult:
    """Send a signed model to a device, and wait until it is in use.

    Parameters
    ----------
    model : path or str
        A model file, or the name of a starter.
    broker : Broker or str
        The broker, or its URL.
    device : str
        The device's name in topics.
    key_path : path, optional
        The private key, by default that of ``spadmap deploy --create-key``.
    timeout_seconds : float
        How long to wait without progress, as for a device or a broker that is offline.
    on_progress : callable, optional
        Receives a `DeploymentProgress` whenever that changes.
    stop_event : threading.Event, optional
        Ends the wait when it is set.

    Returns
    -------
    DeploymentResult
        The model's SHA-256, and the device's description of where the model applies.

    Raises
    ------
    DeploymentRefusedError
        If the device refused the model. Its `code` gives the reason.
    DeliveryError
        After `timeout_seconds`, or if the broker refuses the login or a topic. Another call resumes the transfer.
    """
    path = resolve_model_path(model)
    sha256 = read_model_file(path).sha256
    content = path.read_bytes()
    order = _build_order(device, "deploy", sha256, len(content))
    return _OrderSender(order, content, key_path, on_progress).send_until_done(broker, timeout_seconds, stop_event)


def roll_back_model(
    broker: Broker | str,
    device: str,
    *,
    model: Path | str | None = None,
    key_path: Path | str | None = None,
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    on_progress: ProgressCallback | None = None,
    stop_event: threading.Event | None = None,
) -> DeploymentResult:
    """Remove `model` from a device, or by default undo its last deployment. The rest is as for `deploy_model`."""
    sha256 = read_model_file(resolve_model_path(model)).sha256 if model else None
    order = _build_order(device, "rollback", sha256, size=0)
    return _OrderSender(order, b"", key_path, on_progress).send_until_done(broker, timeout_seconds, stop_event)


def _build_order(device: str, action: Literal["deploy", "rollback"], sha256: str | None, size: int) -> Order:
    """Return an order that still lacks the device's challenge and a signature."""
    name = resolve_device_name(device)
    return Order(id=secrets.token_hex(8), device=name, action=action, sha256=sha256, size=size, challenge="none")


class _OrderSender:
    """The state of one order across connections. `content` is the model file."""

    def __init__(
        self, order: Order, content: bytes, key_path: Path | str | None, on_progress: ProgressCallback | None
    ) -> None:
        self._order = order
        self._content = content
        self._private_key = read_private_key(Path(key_path or get_default_key_path()))
        self._on_progress = on_progress
        self._report: Report | None = None
        self._status: Status | None = None  # the latest that was not retained
        self._broker_refusal: str | None = None
        self._sent_count = 0  # of orders, chunks and connections; it makes each query's token
        self._next_offset = 0
        self._resumed_offset = 0
        self._chunk_bytes = _MAX_CHUNK_BYTES
        self._queried_at = 0.0
        self._progress = DeploymentProgress("waiting", 0, order.size, "")
        self._progressed_at = time.monotonic()

    def send_until_done(
        self, broker: Broker | str, timeout_seconds: float, stop_event: threading.Event | None
    ) -> DeploymentResult:
        """Connect, and reconnect, until the device reports the order's outcome."""
        broker = Broker.from_argument(broker)
        stop_event = stop_event or threading.Event()
        while True:
            try:
                return self._run_session(broker, timeout_seconds, stop_event)
            except (UnreachableError, ConnectionLostError) as error:
                self._set_progress("waiting", self._progress.received_bytes, str(error))
                stop_event.wait(_RECONNECT_SECONDS)
                self._check_deadline(timeout_seconds, stop_event)

    def _run_session(self, broker: Broker, timeout_seconds: float, stop_event: threading.Event) -> DeploymentResult:
        connection = Connection(broker, f"spadmap-deploy-{self._order.id}", self._on_message)
        self._sent_count += 1
        self._queried_at = 0.0
        try:
            for subtopic in (REPORT_SUBTOPIC, "status"):
                connection.subscribe_topics([build_device_topic(self._order.device, subtopic)], self._on_ack)
            self._set_waiting()
            while not (result := self._find_result()):
                if self._broker_refusal:
                    topic_filter = build_device_topic(self._order.device, "deploy/#")
                    raise DeliveryError(f"the broker at {broker} refused {topic_filter} ({self._broker_refusal})")
                self._check_status()
                self._check_deadline(timeout_seconds, stop_event)
                self._send_due_messages(connection)
                connection.poll_network()
            with suppress(DeliveryError):  # the outcome stands
                connection.close(timeout_seconds=0)
            return result
        finally:
            connection.abort_connection()

    def _find_result(self) -> DeploymentResult | None:
        """Return the order's result if the device has reported it. Raise if that is a refusal."""
        device = self._order.device
        for outcome in self._report.outcomes if self._report else ():
            if outcome.order != self._order.id:
                continue
            if outcome.code != "done":
                raise DeploymentRefusedError(f"{device} refused: {outcome.message}", outcome.code)
            return DeploymentResult(device, outcome.sha256 or "", f"{device}: {outcome.message}")
        return None

    def _check_status(self) -> None:
        """Raise DeliveryError if the device's status shows that waiting is futile."""
        device = self._order.device
        if self._status and self._status.name_conflict:
            hosts = format_list(self._status.name_conflict)
            raise DeliveryError(f"several devices are named {device}, on {hosts}; give each its own name first")
        if self._status and self._status.outbox and not self._status.version:
            raise DeliveryError(f"{device} runs a release of spadmap that takes no deployments; upgrade it")

    def _check_deadline(self, timeout_seconds: float, stop_event: threading.Event) -> None:
        if stop_event.is_set():
            cause = "stopped"
        elif time.monotonic() > self._progressed_at + timeout_seconds:
            cause = f"no progress for {timeout_seconds:g} s"
        else:
            return
        advice = "the transfer resumes if you deploy again" if self._content else "check its status before you repeat"
        raise DeliveryError(f"{cause}: {self._progress.message}; {advice}")

    def _send_due_messages(self, connection: Connection) -> None:
        report = self._report
        if report and report.token == self._token and connection.has_capacity:  # nothing is in transit
            if report.order == self._order.id:
                self._rewind_transfer(report.received)
            else:
                self._send_order(connection, report.challenge)
        if report and report.order == self._order.id:
            self._send_chunks(connection, report.received)
        if time.monotonic() > self._queried_at + _QUERY_SECONDS and connection.has_capacity:
            self._publish_message(connection, QUERY_SUBTOPIC, Query(token=self._token).model_dump_json().encode())
            self._queried_at = time.monotonic()

    def _rewind_transfer(self, received_bytes: int) -> None:
        """Continue from `received_bytes`, with smaller chunks if all that were sent since the last time are lost."""
        if received_bytes == self._resumed_offset < self._next_offset:
            self._chunk_bytes = max(self._chunk_bytes // 2, _MIN_CHUNK_BYTES)
        self._resumed_offset = received_bytes
        self._next_offset = received_bytes

    @property
    def _token(self) -> str:
        return f"{self._order.id}-{self._sent_count}"

    def _send_order(self, connection: Connection, challenge: str) -> None:
        order = sign_order(self._order.model_copy(update={"challenge": challenge}), self._private_key)
        self._publish_message(connection, ORDER_SUBTOPIC, order.model_dump_json().encode())
        self._sent_count += 1
        self._next_offset = 0

    def _send_chunks(self, connection: Connection, received_bytes: int) -> None:
        longest_topic = build_device_topic(self._order.device, ChunkAddress(self._order.id, self._order.size).subtopic)
        chunk_bytes = min(self._chunk_bytes, connection.max_message_bytes - len(longest_topic))
        offset = max(self._next_offset, received_bytes)
        window_end = min(received_bytes + _WINDOW_CHUNK_COUNT * chunk_bytes, len(self._content))
        while offset < window_end and connection.has_capacity:
            chunk = self._content[offset : offset + chunk_bytes]
            self._publish_message(connection, ChunkAddress(self._order.id, offset).subtopic, chunk)
            self._sent_count += 1
            offset += len(chunk)
        self._next_offset = offset

    def _publish_message(self, connection: Connection, subtopic: str, payload: bytes) -> None:
        connection.publish_message(build_device_topic(self._order.device, subtopic), payload, self._on_ack)

    def _on_ack(self, refusal: str | None) -> None:
        self._broker_refusal = self._broker_refusal or refusal

    def _on_message(self, topic: str, payload: bytes, retained: bool) -> None:
        if retained:
            return
        try:
            if split_topic(topic)[1] == REPORT_SUBTOPIC:
                self._on_report(Report.model_validate_json(payload))
            else:
                self._status = Status.model_validate_json(payload)
                if self._status.state in ("offline", "stopped"):
                    self._set_waiting()
        except ValidationError:
            log.warning("ignored a message on %s that is not valid", topic)

    def _on_report(self, report: Report) -> None:
        self._report = report
        order = self._order
        if report.order != order.id:
            return
        is_complete = report.received >= order.size
        if is_complete or report.received > self._progress.received_bytes:
            self._progressed_at = time.monotonic()
        if is_complete:
            self._set_progress("checking", order.size, f"{order.device} is checking the order")
        else:
            message = f"{order.device} has {report.received:,} of {order.size:,} bytes"
            self._set_progress("sending", report.received, message)

    def _set_waiting(self) -> None:
        self._set_progress("waiting", self._progress.received_bytes, f"{self._order.device} has not answered yet")

    def _set_progress(self, stage: Stage, received_bytes: int, message: str) -> None:
        progress = DeploymentProgress(stage, received_bytes, self._order.size, message)
        if progress != self._progress and self._on_progress:
            self._on_progress(progress)
        self._progress = progress
