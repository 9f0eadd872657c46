"""Flow control between a sender and its receiver."""

import pytest

from edge_runtime.mqtt.control import Pong
from edge_runtime.mqtt.pacing import MAX_UNACKNOWLEDGED_MESSAGES, Pacer
from tests.support.clocks import ManualClock


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def pacer(clock):
    return Pacer("office", clock)


def fill_window(pacer):
    """Send until the pacer blocks, and return the ping that is then due."""
    for _ in range(MAX_UNACKNOWLEDGED_MESSAGES):
        assert pacer.can_send
        pacer.increment_sent_count()
    return pacer.poll_ping()


def build_pong(ping, **overrides):
    return Pong(**{"receiver": "office", "sender": ping.sender, "count": ping.count} | overrides)


def test_full_window_blocks_until_the_pong(pacer):
    ping = fill_window(pacer)
    assert not pacer.can_send
    pacer.handle_pong(build_pong(ping))
    assert pacer.can_send


@pytest.mark.parametrize(
    "overrides", [{"receiver": "other"}, {"sender": "other"}, {"count": MAX_UNACKNOWLEDGED_MESSAGES + 1}]
)
def test_unrelated_pong_is_ignored(pacer, overrides):
    pacer.handle_pong(build_pong(fill_window(pacer), **overrides))
    assert not pacer.can_send


@pytest.mark.parametrize(("has_answered", "timeout_seconds"), [(False, 3), (True, 60)])
def test_sending_resumes_after_the_timeout(pacer, clock, has_answered, timeout_seconds):
    if has_answered:
        pacer.handle_pong(build_pong(fill_window(pacer)))
    fill_window(pacer)
    clock.advance(timeout_seconds)
    assert not pacer.can_send
    clock.advance(0.1)
    assert pacer.can_send


def test_unanswered_ping_is_repeated_after_a_second(pacer, clock):
    ping = fill_window(pacer)
    assert pacer.poll_ping() is None
    clock.advance(1.1)
    assert pacer.poll_ping() == ping


def test_confirmation_request_blocks_until_the_pong(pacer):
    pacer.request_confirmation(["map-1"])
    ping = pacer.poll_ping()
    assert ping.ids == ("map-1",)
    assert not pacer.can_send
    pong = build_pong(ping)
    pacer.handle_pong(pong)
    assert pacer.current_pong == pong
