"""The service and the receiver in the test's own process, which is many times quicker than starting them."""

import io
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import edge_runtime
from edge_runtime.io.text import read_settings
from edge_runtime.mqtt.broker import Broker
from edge_runtime.receiver.receiver import Receiver
from edge_runtime.service.profile import Profile
from edge_runtime.service.service import Service
from edge_runtime.web.access import AccessPolicy
from tests.support.clocks import read_accelerated_clock
from tests.support.processes import TIMEOUT_SECONDS, LoggedTask, write_profile

_MAX_POLL_SECONDS = 0.05


class _ShortWaitEvent(threading.Event):
    """The service sleeps by waiting for its stop event, so this shortens its polling interval."""

    def wait(self, timeout):
        return super().wait(min(timeout, _MAX_POLL_SECONDS))


@contextmanager
def run_service(profile_path, clock=time.monotonic, stop_event_type=threading.Event):
    """Run the service in a thread. An exception in it is raised when the block ends."""
    stop = stop_event_type()
    service = Service(read_settings(profile_path, Profile), clock)
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(service.run, stop)
        try:
            yield service
        finally:
            stop.set()
            future.result()


def run_accelerated_service(profile_path):
    """Like `run_service`, with all of the service's intervals shortened."""
    return run_service(profile_path, read_accelerated_clock, _ShortWaitEvent)


class ServiceThread(LoggedTask):
    """A restartable service with the profile of `write_profile`, for tests that need not kill its process."""

    name = "service thread"

    def __init__(self, directory, broker_url, **changes):
        self._profile_path = write_profile(directory, broker_url, **changes)
        self._log_stream = io.StringIO()
        self._exit_stack = ExitStack()

    def __enter__(self):
        self.start()
        return super().__enter__()

    def __exit__(self, *exception_info):
        super().__exit__(*exception_info)
        self.stop()

    def start(self):
        with ExitStack() as stack:
            stack.enter_context(_redirect_log(self._log_stream))
            stack.enter_context(run_service(self._profile_path))
            self._exit_stack = stack.pop_all()

    def stop(self):
        self._exit_stack.close()

    @property
    def log(self):
        return self._log_stream.getvalue()


@contextmanager
def _redirect_log(stream):
    """Send the runtime's log to `stream` alone: a command that ran earlier leaves a handler with a closed stream."""
    logger = logging.getLogger(edge_runtime.__name__)
    previous_handlers = logger.handlers
    previous_level = logger.level
    logger.handlers = [logging.StreamHandler(stream)]
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = previous_handlers
        logger.setLevel(previous_level)


def receive_until(url, output_directory, is_done, name="office", clock=time.monotonic):
    """Do what `spadmap subscribe --serve --secret` does, until `is_done(subscriber)`. Return the `AccessPolicy`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with Receiver(Broker(url=url), output_directory, name=name, clock=clock) as receiver:
        access = AccessPolicy.from_directory(output_directory / ".page", use_tls=True)
        subscriber = receiver.subscriber
        while not is_done(subscriber):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{is_done.__qualname__} was false for {TIMEOUT_SECONDS} s: {subscriber.statuses}")
            receiver.process_next()
    return access
