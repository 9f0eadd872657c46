"""Detects another running device with this device's name."""

import math
import secrets
import socket

from edge_runtime.core.clock import Clock
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.mqtt.control import MAX_HOST_LENGTH, Instance

_ANNOUNCE_SECONDS = 5  # while there is a conflict
_CONFLICT_TIMEOUT_SECONDS = 60  # since the other device was last heard
_MAX_OTHER_COUNT = 10


class NameConflictDetector:
    """Compares the retained `instance` messages of a device's name with this process's own.

    Each process announces itself when it connects. A message of another process that precedes the echo of the first
    announcement is a predecessor's. One that follows it shows that both processes ran at once.
    """

    def __init__(self, outbox_name: str, clock: Clock) -> None:
        self._clock = clock
        host = escape_surrogates(socket.gethostname())[:MAX_HOST_LENGTH]
        self.instance = Instance(id=secrets.token_hex(4), host=host, outbox=outbox_name)
        self._has_echo = False
        self._announced_at = -math.inf
        self._others: dict[str, tuple[str, float]] = {}  # the host and the time of the last message, by instance id

    @property
    def conflicting_hosts(self) -> tuple[str, ...]:
        """The hosts of all processes with this name, this one's first, or nothing if there is no conflict."""
        other_hosts = [host for host, _ in self._get_current_others().values()]
        return (self.instance.host, *other_hosts) if other_hosts else ()

    def _get_current_others(self) -> dict[str, tuple[str, float]]:
        expired_before = self._clock() - _CONFLICT_TIMEOUT_SECONDS
        return {key: (host, heard_at) for key, (host, heard_at) in self._others.items() if heard_at > expired_before}

    def schedule_announcement(self) -> None:
        """Make an announcement due, as after connecting."""
        self._announced_at = -math.inf

    def poll_announcement(self) -> Instance | None:
        """Return an announcement if one is due."""
        now = self._clock()
        interval_seconds = _ANNOUNCE_SECONDS if self.conflicting_hosts else math.inf
        if self._announced_at > -math.inf and now < self._announced_at + interval_seconds:
            return None
        self._announced_at = now
        return self.instance

    def handle_announcement(self, instance: Instance) -> bool:
        """Record `instance`, and return whether it is that of another running device."""
        self._has_echo |= instance.id == self.instance.id
        if instance.id == self.instance.id or not self._has_echo:
            return False
        others = self._get_current_others()
        if instance.id in others or len(others) < _MAX_OTHER_COUNT:
            self._others = others | {instance.id: (instance.host, self._clock())}
        return True
