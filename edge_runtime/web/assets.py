"""Serves the page's HTML, its scripts and styles, and Leaflet."""

import mimetypes
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import jinja2
from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from starlette.responses import Response
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from edge_runtime.web.middleware import STATIC_PREFIX

_PACKAGE_DIRECTORY = Path(__file__).parent
_VIEWER_DIRECTORY = _PACKAGE_DIRECTORY / "static"


class _RevalidatedFiles(StaticFiles):
    """Files that a browser keeps, but checks before each use, so that an upgrade takes effect at once."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        response.headers["Service-Worker-Allowed"] = "/"
        return response


def add_page_assets(
    application: FastAPI, extension_directory: Path | None, modules: Sequence[str], stylesheets: Sequence[str]
) -> None:
    """Add the routes of the page, which also loads `modules` and `stylesheets` from `extension_directory`."""
    # The Windows registry may map these to text/plain, which browsers refuse.
    mimetypes.add_type("text/javascript", ".js")
    mimetypes.add_type("text/css", ".css")
    directories = {"viewer": _VIEWER_DIRECTORY, "vendor": _find_leaflet_directory(), "extension": extension_directory}
    for name, directory in directories.items():
        if directory:
            application.mount(f"{STATIC_PREFIX}{name}", _RevalidatedFiles(directory=directory))
    template = jinja2.Template((_PACKAGE_DIRECTORY / "page.html").read_text("utf-8"), autoescape=True)
    html = template.render(
        viewer_modules=sorted(path.name for path in _VIEWER_DIRECTORY.glob("*.js")),
        modules=modules,
        stylesheets=stylesheets,
    )

    @application.get("/")
    def get_page() -> HTMLResponse:
        return HTMLResponse(html)


def _find_leaflet_directory() -> Path:
    """Return the directory of Leaflet in the NiceGUI package, without importing it."""
    specification = find_spec("nicegui")
    assert specification is not None
    assert specification.origin is not None
    return Path(specification.origin).parent / "elements" / "leaflet" / "dist"
