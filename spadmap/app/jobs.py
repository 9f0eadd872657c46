"""Runs long operations in the background, one at a time, and keeps their state for the page."""

import logging
import queue
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from edge_runtime.core.errors import SpadmapError

log = logging.getLogger(__name__)

type JobKind = Literal["add", "update", "deploy"]
type JobState = Literal["queued", "running", "done", "failed"]

_MAX_DONE_JOB_COUNT = 20  # the oldest are removed; a failed job stays until it is dismissed
_STOP_TIMEOUT_SECONDS = 10  # a job that reports no progress for longer is abandoned, which damages no project


class JobCancelledError(Exception):
    """Raised inside a job, by `Job.report_progress`, once the job has been cancelled."""


@dataclass
class Job:
    """One operation. Only the runner's thread writes its state.

    Attributes
    ----------
    action : callable
        Takes the job, does the work, and returns a message for the user.
    step : str
        The name of the running step.
    fraction : float or None
        How much is done, from 0 to 1. None if that is unknown.
    message : str
        The result of `action`, or the error's message.
    option_names : tuple of str
        The options that may help with the error.
    """

    kind: JobKind
    title: str
    action: Callable[[Job], str]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    state: JobState = "queued"
    step: str = ""
    fraction: float | None = None
    message: str = ""
    option_names: tuple[str, ...] = ()
    cancel_event: threading.Event = field(default_factory=threading.Event)

    @property
    def is_active(self) -> bool:
        """Whether it is queued or running."""
        return self.state in ("queued", "running")

    def report_progress(self, step: str, fraction: float | None = None) -> None:
        """Record the running `step`, or raise `JobCancelledError` if the job has been cancelled."""
        if self.cancel_event.is_set():
            raise JobCancelledError
        self.step = step
        self.fraction = fraction


class JobRunner:
    """A queue of jobs, and the thread that runs them. `version` rises whenever a job's state changes."""

    def __init__(self, name: str) -> None:
        self.version = 0
        self._is_closed = False
        self._jobs: dict[str, Job] = {}
        self._queue: queue.Queue[Job] = queue.Queue()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run_jobs, name=name, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        """Whether a job is queued or running."""
        return any(job.is_active for job in self.list_jobs())

    def list_jobs(self) -> list[Job]:
        """Return the jobs that have not been removed, oldest first."""
        with self._lock:
            return list(self._jobs.values())

    def submit_job(self, job: Job) -> None:
        """Queue `job`, in place of a finished job with its id. Do nothing if that is active, or after `close`."""
        with self._lock:
            if self._is_closed or (job.id in self._jobs and self._jobs[job.id].is_active):
                return
            done_ids = [other.id for other in self._jobs.values() if other.state == "done"]
            for job_id in (job.id, *done_ids[:-_MAX_DONE_JOB_COUNT]):
                self._jobs.pop(job_id, None)
            self._jobs[job.id] = job
            self.version += 1
            self._queue.put(job)

    def remove_job(self, job_id: str) -> Job | None:
        """Remove the job `job_id`, and return it. If it is active, it stops when it next reports progress."""
        with self._lock:
            if job := self._jobs.pop(job_id, None):
                job.cancel_event.set()
                self.version += 1
            return job

    def close(self) -> None:
        """Cancel all jobs, and wait for the running one to stop."""
        with self._lock:
            self._is_closed = True
        for job in self.list_jobs():
            self.remove_job(job.id)
        self._queue.shutdown(immediate=True)
        self._thread.join(_STOP_TIMEOUT_SECONDS)

    def _run_jobs(self) -> None:
        while True:
            try:
                job = self._queue.get()
            except queue.ShutDown:
                return
            self._set_state(job, "running")
            self._set_state(job, _run_job(job))

    def _set_state(self, job: Job, state: JobState) -> None:
        with self._lock:
            job.state = state
            self.version += 1


def _run_job(job: Job) -> JobState:
    try:
        job.message = job.action(job)
    except JobCancelledError:
        job.message = "cancelled"
    except SpadmapError as error:
        job.message = str(error)
        job.option_names = error.option_names
    except Exception as error:  # the thread must keep running, and the page must show the error
        log.exception("%s failed", job.title)
        job.message = f"an unexpected error occurred ({type(error).__name__}: {error}); the terminal has the details"
    else:
        return "done"
    return "failed"
