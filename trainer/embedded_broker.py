"""An MQTT 3.1.1 broker inside this process, on loopback, for the demo and the tests."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from amqtt.broker import Broker as AmqttBroker

from edge_runtime.mqtt.broker import Broker

_TIMEOUT_SECONDS = 30  # for starting and for stopping the broker


def find_free_port() -> int:
    """Return a TCP port that is currently free on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def run_embedded_broker() -> Iterator[Broker]:
    """Run an anonymous broker in a background thread for the duration of the context, and yield its address."""
    for library in ("amqtt", "transitions"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    address = Broker(url=f"mqtt://127.0.0.1:{find_free_port()}", version="3.1.1")
    settings = {
        "listeners": {"default": {"type": "tcp", "bind": f"{address.host}:{address.port}"}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }

    async def start_broker() -> AmqttBroker:
        broker = AmqttBroker(settings)
        await broker.start()
        return broker

    async def stop_broker(broker: AmqttBroker) -> None:
        await broker.shutdown()
        pending_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    broker = asyncio.run_coroutine_threadsafe(start_broker(), loop).result(_TIMEOUT_SECONDS)
    try:
        yield address
    finally:
        asyncio.run_coroutine_threadsafe(stop_broker(broker), loop).result(_TIMEOUT_SECONDS)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
