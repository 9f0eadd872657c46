"""Detects devices that publish under one name."""

import threading
import time

from edge_runtime.core.clock import Clock
from edge_runtime.mqtt.control import Status

_EXPIRY_SECONDS = 120  # a running device sends a status every 5 s, but reconnects with a delay
_MAX_OUTBOX_COUNT = 10  # for each name


class NameConflictDetector:
    """Finds conflicts in the devices' statuses. It is safe to share between threads.

    A device may report a conflict itself. Earlier releases do not, but an outbox that returns after another's status
    shows one: a device whose state was deleted changes its outbox only once.
    """

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._recent_outboxes: dict[str, dict[str, tuple[str, float]]] = {}  # (label, time), the latest last
        self._conflicts: dict[str, tuple[tuple[str, ...], float]] = {}

    def add_status(self, device: str, status: Status) -> None:
        """Examine the latest status of `device`."""
        if not status.outbox:
            return
        now = self._clock()
        with self._lock:
            outboxes = {
                outbox: (label, seen_at)
                for outbox, (label, seen_at) in self._recent_outboxes.get(device, {}).items()
                if now < seen_at + _EXPIRY_SECONDS
            }
            has_returned = status.outbox in list(outboxes)[:-1]
            outboxes.pop(status.outbox, None)
            outboxes[status.outbox] = f"{status.host or 'a host'} with outbox {status.outbox}", now
            self._recent_outboxes[device] = dict(list(outboxes.items())[-_MAX_OUTBOX_COUNT:])
            if status.name_conflict and status.is_running:
                self._conflicts[device] = tuple(status.name_conflict), now
            elif has_returned:
                self._conflicts[device] = tuple(sorted(label for label, _ in outboxes.values())), now

    def list_conflicts(self) -> dict[str, tuple[str, ...]]:
        """Return, for each name that several devices have used recently, a label of each of those devices."""
        with self._lock:
            return {
                device: labels
                for device, (labels, detected_at) in self._conflicts.items()
                if self._clock() < detected_at + _EXPIRY_SECONDS
            }
