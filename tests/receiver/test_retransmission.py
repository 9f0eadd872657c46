"""The scheduling of receipts and requests."""

import pytest

from edge_runtime.mqtt.control import MAX_REQUESTED_MAPS, Receipt, Request, Serial, Status
from edge_runtime.receiver.assembler import Assembler
from edge_runtime.receiver.receipt_log import ReceiptLog
from edge_runtime.receiver.retransmission import RetransmissionScheduler
from tests.support.clocks import ManualClock

DEVICE = "drone"
OUTBOX = "outbox-1"
RECEIVER = "office"


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def receipt_log(tmp_path):
    return ReceiptLog(tmp_path)


@pytest.fixture
def scheduler(tmp_path, receipt_log, clock):
    return RetransmissionScheduler(Assembler(tmp_path), receipt_log, RECEIVER, None, clock)


def get_messages(scheduler, map_count, **overrides):
    fields = {"state": "online", "outbox": OUTBOX, "held": [(1, map_count)], "receiver": RECEIVER, "detail": "coarse"}
    return list(scheduler.iter_due_messages(DEVICE, Status(**fields | overrides)))


def record_map(receipt_log, sequence, is_full=False):
    receipt_log.append_entry(DEVICE, Serial(outbox=OUTBOX, sequence=sequence), is_full=is_full)


def test_missing_maps_are_requested(scheduler, receipt_log):
    record_map(receipt_log, 2)
    assert get_messages(scheduler, 3) == [Request(sequences=(1, 3), detail="coarse")]


def test_request_is_limited_to_the_oldest_maps(scheduler):
    (request,) = get_messages(scheduler, 2 * MAX_REQUESTED_MAPS)
    assert request.sequences == tuple(range(1, MAX_REQUESTED_MAPS + 1))


def test_map_in_transit_is_not_requested(scheduler):
    assert get_messages(scheduler, 3, sending=2) == [Request(sequences=(1,), detail="coarse")]


def test_stopped_device_gets_no_request(scheduler):
    assert get_messages(scheduler, 3, state="stopped") == []


def test_request_is_repeated_only_after_the_retry_interval(scheduler, clock):
    (request,) = get_messages(scheduler, 1)
    clock.advance(14)
    assert get_messages(scheduler, 1) == []
    clock.advance(1)
    assert get_messages(scheduler, 1) == [request]


def test_lost_receipt_is_sent_again(scheduler, receipt_log):
    record_map(receipt_log, 1, is_full=True)
    assert get_messages(scheduler, 1, awaiting=[1]) == [Receipt(receiver=RECEIVER, outbox=OUTBOX, sequences=(1,))]


def test_full_detail_is_requested_for_one_map_once_the_link_is_idle(scheduler, receipt_log):
    for sequence in (1, 2):
        record_map(receipt_log, sequence)
    assert get_messages(scheduler, 2, coarse_only=[1, 2], backlog=1) == []
    assert get_messages(scheduler, 2, coarse_only=[1, 2]) == [Request(sequences=(1,), detail="full")]
