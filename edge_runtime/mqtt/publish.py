"""Publishes saved maps once. No process remains to serve retransmission requests."""

import logging
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import closing
from itertools import batched, chain
from pathlib import Path

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import DeliveryError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.database import Database
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.control import MAX_LIST_LENGTH, Status
from edge_runtime.mqtt.messages import iter_map_messages, iter_summary_messages
from edge_runtime.mqtt.outbox import Outbox
from edge_runtime.mqtt.pacing import Pacer
from edge_runtime.mqtt.sender import Sender
from edge_runtime.zones.leaf_table import compute_leaf_rows

log = logging.getLogger(__name__)

MAX_UNCONFIRMED_MESSAGES = 1000  # the length of Mosquitto's queue for a subscriber


def publish_maps(maps: Sequence[MapFile], broker: Broker, device: str) -> None:
    """Publish `maps` in full detail under the name `device`.

    Raise DeliveryError if a receiver reports missing parts or stops replying, or if no receiver replies and there are
    more than `MAX_UNCONFIRMED_MESSAGES` messages.
    """
    unconfirmed_count = 0
    maps_by_id = {map_file.summary.id: map_file for map_file in maps}
    for batch in batched(maps_by_id.values(), MAX_LIST_LENGTH, strict=False):
        unconfirmed_count += _publish_batch(batch, broker, device)
    if unconfirmed_count > MAX_UNCONFIRMED_MESSAGES:
        raise DeliveryError(
            f"{broker}: no receiver answered, and a broker may drop some of {unconfirmed_count} messages; "
            "start spadmap subscribe, and send again with spadmap publish"
        )
    if unconfirmed_count:
        log.info("the broker took it all, but no spadmap subscribe answered")


def _publish_batch(maps: Sequence[MapFile], broker: Broker, device: str) -> int:
    """Publish `maps` through a temporary outbox. Return the number of messages that no receiver confirmed."""
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        closing(Database(Path(temp_directory, "outbox.sqlite"))) as database,
    ):
        outbox = Outbox(database)
        errors = ErrorRegistry(quiet=True)
        pacer = Pacer(None)
        for map_file in maps:
            map_messages = iter_map_messages(map_file, compute_leaf_rows(map_file), device, ["full"])
            outbox.add_map(map_file.summary.id, 0, chain(iter_summary_messages(map_file, device), map_messages))
        message_count = outbox.count_queued_messages()
        ids_to_confirm = [map_file.summary.id for map_file in maps]

        def should_stop() -> bool:
            if outbox.is_empty and ids_to_confirm:
                pacer.request_confirmation(ids_to_confirm)
                ids_to_confirm.clear()
            return bool(errors.messages) or (not ids_to_confirm and pacer.can_send)

        sender = Sender(outbox, broker, device, errors, lambda: Status(state="online"), pacer)
        sender.run_session(f"spadmap-{device}-{secrets.token_hex(3)}", should_stop)
    if errors.messages:
        raise DeliveryError(f"{broker}: {errors.messages[0]}")
    if pacer.last_pong and (not pacer.current_pong or pacer.current_pong.lacking):
        symptom = (
            f"lacks parts of {format_list(pacer.current_pong.lacking)}" if pacer.current_pong else "stopped answering"
        )
        raise DeliveryError(f"{broker}: the receiver {symptom}; send again with spadmap publish")
    return 0 if pacer.last_pong else message_count
