"""Retries, quarantine and crash counting of failed jobs."""

from pathlib import Path

import pytest

from edge_runtime.service.directory_watcher import Job
from edge_runtime.service.failures import MAX_CRASH_COUNT, FailureTracker
from edge_runtime.service.state_store import FileSignature, build_capture_key
from tests.support.builders import read_rows

TIMEOUT_SECONDS = 60


def make_job(file_size=1):
    return Job(build_capture_key("abc"), "IMG_1", {Path("IMG_1.tif"): FileSignature(0, file_size)})


JOB = make_job()


@pytest.fixture
def make_tracker(tmp_path, state_store, clock):
    """Return a factory of trackers. Each call simulates a start of the service."""
    return lambda: FailureTracker(state_store, tmp_path, TIMEOUT_SECONDS, clock)


@pytest.fixture
def tracker(make_tracker):
    return make_tracker()


def test_transient_failure_is_retried_after_its_interval(tracker, clock):
    tracker.record_failure(JOB, "read error", 30)
    clock.advance(29)
    assert not tracker.is_due(JOB)
    clock.advance(2)
    assert tracker.is_due(JOB)


def test_permanent_failure_is_retried_only_when_a_file_changes(tracker, clock):
    tracker.record_failure(JOB, "truncated")
    clock.advance(1e6)
    assert not tracker.is_due(JOB)
    assert tracker.is_due(make_job(file_size=2))


def test_permanent_failure_is_retried_on_request(tracker):
    tracker.record_failure(JOB, "no panel")
    tracker.reset_retry_times()
    assert tracker.is_due(JOB)


def test_failure_is_quarantined_after_the_timeout(tracker, clock, tmp_path):
    tracker.record_failure(JOB, "truncated")
    clock.advance(TIMEOUT_SECONDS - 1)
    tracker.update_quarantine()
    assert read_rows(tmp_path / "set-aside.csv") == []
    clock.advance(1)
    tracker.update_quarantine()
    assert read_rows(tmp_path / "set-aside.csv") == [{"name": "IMG_1", "file": "IMG_1.tif", "reason": "truncated"}]


@pytest.mark.parametrize(("file_size", "expected_count"), [(1, 1), (2, 0)])
def test_timeout_restarts_only_if_the_file_changed(tracker, clock, file_size, expected_count):
    tracker.record_failure(JOB, "truncated")
    clock.advance(TIMEOUT_SECONDS)
    tracker.record_failure(make_job(file_size), "truncated")
    tracker.update_quarantine()
    assert len(tracker.quarantined_jobs) == expected_count


def test_failure_is_dropped_when_its_job_is_gone(tracker):
    tracker.record_failure(JOB, "truncated")
    tracker.retain_keys([])
    assert len(tracker) == 0


def test_exception_is_not_counted_as_a_crash(tracker, state_store):
    with pytest.raises(RuntimeError), tracker.track_crash(JOB):
        raise RuntimeError("mapping failed")
    assert state_store.get_crash_counts() == {}


def test_job_is_suspended_for_an_hour_after_repeated_crashes(make_tracker, state_store, clock):
    for _ in range(MAX_CRASH_COUNT):
        tracker = make_tracker()
        assert tracker.is_due(JOB)
        with tracker.track_crash(JOB):
            counts_at_crash = state_store.get_crash_counts()
        state_store.set_crash_counts(counts_at_crash)  # a process that crashes does not leave the block
    tracker = make_tracker()
    assert not tracker.is_due(JOB)
    clock.advance(3599)
    assert not tracker.is_due(JOB)
    clock.advance(2)
    assert tracker.is_due(JOB)
