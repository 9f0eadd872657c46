"""Opens and plans the next capture in a background thread while the current job is mapped."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from edge_runtime.service.directory_watcher import Job


@dataclass
class _Prefetch[Opened, Planned]:
    job: Job
    opened: Future[Opened]
    planned: Future[Planned] | None = None


class Prefetcher[Opened, Planned]:
    """Prepares one job ahead, in two stages: `open_job`, and then `plan_job` with its result.

    The caller starts the second stage separately, because it needs the memory of a whole frame. All stages run in one
    thread and in the order of the requests, since each capture updates the flight state.
    """

    def __init__(self, open_job: Callable[[Job], Opened], plan_job: Callable[[Job, Opened], Planned]) -> None:
        self._open_job = open_job
        self._plan_job = plan_job
        self._executor = ThreadPoolExecutor(1)
        self._prefetch: _Prefetch[Opened, Planned] | None = None

    def start_opening(self, job: Job | None) -> None:
        """Drop any earlier prefetch, and start the first stage of `job` if it is a capture."""
        self._prefetch = None
        if job and job.capture:
            self._prefetch = _Prefetch(job, self._executor.submit(self._open_job, job))

    def start_planning(self) -> None:
        """Start the second stage of the job that is being prefetched, if there is one."""
        if (prefetch := self._prefetch) and not prefetch.planned:
            job, opened = prefetch.job, prefetch.opened
            prefetch.planned = self._executor.submit(lambda: self._plan_job(job, opened.result()))

    def take_result(self, job: Job) -> Planned:
        """Return the result of both stages for `job`.

        They run now unless `job` was prefetched with the same files and without an error, so that no error is stale.
        """
        prefetch = self._prefetch
        if prefetch and (prefetch.job.key, prefetch.job.file_signatures) == (job.key, job.file_signatures):
            self.start_planning()
            self._prefetch = None
            if prefetch.planned and not prefetch.planned.exception():
                return prefetch.planned.result()
        return self._executor.submit(lambda: self._plan_job(job, self._open_job(job))).result()

    def discard_result(self) -> None:
        """Drop the prefetch, and wait until the thread has stopped using the flight state and the models."""
        self._prefetch = None
        self._executor.submit(lambda: None).result()

    def close(self) -> None:
        """Wait for the stage that is running, and stop the thread."""
        self._executor.shutdown(cancel_futures=True)
