"""A TCP link between two loopback ports, which breaks."""

import math
import select
import socket
import threading
from contextlib import suppress

_POLL_SECONDS = 0.05
_BUFFER_BYTES = 512


class BreakingLink:
    """Forwards connections to the loopback port `target_port`, and cuts each after `max_bytes` in both directions.

    After `max_break_count` cuts, the link holds.
    """

    def __init__(self, target_port, max_bytes, max_break_count=math.inf):
        self._max_break_count = max_break_count
        self._target_port = target_port
        self.max_bytes = max_bytes
        self.break_count = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._stop_event = threading.Event()
        self._threads = [threading.Thread(target=self._accept_connections)]
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._threads[0].start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept_connections(self):
        while not self._stop_event.is_set():
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                client, _ = self._listener.accept()
                self._threads.append(threading.Thread(target=self._forward_bytes, args=[client]))
                self._threads[-1].start()

    def _forward_bytes(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._target_port)) as server:
            peers = {client: server, server: client}
            byte_count = 0
            while not self._stop_event.is_set():
                for source in select.select(list(peers), [], [], _POLL_SECONDS)[0]:
                    if not (content := source.recv(_BUFFER_BYTES)):
                        return
                    byte_count += len(content)
                    if byte_count > self.max_bytes and self.break_count < self._max_break_count:
                        self.break_count += 1
                        return
                    peers[source].sendall(content)
