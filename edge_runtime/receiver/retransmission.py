"""Repeats receipts and requests missing maps, since a broker may drop any message."""

import math
import time
from collections.abc import Iterator, Set

from edge_runtime.core.clock import Clock
from edge_runtime.mqtt.control import MAX_LIST_LENGTH, MAX_REQUESTED_MAPS, Detail, Receipt, Request, Status
from edge_runtime.receiver.assembler import Assembler
from edge_runtime.receiver.receipt_log import ReceiptLog, find_missing_sequences

_REQUEST_RETRY_SECONDS = 15


class RetransmissionScheduler:
    """Decides which receipts and requests to send to each device.

    Receipts carry `receiver_name`. If `detail` is "full", every map is requested in full detail.
    """

    def __init__(
        self,
        assembler: Assembler,
        receipt_log: ReceiptLog,
        receiver_name: str,
        detail: Detail | None,
        clock: Clock = time.monotonic,
    ) -> None:
        self._clock = clock
        self._assembler = assembler
        self._receipt_log = receipt_log
        self._receiver_name = receiver_name
        self._detail = detail
        self._last_messages: dict[tuple[str, str], tuple[tuple[int, ...], float]] = {}
        self._damaged_request_times: dict[str, float] = {}

    def iter_due_messages(self, device: str, status: Status) -> Iterator[Receipt | Request]:
        """Yield the receipts and requests that are due for `device`, given its latest `status`."""
        if not (status.outbox and status.is_running):
            return
        is_responsible = status.receiver in (None, self._receiver_name)
        required_detail = self._detail or (status.detail if is_responsible else None)
        full_sequences = self._receipt_log.get_received_sequences(device, status, full_only=True)
        received_sequences = (
            full_sequences
            if required_detail == "full"
            else self._receipt_log.get_received_sequences(device, status, full_only=False)
        )
        awaited = {*status.awaiting, *status.coarse_only} if is_responsible else set()
        pending_receipts: dict[Detail, Set[int]] = {
            "full": awaited & full_sequences,
            "coarse": (awaited & received_sequences) - full_sequences - set(status.coarse_only),
        }
        for detail, sequences in pending_receipts.items():
            receipt_sequences = tuple(sorted(sequences))[:MAX_LIST_LENGTH]
            if self._is_due(device, detail, receipt_sequences):
                yield Receipt(
                    receiver=self._receiver_name, outbox=status.outbox, sequences=receipt_sequences, detail=detail
                )
        missing = find_missing_sequences(status, received_sequences)
        if not missing and not (status.backlog or status.waiting or status.sending):
            # The link is idle. Request one map at a time, to limit the delay for a new capture.
            missing = tuple(sorted(awaited.intersection(status.coarse_only) - full_sequences))[:1]
            required_detail = "full"
        if self._is_due(device, f"{required_detail} request", missing):
            yield Request(sequences=missing, detail=required_detail, has=self._assembler.build_inventories(device))
        if map_ids := self._select_damaged_ids(device):
            yield Request(ids=map_ids, detail="full", has=self._assembler.build_inventories(device))

    def _select_damaged_ids(self, device: str) -> tuple[str, ...]:
        """Return the damaged maps to request now. They rotate, since the device may no longer store some."""
        now = self._clock()
        request_times = {
            map_id: self._damaged_request_times.get(map_id, -math.inf)
            for map_id in self._assembler.get_damaged_ids(device)
        }
        if now < max(request_times.values(), default=now) + _REQUEST_RETRY_SECONDS:
            return ()
        map_ids = tuple(sorted(request_times, key=request_times.__getitem__)[:MAX_REQUESTED_MAPS])
        self._damaged_request_times |= dict.fromkeys(map_ids, now)
        return map_ids

    def _is_due(self, device: str, message_type: str, sequences: tuple[int, ...]) -> bool:
        """Return whether to send `sequences` now, and record it if so.

        They are not sent while the reply to an overlapping message of `message_type` may still arrive.
        """
        previous_sequences, sent_at = self._last_messages.get((device, message_type), ((), 0.0))
        if not sequences or (
            set(previous_sequences) & set(sequences) and self._clock() < sent_at + _REQUEST_RETRY_SECONDS
        ):
            return False
        self._last_messages[device, message_type] = sequences, self._clock()
        return True
