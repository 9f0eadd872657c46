"""The router that all of the app's routes use."""

from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ConfigDict

from edge_runtime.core.errors import InputError, SpadmapError
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.core.strict_model import StrictModel
from spadmap.app.workspace import Workspace


class RequestModel(StrictModel):
    """The body of a request. It is built at once, since FastAPI warns about a model whose build is deferred."""

    model_config = ConfigDict(defer_build=False)


def create_router(workspace: Workspace) -> APIRouter:
    """Return a router under ``/app`` whose errors are one sentence in the words of the page.

    Status 400 says that the request itself is at fault, so the page does not repeat it. A fault of the server, such as
    a full disk, has status 503.
    """

    class RewordingRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle_request = super().get_route_handler()

            async def reword_errors(request: Request) -> Response:
                try:
                    return await handle_request(request)
                except RequestValidationError as error:
                    details = error.errors()[0]
                    message = f"{details['loc'][-1]}: {details['msg']}"
                    status = HTTPStatus.BAD_REQUEST
                except SpadmapError as error:
                    message = str(error)
                    status = HTTPStatus.BAD_REQUEST if isinstance(error, InputError) else HTTPStatus.SERVICE_UNAVAILABLE
                raise HTTPException(status, escape_surrogates(workspace.reword_message(message)))

            return reword_errors

    return APIRouter(prefix="/app", route_class=RewordingRoute)
