"""A mock MicaSense camera on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_card(card_directory, requests, busy=()):
    """Serve `card_directory` by the camera's documented `GET /files/<path>`, and yield the base URL.

    Each request's path is appended to `requests`. While `busy` is true, downloads fail with status 503. The file
    IMG_0000_1.tif is listed but always gives 404, and every listing has a path that the client must not follow.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            path = card_directory / self.path.removeprefix("/files/")
            if not path.exists() or path.name == "IMG_0000_1.tif":
                return self.send_error(404)
            if busy and path.is_file():
                return self.send_error(503)
            entries = sorted(path.iterdir()) if path.is_dir() else []
            files = [{"name": entry.name, "size": entry.stat().st_size} for entry in entries if entry.is_file()]
            directories = ["../reformatsdcard", *(entry.name for entry in entries if entry.is_dir())]
            body = (
                json.dumps({"files": files, "directories": directories}).encode()
                if path.is_dir()
                else path.read_bytes()
            )
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
