"""The web app of a project, which ``spadmap project open`` serves. See docs/app.md."""

import time
import webbrowser
from contextlib import suppress
from pathlib import Path

from edge_runtime.web import require_app_extra

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8750  # fixed, since a browser keeps unsent readings by host and port
_SLEEP_SECONDS = 3600  # any length will do, as Ctrl+C interrupts it


def serve_project(
    directory: Path | str,
    *,
    host: str | None = None,
    port: int | None = None,
    secret: bool | None = None,
    use_tls: bool = True,
    open_browser: bool = False,
) -> None:
    """Serve the app of the project in `directory` until Ctrl+C.

    Parameters
    ----------
    directory : path
        A project, or a new or empty directory.
    host : str, optional
        The address to listen on. By default, only this computer can connect.
    port : int, optional
        8750 by default. 0 selects a free port.
    secret : bool, optional
        Whether requests need the secret on loopback too. Beyond loopback, they always do.
    use_tls : bool
        Whether connections beyond loopback are encrypted. A phone's browser gives its position only if they are.
    open_browser : bool
        Whether to open the app in the default browser.

    Raises
    ------
    SpadmapError
        If the extra ``app`` is not installed, `directory` is not a project, or the port is in use.
    """
    require_app_extra()
    from edge_runtime.web.server import announce_urls
    from spadmap.app.server import AppServer

    with suppress(KeyboardInterrupt), AppServer(Path(directory), use_tls=use_tls) as server:
        port = DEFAULT_PORT if port is None else port
        listener = server.listen(host or DEFAULT_HOST, port, requires_secret=bool(secret))
        announce_urls(listener.urls, listener.access, "app")
        if open_browser:
            webbrowser.open(listener.urls[0])
        while True:
            time.sleep(_SLEEP_SECONDS)
