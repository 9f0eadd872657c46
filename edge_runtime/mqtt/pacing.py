"""End-to-end flow control. A broker queues a limited number of messages for a subscriber, and drops the rest."""

import secrets
import time
from collections.abc import Sequence

from edge_runtime.core.clock import Clock
from edge_runtime.mqtt.control import Ping, Pong

MAX_UNACKNOWLEDGED_MESSAGES = 96  # Mosquitto 1.6 queues 100
_PING_INTERVAL_MESSAGES = 32
_PING_RETRY_SECONDS = 1
_FIRST_PONG_TIMEOUT_SECONDS = 3
_PONG_TIMEOUT_SECONDS = 60


class Pacer:
    """Limits the number of messages that `receiver`, or any receiver if it is None, has not acknowledged.

    Pings are sent among the tiles, so a pong shows that the broker queues nothing older. A plain MQTT client never
    replies, so after a timeout the sender continues without flow control.
    """

    def __init__(self, receiver: str | None, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._receiver = receiver
        self._sender_id = secrets.token_hex(6)
        self._sent_count = 0
        self._count_at_last_ping = 1 - _PING_INTERVAL_MESSAGES
        self._pinged_at = 0.0
        self._blocked_since: float | None = None
        self._queried_map_ids: tuple[str, ...] = ()
        self.last_pong: Pong | None = None

    @property
    def can_send(self) -> bool:
        """Whether the unacknowledged messages are below the limit, or the wait for a pong has timed out."""
        limit = 1 if self._queried_map_ids else MAX_UNACKNOWLEDGED_MESSAGES
        return self._unacknowledged_count < limit or self._has_timed_out

    @property
    def _unacknowledged_count(self) -> int:
        return self._sent_count - (self.last_pong.count if self.last_pong else 0)

    @property
    def _has_timed_out(self) -> bool:
        timeout_seconds = _PONG_TIMEOUT_SECONDS if self.last_pong else _FIRST_PONG_TIMEOUT_SECONDS
        return self._blocked_since is not None and self._clock() > self._blocked_since + timeout_seconds

    def increment_sent_count(self) -> None:
        """Count one sent message."""
        self._sent_count += 1

    def request_confirmation(self, map_ids: Sequence[str]) -> None:
        """Ask the receiver whether it has `map_ids`. Once `can_send` is true, `current_pong` is the reply."""
        self._queried_map_ids = tuple(map_ids)
        self._blocked_since = None
        self._pinged_at = 0
        self.increment_sent_count()

    @property
    def current_pong(self) -> Pong | None:
        """The last pong if it acknowledges every sent message, or else None."""
        return None if self._unacknowledged_count else self.last_pong

    def poll_ping(self) -> Ping | None:
        """Return a ping to send now, or None if none is due."""
        now = self._clock()
        is_blocked = not self.can_send
        if is_blocked and self._blocked_since is None:
            self._blocked_since = now
        should_retry = is_blocked and now > self._pinged_at + _PING_RETRY_SECONDS  # a ping or pong may be dropped too
        if self._sent_count < self._count_at_last_ping + _PING_INTERVAL_MESSAGES and not should_retry:
            return None
        self._count_at_last_ping = self._sent_count
        self._pinged_at = now
        return Ping(sender=self._sender_id, count=self._sent_count, ids=self._queried_map_ids)

    def handle_pong(self, pong: Pong) -> None:
        """Record `pong`, unless it is out of date or belongs to another sender or receiver."""
        is_current = self._sent_count - self._unacknowledged_count <= pong.count <= self._sent_count
        if is_current and pong.sender == self._sender_id and self._receiver in (None, pong.receiver):
            self.last_pong = pong
            self._blocked_since = None
