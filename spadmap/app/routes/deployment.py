"""Routes that deploy the project's model to a device. No route returns the private key."""

from functools import partial
from pathlib import Path

from fastapi import APIRouter

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import validate_model
from edge_runtime.deployment.client import DeploymentProgress, deploy_model
from edge_runtime.deployment.keys import create_key, get_default_key_path, read_public_key
from edge_runtime.mqtt.broker import Broker
from spadmap.app.jobs import Job
from spadmap.app.routes.base import RequestModel, create_router
from spadmap.app.workspace import Workspace


class DeploymentRequest(RequestModel):
    """The broker's URL and protocol version, and the device's name."""

    broker: str
    version: str = "5"
    device: str


def build_router(workspace: Workspace) -> APIRouter:
    """Return the routes under ``/app/deployment``."""
    router = create_router(workspace)

    @router.get("/deployment/key")
    def get_public_key() -> dict[str, str | None]:
        key_path = get_default_key_path()
        return {"public_key": read_public_key(key_path) if key_path.exists() else None}

    @router.post("/deployment/key")
    def create_signing_key() -> dict[str, str | None]:
        if not get_default_key_path().exists():
            create_key(get_default_key_path())
        return get_public_key()

    @router.post("/deployment", status_code=204)
    def start_deployment(request: DeploymentRequest) -> None:
        broker = validate_model(Broker, {"url": request.broker, "version": request.version})
        model_paths = [download.path for download in workspace.project.get_downloads() if download.kind == "model"]
        if not model_paths:
            raise InputError("the project has no current model; enter readings, and wait for the update to finish")
        action = partial(_run_deployment, model_paths[0], broker, request.device)
        workspace.deployments.submit_job(Job("deploy", request.device, action))

    return router


def _run_deployment(model_path: Path, broker: Broker, device: str, job: Job) -> str:
    def report_progress(progress: DeploymentProgress) -> None:
        fraction = progress.received_bytes / progress.total_bytes if progress.stage == "sending" else None
        job.report_progress(progress.message, fraction)

    job.report_progress("connecting")
    return deploy_model(model_path, broker, device, on_progress=report_progress, stop_event=job.cancel_event).message
