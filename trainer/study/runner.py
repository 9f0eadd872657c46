"""Runs a study's jobs on local cores or a Dask cluster, and stores each result so that an interrupted study resumes."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController

from edge_runtime.core.errors import InputError
from edge_runtime.core.progress import track_progress
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.core.windows import get_cpu_count
from trainer.study.split_run import SplitRun

log = logging.getLogger(__name__)
_CONNECT_TIMEOUT_SECONDS = 10
# Lazy workers start once the remaining jobs are expected to take this long, since each takes seconds to import.
_MIN_PARALLEL_WORK_SECONDS = 12
_MIN_TIMING_SECONDS = 1  # of serial work, before its timings are extrapolated


class JobName(StrEnum):
    """The types of job. The values are hashed into the keys that archives store, so they must not change."""

    SELECT_FEATURES = "select-features"
    TUNE_HYPERPARAMETERS = "tune-hyperparameters"
    PREDICT_TEST_ROWS = "predict-test-rows"
    PLSR_BASELINE = "plsr-baseline"
    INDEX_BASELINE = "index-baseline"


class Job(NamedTuple):
    """One unit of work on one of a study's runs. `arguments` contains only records and JSON values."""

    run_index: int
    name: JobName
    arguments: tuple[Any, ...] = ()


_get_thread_pool_controller = cache(ThreadpoolController)  # inspecting the libraries takes as long as a small job


def _execute_job(key: str, split_run: SplitRun, job: Job) -> tuple[str, StrictModel]:
    methods: dict[JobName, Callable[..., StrictModel]] = {
        JobName.SELECT_FEATURES: split_run.select_features,
        JobName.TUNE_HYPERPARAMETERS: split_run.tune_hyperparameters,
        JobName.PREDICT_TEST_ROWS: split_run.predict_test_rows,
        JobName.PLSR_BASELINE: split_run.predict_plsr_baseline,
        JobName.INDEX_BASELINE: split_run.predict_index_baseline,
    }
    # One BLAS thread, so that sums come out the same on any number of cores.
    with _get_thread_pool_controller().limit(limits=1):
        return key, methods[job.name](*job.arguments)


JobCall = tuple[str, SplitRun, Job]
JobExecutor = Callable[[list[JobCall]], Iterable[tuple[str, StrictModel]]]  # gives the results in any order


class JobRunner:
    """Runs the jobs whose results are not stored, and stores theirs.

    Parameters
    ----------
    runs : sequence of SplitRun
        The runs that jobs refer to by index.
    executor : callable
        Executes jobs, and gives their results in any order.
    checkpoint_directory : Path
        The checkpoint directory, which has one file per result.
    compute_key : callable
        Gives a job's key, which covers all that the job's result depends on.
    finished_jobs : mapping of str to str
        The results of a previous run as JSON, by key. The attribute of this name also receives the new results.
    """

    def __init__(
        self,
        runs: Sequence[SplitRun],
        executor: JobExecutor,
        *,
        checkpoint_directory: Path,
        compute_key: Callable[[Job], str],
        finished_jobs: Mapping[str, str],
    ) -> None:
        self._runs = runs
        self._executor = executor
        self._checkpoint_directory = checkpoint_directory
        self._compute_key = compute_key
        self._results: dict[str, Any] = {}
        self.finished_jobs = dict(finished_jobs)

    def run_jobs[Result: StrictModel](self, jobs: Sequence[Job], result_type: type[Result], label: str) -> list[Result]:
        """Return the result of each of `jobs`, running those that are not stored. `label` names the progress bar."""
        keys = [self._compute_key(job) for job in jobs]
        pending_jobs = {key: job for key, job in zip(keys, jobs, strict=True) if key not in self._results}
        for key in pending_jobs:
            # A truncated checkpoint is invalid JSON or invalid UTF-8, and its job runs again.
            with suppress(FileNotFoundError, ValueError):
                text = self.finished_jobs.get(key) or (self._checkpoint_directory / f"{key}.json").read_text("utf-8")
                self._results[key] = result_type.model_validate_json(text)
                self.finished_jobs[key] = text
        calls = [(key, self._runs[job.run_index], job) for key, job in pending_jobs.items() if key not in self._results]
        if 0 < len(calls) < len(pending_jobs):
            log.info("%s: resuming, with %d of %d done", label, len(pending_jobs) - len(calls), len(pending_jobs))
        # Sorting by key shuffles the jobs, so that the progress bar's estimate of the remaining time is unbiased.
        for key, result in track_progress(self._executor(sorted(calls, key=itemgetter(0))), len(calls), label):
            self._results[key] = result
            self.finished_jobs[key] = result.model_dump_json()
            self._checkpoint_directory.mkdir(parents=True, exist_ok=True)
            (self._checkpoint_directory / f"{key}.json").write_text(self.finished_jobs[key], "utf-8")
        return [self._results[key] for key in keys]


@dataclass
class _LocalWorkers:
    """Executes jobs in worker processes. Until `has_started`, it runs them serially and measures their duration."""

    worker_count: int
    has_started: bool

    def __call__(self, calls: list[JobCall]) -> Iterator[tuple[str, StrictModel]]:
        durations: list[float] = []
        while len(durations) < len(calls) and not self.has_started:
            start_time = time.monotonic()
            yield _execute_job(*calls[len(durations)])
            durations.append(time.monotonic() - start_time)
            # Exclude the slowest job, which may have imported a library.
            typical_seconds = (sum(durations) - max(durations)) / len(durations)
            remaining_seconds = typical_seconds * (len(calls) - len(durations))
            self.has_started = remaining_seconds > _MIN_PARALLEL_WORK_SECONDS and sum(durations) > _MIN_TIMING_SECONDS
        if remaining_calls := calls[len(durations) :]:
            pool = Parallel(self.worker_count, return_as="generator_unordered", batch_size=1, max_nbytes=None)
            yield from pool(delayed(_execute_job)(*call) for call in remaining_calls)


@contextmanager
def open_executor(
    worker_count: int | None, scheduler_address: str | None, *, start_lazily: bool = False
) -> Iterator[JobExecutor]:
    """Yield an executor on the Dask cluster at `scheduler_address`, or else on `worker_count` local processes.

    With `start_lazily` and no `worker_count`, jobs run in this process until enough work remains to justify starting
    workers.
    """
    if scheduler_address is None:
        yield _LocalWorkers(worker_count or get_cpu_count(), has_started=bool(worker_count) or not start_lazily)
        return
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise InputError('--scheduler needs Dask; install it with pip install ".[train,dask]"') from None
    try:
        client = Client(scheduler_address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {scheduler_address}: {error}") from error

    def execute_on_cluster(calls: list[JobCall]) -> Iterator[tuple[str, StrictModel]]:
        # Each task carries its own data. Data that is scattered to a worker would be lost with it.
        futures = [client.submit(partial(_execute_job, *call), key=call[0]) for call in calls]
        return (future.result() for future in as_completed(futures))

    with client:
        yield execute_on_cluster
