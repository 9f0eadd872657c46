"""JSON Schemas of the messages. `python -m edge_runtime.mqtt.schemas docs/schemas` writes them."""

import json
import sys
from pathlib import Path

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.mapping.summary import Summary
from edge_runtime.mqtt.control import Instance, Ping, Pong, Receipt, Request, Status
from edge_runtime.mqtt.deployment import Order, Query, Report
from edge_runtime.mqtt.field import FieldPart, FieldSummary
from edge_runtime.mqtt.manifest import Item
from edge_runtime.mqtt.zones import ZonePart

MESSAGE_TYPES: dict[str, type[StrictModel]] = {
    "status": Status,
    "summary": Summary,
    "item": Item,
    "zones": ZonePart,
    "field": FieldSummary,
    "field-plots": FieldPart,
    "receipt": Receipt,
    "request": Request,
    "ping": Ping,
    "pong": Pong,
    "instance": Instance,
    "deploy-query": Query,
    "deploy-order": Order,
    "deploy-report": Report,
}


def format_schema(name: str) -> str:
    """Return the JSON Schema of the message `name`, a key of `MESSAGE_TYPES`, as indented JSON."""
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **MESSAGE_TYPES[name].model_json_schema()}
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    for message_name in MESSAGE_TYPES:
        Path(sys.argv[1], f"{message_name}.json").write_text(format_schema(message_name), "utf-8")
