"""Home Assistant's discovery message for a device."""

import json

from edge_runtime import __version__
from edge_runtime.mqtt.topics import build_device_topic

# Each sensor's name, with its subtopic and the JSON key of its value.
_SENSORS = {
    "Mean": ("summary", "mean"),
    "Target": ("summary", "target"),
    "Verdict": ("summary", "verdict"),
    "State": ("status", "state"),
}


def build_discovery_message(device: str) -> tuple[str, bytes]:
    """Return the topic and payload that register `device` with Home Assistant.

    The Mean sensor has no fixed unit, since a map may be a ranking. The Target sensor states what it measures.
    """
    components: dict[str, dict[str, str]] = {
        key: {
            "platform": "sensor",
            "name": name,
            "state_topic": build_device_topic(device, subtopic),
            "value_template": f"{{{{ value_json.{key} }}}}",
            "json_attributes_topic": build_device_topic(device, subtopic),
        }
        for name, (subtopic, key) in _SENSORS.items()
    }
    components["preview"] = {
        "platform": "image",
        "name": "Map",
        "image_topic": build_device_topic(device, "preview"),
        "content_type": "image/png",
    }
    payload = {
        "device": {"identifiers": [f"spadmap_{device}"], "name": f"spadmap {device}", "sw_version": __version__},
        "origin": {"name": "spadmap", "sw_version": __version__},
        "components": {key: fields | {"unique_id": f"spadmap_{device}_{key}"} for key, fields in components.items()},
    }
    return f"homeassistant/device/spadmap_{device}/config", json.dumps(payload).encode()
