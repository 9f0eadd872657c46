"""Real brokers, services and subscribers, all on loopback."""

import inspect
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from edge_runtime.mqtt.broker import Broker
from tests.support.commands import build_argv
from trainer.embedded_broker import find_free_port

REPOSITORY_ROOT = Path(__file__).parents[2]
CLI_COMMAND = [sys.executable, "-c", "from spadmap.cli import main; main()"]
TIMEOUT_SECONDS = 180  # only so that a fault does not hang the test run
_POLL_SECONDS = 0.05
_MAX_LOG_LINE_COUNT = 40  # of each log, in the message of a timeout
_active_tasks = []


def require_program(program):
    """Return the path of `program`. If it is not installed, skip the test, or fail in CI."""
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    if not path:
        assert not os.environ.get("CI"), f"CI must install {program}"
        pytest.skip(f"{program} is not installed")
    return path


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS, describe=None):
    """Poll `condition` until its value is true, and return that value.

    After `timeout_seconds`, fail with `describe()`, by default the condition's source code, and with the end of
    the log of each `LoggedTask` whose `with` block is open.
    """
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() >= deadline:
            description = describe() if describe else _get_source(condition)
            logs = [task.format_log_tail() for task in _active_tasks]
            raise AssertionError(
                "\n".join([f"timed out after {timeout_seconds} s while waiting for {description}", *logs])
            )
        time.sleep(_POLL_SECONDS)
    return value


def _get_source(function):
    try:
        return inspect.getsource(function).strip()
    except OSError, TypeError:
        return repr(function)


class LoggedTask:
    """A process or a thread with a `name` and a `log`. Within its `with` block, a timeout shows the log."""

    has_exited = False

    def __enter__(self):
        _active_tasks.append(self)
        return self

    def __exit__(self, *_):
        _active_tasks.remove(self)

    def format_log_tail(self):
        heading = f"--- {self.name}{' (exited)' if self.has_exited else ''} ---"
        return "\n".join([heading, *self.log.splitlines()[-_MAX_LOG_LINE_COUNT:]])

    def wait_for_log(self, text, min_count=1):
        """Wait until the log contains `text` at least `min_count` times. Fail at once if the task exits first."""
        description = f"{min_count} x {text!r} in {self.name}"
        wait_until(lambda: self.log.count(text) >= min_count or self.has_exited, describe=lambda: description)
        assert self.log.count(text) >= min_count, f"expected {description}, but the process exited:\n{self.log}"


class Process(LoggedTask):
    """A restartable subprocess whose stdout and stderr are appended to `log_path`."""

    def __init__(self, arguments, log_path):
        self.arguments = arguments
        self.log_path = log_path
        self.name = log_path.name
        self.popen = None

    def __enter__(self):
        self.start()
        return super().__enter__()

    def __exit__(self, *exception_info):
        super().__exit__(*exception_info)
        self.kill()

    @property
    def has_exited(self):
        return self.popen.poll() is not None

    def start(self):
        with self.log_path.open("a") as log:
            self.popen = subprocess.Popen(self.arguments, stdout=log, stderr=log, cwd=REPOSITORY_ROOT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def stop(self):
        """Send SIGTERM, and return the exit code."""
        self.popen.terminate()
        return self.popen.wait(60)

    @property
    def log(self):
        return self.log_path.read_text()

    def read_memory_megabytes(self, key):
        """Return the field `key` of /proc/PID/status: VmRSS for resident memory, or VmHWM for its peak."""
        return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{self.popen.pid}/status").read_text())[1]) / 1024

    def read_cpu_seconds(self):
        user, system = Path(f"/proc/{self.popen.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class Mosquitto(Process):
    """A Mosquitto broker on a free loopback port. `config_lines` are appended to its configuration."""

    def __init__(self, directory, *config_lines):
        self.port = find_free_port()
        self._config = directory / "mosquitto.conf"
        self.url = f"mqtt://127.0.0.1:{self.port}"
        super().__init__([require_program("mosquitto"), "-c", self._config], directory / "mosquitto.log")
        self._write_config(config_lines)

    def _write_config(self, lines):
        # Started by root, it would otherwise become a user that cannot read the test's files.
        self._config.write_text(
            "\n".join([f"listener {self.port} 127.0.0.1", "allow_anonymous true", "user root", *lines, ""])
        )

    def start(self):
        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        super().start()
        wait_until(is_listening, 30, lambda: f"a broker on port {self.port}\n{self.format_log_tail()}")

    def restart(self, *config_lines):
        self.kill()
        self._write_config(config_lines)
        self.start()


class Listener:
    """An MQTT client that records every (topic, payload) in `messages`, in order of arrival."""

    def __init__(self, url):
        self.messages = []
        self.client = Broker(url=url).create_client()
        subscribed = []
        self.client.on_connect = lambda client, *_: client.subscribe("#", qos=1)
        self.client.on_subscribe = lambda *_: subscribed.append(True)
        self.client.on_message = lambda _, __, message: self.messages.append((message.topic, message.payload))
        self.client.reconnect_delay_set(1, 1)
        Broker(url=url).connect_client(self.client)
        self.client.loop_start()
        wait_until(lambda: subscribed, describe=lambda: f"a subscription at {url}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()

    def get_json_payloads(self, topic_suffix):
        """Return the parsed payloads of the messages whose topic ends with `topic_suffix`."""
        return [json.loads(payload) for topic, payload in list(self.messages) if topic.endswith(topic_suffix)]

    def wait_for_status(self, condition):
        """Wait until the service's latest status satisfies `condition`, and return that status."""

        def find_status():
            latest = self.get_json_payloads("/status")[-1:]
            return next((status for status in latest if "outbox" in status and condition(status)), None)

        def describe():
            latest = self.get_json_payloads("/status")[-1:]
            return f"a status that satisfies {_get_source(condition)}\nlatest status: {latest}"

        return wait_until(find_status, describe=describe)


@contextmanager
def mount_tmpfs(path, megabytes=60):
    """Mount a tmpfs of `megabytes` at `path`, and yield `path`. Skip the test if mounting fails."""
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def write_profile(directory, url, **overrides):
    """Write the profile of a device named drone that watches `directory`/card, and return its path.

    `overrides` are top-level keys, or tables to merge. A key whose value is None is omitted.
    """
    tables = {
        "source": {"folder": "card", "settle_seconds": 0.2, "patience_seconds": 1},
        "input": {"threads": 1},
        "map": {},
        "zones": {},
        "mqtt": {"url": url},
    }
    tables |= {name: {} for name in ("mavlink", "deploy") if name in overrides}
    top_level = {"device": "drone", "model": "model.onnx", "state": "state"}
    top_level |= {key: value for key, value in overrides.items() if key not in tables}
    lines = _format_toml_keys(top_level)
    for name, table in tables.items():
        lines += [f"[{name}]", *_format_toml_keys(table | overrides.get(name, {}))]
    (directory / "card").mkdir(exist_ok=True)
    profile_path = directory / "profile.toml"
    profile_path.write_text("\n".join(lines))
    return profile_path


def _format_toml_keys(table):
    return [f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None]


def make_service_process(directory, url, **overrides):
    """Return a `spadmap run` process with the profile of `write_profile`."""
    return Process([*CLI_COMMAND, "run", write_profile(directory, url, **overrides)], directory / "service.log")


def make_subscriber_process(directory, url, **options):
    """Return a `spadmap subscribe` process that writes to `directory`/received."""
    return Process(
        [*CLI_COMMAND, *build_argv("subscribe", url, out=directory / "received", **options)],
        directory / "subscriber.log",
    )


def list_received_maps(directory):
    """Return the sorted paths of the maps that the subscriber has received from the device named drone."""
    return sorted((directory / "received" / "drone").glob("*.tif"))
