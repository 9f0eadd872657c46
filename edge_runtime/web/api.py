"""The receiver's JSON API, health check and metrics; see docs/receiver.md."""

import time
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Header, HTTPException
from fastapi.responses import JSONResponse, Response
from prometheus_client.exposition import choose_encoder

from edge_runtime import __version__
from edge_runtime.core.errors import InputError
from edge_runtime.mqtt.field import FieldState
from edge_runtime.receiver.field_records import FieldRecord
from edge_runtime.receiver.health import check_health
from edge_runtime.receiver.receiver import Receiver
from edge_runtime.web.metrics import build_registry


def build_api_router(receiver: Receiver) -> APIRouter:
    """Return the read-only routes ``/health``, ``/metrics`` and ``/api/v1/...`` of `receiver`."""
    router = APIRouter()
    registry = build_registry(receiver)

    @router.get("/health")
    def get_health() -> Response:
        failures, warnings = check_health(receiver)
        content = {"status": "failing" if failures else "ok", "version": __version__}
        status_code = HTTPStatus.SERVICE_UNAVAILABLE if failures else HTTPStatus.OK
        return JSONResponse({**content, "failures": failures, "warnings": warnings}, status_code)

    @router.get("/metrics")
    def get_metrics(accept: Annotated[str, Header()] = "") -> Response:
        encode_metrics, media_type = choose_encoder(accept)
        return Response(encode_metrics(registry), media_type=media_type)

    @router.get("/api/v1/devices")
    def list_devices() -> Response:
        names = receiver.subscriber.statuses.copy().keys() | receiver.catalog.get_records().keys()
        return JSONResponse({"devices": [_describe_device(receiver, name) for name in sorted(names)]})

    @router.get("/api/v1/fields")
    def list_fields(device: str | None = None, state: FieldState | None = None) -> Response:
        fields = [
            _describe_field(name, record)
            for name, records in sorted(receiver.catalog.get_records().items())
            for record in reversed(records.values())
            if device in (None, name) and state in (None, record.summary.state)
        ]
        return JSONResponse({"fields": fields})

    @router.get("/api/v1/fields/{device}/{field_id}")
    def get_field(device: str, field_id: str) -> Response:
        record = receiver.catalog.get_record(device, field_id)
        if not record:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"the device {device!r} has no current field map {field_id!r}")
        try:
            rows = [plot.model_dump(mode="json") for plot in record.read_plots()]
        except InputError, OSError:
            message = f"the table of {field_id} is being replaced; try again"
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message, {"Retry-After": "1"}) from None
        return JSONResponse({**_describe_field(device, record), "footprint": record.header.footprint, "rows": rows})

    return router


def _describe_device(receiver: Receiver, name: str) -> dict[str, Any]:
    subscriber = receiver.subscriber
    status = subscriber.statuses.get(name)
    seen_at = subscriber.last_seen_at.get(name)
    return {
        "name": name,
        "last_seen_seconds": None if seen_at is None else round(time.monotonic() - seen_at, 1),
        "name_conflict": subscriber.name_conflicts.list_conflicts().get(name, ()),
        "status": status and status.model_dump(mode="json", exclude_unset=True),
    }


def _describe_field(device: str, record: FieldRecord) -> dict[str, Any]:
    return {"device": device, "file": record.relative_map_path, **record.summary.model_dump(mode="json")}
