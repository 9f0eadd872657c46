"""Joins the app's routes to the viewer, and serves them on one or more addresses."""

import threading
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from fastapi import APIRouter

from edge_runtime.web.access import AccessPolicy, is_loopback
from edge_runtime.web.server import PageExtension, build_application, serve_application
from spadmap.app.routes import deployment, downloads, inputs, outlines, overview, phone, prescription, readings
from spadmap.app.source import ProjectSource
from spadmap.app.workspace import Workspace

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_ALL_INTERFACES = "0.0.0.0"
_BODY_LIMITS = {
    "/app/uploads/": 2**40,  # the route itself stops at each file's declared size
    "/app/uploads": 16 * 2**20,  # a declaration of `MAX_FILE_COUNT` files
}


class Listener(NamedTuple):
    """One listening socket, and its access policy."""

    host: str
    port: int
    access: AccessPolicy

    @property
    def urls(self) -> list[str]:
        """The page's URLs on the networks that this computer is on at the moment."""
        return self.access.list_urls(self.host, self.port)


class AppServer:
    """The app of the project in `directory`. Leaving its ``with`` block stops all listeners and jobs.

    `phone_host` is the address that is opened when the user asks the page to let a phone connect.
    """

    def __init__(self, directory: Path, *, use_tls: bool = True, phone_host: str = _ALL_INTERFACES) -> None:
        self.workspace = Workspace(directory)
        self._source = ProjectSource(self.workspace)
        self._use_tls = use_tls
        self._phone_host = phone_host
        self._phone_port = 0
        self._phone_listener: Listener | None = None
        self._phone_lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._exit_stack.callback(self.workspace.close)
        self.workspace.schedule_update_if_stale()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def listen(self, host: str, port: int, *, requires_secret: bool = False) -> Listener:
        """Serve the whole app on `host` and `port`."""
        listener = self._start_listener(
            host, port, [deployment.build_router(self.workspace)], requires_secret=requires_secret
        )
        if port:
            self._phone_port = port + 1
        if not is_loopback(host):
            self._phone_listener = listener
        return listener

    def get_phone_urls(self) -> list[str]:
        """Return the URLs, with the secret, for a phone. There are none while only loopback is open."""
        return self._phone_listener.urls if self._phone_listener else []

    def allow_phones(self) -> None:
        """Also listen beyond loopback, on the next port, with the secret. Models cannot be deployed from there."""
        with self._phone_lock:
            if not self._phone_listener:
                self._phone_listener = self._start_listener(
                    self._phone_host, self._phone_port, [], requires_secret=True
                )

    def _start_listener(self, host: str, port: int, routers: list[APIRouter], *, requires_secret: bool) -> Listener:
        workspace = self.workspace
        access = AccessPolicy.for_host(
            host, workspace.state_directory, requires_secret=requires_secret, use_tls=self._use_tls
        )
        modules = (overview, inputs, readings, outlines, prescription, downloads)
        extension = PageExtension(
            routers=[
                *(module.build_router(workspace) for module in modules),
                phone.build_router(workspace, self.get_phone_urls, self.allow_phones),
                *routers,
            ],
            static_directory=_STATIC_DIRECTORY,
            modules=["app.js"],
            stylesheets=["app.css"],
            body_limits=_BODY_LIMITS,
        )
        application = build_application(self._source, access, extension)
        url, *_ = self._exit_stack.enter_context(serve_application(application, host, port, access))
        return Listener(host, urlsplit(url).port or port, access)
