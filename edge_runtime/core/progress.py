"""Progress reports for long operations, on stderr or to a listener."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

_INITIAL_DELAY_SECONDS = 0.7
_LOG_INTERVAL_SECONDS = 5.0

type ProgressListener = Callable[[str, int, int], None]  # takes the label, the done count and the total
_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)


@contextmanager
def redirect_progress(listener: ProgressListener) -> Iterator[None]:
    """Send this thread's progress to `listener` instead of stderr. An exception from it aborts the operation."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track_progress[Item](items: Iterable[Item], total: int, label: str) -> Iterator[Item]:
    """Yield `items`, of which there are `total`, and report the progress under `label`.

    After `_INITIAL_DELAY_SECONDS`, a terminal shows a progress bar, and any other stderr gets log lines.
    """
    listener = _listener.get()
    iterator = iter(items)
    started_at = reported_at = time.monotonic()
    for done_count, item in enumerate(iterator, 1):
        yield item
        if listener:
            listener(label, done_count, total)
            continue
        now = time.monotonic()
        if done_count == 1:
            started_at = now  # the first item's time may include the compilation of kernels
        if done_count >= total or now - started_at < _INITIAL_DELAY_SECONDS or not log.isEnabledFor(logging.INFO):
            continue
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import track

            yield from track(iterator, label, total, completed=done_count, console=Console(stderr=True), transient=True)
        elif now - reported_at > _LOG_INTERVAL_SECONDS:
            remaining_seconds = (now - started_at) * (total - done_count) / (done_count - 1)
            log.info("%s: %d of %d, about %.0f s left", label, done_count, total, remaining_seconds)
            reported_at = now
