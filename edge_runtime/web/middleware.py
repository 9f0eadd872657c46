"""The access rules and the security headers, which apply to every route."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edge_runtime.web.access import AccessPolicy, is_ip_or_localhost

log = logging.getLogger(__name__)

STATIC_PREFIX = "/static/"  # code and styles, which need no secret: a browser adds none to a module's imports
DEFAULT_BODY_LIMIT_BYTES = 2**20
_READ_METHODS = ("GET", "HEAD")
# The values of Sec-Fetch-Site for the page's own requests and for a typed URL. Another port gives "same-site".
_OWN_FETCH_SITES = ("same-origin", "none")
_DEFAULT_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; object-src 'none'; base-uri 'none'; form-action 'self'; "
        "frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class AccessMiddleware:
    """Refuses the requests that `access` does not allow, limits their bodies, and logs unexpected errors.

    `body_limits` gives the maximum size in bytes by path prefix, in place of `DEFAULT_BODY_LIMIT_BYTES`.
    """

    def __init__(self, app: ASGIApp, access: AccessPolicy, body_limits: Mapping[str, int]) -> None:
        self._app = app
        self._access = access
        self._body_limits = body_limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # the server accepts no WebSocket, so this is the application's lifespan
            await self._app(scope, receive, send)
            return
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            await self._select_handler(Request(scope))(scope, receive, send_with_headers)
        except ClientDisconnect:
            log.debug("the client disconnected during %s %r", scope["method"], scope["path"])
        except Exception:
            log.exception("%s %r failed", scope["method"], scope["path"])  # without the query, which has the secret
            if not has_started:
                detail = "An unexpected error occurred. The log of spadmap has the details."
                response = JSONResponse({"detail": detail}, HTTPStatus.INTERNAL_SERVER_ERROR)
                await response(scope, receive, send_with_headers)

    def _select_handler(self, request: Request) -> ASGIApp:
        if reason := self._find_refusal_reason(request):
            return JSONResponse({"detail": reason}, HTTPStatus.FORBIDDEN)
        limits = (limit for prefix, limit in self._body_limits.items() if request.scope["path"].startswith(prefix))
        return RequestBodyLimitMiddleware(self._app, next(limits, DEFAULT_BODY_LIMIT_BYTES))

    def _find_refusal_reason(self, request: Request) -> str | None:
        # With a secret, any name is allowed, as a proxy needs: a site that rebinds its name does not know the secret.
        if not self._access.secret and not is_ip_or_localhost(_parse_host_name(request.headers.get("host", ""))):
            return "Open this page by its IP address or as localhost."
        if _is_from_other_site(request) and not _is_link_to_page(request):
            return "Requests from other sites are refused."
        is_static = request.method in _READ_METHODS and request.scope["path"].startswith(STATIC_PREFIX)
        if not is_static and not any(map(self._access.is_authorised, _list_keys(request))):
            return "Open the whole address that spadmap printed, with its key."
        return None


def _parse_host_name(host_header: str) -> str | None:
    try:
        return urlsplit(f"//{host_header}").hostname
    except ValueError:
        return None


def _is_from_other_site(request: Request) -> bool:
    """Return whether a browser sent `request` for a page of another origin. Other clients send neither header."""
    fetch_site = request.headers.get("sec-fetch-site")
    if fetch_site is not None:  # unlike Origin, it is still valid behind a proxy that rewrites Host
        return fetch_site not in _OWN_FETCH_SITES
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _is_link_to_page(request: Request) -> bool:
    """Return whether the user followed a link to the page itself, which the linking site cannot read."""
    is_navigation = request.headers.get("sec-fetch-dest") == "document"
    return is_navigation and request.method == "GET" and request.scope["path"] == "/"


def _list_keys(request: Request) -> list[str]:
    """Return the candidates for the secret: the query's `key`, and the bearer token."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return [request.query_params.get("key", ""), token.strip() if scheme.lower() == "bearer" else ""]
