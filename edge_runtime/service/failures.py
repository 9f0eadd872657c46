"""Tracks the jobs that could not be mapped, and when to retry them."""

import logging
import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edge_runtime.core.clock import Clock
from edge_runtime.core.errors import SpadmapError
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.service.directory_watcher import Job
from edge_runtime.service.state_store import JobKey, StateStore
from edge_runtime.service.storage import Storage

log = logging.getLogger(__name__)

MAX_CRASH_COUNT = 3
_CRASH_RETRY_SECONDS = 3600


def triage_job_error(error: Exception, job_name: str, storage: Storage) -> None:
    """Raise `error` if it is due to a full disk rather than to the job, and log its traceback if it is unexpected."""
    if isinstance(error, OSError) and storage.describe_space_shortage():
        raise error
    if not isinstance(error, SpadmapError | OSError):
        log.error("%s: an unexpected error", job_name, exc_info=error)


@dataclass
class _Failure:
    job: Job
    reason: str
    failed_at: float
    retry_at: float
    is_quarantined: bool = False


class FailureTracker:
    """The failed jobs and the crash counts.

    A failure may be due to a file that is still being copied, so a job is quarantined only after
    `quarantine_timeout_seconds`.
    """

    def __init__(
        self,
        state_store: StateStore,
        state_directory: Path,
        quarantine_timeout_seconds: float,
        clock: Clock = time.monotonic,
    ) -> None:
        self._state_store = state_store
        self._state_directory = state_directory
        self._quarantine_timeout_seconds = quarantine_timeout_seconds
        self._clock = clock
        self._failures: dict[JobKey, _Failure] = {}
        self._written_rows: list[tuple[str, str, str]] | None = None
        self.crash_counts = state_store.get_crash_counts()
        self._crash_reasons = {key: self.describe_repeated_crashes(key) for key in self.crash_counts}

    def __len__(self) -> int:
        return len(self._failures)

    @property
    def quarantined_jobs(self) -> list[tuple[str, str, str]]:
        """The name, first file and failure reason of each quarantined job."""
        failures = self._failures.copy().values()
        return [
            (failure.job.name, escape_surrogates(min(failure.job.file_signatures)), failure.reason)
            for failure in failures
            if failure.is_quarantined
        ]

    def describe_repeated_crashes(self, key: JobKey) -> str | None:
        """Return why the job `key` must not run if it has `MAX_CRASH_COUNT` crashes, or else None."""
        count = self.crash_counts.get(key, 0)
        return f"the service died {count} times on it; is memory short?" if count >= MAX_CRASH_COUNT else None

    def is_due(self, job: Job) -> bool:
        """Return whether `job` has not failed, has changed since it failed, or has reached its retry time.

        The first call for a job with `MAX_CRASH_COUNT` crashes records a failure.
        """
        if reason := self._crash_reasons.pop(job.key, None):
            self.record_failure(job, reason, _CRASH_RETRY_SECONDS)
        failure = self._failures.get(job.key)
        return not failure or failure.job.file_signatures != job.file_signatures or self._clock() > failure.retry_at

    def record_failure(self, job: Job, reason: str, retry_seconds: float = math.inf) -> None:
        """Record that `job` failed with `reason`, and is due again after `retry_seconds`."""
        now = self._clock()
        previous = self._failures.get(job.key)
        reason = escape_surrogates(reason)
        if previous and previous.job.file_signatures == job.file_signatures and previous.reason == reason:
            previous.retry_at = now + retry_seconds
        else:
            self._failures[job.key] = _Failure(job, reason, failed_at=now, retry_at=now + retry_seconds)

    def clear_failure(self, job: Job) -> None:
        """Remove the failure of `job`, if it has one."""
        self._failures.pop(job.key, None)

    def retain_keys(self, keys: Collection[JobKey]) -> None:
        """Remove the failures of all jobs that are not in `keys`."""
        self._failures = {key: failure for key, failure in self._failures.items() if key in keys}

    def reset_retry_times(self) -> None:
        """Make every failed job due immediately."""
        for failure in self._failures.values():
            failure.retry_at = -math.inf

    @contextmanager
    def track_crash(self, job: Job) -> Iterator[None]:
        """Store an incremented crash count for `job` on entry, and clear it on exit. Only a crash leaves it set."""
        self._state_store.set_crash_counts(self.crash_counts | {job.key: self.crash_counts.get(job.key, 0) + 1})
        try:
            yield
        finally:
            self.crash_counts.pop(job.key, None)
            self._state_store.set_crash_counts(self.crash_counts)

    def update_quarantine(self) -> None:
        """Quarantine the failures that have timed out, and rewrite set-aside.csv if the list has changed."""
        for failure in self._failures.values():
            if not failure.is_quarantined and self._clock() >= failure.failed_at + self._quarantine_timeout_seconds:
                failure.is_quarantined = True
                log.warning("set aside %s: %s", failure.job.name, failure.reason)
        rows = self.quarantined_jobs
        if rows != self._written_rows:
            with stage_outputs(self._state_directory) as temp_directory:
                write_csv(temp_directory / "set-aside.csv", ["name", "file", "reason"], rows)
            self._written_rows = rows
