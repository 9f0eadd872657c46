"""The MAVLink connection to the autopilot. It sends only heartbeats and status texts, never a command."""

import errno
import queue
import threading
import time
from contextlib import closing
from typing import Any

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.sensors.autopilot.mavlink import MAV_AUTOPILOT_INVALID, TelemetryRecorder, import_mavutil
from edge_runtime.service.profile import MavlinkSettings

_MAV_COMP_ID_ONBOARD_COMPUTER = 191
_MAV_TYPE_ONBOARD_CONTROLLER = 18
_MAV_STATE_ACTIVE = 4
_MAV_SEVERITY_WARNING = 4
_LINK_TIMEOUT_SECONDS = 5  # five missed heartbeats, as in MAVLink's guide
_TEXT_INTERVAL_SECONDS = 30
_HEARTBEAT_SECONDS = 1
_RECONNECT_SECONDS = 1
_RECEIVE_TIMEOUT_SECONDS = 0.2


class Autopilot(threading.Thread):
    """A thread that records the autopilot's telemetry in `recorder` until `stop_event` is set."""

    def __init__(self, settings: MavlinkSettings, errors: ErrorRegistry) -> None:
        super().__init__(daemon=True)
        self._settings = settings
        self._errors = errors
        self._mavutil = import_mavutil()
        self.recorder = TelemetryRecorder()
        self.stop_event = threading.Event()
        self._text_queue: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._next_text_times: dict[str, float] = {}

    @property
    def latest_timestamp(self) -> float | None:
        """The UTC time in seconds up to which both position and attitude have arrived."""
        streams = self.recorder.telemetry.positions, self.recorder.telemetry.attitudes
        end_times = [sample.time for stream in streams for sample in stream.samples[-1:]]
        return min(end_times) if len(end_times) == len(streams) else None

    def enqueue_status_text(self, text: str) -> None:
        """Queue `text` as a STATUSTEXT, at most once in `_TEXT_INTERVAL_SECONDS`, since a ground station speaks it."""
        if self._settings.status_texts and time.monotonic() >= self._next_text_times.get(text, 0):
            self._next_text_times[text] = time.monotonic() + _TEXT_INTERVAL_SECONDS
            self._text_queue.put(text)

    def run(self) -> None:
        """Receive telemetry, and reconnect after each failure."""
        while not self.stop_event.is_set():
            try:
                address = self._settings.address
                baud = self._settings.baud
                connection = self._mavutil.mavlink_connection(
                    address, baud, source_component=_MAV_COMP_ID_ONBOARD_COMPUTER
                )
                with closing(connection):
                    self._exchange_messages(connection)
            except OSError as error:
                message = f"cannot reach the autopilot, so the tags are used: {error}"
                if error.errno == errno.EACCES:
                    message += "; on Linux, this user must be in the port's group, which is usually dialout"
                self._errors.report_error("autopilot", message)
                self.stop_event.wait(_RECONNECT_SECONDS)

    def _exchange_messages(self, connection: Any) -> None:
        timestamp = self.latest_timestamp
        updated_at = time.monotonic()
        heartbeat_at = 0.0
        while not self.stop_event.is_set():
            if message := connection.recv_match(blocking=True, timeout=_RECEIVE_TIMEOUT_SECONDS):
                self.recorder.handle_message(message)
            now = time.monotonic()
            previous_timestamp = timestamp
            timestamp = self.latest_timestamp
            if previous_timestamp != timestamp:
                updated_at = now
                self._errors.clear_error("autopilot")
            elif now > updated_at + _LINK_TIMEOUT_SECONDS:
                missing = self.recorder.describe_missing_messages() or "new GLOBAL_POSITION_INT and ATTITUDE"
                self._errors.report_error("autopilot", f"the autopilot sends no {missing}, so the tags are used")
            if now > heartbeat_at + _HEARTBEAT_SECONDS:
                heartbeat_at = now
                connection.mav.srcSystem = (self.recorder.autopilot or (1,))[0]
                connection.mav.heartbeat_send(
                    _MAV_TYPE_ONBOARD_CONTROLLER, MAV_AUTOPILOT_INVALID, 0, 0, _MAV_STATE_ACTIVE
                )
                if not self._text_queue.empty():
                    connection.mav.statustext_send(
                        _MAV_SEVERITY_WARNING, f"spadmap: {self._text_queue.get()}".encode("ascii")
                    )
