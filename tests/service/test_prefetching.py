"""Tests of the order and the freshness of prefetched jobs."""

import threading
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from edge_runtime.service.prefetching import Prefetcher
from edge_runtime.service.state_store import FileSignature


def make_job(key, size=1, is_capture=True):
    return SimpleNamespace(key=key, capture=is_capture, file_signatures={Path(key): FileSignature(size, 0)})


@pytest.fixture
def calls():
    return []


@pytest.fixture
def prefetcher(calls):
    def run_stage(stage, job):
        calls.append(f"{stage} {job.key}")
        if job.key == f"fails to {stage}" and calls.count(calls[-1]) == 1:
            raise OSError("the disk is full")
        return job

    with closing(Prefetcher(partial(run_stage, "open"), lambda _, opened: run_stage("plan", opened))) as prefetcher:
        yield prefetcher


@pytest.mark.parametrize("starts_planning", [True, False])
def test_each_stage_runs_once_and_in_order(prefetcher, calls, starts_planning):
    jobs = list(map(make_job, "abc"))
    for job, next_job in pairwise([*jobs, None]):
        assert prefetcher.take_result(job) is job
        prefetcher.start_opening(next_job)
        if starts_planning:
            prefetcher.start_planning()
    assert calls == ["open a", "plan a", "open b", "plan b", "open c", "plan c"]


def test_planning_waits_for_its_request(prefetcher, calls):
    prefetcher.start_opening(make_job("a"))
    prefetcher.discard_result()
    assert calls == ["open a"]


def test_job_that_is_not_a_capture_is_not_prefetched(prefetcher, calls):
    prefetcher.start_opening(make_job("mosaic", is_capture=False))
    prefetcher.start_planning()
    prefetcher.take_result(make_job("last"))
    assert calls == ["open last", "plan last"]


def test_prefetch_survives_another_job_that_is_taken_first(prefetcher, calls):
    prefetcher.start_opening(make_job("next"))
    prefetcher.take_result(make_job("earlier"))
    prefetcher.take_result(make_job("next"))
    assert calls == ["open next", "open earlier", "plan earlier", "plan next"]


def test_job_with_changed_files_is_opened_again(prefetcher):
    prefetcher.start_opening(make_job("a"))
    changed_job = make_job("a", size=2)
    assert prefetcher.take_result(changed_job) is changed_job


@pytest.mark.parametrize("key", ["fails to open", "fails to plan"])
def test_failed_prefetch_is_retried(prefetcher, key):
    job = make_job(key)
    prefetcher.start_opening(job)
    assert prefetcher.take_result(job) is job


def test_discarding_waits_for_the_running_job_and_drops_its_result():
    has_started = threading.Event()
    may_finish = threading.Event()
    finished_jobs = []

    def open_job(job):
        has_started.set()
        may_finish.wait()
        finished_jobs.append(job)
        return len(finished_jobs)

    job = make_job("a")
    with closing(Prefetcher(open_job, lambda _, opened: opened)) as prefetcher:
        prefetcher.start_opening(job)
        has_started.wait()
        threading.Timer(0.05, may_finish.set).start()
        prefetcher.discard_result()
        assert finished_jobs == [job]
        assert prefetcher.take_result(job) == 2
