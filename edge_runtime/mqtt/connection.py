"""One connection to the broker. The calling thread drives it, so no failure is lost in a background thread."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from paho.mqtt.enums import MQTTErrorCode

from edge_runtime.core.errors import DeliveryError
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES

_CONNECT_TIMEOUT_SECONDS = 10
_ACK_TIMEOUT_SECONDS = 60
_MAX_IN_FLIGHT = 16
_HEADER_BYTES = 16

MessageCallback = Callable[[str, bytes, bool], None]  # given the topic, the payload, and whether it was retained
AckCallback = Callable[[str | None], None]  # given the broker's reason if it refused


class ConnectionLostError(DeliveryError):
    """The broker closed the connection or stopped answering, which a new connection may resolve."""


class _RetainRefusedError(ConnectionLostError):
    """The broker refused a CONNECT in the way that a broker without retained messages refuses a retained will."""


class Connection:
    """A connected MQTT client that publishes and subscribes at QoS 1.

    paho's own queue and reconnection are not used, because they would resend every held message without limit. `will`
    is a topic and a payload.
    """

    def __init__(
        self,
        broker: Broker,
        client_id: str,
        on_message: MessageCallback = lambda *_: None,
        *,
        will: tuple[str, bytes] | None = None,
        persistent: bool = False,
    ) -> None:
        self.broker = broker
        self.max_in_flight = _MAX_IN_FLIGHT
        # The limit on topic plus payload. paho does not enforce the broker's limit.
        self.max_message_bytes = MAX_MESSAGE_BYTES - _HEADER_BYTES
        self.can_retain = True
        self._on_message = on_message
        self._ack_callbacks: dict[int, AckCallback] = {}
        try:
            self._open_session(client_id, will, persistent=persistent)
        except _RetainRefusedError:
            if not will:
                raise
            self.can_retain = False
            self._open_session(client_id, will, persistent=persistent)

    def _open_session(self, client_id: str, will: tuple[str, bytes] | None, *, persistent: bool) -> None:
        """Open a connection with a new client, and wait for its CONNACK. `will` is retained if `can_retain`."""
        self._client = client = self.broker.create_client(client_id, persistent=persistent)
        client.on_connect = self._on_connect
        client.on_publish = self._on_ack
        client.on_subscribe = self._on_ack
        client.on_message = lambda _, __, message: self._on_message(
            message.topic, bytes(message.payload), message.retain
        )
        self._is_connected = False
        self._refusal: DeliveryError | None = None
        self._last_activity_at = time.monotonic()
        if will:
            client.will_set(*will, qos=1, retain=self.can_retain)
        self.broker.connect_client(client, persistent=persistent)
        try:
            while not self._is_connected:
                self.poll_network()
        except DeliveryError:
            self.abort_connection()
            raise

    @property
    def in_flight_count(self) -> int:
        """The number of publications and subscriptions that the broker has not acknowledged."""
        return len(self._ack_callbacks)

    @property
    def has_capacity(self) -> bool:
        """Whether the broker accepts another unacknowledged message."""
        return self.in_flight_count < self.max_in_flight

    def publish_message(self, topic: str, payload: bytes, on_ack: AckCallback, *, retain: bool = False) -> None:
        """Publish `payload`. `on_ack` receives None on success, or the reason for a refusal."""
        if len(topic) + len(payload) > self.max_message_bytes:
            on_ack(f"over its size limit of {self.max_message_bytes + _HEADER_BYTES} bytes")
            return
        message_info = self._client.publish(topic, payload, qos=1, retain=retain and self.can_retain)
        self._register_ack_callback(message_info.mid, on_ack)

    def subscribe_topics(self, topic_filters: Sequence[str], on_ack: AckCallback) -> None:
        """Subscribe to `topic_filters`. `on_ack` receives None on success, or the reason for a refusal."""
        _, packet_id = self._client.subscribe([(topic, 1) for topic in topic_filters])
        self._register_ack_callback(packet_id or 0, on_ack)

    def _register_ack_callback(self, packet_id: int, on_ack: AckCallback) -> None:
        if not self._ack_callbacks:
            self._last_activity_at = time.monotonic()
        self._ack_callbacks[packet_id] = on_ack

    def poll_network(self, timeout_seconds: float = 0.05) -> None:
        """Send and receive for up to `timeout_seconds`. Raise DeliveryError if the connection has failed."""
        try:
            is_lost = self._client.loop(timeout_seconds) != MQTTErrorCode.MQTT_ERR_SUCCESS
        except ValueError, KeyError:  # paho cannot parse the answer of a broker with a message_size_limit
            is_lost = True
        if self._refusal:
            raise self._refusal
        timeout = _ACK_TIMEOUT_SECONDS if self._is_connected else _CONNECT_TIMEOUT_SECONDS
        is_awaiting_reply = self._ack_callbacks or not self._is_connected
        if is_lost or (is_awaiting_reply and time.monotonic() > self._last_activity_at + timeout):
            hint = (
                "its log and its size limit"
                if self._is_connected
                else "mqtt:// against mqtts://, the MQTT version and the client certificate"
            )
            # MQTT 3.1.1 has no reason code for a refused will, so the broker closes the socket without a CONNACK.
            may_refuse_retain = is_lost and not self._is_connected and self.broker.version == "3.1.1"
            error_type = _RetainRefusedError if may_refuse_retain else ConnectionLostError
            symptom = "hung up" if is_lost else "does not answer"
            raise error_type(f"the broker at {self.broker} {symptom}; check {hint}")

    def close(self, timeout_seconds: float = 5) -> None:
        """Wait up to `timeout_seconds` for outstanding acknowledgements, and send DISCONNECT if all have arrived."""
        deadline = time.monotonic() + timeout_seconds
        while self._ack_callbacks and time.monotonic() < deadline:
            self.poll_network()
        if not self._ack_callbacks:
            self._client.disconnect()

    def abort_connection(self) -> None:
        """Close the socket without a DISCONNECT, so that the broker publishes the will."""
        if client_socket := self._client.socket():
            client_socket.close()

    def _on_connect(self, _: Any, __: Any, ___: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            error_type = _RetainRefusedError if reason == "Retain not supported" else DeliveryError
            self._refusal = error_type(self.broker.describe_refusal(reason))
            return
        if getattr(properties, "MaximumQoS", 1) < 1:
            self._refusal = DeliveryError(f"the broker at {self.broker} offers only QoS 0, which loses messages")
            return
        self._is_connected = True
        self.max_in_flight = min(_MAX_IN_FLIGHT, getattr(properties, "ReceiveMaximum", _MAX_IN_FLIGHT))
        self.max_message_bytes = min(
            self.max_message_bytes, getattr(properties, "MaximumPacketSize", MAX_MESSAGE_BYTES) - _HEADER_BYTES
        )
        self.can_retain &= bool(getattr(properties, "RetainAvailable", True))

    def _on_ack(self, _: Any, __: Any, packet_id: int, reasons: Any, ___: Any) -> None:
        # paho calls on_publish for a refused message too, so the reason codes must be checked.
        reason_codes = reasons if isinstance(reasons, list) else [reasons]
        failures = [str(reason) for reason in reason_codes if reason.is_failure]
        self._last_activity_at = time.monotonic()
        if on_ack := self._ack_callbacks.pop(packet_id, None):
            on_ack(failures[0] if failures else None)
