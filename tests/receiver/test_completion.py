"""When a flight has finished, how updates are scheduled, and when devices share a name."""

import math

import pytest

from edge_runtime.mqtt.control import Status
from edge_runtime.receiver.completion import QUIET_SECONDS, find_finish_time
from edge_runtime.receiver.name_conflicts import NameConflictDetector
from edge_runtime.receiver.update_schedule import UpdateSchedule
from tests.support.clocks import ManualClock

NOW = 1000
ENDED_STATUS = {"state": "online", "version": "1", "outbox": "a", "held": [(1, 3)], "ended_sequence": 3}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, NOW),
        ({"ended_sequence": 2}, -math.inf),
        ({"ended_sequence": None}, -math.inf),
        ({"ended_sequence": 4, "held": [(1, 4)]}, -math.inf),
        ({"waiting": 1}, -math.inf),
        ({"remapping": 1}, -math.inf),
        ({"state": "offline"}, -math.inf),
        ({"state": "stopped", "ended_sequence": None}, NOW),
        ({"state": "stopped", "waiting": 2}, -math.inf),
        ({"version": None, "ended_sequence": None}, NOW - 50 - QUIET_SECONDS),  # an earlier release
    ],
)
def test_flight_finishes_only_when_the_device_has_nothing_more(overrides, expected):
    assert find_finish_time(Status(**ENDED_STATUS | overrides), NOW - 50, {1, 2, 3}, NOW) == expected


def test_name_conflict_needs_an_outbox_to_return():
    clock = ManualClock()
    detector = NameConflictDetector(clock)
    for outbox in ("old", "old", "new", "new"):  # the device's state was deleted
        detector.add_status("drone", Status(state="online", outbox=outbox))
    assert detector.list_conflicts() == {}
    detector.add_status("drone", Status(state="online", outbox="old"))
    assert len(detector.list_conflicts()["drone"]) == 2
    clock.advance(121)
    assert detector.list_conflicts() == {}


def test_updates_take_turns_and_leave_time_for_a_backlog():
    clock = ManualClock()
    schedule = UpdateSchedule(clock)
    with schedule.measure_update("one"):
        clock.advance(3)
    assert schedule.select_device(["one", "two"], has_backlog=True) is None
    assert schedule.select_device(["one"], has_backlog=False) is None
    assert schedule.select_device(["one", "two"], has_backlog=False) == "two"
    clock.advance(6)
    assert schedule.select_device(["one", "two"], has_backlog=True) == "two"
