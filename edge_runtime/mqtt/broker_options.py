"""Builds a broker from the options of a command or the keywords of a function."""

from collections.abc import Mapping

from edge_runtime.core.strict_model import validate_model
from edge_runtime.mqtt.broker import Broker


def build_broker(url: str, keywords: Mapping[str, object]) -> Broker:
    """Return the broker at `url`, with the ``mqtt_`` options among `keywords`."""
    fields = {name: keywords[f"mqtt_{name}"] for name in ("version", "ca", "certificate", "key", "client_id")}
    broker = validate_model(Broker, {"url": url} | fields)
    broker.create_client()  # so that an invalid certificate file is rejected before any work
    return broker
