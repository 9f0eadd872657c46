"""The order, failure and cancellation of background jobs."""

import threading

import pytest

from edge_runtime.core.errors import InputError
from spadmap.app.jobs import Job, JobRunner
from tests.support.processes import wait_until


@pytest.fixture
def runner():
    runner = JobRunner("test jobs")
    yield runner
    runner.close()


def submit_action(runner, action, **fields):
    job = Job("add", "title", action, **fields)
    runner.submit_job(job)
    return job


def test_failed_jobs_keep_their_error_and_do_not_stop_the_runner(runner):
    def ask_for_bands(_):
        raise InputError("no bands").with_options("bands")

    refused = submit_action(runner, ask_for_bands)
    faulty = submit_action(runner, lambda _: str(1 / 0))
    last = submit_action(runner, lambda _: "added")
    wait_until(lambda: last.state == "done")

    assert refused.option_names == ("bands",)
    assert faulty.state == "failed"
    assert "ZeroDivisionError" in faulty.message
    assert last.message == "added"


def test_repeat_of_an_active_job_is_ignored_and_removal_cancels_it(runner):
    may_continue = threading.Event()

    def report_twice(job):
        job.report_progress("first")
        may_continue.wait()
        job.report_progress("second")

    job = submit_action(runner, report_twice, id="upload")
    submit_action(runner, report_twice, id="upload")
    wait_until(lambda: job.step == "first")
    assert runner.list_jobs() == [job]

    runner.remove_job("upload")
    may_continue.set()
    wait_until(lambda: not job.is_active)
    assert job.step == "first"
    assert runner.list_jobs() == []


def test_job_that_is_cancelled_by_close_may_submit_another(runner, caplog):
    def submit_when_cancelled(job):
        job.cancel_event.wait()
        wait_until(lambda: runner._queue.is_shutdown)
        submit_action(runner, lambda _: "updated")
        return "added"

    job = submit_action(runner, submit_when_cancelled)
    wait_until(lambda: job.state == "running")
    runner.close()

    assert job.state == "done"
    assert runner.list_jobs() == []
    assert caplog.records == []
