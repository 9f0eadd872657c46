"""Whether a receiver is doing its work."""

import shutil
import time
from typing import NamedTuple

from edge_runtime.receiver.receiver import Receiver

MAX_BROKER_SILENCE_SECONDS = 30  # the subscriber probes an idle broker every 4 s
MAX_STEP_SECONDS = 600  # assembling a map of the largest supported size takes several minutes
MAX_BACKLOG_COUNT = 500  # maps; one core assembles these in about half a minute
MIN_FREE_BYTES = 50_000_000  # a field map of the largest size takes about this


class Health(NamedTuple):
    """The receiver's own `failures` by the name of each check, and `warnings` about its devices."""

    failures: dict[str, str]
    warnings: list[str]


def check_health(receiver: Receiver) -> Health:
    """Return the current health of `receiver`. It may be called from any thread."""
    subscriber = receiver.subscriber
    failures = {}
    silent_seconds = time.monotonic() - (subscriber.broker_last_seen_at or 0)
    if not subscriber.is_connected:
        failures["broker"] = "not connected to the broker"
    elif silent_seconds > MAX_BROKER_SILENCE_SECONDS:
        failures["broker"] = f"the broker has not answered for {silent_seconds:.0f} s"
    if (step_seconds := receiver.clock() - receiver.stepped_at) > MAX_STEP_SECONDS:
        failures["loop"] = f"the receive loop has not completed a step for {step_seconds:.0f} s"
    if subscriber.backlog_count > MAX_BACKLOG_COUNT:
        failures["backlog"] = f"{subscriber.backlog_count} maps wait to be assembled; share the devices among receivers"
    if (free_bytes := measure_free_bytes(receiver)) < MIN_FREE_BYTES:
        failures["disk"] = f"the output directory is missing, or has only {free_bytes // 10**6} MB free"
    if subscriber.errors.messages:
        failures["errors"] = "; ".join(subscriber.errors.messages)
    warnings = [
        f"{len(labels)} devices use the name {device}: {', '.join(labels)}"
        for device, labels in subscriber.name_conflicts.list_conflicts().items()
    ]
    return Health(failures, warnings)


def measure_free_bytes(receiver: Receiver) -> int:
    """Return the free space in the receiver's output directory, or 0 if that is missing."""
    try:
        return shutil.disk_usage(receiver.output_directory).free
    except OSError:
        return 0
