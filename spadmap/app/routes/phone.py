"""Routes that help a phone to connect."""

from collections.abc import Callable

import segno
from fastapi import APIRouter

from spadmap.app.routes.base import create_router
from spadmap.app.workspace import Workspace


def build_router(
    workspace: Workspace, get_urls: Callable[[], list[str]], allow_phones: Callable[[], None]
) -> APIRouter:
    """Return the route ``/app/phone``, which lists the URLs for a phone, and calls `allow_phones` on a POST."""
    router = create_router(workspace)

    @router.get("/phone")
    def list_addresses() -> list[dict[str, str]]:
        return [{"url": url, "qr_code": segno.make_qr(url).svg_data_uri(light="white", scale=5)} for url in get_urls()]

    @router.post("/phone")
    def open_to_phones() -> list[dict[str, str]]:
        allow_phones()
        return list_addresses()

    return router
