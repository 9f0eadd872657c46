"""Builds the page's application, and serves it from a background thread."""

import logging
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import segno
import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import JSONResponse

from edge_runtime.core.errors import InputError, SpadmapError
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.web.access import AccessPolicy
from edge_runtime.web.assets import add_page_assets
from edge_runtime.web.middleware import AccessMiddleware
from edge_runtime.web.routes import build_viewer_router
from edge_runtime.web.source import MapNotFoundError, MapSource

log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT_SECONDS = 2  # for the requests in progress


@dataclass(frozen=True)
class PageExtension:
    """What a receiver or the app adds to the viewer.

    Attributes
    ----------
    routers : sequence of fastapi.APIRouter
        Further routes, under the same access rules. The viewer uses ``/``, ``/viewer`` and ``/static``.
    static_directory : Path or None
        Scripts and styles, which are served at ``/static/extension/`` without the secret.
    modules, stylesheets : sequence of str
        The files of `static_directory` that the page loads after its own.
    body_limits : mapping of str to int
        The maximum size of a request's body in bytes, by path prefix. Elsewhere it is 1 MiB.
    """

    routers: Sequence[APIRouter] = ()
    static_directory: Path | None = None
    modules: Sequence[str] = ()
    stylesheets: Sequence[str] = ()
    body_limits: Mapping[str, int] = field(default_factory=dict)


def build_application(source: MapSource, access: AccessPolicy, extension: PageExtension | None = None) -> FastAPI:
    """Return the application that shows the maps of `source` to the clients that `access` allows."""
    extension = extension or PageExtension()
    application = FastAPI(openapi_url=None, redirect_slashes=False)
    application.add_middleware(AccessMiddleware, access=access, body_limits=extension.body_limits)
    application.add_exception_handler(SpadmapError, _build_error_response)
    for router in (build_viewer_router(source), *extension.routers):
        application.include_router(router)
    add_page_assets(application, extension.static_directory, extension.modules, extension.stylesheets)
    return application


def _build_error_response(_: Request, error: Exception) -> JSONResponse:
    status = HTTPStatus.NOT_FOUND if isinstance(error, MapNotFoundError) else HTTPStatus.BAD_REQUEST
    return JSONResponse({"detail": escape_surrogates(str(error))}, status)


@contextmanager
def serve_application(application: FastAPI, host: str, port: int, access: AccessPolicy) -> Iterator[list[str]]:
    """Serve `application` on `host` and `port` while the context is open, and yield its URLs. Port 0 is any port."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise InputError(f"cannot serve on {host}:{port}: {error.strerror}") from error
    tls_context = access.tls_context
    config = uvicorn.Config(
        application,
        ws="none",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,  # its lines would contain the secret
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="page server", daemon=True)
    with listener:
        urls = access.list_urls(host, listener.getsockname()[1])
        thread.start()
        try:
            yield urls  # connections wait in the listener's backlog until the server has started
        finally:
            server.should_exit = True
            thread.join()


def announce_urls(urls: Sequence[str], access: AccessPolicy, page_name: str = "live page") -> None:
    """Log the `urls` of `page_name`. If they contain a secret, also print a QR code of each, for a phone."""
    for url in urls:
        log.info("the %s is at %s", page_name, url)
        if access.secret:
            segno.make_qr(url).terminal(sys.stderr, compact=True)
